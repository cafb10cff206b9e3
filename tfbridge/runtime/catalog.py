"""A source as one pass sees it: counted once, read ahead, and with the error policy applied."""

from __future__ import annotations

import copy
import threading
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from tfbridge.errors import Error, FileChangedError
from tfbridge.order.deal import Reader
from tfbridge.order.files import TO_END, numbered
from tfbridge.order.refs import Blocks, Integers
from tfbridge.runtime.pool import THREAD_PREFIX
from tfbridge.runtime.source import Source
from tfbridge.runtime.streams import Scan, Streams

_UNCOUNTED = -1


class CancelledError(Exception):
    """The pass was closed while its order was being computed."""


class OpenCatalog:
    """Implements `order.files.Catalog`."""

    def __init__(self, source: Source, reader: Reader, threads: int, skip_errors: bool) -> None:
        self.source = copy.copy(source)
        self.source.open()
        self.file_count = len(source.files)
        self.damage: deque[Error] = deque()  # broken files that were passed over, to be reported
        self.cancelled = threading.Event()
        self._reader, self._threads, self._skip_errors = reader, threads, skip_errors
        known = self.source.known_counts()
        self.free_to_list = known is not None and source.seekable
        self._counts = np.full(self.file_count, _UNCOUNTED) if known is None else known
        self._streams: Streams | None = None

    def count(self, file: int) -> int:
        if self._counts[file] == _UNCOUNTED:
            self._check_cancelled()
            try:
                self._counts[file] = self.source.count(file)
            except Error as error:
                self._pass_over(error)
                self._counts[file] = error.record or 0
        return int(self._counts[file])

    def counts(self, files: Integers) -> Integers:
        wanted = np.unique(files[self._counts[files] == _UNCOUNTED])
        # Readers start at different files, and so find each other's indexes in the cache.
        wanted = np.roll(wanted, -len(wanted) * self._reader.index // self._reader.count)
        if len(wanted):
            queue = deque(wanted.tolist())
            with ThreadPoolExecutor(self._threads, f"{THREAD_PREFIX}-count") as executor:
                try:
                    jobs = [executor.submit(self._count_all, queue) for _ in range(self._threads)]
                    for job in jobs:
                        job.result()
                finally:
                    queue.clear()
        return self._counts[files]

    def pieces(self, runs: Integers) -> Integers:
        if type(self.source).piece_length is Source.piece_length:
            return runs
        found = [runs[:0]]
        for (file, start, stop), count in zip(runs.tolist(), self.counts(runs[:, 0]), strict=True):
            stop = count if stop == TO_END else stop
            if start < stop:
                length = self.source.piece_length(file)
                cuts = np.arange(start - start % length, stop + length, length).clip(start, stop)
                found.append(np.stack([np.full(len(cuts) - 1, file), cuts[:-1], cuts[1:]], axis=1))
        return np.concatenate(found)

    def read(self, runs: Integers, epoch: int, at_a_time: int) -> Iterator[Blocks]:
        rows = (run.tolist() for run in runs)
        if self.source.seekable:
            return (numbered(self, file, start, stop, epoch) for file, start, stop in rows)
        self._streams = self._streams or Streams(self._threads)
        scans = (self._scan(file, start, stop, epoch) for file, start, stop in rows)
        return self._streams.start(scans, at_a_time)

    def close(self) -> None:
        self.cancelled.set()
        if self._streams:
            self._streams.close()
        self.source.close()

    def _count_all(self, queue: deque[int]) -> None:
        while True:
            try:
                file = queue.popleft()
            except IndexError:
                return
            self.count(file)

    def _scan(self, file: int, start: int, stop: int, epoch: int) -> Scan:
        reached = start
        try:
            for refs in self.source.scan(file, start, None if stop == TO_END else stop):
                self._check_cancelled()
                refs.epoch[:] = epoch
                reached += len(refs)
                yield refs
        except Error as error:
            if reached < stop and self._skip_errors:
                error.add_note(
                    "This cannot be skipped: the readers' shares rest on the given counts."
                )
                raise
            self._pass_over(error)
        if reached < stop:
            raise FileChangedError.at(self.source.files[file], FileChangedError.PROBLEM)

    def _pass_over(self, error: Error) -> None:
        if not (self._skip_errors and error.skippable):
            raise error
        self.damage.append(error.with_traceback(None))

    def _check_cancelled(self) -> None:
        if self.cancelled.is_set():
            raise CancelledError
