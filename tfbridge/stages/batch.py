"""`batch`, which turns an order of records into one of steps."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from tfbridge.errors import flag, whole_number
from tfbridge.order.refs import Refs
from tfbridge.runtime.context import Context
from tfbridge.runtime.node import Batching, Counts, Node, Step, Traits
from tfbridge.runtime.steps import Steps
from tfbridge.runtime.task import Loaded, Task

MAX_BATCH_SIZE = 100_000_000


class Batch(Node):
    name = "batch"

    def __init__(self, input: Node, size: int, drop_last: bool) -> None:
        size = whole_number("batch_size", size, 1, MAX_BATCH_SIZE)
        self._batching = Batching(size, flag("drop_last", drop_last))
        super().__init__(input)
        self.cuts = input.cuts

    def own_traits(self) -> Traits:
        return replace(self.input.traits, batch=self._batching)

    def describe(self) -> list[str]:
        return [f"batch(drop_last={self._batching.drop_last})"]

    def title(self) -> str:
        return f"batch({self._batching.size})"

    def opened(self, context: Context) -> Node:
        return super().opened(replace(context, rows_at_once=self._batching.size))

    def count(self, epoch: int) -> int:
        return self._steps.count(epoch)

    def steps(self, epoch: int, first: int, counts: Counts, needed: int) -> Iterator[Step]:
        return self._steps.steps(epoch, first, counts, needed)

    def counts_after(self, epoch: int, steps: int) -> tuple[int, Counts]:
        return self._steps.counts_after(epoch, steps)

    def examples_in(self, epoch: int, steps: int) -> int:
        return self._steps.examples_in(epoch, steps)

    def load(self, refs: Refs, task: Task) -> Loaded:
        """Columns are a batch as they stand."""
        return self.input.load(refs, task._replace(for_batch=True))

    @property
    def _steps(self) -> Steps:
        return Steps(self.input, self.context, self._batching)
