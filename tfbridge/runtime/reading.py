"""Draws one reader's rows from a tree, and has the pool load them ahead."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from tfbridge.columns.memory import Memory
from tfbridge.errors import Error
from tfbridge.forks import Working
from tfbridge.order.refs import Block, Refs, concatenate
from tfbridge.order.shares import ENDLESS, Reader
from tfbridge.runtime.context import Context, Equipment
from tfbridge.runtime.cursor import Cursor
from tfbridge.runtime.monitor import CancelledError
from tfbridge.runtime.nesting import Enclosing
from tfbridge.runtime.node import Counts, CursorAfter, Node
from tfbridge.runtime.plan import Sharing
from tfbridge.runtime.pool import Ahead, AheadOnThread, Job, Jobs
from tfbridge.runtime.steps import Steps
from tfbridge.runtime.task import Task
from tfbridge.runtime.turns import Line, Turn

Value = TypeVar("Value")

_HUGE_RECORD_BYTES = 128 << 20  # such records are loaded one ahead
# A task takes rows or batches up to the first of these limits.
_TASK_SECONDS = 0.08
_TASK_BYTES, _EXAMPLES_BYTES = 36 << 20, 4 << 20
_MOST_EXAMPLES, _MOST_ROWS, _MOST_BATCHES = 512, 32768, 128
# A batch that is a view keeps all of its task alive, so it counts for this much at least.
LEAST_VIEW_BYTES = _TASK_BYTES // 32
_MOST_UNWEIGHED, _ROWS_WEIGHED = 4, 16


class Pace:
    """How many rows or batches the next task takes. It follows what the last ones cost."""

    def __init__(self, most: int = 1, most_bytes: int = 0) -> None:
        self._most, self.most_bytes, self.size = most, most_bytes, 1

    @staticmethod
    def of_rows(*, as_examples: bool) -> Pace:
        """Examples cost so much each that larger tasks would gain nothing."""
        return (
            Pace(_MOST_EXAMPLES, _EXAMPLES_BYTES) if as_examples else Pace(_MOST_ROWS, _TASK_BYTES)
        )

    @staticmethod
    def of_batches() -> Pace:
        return Pace(_MOST_BATCHES, _TASK_BYTES)

    def note(self, count: int, seconds: float, size: int) -> None:
        fitting = count * min(_TASK_SECONDS / max(seconds, 1e-6), self.most_bytes / max(size, 1))
        # Few sizes, and seldom another, so that tasks can use each other's memory again.
        if fitting >= 2 * self.size:
            self.size = min(2 * self.size, self._most)
        while self.size > max(1.5 * fitting, 1):
            self.size //= 2

    def parts(self, bytes_read: Callable[[Refs], int], drawn: Drawn) -> Iterator[Drawn]:
        """`note` comes too late where large records follow small ones, so a sample is weighed."""

        def is_heavy(refs: Refs) -> bool:
            step = len(refs) // _ROWS_WEIGHED + 1
            sample = refs.gather(np.arange(len(refs) - 1, -1, -step))
            return step * bytes_read(sample) > 2 * self.most_bytes

        waiting = [drawn]
        del drawn
        while waiting:
            if (count := waiting[-1].count) > _MOST_UNWEIGHED and is_heavy(waiting[-1].refs):
                waiting[-1:] = waiting[-1].part(count // 2, count), waiting[-1].part(0, count // 2)
            else:
                yield waiting.pop()


class Drawn(NamedTuple):
    """References to load together. They make single examples, or the batches between `edges`."""

    refs: Refs
    cursor_after: Callable[[int], Cursor | None]  # a number of these items
    edges: list[int] | None = None
    is_last: bool = False

    @property
    def count(self) -> int:  # type: ignore[override]
        return len(self.refs) if self.edges is None else len(self.edges) - 1

    def part(self, start: int, stop: int) -> Drawn:
        """Those of its items."""
        after = partial(_later, self.cursor_after, start)
        if self.edges is None:
            return Drawn(self.refs.slice(start, stop), after)
        edges = self.edges[start : stop + 1]
        return Drawn(self.refs.slice(edges[0], edges[-1]), after, [at - edges[0] for at in edges])


# Loads what was drawn. It gives a value, whether that holds any row, and about how many bytes.
Work = Callable[[Drawn, Task], tuple[Value, bool, int]]


class Stream(Generic[Value]):
    """A tree opened for one reader, from a cursor on. It must be closed.

    A stage that loads its input, as `filter` does, has a stream of its own on the same pool.
    """

    def __init__(
        self,
        root: Node,
        reader: Reader,
        cursor: Cursor | None,
        outer: Context | Equipment,
        *,
        even: bool = False,
        fixed_for: str | None = None,
    ) -> None:
        self._counts, origin = cursor or Cursor(())
        sharing, resources = Sharing.of(root.traits, reader), ExitStack()
        if isinstance(outer, Equipment) and outer.lanes:
            sharing = Sharing.RUNS
        context = Context(
            outer if isinstance(outer, Equipment) else outer.equipment, reader, sharing, resources
        )
        if isinstance(outer, Context):
            context = replace(
                context, first_stream=outer.first_stream, twin=outer.twin, fixed_for=outer.fixed_for
            )
        self.context = replace(
            context, even=even, origin=origin, fixed_for=fixed_for or context.fixed_for
        )
        self.equipment = context.equipment
        self._jobs, self._line = Jobs(self.equipment.pool), Line(context.monitor.calls)
        self._barren = 0
        self._resources = resources
        try:
            self.root = root.opened(self.context)
        except BaseException:
            resources.close()
            raise

    def count(self, epoch: int) -> int:
        """This rank's items."""
        return (self.root if self.root.traits.batch else Steps(self.root, self.context)).count(
            epoch
        )

    def rows(self, epoch: int, pace: Pace) -> Iterator[Drawn]:
        """For a tree with no `batch`."""
        root = self.root
        steps = Steps(root, self.context)
        for refs, counts in steps.rows(epoch, self._counts, lambda: pace.size, pace.most_bytes):
            yield Drawn(refs, partial(_cursor, counts, root.origin.origin_after([refs])))
            del refs

    def batches(self, epoch: int, pace: Pace) -> Iterator[Drawn]:
        *counts, done = self._counts or (0,)
        steps = self.root.steps(epoch, 0, tuple(counts), ENDLESS)
        blocks: list[Block] = []
        origin_after = self.root.origin.origin_after
        cursors: list[Cursor | None] = [None]
        edges, deadline = [0], 0.0
        try:
            for step, (own, reached) in enumerate(steps, done + 1):
                if not own:
                    continue
                blocks += own
                edges.append(edges[-1] + (size := sum(map(len, own))))
                cursors.append(Cursor((*reached, step), origin_after(own)(size)))
                del own
                if len(edges) == 2:
                    deadline = time.monotonic() + _TASK_SECONDS
                if len(edges) > pace.size or time.monotonic() > deadline:
                    drawn, blocks = [Drawn(concatenate(blocks), cursors.__getitem__, edges)], []
                    cursors, edges = [None], [0]
                    yield drawn.pop()
        except Exception:
            if blocks:  # what came before the error
                yield Drawn(concatenate(blocks), cursors.__getitem__, edges)
            raise
        if blocks:
            yield Drawn(concatenate(blocks), cursors.__getitem__, edges)

    def ahead(
        self,
        drawn: Iterator[Drawn],
        work: Work[Value],
        pace: Pace,
        *,
        memory: Memory | None = None,
        depth: int | None = None,
        after_closing: Callable[[], None] | None = None,
    ) -> Ahead[tuple[Value, Task, bool]]:
        """Start loading. Closing the result closes this stream, and `checked` opens its results."""
        if self.equipment.is_read_ahead_given:
            pace.most_bytes = min(pace.most_bytes, _EXAMPLES_BYTES)

        def submit(one: Drawn) -> Job[tuple[Value, Task, bool]]:
            job = self._jobs.submit(partial(self.run, work, one, self._line.join(), pace, memory))
            if one.refs.carried and not self.equipment.is_read_ahead_given:
                job.is_heavy = bool(one.refs.size.max() >= _HUGE_RECORD_BYTES)
            return job

        def close() -> None:
            with ExitStack() as stack:
                stack.callback(after_closing or tuple)
                stack.callback(self.close)
                stack.callback(getattr(drawn, "close", tuple))

        needs_thread = after_closing is not None or self.root.traits.may_wait
        kind = AheadOnThread if needs_thread else Ahead
        parts = chain.from_iterable(map(partial(pace.parts, self.root.bytes_read), drawn))
        return kind(map(submit, parts), depth or self.equipment.read_ahead, close)

    def run(
        self,
        work: Work[Value],
        drawn: Drawn,
        turn: Turn | None = None,
        pace: Pace | None = None,
        memory: Memory | None = None,
    ) -> tuple[Value, Task, bool]:
        scratch, turn = self.equipment.scratch, turn or self._line.join()
        task = Task(memory or scratch, scratch, turn, [], [], singly=drawn.edges is None)
        meter = self.context.monitor.meter
        began = meter.begin()
        with turn, Working(), Enclosing():
            if self._jobs.is_closed:
                raise CancelledError
            value, has_rows, size = work(drawn, task)
        if pace:
            pace.note(drawn.count, time.perf_counter() - began - turn.waited, size)
        meter.end(began, turn.waited, turn.in_order, turn.concurrent, turn.on_examples)
        return value, task, has_rows

    def checked(self, result: tuple[Value, Task, bool]) -> Value:
        """A result, once what it skipped has been counted."""
        value, task, has_rows = result
        for error, limit in task.skipped:
            self.context.monitor.skip(error, limit)
            # The same few faults could come round for ever without reaching the limit.
            self._barren += 1
            is_hopeless = self._barren > 10 * limit + len(task.skipped)
            if is_hopeless and not has_rows and self.root.traits.endless:
                raise _all_skipped(error)
        self._barren *= not has_rows
        return value

    def close(self) -> None:
        self._jobs.close()
        self._resources.close()


def _all_skipped(last: Error) -> Error:
    return last._as_last_of("every record is being skipped")


def _later(cursor_after: Callable[[int], Cursor | None], earlier: int, items: int) -> Cursor | None:
    return cursor_after(earlier + items)


def _cursor(counts: Callable[[int], Counts], origin: CursorAfter, rows: int) -> Cursor | None:
    reached = counts(rows)
    return Cursor(reached, origin(rows)) if reached else None
