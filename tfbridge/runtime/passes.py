"""One reader's pass over a plan, as an iterator."""

from __future__ import annotations

import sys
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from typing import Any, NamedTuple, Self

from torch.utils.data import get_worker_info

from tfbridge.errors import Error
from tfbridge.order.deal import Reader
from tfbridge.runtime.epochs import Epochs
from tfbridge.runtime.memory import Memory
from tfbridge.runtime.monitor import Monitor
from tfbridge.runtime.placement import Rank
from tfbridge.runtime.plan import Plan
from tfbridge.runtime.producers import Item
from tfbridge.runtime.reading import Opened, Reading
from tfbridge.runtime.segments import SharedMemory
from tfbridge.runtime.sending import prepare_worker
from tfbridge.runtime.state import Position, States


def length(plan: Plan, rank: Rank) -> int:
    """How many items one rank receives in a pass."""
    if plan.endless:
        raise TypeError("this dataset repeats for ever, so it has no length")
    if not plan.countable:
        raise TypeError("this dataset's length is not known until it has been read")
    monitor = Monitor(first=rank.rank == 0)
    with closing(Opened(plan, Reader(*rank), monitor, Memory())) as opened:
        try:
            return min(opened.steps().length(), sys.maxsize)
        finally:
            monitor.end_progress()


def needs_vote(plan: Plan, reader: Reader) -> bool:
    return plan.even and reader.world_size > 1 and plan.is_alone(reader)


def warn_of_uneven_ranks(reason: str) -> None:
    warnings.warn(
        "this dataset's counts are unknown, so ranks may take different numbers of steps and hang "
        f"DDP: {reason}. If ranks need not stay in step, use .shard(even=False)",
        stacklevel=3,
    )


class Report(NamedTuple):
    """One reader's counts so far, and how full its buffers are."""

    skipped: int = 0
    replaced: int = 0
    read_ahead_fill: float = 0.0
    shuffle_fill: float | None = None


def _shut_down(monitor: Monitor, reading: Reading) -> None:
    monitor.cancelled = True
    reading.pool.close()
    monitor.end_progress()


class Running(Iterator[Item]):
    """A reader's items. Its threads stop when it ends, fails, is closed or is dropped."""

    def __init__(
        self,
        plan: Plan,
        reader: Reader,
        epoch: int,
        mark: Any = (),
        memory: Memory | None = None,
        report_to: Callable[[Error], None] | None = None,
    ) -> None:
        self._monitor = Monitor(first=reader.index == 0, report_to=report_to)
        if get_worker_info():
            prepare_worker()
            memory = memory or SharedMemory()
        reading = Reading(plan, reader, epoch, mark, self._monitor, memory or Memory())
        self._items, self._fill = reading.items(), reading.pool.fill
        self._shut_down = weakref.finalize(self, _shut_down, self._monitor, reading)

    def __next__(self) -> Item:
        try:
            item = next(self._items)
        except BaseException:
            self.close()
            raise
        self._monitor.end_progress()
        return item

    def report(self) -> Report:
        monitor = self._monitor
        return Report(monitor.skipped, monitor.replaced, self._fill(), monitor.shuffle_fill)

    def close(self) -> None:
        self._shut_down()
        self._items, self._fill = iter(()), lambda: 0.0


class Pass:
    """What iterating a dataset gives. It speaks `StatefulDataLoader`'s protocol.

    Nothing starts before the first read, where a failure is an error and does not kill a worker.
    """

    def __init__(self, plan: Plan, find_reader: Callable[[], Reader], epochs: Epochs) -> None:
        self._plan, self._find_reader, self._epochs = plan, find_reader, epochs
        self._states = States(plan)
        self._in_worker = get_worker_info() is not None
        self._epoch: int | None = None
        self._mark: Any = ()
        self._running: Running | None = None
        self._closed = False

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        if self._closed:
            raise StopIteration
        if self._running is None:
            reader = self._find_reader()
            if needs_vote(self._plan, reader) and not reader.worker and not self._plan.endless:
                warn_of_uneven_ranks("tb.Loader has them agree on when to stop")
            self._running = Running(self._plan, reader, self._begin(), self._mark)
        for item in self._running:
            self._mark = item.mark
            if item.value is not None:
                return item.value
        raise StopIteration

    def close(self) -> None:
        """Stop the threads and close the files now, rather than when the iterator is dropped."""
        self._closed = True
        if self._running:
            self._running.close()

    def state_dict(self) -> dict[str, Any]:
        """The position after the last item that this iterator gave."""
        # A worker reads ahead at once, so its pass has as good as begun.
        unread = self._epoch is None and not self._in_worker
        epoch = self._epochs.peek() if unread else self._begin()
        return self._states.save(Position(epoch, [self._mark]), self._find_reader())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from a saved position. The dataset's next pass is the epoch after it."""
        position, reader = self._states.load(state), self._find_reader()
        elastic = reader.workers == state["sharing"]["workers"] == 1
        self._states.check_sharing(state, reader, elastic=elastic)
        self.close()
        self._epoch, (self._mark,) = position.epoch, position.marks or [()]
        self._running, self._closed = None, False
        self._epochs.resume_at(position.epoch + 1)

    def _begin(self) -> int:
        if self._epoch is None:
            self._epoch = self._epochs.begin()
        return self._epoch
