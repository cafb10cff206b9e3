"""A remote file as a stream, read in large ranges that survive dropped connections."""

from __future__ import annotations

import copy
import io
import os
import threading
from contextlib import suppress
from enum import Enum, auto
from typing import Any

from tfbridge.errors import FileChangedError
from tfbridge.forks import Waiting
from tfbridge.storage import remote
from tfbridge.storage.ranges import Ranges
from tfbridge.storage.remote import StorageOptions, Version

_FIRST_REQUEST_BYTES = 1 << 16
_LARGEST_REQUEST_BYTES = 8 << 20
_SMALLEST_REQUEST_BYTES = 1 << 10
# What is asked for before it is needed: by one stream, and by all of a process.
_EARLY_BYTES, _ALL_EARLY_BYTES = 64 << 20, 160 << 20
_EARLY_FROM_BYTES = 4 << 20

_running: dict[int, list[_Early]] = {}  # each stream's early requests
os.register_at_fork(after_in_child=_running.clear)


class Reading(Enum):
    """What a reader will do, which decides how much is fetched before it asks."""

    ANYWHERE = auto()
    ONWARDS = auto()
    TO_THE_END = auto()


class BlockStream(io.RawIOBase):
    """Reads from the block that `_fetch` puts at the position. Nothing from `stop` on is needed."""

    def __init__(self, size: int, stop: int | None) -> None:
        self._size, self._stop = size, size if stop is None else min(stop, size)
        self._position = self._start = 0
        self._block = b""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = int(offset) + (0, self._position, self._size)[whence]
        return self._position

    def read(self, size: int | None = -1) -> bytes:
        return b"".join(self._parts(self._size if size is None or size < 0 else size))

    readall = read

    def readinto(self, buffer: Any) -> int:
        out, done = memoryview(buffer).cast("B"), 0
        for part in self._parts(len(out)):
            out[done : done + len(part)] = part
            done += len(part)
        return done

    def _parts(self, wanted: int) -> Any:
        end = min(self._position + wanted, self._stop)
        while self._position < end:
            if not 0 <= self._position - self._start < len(self._block):
                self._fetch(end - self._position)
            part = memoryview(self._block)[self._position - self._start : end - self._start]
            self._position += len(part)
            yield part

    def _fetch(self, wanted: int) -> None:
        raise NotImplementedError


class _Early(threading.Thread):
    """One try at a range. If that fails, it is fetched again in its turn, with retries."""

    def __init__(self, ranges: Ranges, start: int, stop: int) -> None:
        super().__init__(name="tfbridge-fetch", daemon=True)
        self._ranges, self.span, self.block = ranges, (start, stop), b""
        self.start()

    def run(self) -> None:
        with suppress(Exception):
            self.block = self._ranges.fetch(*self.span)


class RemoteStream(BlockStream):
    """Requests grow while reading is sequential, and shrink while connections drop.

    After a long enough run, the next ones are made early and side by side, which hides a store's
    latency. Every byte is of one version of the file.
    """

    def __init__(
        self,
        url: str,
        options: StorageOptions,
        version: Version,
        stop: int | None,
        reading: Reading,
    ) -> None:
        super().__init__(version.size, stop)
        self._url, self._version, self._reading = url, version, reading
        self._ranges = Ranges(url, options, version)
        self._failure: OSError | FileChangedError | None = None
        self._ahead, self._most = _FIRST_REQUEST_BYTES, _LARGEST_REQUEST_BYTES
        self._early: list[_Early] = []
        self._run = 0  # the bytes that were read in sequence

    def close(self) -> None:
        self._early, self._block = [], b""
        _running.pop(id(self), None)
        self._ranges.close()
        super().close()

    def _fetch(self, wanted: int) -> None:
        if self._failure:  # FFmpeg reads on after an error, and would wait out the retries anew
            raise copy.copy(self._failure)
        held_as = self._version._replace(size=0) if self._version.is_encoded else self._version
        if whole := remote.whole_files.get((self._url, held_as)):
            self._block, self._start = whole, 0
            return
        follows = self._block and self._position == self._start + len(self._block)
        if follows and self._reading is not Reading.ANYWHERE:
            self._run += len(self._block)
            self._ahead = min(2 * max(self._ahead, wanted), _LARGEST_REQUEST_BYTES)
        else:
            self._run, self._ahead = 0, _FIRST_REQUEST_BYTES
            self._early.clear()
        self._block, self._start = b"", self._position
        size = min(max(wanted, self._ahead), self._most, self._stop - self._position)
        self._ask_early(self._position + size)
        if self._early and self._early[0].span[0] == self._position:
            early = self._early.pop(0)
            with Waiting():
                early.join()
            if len(early.block) == early.span[1] - early.span[0]:
                self._block = early.block
                return
        end = self._early[0].span[0] if self._early else self._stop
        self._fetch_now(min(size, end - self._position))

    def _ask_early(self, start: int) -> None:
        is_steady = self._most == _LARGEST_REQUEST_BYTES and not remote.is_chained(self._url)
        # A reader that may stop early wastes no more than a few times what it has read.
        wanted = _EARLY_BYTES if self._reading is Reading.TO_THE_END else 4 * self._run
        host = self._url.split("/")[:3]
        is_steady &= all(url.split("/")[:3] != host for url, _ in remote.whole_files.copy())
        if wanted < _EARLY_FROM_BYTES or not is_steady:
            return
        _running[id(self)] = self._early
        streams = _running.copy()
        early = (one for own in streams.values() if own is not self._early for one in own.copy())
        others = sum(one.span[1] - one.span[0] for one in early)
        fair = _ALL_EARLY_BYTES // (2 * len(streams))
        window = min(wanted, _EARLY_BYTES, max(_ALL_EARLY_BYTES - others, fair))
        size = max(min(window // 2, _LARGEST_REQUEST_BYTES), _EARLY_FROM_BYTES // 4)
        start = self._early[-1].span[1] if self._early else start
        while start < self._stop and start + size <= self._position + window:
            self._early.append(_Early(self._ranges, start, min(start + size, self._stop)))
            start += size

    def _fetch_now(self, size: int) -> None:
        def request() -> bytes:
            block = self._ranges.fetch(self._start, self._start + size)
            if size < len(block) == self._size:
                if not self._version.is_encoded:
                    remote.keep_whole(self._url, self._version, block, "ignores ranges")
                self._start = 0
            elif len(block) != size:
                raise OSError(f"asked for {size} bytes and got {len(block)}")
            return block

        def shrink() -> None:
            nonlocal size
            self._most = max(size // 8, _SMALLEST_REQUEST_BYTES)
            size = min(size, self._most)

        try:
            self._block = remote.with_retries(self._url, request, shrink)
        except (OSError, FileChangedError) as error:
            # A traceback would tie this stream to h5py in a cycle, which crashes at exit.
            self._failure = copy.copy(error)
            raise
        self._most = min(self._most + self._most // 4, _LARGEST_REQUEST_BYTES)
