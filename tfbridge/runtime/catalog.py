"""A source as one pass sees it: counted once, read ahead, and with the error policy applied."""

from __future__ import annotations

import copy
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np

from tfbridge.errors import Error
from tfbridge.forks import Working
from tfbridge.order.files import TO_END, numbered
from tfbridge.order.refs import Blocks, Computed, Integers, Refs, Skipped
from tfbridge.runtime.context import Context
from tfbridge.runtime.node import Policy
from tfbridge.runtime.plan import Sharing
from tfbridge.runtime.pool import THREAD_PREFIX
from tfbridge.runtime.scans import Scan, Scans
from tfbridge.source import Source
from tfbridge.storage.files import DataFile
from tfbridge.storage.remote import is_remote

_UNCOUNTED = -1
_SCANNED_BYTES = 4 << 20
_RECORDS_WEIGHED = 256
_TINY_FILE_BYTES = 1 << 13


class OpenCatalog:
    """Implements `order.files.Catalog`."""

    def __init__(self, source: Source, policy: Policy, context: Context) -> None:
        self.source = copy.copy(source)
        self.source.reader = context.reader
        self.source.open()
        self.file_count = len(source.files)
        self._policy, self._is_global = policy, context.sharing is Sharing.GLOBAL
        self._is_weighed = context.is_weighed
        self._reader, self._monitor, equipment = context.reader, context.monitor, context.equipment
        remote = is_remote(source.files[0])
        self.threads = equipment.remote_pool.size if remote else equipment.threads
        own_lanes = context.lanes // context.reader.world_size
        pool = equipment.remote_pool if remote else equipment.pool
        self._scans = Scans(
            pool, 1 if own_lanes > 1 else self.threads, own_lanes or 1, context.monitor.meter
        )
        self._record_bytes: int | None = 0 if source.seekable else None
        known = self.source.known_counts()
        self.free_to_list = known is not None and source.seekable
        # Noted now, or ranks that reach a file at different times could count different versions.
        files = range(0 if self.free_to_list else self.file_count)
        self._versions = [*map(self.source.version, files)]
        self._counts = np.full(self.file_count, _UNCOUNTED) if known is None else known
        # Counts that were too costly to ask for, learnt by reading. They go into saved state, so
        # that resuming on a machine with an empty cache does not fetch those files again.
        self.learnt: tuple[tuple[int, int], ...] = ()
        # While resuming: the runs that the dry run opened, and then those that it also finished.
        self._dry_runs: dict[tuple[int, int, int], int] | None = None
        self._finished: set[tuple[int, int, int]] = set()

    def count(self, file: int) -> int:
        if self._counts[file] == _UNCOUNTED:
            self._monitor.check_cancelled()
            try:
                with Working():
                    self._counts[file] = self.source.count(file)
            except Error as error:
                # Every reader meets this, and one reports it.
                self._pass_over(error, count=self._reader.index == 0)
                self._counts[file] = error.record or 0
            self._check_version(file)
        return int(self._counts[file])

    def counts(self, files: Integers) -> Integers:
        wanted = np.unique(files[self._counts[files] == _UNCOUNTED])
        # Readers start at different files, and so find each other's indexes in the cache.
        wanted = np.roll(wanted, -len(wanted) * self._reader.index // self._reader.count)
        if len(wanted):
            queue = deque(wanted.tolist())
            with ThreadPoolExecutor(self.threads, f"{THREAD_PREFIX}-count") as executor:
                try:
                    threads = range(self.threads)
                    for job in [
                        executor.submit(self._count_all, queue, len(wanted)) for _ in threads
                    ]:
                        job.result()
                finally:
                    queue.clear()
        return self._counts[files]

    def pieces(self, runs: Integers) -> Integers:
        if not self.source.offers("piece_length"):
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
        if self._dry_runs is not None:
            return (self._unread(file, start, stop, epoch) for file, start, stop in rows)
        return self._streamed(runs, epoch, at_a_time)

    def records(self, file: int) -> Blocks:
        """One file's references, read on the caller's thread."""
        if self.source.seekable:
            return numbered(self, file, 0, TO_END, 0)
        self.source.scan_bytes = _SCANNED_BYTES
        return self._scan(file, 0, TO_END, 0)

    def record_bytes(self) -> int:
        """The mean size of the first records."""
        if self._record_bytes is None:
            file = next(filter(self.count, range(self.file_count)), 0)
            sizes = [0]
            with closing(self._scan(file, 0, min(self.count(file), _RECORDS_WEIGHED), 0)) as scan:
                for size in (size for refs in scan for size in refs.size.tolist()):
                    sizes.append(sizes[-1] + size)
                    if sizes[-1] > _SCANNED_BYTES:
                        break
            self._record_bytes = sizes[-1] // max(len(sizes) - 1, 1)
        return self._record_bytes

    def dry_run(self, skipped: Callable[[], Blocks]) -> None:
        """Run the part of an order that will be skipped on numbers alone, to learn which runs it
        uses up. Those are then not read."""
        if self.source.seekable or not self.source.offers("sizes"):
            return
        self._dry_runs = {}
        left: Counter[tuple[int, int]] = Counter()
        for block in skipped():
            self._monitor.check_cancelled()
            if not isinstance(block, Skipped):
                refs = block.resolve()
                for epoch in np.unique(refs.epoch).tolist():
                    files, counts = np.unique(refs.file[refs.epoch == epoch], return_counts=True)
                    left.subtract(
                        {
                            (epoch, f): n
                            for f, n in zip(files.tolist(), counts.tolist(), strict=True)
                        }
                    )
        for run, size in self._dry_runs.items():
            left[run[:2]] += size
        self._finished |= {run for run in self._dry_runs if not left[run[:2]]}
        self._dry_runs = None

    def recall(self, learnt: Iterable[Sequence[int]]) -> None:
        for file, count in learnt:
            if self._counts[file] == _UNCOUNTED:
                self._counts[file] = count
                self.learnt += ((file, count),)

    def close(self) -> None:
        self._scans.close()
        self.source.close()

    def _count_all(self, queue: deque[int], total: int) -> None:
        while True:
            try:
                file = queue.popleft()
            except IndexError:
                return
            self._monitor.progress("indexing files", 1 - (len(queue) + 1) / total)
            self.count(file)

    def _streamed(self, runs: Integers, epoch: int, at_a_time: int) -> Iterator[Blocks]:
        rows = [(*run, (epoch, *run[:2]) in self._finished) for run in runs.tolist()]
        scans = (
            self._scan(file, start, stop, epoch)
            for file, start, stop, done in rows
            if not (done or self._is_tiny(file))
        )
        self.source.scan_bytes = self._scans.budget(at_a_time) // 4
        started = self._scans.start(scans, at_a_time)
        for file, start, stop, done in rows:
            if done:
                yield self._unread(file, start, stop, epoch)
            else:
                yield self._scan(file, start, stop, epoch) if self._is_tiny(file) else next(started)

    def _is_tiny(self, file: int) -> bool:
        """Whether handing it to a thread would cost more than reading it."""
        version = self._versions[file]
        return version is not None and version[0] <= _TINY_FILE_BYTES

    def _unread(self, file: int, start: int, stop: int, epoch: int) -> Blocks:
        """A run's references with their sizes, but without their bytes."""
        stop = self.count(file) if stop == TO_END else stop
        if self._dry_runs is not None:
            self._dry_runs[epoch, file, start] = stop - start
        if start < stop:
            weighed = self._is_weighed
            sizes = self.source.sizes(file) if weighed else np.broadcast_to(np.int64(0), stop)
            yield Computed(lambda at: Refs.of(file, at, epoch=epoch, size=sizes[at]), stop, start)

    def _scan(self, file: int, start: int, stop: int, epoch: int) -> Scan:
        reached = start
        self._check_version(file)
        try:
            for refs in self.source.scan(file, start, None if stop == TO_END else stop):
                self._monitor.check_cancelled()
                refs.epoch[:] = epoch
                reached += len(refs)
                yield refs
            if stop == TO_END and not self.source.countable:
                self.recall([(file, reached)] if reached > start or not start else [])
        except Error as error:
            if reached < stop and self._policy.skips:
                error.drop_skip_advice()
                error.add_note(
                    "This cannot be skipped: the readers' shares rest on the counts. Restore "
                    "the file, or leave it out of the list."
                )
                raise
            self._pass_over(error, count=not self._is_global or self._reader.index == 0)
        if reached < stop:
            raise DataFile.named(self.source.files[file]).changed()

    def _check_version(self, file: int) -> None:
        if self.source.version(file) != self._versions[file]:
            raise DataFile.named(self.source.files[file]).changed()

    def _pass_over(self, error: Error, *, count: bool) -> None:
        if self._policy.skips:
            error.drop_skip_advice()
        if not (self._policy.skips and error.skippable):
            raise error
        self._monitor.skip(error, self._policy.max_errors, count=count)
