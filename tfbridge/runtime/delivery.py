"""A reader's items, each with what a Loader must know of it."""

from __future__ import annotations

from collections.abc import Generator
from typing import Any, NamedTuple

from tfbridge.order.deal import Reader
from tfbridge.runtime.loading import Unfinished
from tfbridge.runtime.memory import Memory
from tfbridge.runtime.passes import Report, Running
from tfbridge.runtime.plan import Plan
from tfbridge.runtime.state import Position
from tfbridge.runtime.values import size_of


class Note(NamedTuple):
    """What travels with an item. A reader's last note has no mark, and may have its error."""

    worker: int
    report: Report | None  # None for a batch that another rank loaded
    mark: Any = None
    examples: int = 0
    size: int = 0
    error: BaseException | None = None
    # For each of a reader's last batches, if ranks may have to regroup their rows.
    unfinished: Unfinished | None = None
    in_tail: bool = False  # see `Position`


class Delivery(NamedTuple):
    value: Any
    note: Note


def can_regroup(plan: Plan) -> bool:
    """Whether ranks can make their last steps smaller."""
    return plan.batch is not None and plan.batch.size > 1 and not plan.batch.drop_last


def _unfinished(plan: Plan, reader: Reader) -> int:
    """Enough batches, the last of them short, to make one more batch for every other rank."""
    if not (plan.batch and plan.needs_vote(reader) and can_regroup(plan)):
        return 0
    return -(-(reader.world_size - 1) // (plan.batch.size - 1)) + 1


def deliveries(
    plan: Plan, reader: Reader, position: Position, memory: Memory | None = None
) -> Generator[Delivery, None, None]:
    marks = position.marks or [()] * reader.workers
    mark = marks[reader.worker * plan.is_alone(reader)]
    running = Running(plan, reader, position.epoch, mark, memory, None, _unfinished(plan, reader))
    try:
        for item in running:
            yield Delivery(
                item.value,
                Note(
                    reader.worker,
                    running.report(),
                    item.mark,
                    item.examples,
                    size_of(item.value),
                    None,
                    item.unfinished,
                ),
            )
            del item
        yield Delivery(None, Note(reader.worker, running.report()))
    finally:
        running.close()
