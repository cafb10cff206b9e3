"""The index cache. Any trouble with it costs time, never correctness."""

from __future__ import annotations

import contextlib
import hashlib
import logging
import os
import struct
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from tfbridge import native
from tfbridge.forks import Waiting

if TYPE_CHECKING:
    from filelock import BaseFileLock

_MAGIC = b"tfbridge index 1"
_HEADER = struct.Struct("<16s32sQ")  # magic, digest of the identity, CRC-32C of the values
_MAP_FROM_BYTES = 1 << 18  # a process may only have so many mappings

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


def locked(path: Path, *, waits: bool) -> BaseFileLock | None:
    """None if another holds it."""
    from filelock import FileLock, Timeout

    lock = FileLock(path)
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

    def load(self) -> NDArray[np.int64] | None:
        """The stored array; None if it is absent, stale or damaged."""
        try:
            with open(self._path, "rb") as stream:
                size = os.fstat(stream.fileno()).st_size
                if size >= _MAP_FROM_BYTES:
                    stored = native.map_file(stream.fileno(), size, False)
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
        temporary = None
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            descriptor, temporary = tempfile.mkstemp(dir=self._path.parent, prefix=".")
            with open(descriptor, "wb") as stream:
                stream.write(self._header(values))
                stream.write(values.data)
            os.replace(temporary, self._path)
        except OSError as error:
            _log.info("could not cache an index, so it will be built again: %s", error)
            if temporary:
                with contextlib.suppress(OSError):
                    os.unlink(temporary)
            return values
        mapped = self.load() if values.nbytes >= _MAP_FROM_BYTES else None
        return values if mapped is None else mapped

    @contextlib.contextmanager
    def claimed(self, *, waits: bool) -> Iterator[bool]:
        """Whether this process is the one to build it. Where nothing can be locked, each is."""
        path, lock, is_claimed = self._path.with_suffix(".lock"), None, True
        with contextlib.suppress(OSError, NotImplementedError):
            path.parent.mkdir(parents=True, exist_ok=True)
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
