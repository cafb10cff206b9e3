"""A set of files that has one writer at a time, and appears whole or not at all."""

from __future__ import annotations

import errno
import os
import secrets
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from typing import TYPE_CHECKING, Self

from tfbridge.errors import Error
from tfbridge.storage import staging
from tfbridge.storage.staging import Stage, State

if TYPE_CHECKING:
    from filelock import BaseFileLock

_ATTEMPTS = 5
_held: set[str] = set()  # the ids of this process's sets
os.register_at_fork(after_in_child=_held.clear)


class _BusyError(Exception):
    """Holds the file that another writer has, and that writer's stage."""


class FileSet:
    """Claims `paths`, which are taken literally. Fill `staged`, then publish or discard.

    Args:
        advice: what to do about another writer.
        if_exists: why no file may be replaced; None allows it.
    """

    def __init__(
        self,
        paths: Sequence[str],
        *,
        advice: str = "wait for it, or choose another name",
        if_exists: str | None = None,
    ) -> None:
        self._paths, self._if_exists = paths, if_exists
        self.destinations = _destinations(paths)
        self._names: defaultdict[str, list[str]] = defaultdict(list)
        places = []
        for folder, name in map(os.path.split, self.destinations):
            places.append((folder, len(self._names[folder])))
            self._names[folder].append(name)
        self._lock: BaseFileLock | None = None
        self._family: list[Stage] = []
        try:
            with naming_errors(self.destinations[0]):
                self._claim_in_turn(advice)
            self._check_existing()
        except BaseException:
            self.discard()
            raise
        stages = {stage.folder: stage for stage in self._family}
        self.staged = [stages[folder].file(number) for folder, number in places]

    def publish(self) -> None:
        """Give the staged files, which must be synced, their names."""
        try:
            self._check_existing()
            for staged, destination in zip(self.staged, self.destinations, strict=True):
                with naming_errors(destination):
                    os.stat(staged)
            staging.commit(self._family)
        finally:
            self.discard()

    def discard(self) -> None:
        """Drop the files, unless renaming has begun: then they are the only whole copy."""
        if self._lock:
            try:
                staging.settle(self._family)
            except OSError as error:
                command = staging.finish_command(self.destinations[0])
                error.strerror = f"{error.strerror}; nothing is lost: mend this and run `{command}`"
                raise
            finally:
                self._release()

    def set_aside(self, *, refuse_readers: bool) -> None:
        """Leave the staged files for `finish`, or for the next writer of these names to drop."""
        try:
            for stage in reversed(self._family):
                stage.advance(State.UNDECIDED if refuse_readers else State.KEPT)
        finally:
            self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *details: object) -> None:
        if error_type is None:
            self.publish()
        else:
            self.discard()

    def _claim_in_turn(self, advice: str) -> None:
        # Two that start together each see the other, so both step back for a random time.
        for attempt in range(_ATTEMPTS):
            time.sleep(attempt and secrets.randbelow(50) / 1000)
            try:
                return self._claim()
            except _BusyError as busy:
                path, other = busy.args
                self.discard()
        if other.id in _held:
            raise Error.at(path, "this process already has a writer open on it; close that first")
        raise Error.at(path, f"another process is writing it; {advice}")

    def _claim(self) -> None:
        """Announce the names and then look for others, so that of any two, one sees the other."""
        id, folders = staging.new_id(self.destinations), list(self._names)
        self._family = [Stage(folder, id) for folder in folders]
        _held.add(id)
        self._lock = self._family[0].lock(wait=True)
        for place, stage in enumerate(self._family):
            stage.create(self._names[stage.folder], folders[:1] if place else folders)
        for folder, names in self._names.items():
            digests = set(map(staging.digest, names))
            for other in Stage.all_in(folder):
                if other.id != id and other.may_hold(digests):
                    _take_over(other, set(names))
                if other.id not in _held and other.is_from_this_machine:
                    _clean_if_killed(other)

    def _check_existing(self) -> None:
        if self._if_exists:
            for path in filter(os.path.lexists, self._paths):
                raise Error(f"{path!r} exists, and {self._if_exists}")

    def _release(self) -> None:
        lock, self._lock = self._lock, None
        if lock:
            _held.discard(self._family[0].id)
            self._family[0].unlock(lock)


def finish(path: str, *, discard: bool = False) -> int:
    """Publish the set that a stopped or unclosed writer of `path` left, and count its files."""
    for stage in staging.stages_of(path):
        with stage.seized() as family:
            if family is None:
                raise Error.at(path, "its writer is still running, or is another user's")
            listings = [found for one in family if (found := one.read())]
            state = listings[0].state if listings else State.WRITING
            if discard and state is State.COMMITTED:
                raise Error.at(path, "some old files are already replaced, so leave out --discard")
            if not discard and state is State.WRITING:
                raise Error.at(path, "its writer was killed before the end; write it again")
            if not discard:
                staging.commit(family)
            staging.settle(family)
            return sum(len(one.names) for one in listings)
    raise Error.at(path, "no writer has left it unfinished")


@contextmanager
def naming_errors(destination: str) -> Iterator[None]:
    """Blame the file that was asked for, not its temporary name."""
    try:
        yield
    except OSError as error:
        error.filename = destination
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            error.strerror = f"{error.strerror}; nothing was kept, so make room and write again"
        raise


def _destinations(paths: Sequence[str]) -> list[str]:
    """The one spelling of each path."""
    real_folder = cache(os.path.realpath)
    found: dict[str, str] = {}
    for path in paths:
        folder, name = os.path.split(path)
        real = os.path.join(real_folder(folder), name)
        if not name or os.path.isdir(real):
            example = os.path.join(path, "data.tfrecord")
            raise IsADirectoryError(f"{path!r} is a directory: name a file, such as {example!r}")
        if os.path.exists(real) and not os.path.isfile(real):
            raise ValueError(f"{path!r} is a pipe or a device; only regular files can be written")
        real = os.path.realpath(real) if os.path.islink(real) else real
        if real in found:
            raise Error(f"{found[real]!r} and {path!r} would be one file; give each its own place")
        found[real] = path
    return list(found)


def _take_over(other: Stage, names: set[str]) -> None:
    listing = other.read()
    if listing and (shared := names.intersection(listing.names)):
        with other.seized() as family:
            if family is None:
                raise _BusyError(os.path.join(other.folder, min(shared)), other)
            staging.settle(family)


def _clean_if_killed(other: Stage) -> None:
    """Only for this machine's: on some network disks, another machine's lock looks free."""
    with suppress(OSError, Error), other.seized() as family:
        if family and not family[0].read([State.KEPT, State.UNDECIDED]):
            staging.settle(family)
