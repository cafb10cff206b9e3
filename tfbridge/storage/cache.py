"""The index cache. Any trouble with it costs time, never correctness."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import logging
import os
import stat
import struct
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from tfbridge import native
from tfbridge.forks import Waiting

if TYPE_CHECKING:
    from filelock import BaseFileLock

_MAGIC = b"tfbridge index 1"
_HEADER = struct.Struct("<16s32sQ")  # magic, digest of the identity, CRC-32C of the values
_MAP_FROM_BYTES = 1 << 18  # a process may only have so many mappings

_LOCAL_KINDS = b"ext4", b"xfs", b"btrfs", b"zfs", b"f2fs", b"tmpfs", b"overlay"

UNVERSIONED = -(2**63)
"""In the stamp of a file whose store does not tell its versions apart. Nothing of it is cached."""

_log = logging.getLogger("tfbridge")


def directory() -> Path:
    """`TFBRIDGE_CACHE`, or `tfbridge` in the user's cache directory."""
    chosen = os.environ.get("TFBRIDGE_CACHE")
    default = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "tfbridge")
    return Path(os.path.expanduser(chosen or default))


def entries() -> list[Path]:
    """Only files that this module names, since the directory may be shared with others."""
    return list((directory() / "index").glob("[0-9a-f]" * 32))


def clear() -> None:
    for path in entries():
        path.unlink(missing_ok=True)


def make_folder(folder: Path) -> None:
    """With its parent's permissions, so that whoever may use that may use this."""
    folder.parent.mkdir(0o700, parents=True, exist_ok=True)
    with contextlib.suppress(FileExistsError):
        folder.mkdir()
        folder.chmod(stat.S_IMODE(folder.parent.stat().st_mode))


def write_whole(path: Path, *parts: Any) -> None:
    """The file appears at once, and may be read by whoever may read its folder."""
    descriptor, temporary = tempfile.mkstemp(dir=path.parent, prefix=".")
    try:
        with open(descriptor, "wb") as stream:
            os.fchmod(descriptor, path.parent.stat().st_mode & 0o644)
            stream.writelines(parts)
        os.replace(temporary, path)
    except OSError:
        with contextlib.suppress(OSError):
            os.unlink(temporary)
        raise


@functools.cache
def _is_local(device: int) -> bool:
    """Another host can replace a file on a network disk, and then reading its mapping is fatal."""
    with contextlib.suppress(OSError):
        number = f"{os.major(device)}:{os.minor(device)}"
        for line in Path("/proc/self/mountinfo").read_bytes().splitlines():
            if line.split()[2] == number.encode():
                return line.partition(b" - ")[2].split()[0] in _LOCAL_KINDS
    return False


def _is_sure(version: object) -> bool:
    is_listed = isinstance(version, tuple | list)
    return all(map(_is_sure, version)) if is_listed else version != UNVERSIONED  # type: ignore[call-overload]


def locked(path: Path, *, waits: bool) -> BaseFileLock | None:
    """None if another holds it."""
    from filelock import FileLock, Timeout

    lock = FileLock(path, mode=path.parent.stat().st_mode & 0o666)
    try:
        with Waiting():
            lock.acquire(blocking=waits)
    except Timeout:
        return None
    return lock


class Entry:
    """One cached array of integers: a `kind` of index of the file at `location`.

    `version` is whatever else the index depends on. A new version replaces the old entry.
    """

    def __init__(self, kind: str, location: str, version: object) -> None:
        name = hashlib.sha256(repr((kind, location)).encode()).hexdigest()[:32]
        self._path = directory() / "index" / name
        self._digest = hashlib.sha256(repr((kind, location, version)).encode()).digest()
        self._is_kept = _is_sure(version)

    def load(self) -> NDArray[np.int64] | None:
        """The stored array; None if it is absent, stale or damaged."""
        try:
            with open(self._path, "rb") as stream:
                status = os.fstat(stream.fileno())
                if status.st_size >= _MAP_FROM_BYTES and _is_local(status.st_dev):
                    stored = native.map_file(stream.fileno(), status.st_size, False)
                else:
                    stored = np.frombuffer(stream.read(), np.uint8)
        except OSError:
            return None
        values = stored[_HEADER.size :]
        if len(values) % 8 or stored[: _HEADER.size].tobytes() != self._header(values):
            return None
        return values.view(np.int64)

    def save(self, values: NDArray[np.int64]) -> NDArray[np.int64]:
        """Store an array if possible, and return it: mapped if large, so processes share it."""
        if not self._is_kept:
            return values
        try:
            make_folder(self._path.parent)
            write_whole(self._path, self._header(values), values.data)
        except OSError as error:
            _log.info("could not cache an index, so it will be built again: %s", error)
            return values
        mapped = self.load() if values.nbytes >= _MAP_FROM_BYTES else None
        return values if mapped is None else mapped

    def built(self, build: Callable[[], NDArray[np.int64]]) -> NDArray[np.int64]:
        """The stored array. If there is none, one process builds it while the others wait."""
        if (values := self.load()) is None:
            with self.claimed(waits=True):
                if (values := self.load()) is None:
                    values = self.save(build())
        return values

    @contextlib.contextmanager
    def claimed(self, *, waits: bool) -> Iterator[bool]:
        """Whether this process is the one to build it. Where nothing can be locked, each is."""
        path, lock, is_claimed = self._path.with_suffix(".lock"), None, True
        with contextlib.suppress(OSError, NotImplementedError):
            make_folder(path.parent)
            is_claimed = (lock := locked(path, waits=waits)) is not None
        try:
            yield is_claimed
        finally:
            if lock:
                with contextlib.suppress(OSError):
                    path.unlink()  # at worst, two then build the same entry
                lock.release()

    def _header(self, values: NDArray[np.generic]) -> bytes:
        return _HEADER.pack(_MAGIC, self._digest, native.crc32c(values))
