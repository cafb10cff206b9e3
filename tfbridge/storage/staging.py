"""Where files wait for their names, in a form that outlives a killed writer.

A writer has a stage in each folder that it writes to:

    .tfbridge-writing/ID/0, 1, ...    the files
    .tfbridge-writing/ID/STATE.json   their names; renaming this file changes the state
    .tfbridge-writing/ID.lock         in the first folder only, held while the writer lives

Every stage is committed before any file is renamed, and none is removed until all are renamed.
So a folder with no committed stage holds no part of a set.
"""

from __future__ import annotations

import hashlib
import json
import os
import re
import secrets
import shlex
import shutil
import socket
import stat
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from enum import StrEnum
from typing import TYPE_CHECKING, NamedTuple

from tfbridge.errors import Error, printable

if TYPE_CHECKING:
    from filelock import BaseFileLock

AREA = ".tfbridge-writing"
VERSION = 1
_SEVERAL = "set"
_ID = re.compile(r"[0-9a-z]+-[0-9a-f]+-[0-9a-f]+")


class State(StrEnum):
    """A stage moves down this list, and back only to be dropped."""

    WRITING = "writing"
    KEPT = "kept"  # complete files that nobody has asked to publish
    UNDECIDED = "undecided"  # the same, and readers refuse the old files meanwhile
    COMMITTED = "committed"


class Listing(NamedTuple):
    """`folders` are relative to the stage's own: the first, or in the first, all."""

    state: State
    names: list[str]
    folders: list[str]


def digest(name: str) -> str:
    return hashlib.sha256(os.fsencode(name)).hexdigest()[:16]


def new_id(names: Sequence[str]) -> str:
    """It tells enough that a thousand ranks in one folder need not read each other's stages."""
    scope = digest(os.path.basename(names[0])) if len(names) == 1 else _SEVERAL
    return f"{scope}-{digest(socket.gethostname())}-{secrets.token_hex(8)}"


def finish_command(path: str) -> str:
    return f"tfbridge finish {printable(shlex.quote(path))}"


@dataclass(frozen=True)
class Stage:
    folder: str
    id: str

    @staticmethod
    def all_in(folder: str) -> list[Stage]:
        try:
            entries = os.listdir(os.path.join(folder, AREA))
        except (FileNotFoundError, NotADirectoryError):
            return []
        ids = {entry.removesuffix(".lock") for entry in entries}
        return [Stage(folder, id) for id in sorted(ids) if _ID.fullmatch(id)]

    @property
    def directory(self) -> str:
        return os.path.join(self.folder, AREA, self.id)

    @property
    def is_from_this_machine(self) -> bool:
        return self.id.split("-")[1] == digest(socket.gethostname())

    @property
    def is_one_file(self) -> bool:
        return not self.id.startswith(_SEVERAL)

    def may_hold(self, digests: Collection[str]) -> bool:
        return not self.is_one_file or self.id.partition("-")[0] in digests

    def file(self, number: int) -> str:
        return os.path.join(self.directory, str(number))

    def create(self, names: list[str], folders: list[str]) -> None:
        while True:
            self._make_area()
            with suppress(FileNotFoundError):  # the area goes whenever its last writer leaves
                self._make(self.directory)
                break
        relative = [os.path.relpath(folder, self.folder) for folder in folders]
        with open(self._listing(State.WRITING), "x") as file:
            json.dump({"version": VERSION, "names": names, "folders": relative}, file)

    def read(self, states: Iterable[State] = State) -> Listing | None:
        """None if it is in another state, or is just being made or removed."""
        for state in states:
            try:
                with open(self._listing(state)) as file:
                    stored = json.load(file)
            except (FileNotFoundError, NotADirectoryError):
                continue
            except ValueError:
                if state is State.WRITING:
                    return None
                problem = "this list of unfinished files is damaged; remove its folder, and write "
                raise Error.at(self._listing(state), problem + "the files again") from None
            if stored["version"] != VERSION:
                problem = "a newer tfbridge is writing here, or was; upgrade this one"
                raise Error.at(self.directory, problem)
            return Listing(state, stored["names"], stored["folders"])
        return None

    def advance(self, state: State) -> None:
        if (listing := self.read()) and listing.state is not state:
            _sync(self._listing(listing.state))
            os.rename(self._listing(listing.state), self._listing(state))
            for folder in (self.directory, os.path.dirname(self.directory), self.folder):
                _sync(folder)

    def family(self) -> list[Stage]:
        """The stages of this writer in all its folders, the one with the lock first."""
        listing = self.read()
        first = self._beside(listing.folders[0]) if listing else self
        if first != self:
            listing = first.read()
        return [first._beside(folder) for folder in listing.folders] if listing else [self]

    def lock(self, *, wait: bool) -> BaseFileLock | None:
        """None if another holds it. filelock closes a forked child's copy without unlocking."""
        import filelock  # which readers need not load

        while True:
            self._make_area()
            mode = os.stat(self.folder).st_mode & 0o666
            lock = filelock.FileLock(f"{self.directory}.lock", mode=mode, thread_local=False)
            try:
                lock.acquire(blocking=wait)
            except filelock.Timeout:
                return None
            except (FileNotFoundError, FileExistsError):  # the area went, or came back
                continue
            return lock

    def unlock(self, lock: BaseFileLock) -> None:
        try:
            if not os.path.exists(self.directory):
                with suppress(OSError):
                    os.unlink(lock.lock_file)
        finally:
            lock.release()
        self._remove_empty_area()

    @contextmanager
    def seized(self) -> Iterator[list[Stage] | None]:
        """The whole family, locked, if its writer is gone; None if it lives."""
        family = self.family()
        first, lock = family[0], None
        # With neither file, this is a live writer's further stage in the making.
        if first.read() or os.path.exists(f"{first.directory}.lock"):
            with suppress(PermissionError):  # another user's
                lock = first.lock(wait=False)
        try:
            yield family if lock else None
        finally:
            if lock:
                first.unlock(lock)

    def rename_files(self) -> None:
        listing = self.read()
        for number, name in enumerate(listing.names if listing else ()):
            if os.path.lexists(self.file(number)):
                os.replace(self.file(number), os.path.join(self.folder, name))
        _sync(self.folder)

    def remove(self) -> None:
        """The listing goes after the files, so that a stop leaves none that cannot be found."""
        listing = self.read()
        for number in range(len(listing.names) if listing else 0):
            with suppress(OSError):
                os.unlink(self.file(number))
        shutil.rmtree(self.directory, ignore_errors=True)
        self._remove_empty_area()

    def _listing(self, state: State) -> str:
        return os.path.join(self.directory, f"{state}.json")

    def _beside(self, relative: str) -> Stage:
        return Stage(os.path.normpath(os.path.join(self.folder, relative)), self.id)

    def _make_area(self) -> None:
        os.makedirs(self.folder, exist_ok=True)
        self._make(os.path.dirname(self.directory))

    def _make(self, directory: str) -> None:
        """With the folder's permissions, so that those who share it can share this."""
        try:
            os.mkdir(directory)
        except FileExistsError:
            if os.path.isfile(directory) or os.path.islink(directory):
                raise
        else:
            with suppress(OSError):
                os.chmod(directory, stat.S_IMODE(os.stat(self.folder).st_mode))

    def _remove_empty_area(self) -> None:
        with suppress(OSError):
            os.rmdir(os.path.dirname(self.directory))


