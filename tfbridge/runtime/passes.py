"""One reader's pass over a plan."""

from __future__ import annotations

import logging
import sys
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import closing
from typing import Any, Self

from torch.utils.data import get_worker_info

from tfbridge.errors import Error
from tfbridge.order.deal import Reader
from tfbridge.order.refs import Refs
from tfbridge.order.steps import Batches, own_batches, own_examples
from tfbridge.runtime.catalog import OpenCatalog
from tfbridge.runtime.loading import Loaded, Loading
from tfbridge.runtime.memory import Memory, SharedMemory
from tfbridge.runtime.ordering import build_steps
from tfbridge.runtime.parcel import Parcel
from tfbridge.runtime.placement import Rank, thread_count
from tfbridge.runtime.plan import Plan
from tfbridge.runtime.pool import OrderedPool

_log = logging.getLogger("tfbridge")


def length(plan: Plan, rank: Rank) -> int:
    """How many items one rank receives in a pass."""
    if plan.endless:
        raise TypeError("this dataset repeats for ever, so it has no length")
    reader = Reader(*rank)
    threads = thread_count(plan, reader)
    with closing(OpenCatalog(plan.source, reader, threads, plan.skip_errors)) as catalog:
        return min(build_steps(plan, catalog, reader).length(), sys.maxsize)


def _shut_down(catalog: OpenCatalog, pool: OrderedPool[Refs, Loaded]) -> None:
    catalog.cancelled.set()
    pool.close()


class Pass:
    """An iterator that starts its threads when first read, and stops them when dropped.

    `begin` gives the reader and the epoch. It is called at the first read, where a failure is
    reported as an error and does not kill a worker.
    """

    def __init__(
        self, plan: Plan, begin: Callable[[], tuple[Reader, int]], memory: Memory | None = None
    ) -> None:
        self._plan, self._begin, self._memory = plan, begin, memory
        self._in_worker = get_worker_info() is not None
        self._pool: OrderedPool[Refs, Loaded] | None = None
        self._closed = False
        self._ready: deque[Any] = deque()
        self._error: BaseException | None = None
        self._skipped: set[tuple[str | None, int | None]] = set()
        self._previous: Any = None
        self._owed = 0

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        try:
            while not self._ready:
                self._receive()
        except BaseException:
            self.close()
            raise
        item = self._ready.popleft()
        return Parcel(item) if self._in_worker and type(item) is dict else item

    def close(self) -> None:
        """Stop the threads and close the files now, rather than when the iterator is dropped."""
        self._closed = True
        self._ready.clear()
        self._previous = self._error = self._memory = None
        if self._pool:
            self._shut_down()
            self._pool = None

    def _start(self) -> OrderedPool[Refs, Loaded]:
        plan = self._plan
        reader, epoch = self._begin()
        self._in_step = plan.even and reader.world_size > 1
        threads = thread_count(plan, reader)
        catalog = OpenCatalog(plan.source, reader, threads, plan.skip_errors)
        self._damage = catalog.damage
        memory = self._memory or (SharedMemory() if self._in_worker else Memory())
        loading = Loading(plan, catalog.source, memory)
        steps = build_steps(plan, catalog, reader)
        if isinstance(steps, Batches) and not plan.batched:
            tasks, work = own_examples(steps, epoch, lambda: loading.group_size), loading.examples
        else:
            tasks, work = own_batches(steps, epoch), loading.batch
        pool = OrderedPool(tasks, work, catalog.close, threads, plan.read_ahead or threads + 2)
        self._shut_down = weakref.finalize(self, _shut_down, catalog, pool)
        return pool

    def _receive(self) -> None:
        if self._closed:
            raise StopIteration
        if self._error:
            raise self._error
        self._pool = self._pool or self._start()
        loaded = self._pool.take()
        while self._damage:
            self._report(self._damage.popleft())
        if loaded is None:
            if self._owed:
                raise Error("every record of this reader was skipped, so ranks cannot stay in step")
            raise StopIteration
        self._error = loaded.error
        for error in loaded.skipped:
            self._report(error)
        if not self._in_step or not self._plan.skip_errors:
            self._ready.extend(item for item in loaded.items if item is not None)
            return
        for item in loaded.items:
            self._previous = self._previous if item is None else item
            self._owed += 1
            if self._previous is not None:
                self._ready.extend([self._previous] * self._owed)
                self._owed = 0

    def _report(self, error: Error) -> None:
        if (error.path, error.record) in self._skipped:
            return
        self._skipped.add((error.path, error.record))
        if len(self._skipped) > self._plan.max_errors:
            raise type(error)(
                f"more than max_errors={self._plan.max_errors} faults; the last: {error}"
            )
        _log.warning("skipped %s", error)
