"""Reads sequential files ahead of need, on threads, within a budget of bytes."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from itertools import islice
from queue import SimpleQueue

from tfbridge.forks import Working
from tfbridge.order.refs import Refs
from tfbridge.runtime.costs import Meter
from tfbridge.runtime.pool import Jobs, Pool

READ_AHEAD_BYTES = 64 << 20
_LEAST_LANE_BYTES = 4 << 20
_MOST_FILES_AHEAD = 8
_REFERENCE_BYTES = 160  # what a waiting record costs beyond its own bytes

Scan = Generator[Refs, None, None]


class Scans:
    """One source's scans, which run on a pool."""

    def __init__(self, pool: Pool, threads: int, lanes: int, meter: Meter) -> None:
        self._meter = meter
        self._bytes = max(READ_AHEAD_BYTES // lanes, _LEAST_LANE_BYTES)
        # One file inflates on one thread, so only starting the next ones early can use more.
        self._files_ahead = min(threads - 1, _MOST_FILES_AHEAD) or 1
        self._jobs = Jobs(pool)

    def budget(self, at_a_time: int) -> int:
        """The bytes that each scan may read ahead."""
        return self._bytes // (at_a_time + self._files_ahead)

    def start(self, scans: Iterable[Scan], at_a_time: int) -> Iterator[Iterator[Refs]]:
        """Each scan's blocks, for a caller that reads `at_a_time` of them side by side."""
        budget = self.budget(at_a_time)
        buffers = (_Buffer(scan, self._jobs, budget, self._meter) for scan in scans)
        waiting = deque(islice(buffers, at_a_time + self._files_ahead))
        opened = 0
        while waiting:
            opened += 1
            waiting.extend(islice(buffers, int(opened > at_a_time)))
            yield waiting.popleft().blocks()

    def close(self) -> None:
        self._jobs.close()


def _weight(refs: Refs) -> int:
    return int(refs.size.sum()) + _REFERENCE_BYTES * len(refs)


class _Buffer:
    """One scan's blocks. Dropping it drops the scan, which closes its file."""

    def __init__(self, scan: Scan, jobs: Jobs, budget: int, meter: Meter) -> None:
        self._meter = meter
        self._scan, self._jobs, self._room = scan, jobs, budget
        self._ready: SimpleQueue[Refs | BaseException | None] = SimpleQueue()
        self._lock = threading.Lock()
        self._paused = False
        jobs.submit(self._fill)

    def _fill(self) -> None:
        if self._jobs.is_closed:
            return
        began = self._meter.begin()
        try:
            with Working():
                refs = next(self._scan, None)
        except BaseException as error:
            # Without this frame, which would tie the error and the blocks before it into a cycle.
            below = error.__traceback__ and error.__traceback__.tb_next
            self._ready.put(error.with_traceback(below))
            return
        self._ready.put(refs)
        self._meter.end(began)
        if refs is not None:
            self._account(-_weight(refs), filled=True)

    def blocks(self) -> Iterator[Refs]:
        while (refs := self._ready.get()) is not None:
            if isinstance(refs, BaseException):
                raise refs
            self._account(_weight(refs), filled=False)
            yield refs

    def _account(self, freed: int, *, filled: bool) -> None:
        with self._lock:
            self._room += freed
            self._paused |= filled
            if self._paused and self._room > 0:
                self._paused = False
                self._jobs.submit(self._fill)