def commit(family: Sequence[Stage]) -> None:
    """Give the files their names. Repeating this after a stop at any point completes it."""
    if not family[0].is_one_file:  # one rename is whole by itself
        for stage in family:
            stage.advance(State.COMMITTED)
    for stage in family:
        stage.rename_files()


def settle(family: Sequence[Stage]) -> None:
    """Complete a set that was committed, drop any other, and leave nothing behind."""
    if family[0].read([State.COMMITTED]):
        commit(family)
    else:  # what is left after a stop from here on must not seem complete
        family[0].advance(State.WRITING)
    for stage in reversed(family):
        stage.remove()


def stages_of(path: str) -> list[Stage]:
    """The stages that hold a file of this name."""
    folder, name = os.path.split(os.path.realpath(path))
    return [one for one in Stage.all_in(folder) if (found := one.read()) and name in found.names]


def unfinished_in(folders: Iterable[str]) -> dict[str, State]:
    """The files that must not be read. This usually costs one system call for each folder."""
    unfinished: dict[str, State] = {}
    for folder in folders:
        with suppress(PermissionError):
            for stage in Stage.all_in(folder):
                if listing := stage.read([State.UNDECIDED, State.COMMITTED]):
                    paths = (os.path.join(folder, name) for name in listing.names)
                    unfinished.update(dict.fromkeys(paths, listing.state))
    return unfinished


def require_whole(folders: Iterable[str], files: Iterable[str]) -> None:
    """Refuse to read files of an unfinished set. Both arguments hold real paths."""
    unfinished = unfinished_in(folders)
    for path in files if unfinished else ():
        if unfinished.get(path) is State.COMMITTED:
            raise Error.at(
                path,
                "only some files of its set have been put in place. Nothing is lost: wait for "
                f"its writer or, if that was stopped, run `{finish_command(path)}`",
            )
        if path in unfinished:
            raise Error.at(
                path,
                f"its last writer was never closed. Run `{finish_command(path)}` to take the new "
                f"records, or `{finish_command(path)} --discard` to drop them",
            )


def _sync(path: str) -> None:
    """Make a file or a folder's names survive a power cut, where the file system can."""
    with suppress(OSError):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
