"""Keeps blocks of remote files on a local disk. Any trouble with it costs time only.

A block is a file: a checksum for each of its pieces, and then its bytes. Its name tells the URL,
the version and the place, and its modification time when it was last used.
"""

from __future__ import annotations

import functools
import hashlib
import logging
import os
import re
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tfbridge import native
from tfbridge.storage import cache
from tfbridge.storage.remote import Version
from tfbridge.storage.streams import BlockStream, RemoteStream

LAYOUT = "tfbridge-blocks-1"
BLOCK_BYTES = 4 << 20
_PIECE_BYTES = 1 << 18
_KEPT_FREE = 0.1  # of the disk, if no size is given
_LEFT_AFTER_EVICTING = 0.9  # so that the folder is seldom listed

# These change whenever a URL is signed. Any other part of a query may say which object it is.
_SIGNING = re.compile(
    r"(?<=[?&])(x-amz-[\w-]+|x-goog-[\w-]+|signature|expires|policy|sig|s[et]|sk[et])=[^&]*", re.I
)

_log = logging.getLogger("tfbridge")


@functools.cache
def _warn_once(directory: str, reason: str) -> None:
    _log.warning("the disk cache in %r cannot take more: %s", directory, reason)


def _checksums(content: bytes) -> bytes:
    view, starts = memoryview(content), range(0, len(content), _PIECE_BYTES)
    return np.array([native.crc32c(view[at : at + _PIECE_BYTES]) for at in starts], "<u4").tobytes()


class DiskCache(NamedTuple):
    directory: str
    limit: int | None

    @property
    def folder(self) -> Path:
        return Path(self.directory, LAYOUT)

    def load(self, name: str, size: int, start: int, stop: int) -> tuple[int, bytes] | None:
        """The pieces of a block of `size` bytes that cover a range, and where they start."""
        first, last, pieces = (
            start // _PIECE_BYTES,
            -(-stop // _PIECE_BYTES),
            -(-size // _PIECE_BYTES),
        )
        start, stop = first * _PIECE_BYTES, min(last * _PIECE_BYTES, size)
        with suppress(OSError), open(self.folder / name, "rb", buffering=0) as file:
            sums = os.pread(file.fileno(), 4 * (last - first), 4 * first)
            content = os.pread(file.fileno(), stop - start, 4 * pieces + start)
            if len(content) == stop - start and _checksums(content) == sums:
                with suppress(OSError):
                    os.utime(file.fileno())
                return start, content
        return None

    def save(self, name: str, content: bytes) -> None:
        sums = _checksums(content)
        try:
            cache.make_folder(self.folder)
            lock = cache.locked(self.folder / ".lock", waits=True)
            assert lock
            try:
                has_room = self._reserve(len(sums) + len(content))
            finally:
                lock.release()
            if has_room:
                cache.write_whole(self.folder / name, sums, content)
        except (OSError, NotImplementedError) as error:
            _warn_once(self.directory, getattr(error, "strerror", "it has no locks") or str(error))

    def _reserve(self, size: int) -> bool:
        """The tally may be too high, as after a kill. Evicting counts the files again."""
        tally, total = self.folder / ".bytes", None
        with suppress(OSError, ValueError):
            total = int(tally.read_bytes())
        if total is None or total + size > self._limit(total):
            total = self._evict(size)
        has_room = total + size <= self._limit(total)
        cache.write_whole(tally, b"%d" % (total + size * has_room))
        return has_room

    def _limit(self, total: int) -> int:
        if self.limit is not None:
            return self.limit
        disk = shutil.disk_usage(self.folder)
        return int(total + disk.free - _KEPT_FREE * min(disk.total, disk.free + total))

    def _evict(self, needed: int) -> int:
        """Returns the bytes that are left. What a killed writer left goes like any old block."""
        blocks = []
        for entry in os.scandir(self.folder):
            with suppress(OSError):
                if entry.name not in (".lock", ".bytes"):
                    blocks.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.path))
        total = sum(size for _, size, _ in blocks)
        if needed > (limit := self._limit(total)):
            return total  # no room can be made
        goal = (
            total if total + needed <= limit else min(limit - needed, _LEFT_AFTER_EVICTING * limit)
        )
        for _, size, path in sorted(blocks):
            with suppress(OSError):
                if total > goal:
                    os.unlink(path)
                    total -= size
        return total


class CachedStream(BlockStream):
    """`fetching` opens the remote file, up to some byte."""

    def __init__(
        self,
        disk: DiskCache,
        url: str,
        version: Version,
        stop: int | None,
        fetching: Callable[[int], RemoteStream],
    ) -> None:
        super().__init__(version.size, stop)
        self._disk, self._remote = disk, fetching(self._stop + -self._stop % BLOCK_BYTES)
        url = _SIGNING.sub("", url) if version.tag else url
        self._name = hashlib.sha256(ascii((url, *version)).encode()).hexdigest()[:32]

    def close(self) -> None:
        self._remote.close()
        super().close()

    def _fetch(self, wanted: int) -> None:
        number, at = divmod(self._position, BLOCK_BYTES)
        name, first = f"{self._name}-{number}", self._position - at
        size = min(BLOCK_BYTES, self._size - first)
        if not (found := self._disk.load(name, size, at, min(at + wanted, size))):
            self._remote.seek(first)
            found = 0, self._remote.read(size)
            self._disk.save(name, found[1])
        self._start, self._block = first + found[0], found[1]
