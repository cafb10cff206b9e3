"""One reader's pass over a plan, as an iterator."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Any, NamedTuple

from torch.utils.data import get_worker_info

from tfbridge.errors import Error
from tfbridge.order.deal import Reader
from tfbridge.runtime.cuts import Outcome
from tfbridge.runtime.memory import Memory
from tfbridge.runtime.monitor import Monitor
from tfbridge.runtime.placement import Rank
from tfbridge.runtime.plan import Plan
from tfbridge.runtime.producers import Item
from tfbridge.runtime.reading import Opened, Reading
from tfbridge.runtime.segments import SharedMemory
from tfbridge.runtime.sending import prepare_worker


def length(plan: Plan, rank: Rank) -> int:
    """How many items one rank receives in a pass."""
    if plan.endless:
        raise TypeError("this dataset repeats for ever, so it has no length")
    if not plan.countable:
        raise TypeError("this dataset's length is not known until it has been read")
    monitor = Monitor(plan, first=rank.rank == 0)
    with closing(Opened(plan, Reader(*rank), monitor, Memory())) as opened:
        try:
            return min(opened.steps().length(), sys.maxsize)
        finally:
            monitor.end_progress()


class Report(NamedTuple):
    """One reader's counts so far, and how full its buffers are."""

    skipped: int = 0
    replaced: int = 0
    read_ahead_fill: float = 0.0
    shuffle_fill: float | None = None
    takes: Outcome = Outcome()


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
        unfinished: int = 0,
    ) -> None:
        self._monitor = Monitor(plan, first=reader.index == 0, report_to=report_to)
        self.takes = self._monitor.takes
        self._unchecked = [*plan.sources] if reader.index == 0 else []
        if get_worker_info():
            prepare_worker()
            memory = memory or SharedMemory()
        reading = Reading(plan, reader, epoch, mark, self._monitor, memory or Memory(), unfinished)
        self._items, self._fill = reading.items(), reading.pool.fill
        self._shut_down = weakref.finalize(self, _shut_down, self._monitor, reading)

    def __next__(self) -> Item:
        try:
            item = next(self._items)
        except StopIteration:
            unchecked = self._unchecked
            self.close()
            for source in unchecked:
                source.after_pass()
            raise
        except BaseException:
            self.close()
            raise
        self._monitor.end_progress()
        return item

    def report(self) -> Report:
        monitor = self._monitor
        return Report(
            monitor.skipped,
            monitor.replaced,
            self._fill(),
            monitor.shuffle_fill,
            self.takes.outcome,
        )

    def close(self) -> None:
        self._shut_down()
        self._items, self._fill, self._unchecked = iter(()), lambda: 0.0, []
