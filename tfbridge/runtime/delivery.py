"""A reader's items, each with what a Loader must know of it."""

from __future__ import annotations

from collections.abc import Generator
from typing import Any, NamedTuple

from tfbridge.order.deal import Reader
from tfbridge.runtime.memory import Memory
from tfbridge.runtime.passes import Report, Running
from tfbridge.runtime.plan import Plan
from tfbridge.runtime.state import Position
from tfbridge.runtime.values import size_of


class Note(NamedTuple):
    """What travels with an item. A reader's last note has no mark, and may have its error."""

    worker: int
    report: Report
    mark: Any = None
    examples: int = 0
    size: int = 0
    error: BaseException | None = None


class Delivery(NamedTuple):
    value: Any
    note: Note


def deliveries(
    plan: Plan, reader: Reader, position: Position, memory: Memory | None = None
) -> Generator[Delivery, None, None]:
    marks = position.marks or [()] * reader.workers
    running = Running(
        plan, reader, position.epoch, marks[reader.worker * plan.is_alone(reader)], memory
    )
    try:
        for item in running:
            yield Delivery(
                item.value,
                Note(
                    reader.worker, running.report(), item.mark, item.examples, size_of(item.value)
                ),
            )
            del item
        yield Delivery(None, Note(reader.worker, running.report()))
    finally:
        running.close()
