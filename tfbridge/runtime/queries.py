"""Work on a plan outside any pass: counting it, scanning it, finishing a batch."""

from __future__ import annotations

import sys
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import Any, NamedTuple, TypeVar

from tfbridge.order.refs import Refs
from tfbridge.order.shares import ENDLESS, Reader
from tfbridge.runtime.context import Equipment
from tfbridge.runtime.cursor import Cursor
from tfbridge.runtime.monitor import Faults, Monitor
from tfbridge.runtime.node import Node
from tfbridge.runtime.placement import Rank, process_rank, this_reader, thread_count
from tfbridge.runtime.plan import Plan
from tfbridge.runtime.reading import Drawn, Pace, Stream
from tfbridge.runtime.task import Task, Unfinished

Value = TypeVar("Value")


@contextmanager
def opened(
    plan: Plan,
    reader: Reader,
    cursor: Cursor | None = None,
    fixed_for: str | None = None,
    faults: Faults | None = None,
) -> Iterator[Stream[Any]]:
    """For work outside a pass."""
    monitor = Monitor(plan.root, first=reader.index == 0 and not fixed_for, faults=faults)
    with ExitStack() as stack:
        stack.callback(monitor.end_progress)
        equipment = stack.enter_context(closing(Equipment(plan, reader, monitor)))
        stream: Stream[Any] = Stream(
            plan.root, reader, cursor, equipment, even=plan.even, fixed_for=fixed_for
        )
        stack.callback(stream.close)
        stack.callback(setattr, monitor, "cancelled", True)
        yield stream


def count_of(node: Node) -> int:
    """The rows of a counted node with no `batch`."""
    with opened(Plan(node), Reader()) as stream:
        return stream.root.count(0)


def scanned(
    node: Node,
    work: Callable[[Node, Refs, Task], tuple[Value, int]],
    title: str | None = None,
    *,
    reader: Reader = Reader(),  # noqa: B008
    cursor: Cursor | None = None,
    asker: str | None = None,
    faults: Faults | None = None,
) -> Generator[tuple[Value, Cursor | None], None, None]:
    """What `work` makes of each group of a reader's rows in epoch 0, on all cores, with the cursor
    after it. `work` also gives about how many bytes that took."""

    def run(drawn: Drawn, task: Task) -> tuple[Any, bool, int]:
        value, size = work(stream.root, drawn.refs, task)
        return (value, drawn.cursor_after(drawn.count), drawn.count), True, size

    plan = Plan(node, even=False, threads=thread_count(Plan(node), this_reader(process_rank())))
    pace, done = Pace.of_rows(as_examples=node.traits.calls), 0
    with opened(plan, reader, cursor, asker, faults) as stream:
        monitor, total = (
            stream.context.monitor,
            stream.count(0) if title and node.traits.seeks else 0,
        )
        with closing(stream.ahead(stream.rows(0, pace), run, pace)) as results:
            try:
                for value, reached, rows in map(stream.checked, results):
                    monitor.progress(title or "", (done := done + rows) / total if total else 1)
                    yield value, reached
            finally:
                monitor.cancelled = True
    for source in plan.sources if reader.index == 0 else ():
        source.after_pass()


def examples(plan: Plan, rank: Rank, epoch: int) -> int:
    """How many all ranks receive in a pass."""
    _check_counted(plan, "count")
    with opened(plan, Reader(*rank)) as stream:
        root = stream.root
        return root.examples_in(epoch, ENDLESS**2) if plan.traits.batch else root.count(epoch)


def _check_counted(plan: Plan, what: str) -> None:
    if plan.traits.endless:
        raise TypeError(f"this dataset repeats for ever, so it has no {what}")
    if not plan.traits.counted:
        raise TypeError(f"this dataset's {what} is not known until it has been read; see explain()")


class Length(NamedTuple):
    """How many items one rank receives in a pass: in any, or only in that of `epoch`."""

    items: int
    epoch: int | None

    def at(self, epoch: int) -> int | None:
        return self.items if self.epoch in (None, epoch) else None


def length(plan: Plan, rank: Rank, epoch: int) -> Length:
    _check_counted(plan, "length")
    with opened(plan, Reader(*rank)) as stream:
        return Length(min(stream.count(epoch), sys.maxsize), epoch if plan.length_varies else None)


def finished(plan: Plan, reader: Reader, rows: Unfinished) -> Any:
    """Make a batch of examples that were put together outside any pass."""

    def work(drawn: Drawn, task: Task) -> tuple[Any, bool, int]:
        return task._replace(regrouped=rows).batch(stream.root, drawn.refs)[1], True, 0

    with opened(plan, reader) as stream:
        drawn = Drawn(Refs(rows.table), lambda _: None, [0, len(rows.table)])
        batch, task, _ = stream.run(work, drawn)
    if batch is None:
        raise task.skipped[-1][0]._as_last_of("every record of a last step was skipped")
    return batch
