"""One reader's work on one plan: its order, its threads and its items."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np

from tfbridge.errors import Error
from tfbridge.forks import Working
from tfbridge.order.deal import Reader
from tfbridge.order.mix import Mixed
from tfbridge.order.records import Order
from tfbridge.order.refs import Refs
from tfbridge.order.steps import Batches, Steps, own_batches
from tfbridge.runtime.catalog import OpenCatalog
from tfbridge.runtime.loading import Loaded, Loading
from tfbridge.runtime.memory import Memory
from tfbridge.runtime.monitor import Monitor
from tfbridge.runtime.nesting import Enclosing
from tfbridge.runtime.ordering import build_steps, order_of_files, order_over
from tfbridge.runtime.placement import thread_count
from tfbridge.runtime.plan import Map, Mix, Plan
from tfbridge.runtime.pool import OrderedPool
from tfbridge.runtime.producers import Item, produce
from tfbridge.runtime.source import Source
from tfbridge.runtime.turns import Line, Turn
from tfbridge.runtime.values import Values

Task = tuple[Refs, list[Any]]

_HUGE_RECORD_BYTES = 128 << 20  # such records are loaded one ahead


class Opened:
    """A plan's order and loading, with the files that they hold open."""

    def __init__(
        self, plan: Plan, reader: Reader, monitor: Monitor, memory: Memory, checkpoint: Any = ()
    ) -> None:
        self._plan, self._reader, self._monitor = plan, reader, monitor
        self._resources = ExitStack()
        self.threads = thread_count(plan, reader)
        self.values: Values | None = None
        self._rehearse: Any = lambda skipped: None
        self._learnt: Callable[[], Any] = tuple
        self.order: Order
        if isinstance(plan.source, Source):
            catalog = OpenCatalog(plan.source, plan, reader, self.threads, monitor)
            self._resources.callback(catalog.close)
            self._rehearse, self._learnt = catalog.rehearse, lambda: catalog.learnt
            catalog.recall(checkpoint)
            self.order = order_of_files(plan, catalog, reader, monitor)
            self.loading = Loading(plan, catalog.source, memory, monitor, reader.count)
            return
        origin: Order
        fetch: Callable[[Refs, Turn], Loaded]
        if isinstance(plan.source, Mix) and plan.seekable:
            inputs = [Opened(inner, reader, monitor, Memory()) for inner in plan.inputs]
            for opened in inputs:
                self._resources.callback(opened.close)
            first_files = plan.first_files(reader.count)
            origin = Mixed([opened.order for opened in inputs], first_files, plan.source.sampler)
            fetch = partial(_from_inputs, [opened.loading for opened in inputs], first_files)
        else:
            read = partial(items, monitor)
            origin = self.values = Values(
                partial(produce, plan, reader, monitor, read), checkpoint, plan.may_wait
            )
            self._resources.callback(self.values.close)
            fetch = _held
        self.order = order_over(plan, origin, reader, monitor)
        self.loading = Loading(plan, fetch, memory, monitor, reader.count)

    def steps(self) -> Steps:
        return build_steps(self._plan, self.order, self._reader, self._monitor, self._rehearse)

    def tasks(self, epoch: int, mark: Any) -> Iterator[Task]:
        """References to load together, with a mark for each item that they make."""
        steps, loading, values = self.steps(), self.loading, self.values
        if isinstance(steps, Batches) and not self._plan.batch:
            tasks = steps.examples(epoch, mark, lambda: loading.group_size)
        else:
            tasks = own_batches(steps, epoch, mark)
        for refs, marks in tasks:
            if values is None or refs.held is None:
                yield refs, [(mark, self._learnt()) for mark in marks]
            else:
                dealt = zip(marks, refs.held.reshape(len(marks), -1), strict=True)
                yield refs, [(mark, values.checkpoint_after(held)) for mark, held in dealt]

    def close(self) -> None:
        self._resources.close()


def _held(refs: Refs, turn: Turn) -> Loaded:
    assert refs.held is not None
    return Loaded([held.value for held in refs.held])


def _from_inputs(inputs: list[Loading], first_files: list[int], refs: Refs, turn: Turn) -> Loaded:
    mixed = Loaded([None] * len(refs))
    owners = np.searchsorted(first_files, refs.file, side="right") - 1
    for owner in np.unique(owners).tolist():
        rows = np.flatnonzero(owners == owner)
        own = refs.gather(rows)
        own.file[:] -= first_files[owner]
        loaded = inputs[owner].examples(own, turn)
        if loaded.error is not None:
            raise loaded.error
        mixed.skipped += loaded.skipped
        mixed.size += loaded.size
        for row, example in zip(rows.tolist(), loaded.items, strict=True):
            mixed.items[row] = example
    return mixed


def _load(loading: Loading, batched: bool, refs: Refs, last: bool, turn: Turn) -> Loaded:
    with turn, Working(), Enclosing():
        return loading.batch(refs, turn, last) if batched else loading.examples(refs, turn)


def finished(plan: Plan, batch: Any, refs: Refs, readers: int) -> Any:
    """Run the stages that follow `batch` on a batch that was put together outside any pass."""
    monitor = Monitor(plan, first=False)
    source = plan.source if isinstance(plan.source, Source) else _held
    loaded = Loaded([])
    turn = Line(monitor.calls).join()
    with turn, Working(), Enclosing():
        loading = Loading(plan, source, Memory(), monitor, readers)
        _, batch = loading.finished(batch, refs, turn, loaded)
    if batch is None:
        raise loaded.skipped[-1][0]._as_last_of("every record of a last step was skipped")
    return batch


def _has_huge_record(refs: Refs) -> bool:
    return refs.held is not None and bool(refs.size.max(initial=0) >= _HUGE_RECORD_BYTES)


def _most_calls(plan: Plan) -> int:
    """How many calls of one function the plan's own pool may make at once."""
    stages = plan.all_stages if plan.seekable else plan.stages
    return max((stage.threads for stage in stages if isinstance(stage, Map)), default=1)


def _flagging_last(tasks: Iterator[Task], count: int) -> Iterator[tuple[Task, bool]]:
    """Each task, and whether it is among the last `count`."""
    ahead: deque[Task] = deque()
    try:
        for task in tasks:
            ahead.append(task)
            if len(ahead) > count:
                yield ahead.popleft(), False
    except Exception:
        yield from ((task, False) for task in ahead)  # what came before the error
        raise
    yield from ((task, True) for task in ahead)


class Reading:
    """Starts its threads at once. A mark is (the steps' mark, what its origin must remember).

    Its last `unfinished` batches also come as they were before the stages that follow `batch`.
    """

    def __init__(
        self,
        plan: Plan,
        reader: Reader,
        epoch: int,
        mark: Any,
        monitor: Monitor,
        memory: Memory,
        unfinished: int = 0,
    ) -> None:
        steps_mark, checkpoint = mark or ((), ())
        opened = Opened(plan, reader, monitor, memory, checkpoint)
        self._monitor, self._batched = monitor, plan.batch is not None
        self._load = load = partial(_load, opened.loading, self._batched)
        line = self._line = Line(monitor.calls)
        self._in_step = plan.even and reader.world_size > 1 and not plan.is_alone(reader)
        self._endless = plan.endless
        tasks = _flagging_last(opened.tasks(epoch, steps_mark), unfinished)
        # A function that may run concurrently often waits, so it can use more threads than cores.
        threads = plan.threads or max(opened.threads, _most_calls(plan))
        self.pool = OrderedPool(
            ((task, last, line.join()) for task, last in tasks),
            lambda drawn: (drawn[0], load(drawn[0][0], drawn[1], drawn[2])),
            opened.close,
            threads,
            plan.read_ahead or threads + 2,
            lambda drawn: not plan.read_ahead and _has_huge_record(drawn[0][0]),
        )

    def items(self) -> Iterator[Item]:
        return self._with_stand_ins(self._loaded()) if self._in_step else self._loaded()

    def _loaded(self) -> Iterator[Item]:
        barren = 0
        while result := self.pool.take():
            (refs, marks), loaded = result
            if refs.held is not None and not self._in_step:  # only a stand-in loads them again
                refs = Refs(refs.table)
            result = None
            for error, limit in loaded.skipped:
                self._monitor.skip(error, limit)
                # The same few faults could come round for ever without reaching the limit.
                barren += 1
                if self._endless and barren > 10 * limit + len(refs):
                    raise error._as_last_of("every record is being skipped")
            for row, value in enumerate(loaded.items):
                barren *= value is None
                yield Item(value, marks[row], refs, row, loaded.examples, loaded.unfinished)
            if loaded.error is not None:
                raise loaded.error
            value = loaded = None  # type: ignore[assignment]  # release it while waiting

    def _with_stand_ins(self, items: Iterator[Item]) -> Iterator[Item]:
        """Load the last sound item again in place of an empty one: the user may have changed it."""
        sound: Refs | None = None
        owed: list[Item] = []
        for item in items:
            if item.value is None:
                owed.append(item)
            else:
                sound = item.refs if self._batched else item.refs.slice(item.row, item.row + 1)
            while owed and sound is not None:
                self._monitor.replaced += 1
                again = self._load(sound, False, self._line.join())
                yield owed.pop(0)._replace(value=again.items[0])
            if item.value is not None:
                yield item
        if owed:
            raise Error("every record of this reader was skipped, so ranks cannot stay in step")


def items(
    monitor: Monitor, plan: Plan, reader: Reader, epoch: int, mark: Any
) -> Generator[Item, None, None]:
    """The items of a plan inside another."""
    reading = Reading(plan, reader, epoch, mark, monitor, Memory())
    try:
        for item in reading.items():
            monitor.check_cancelled()
            yield item
    finally:
        reading.pool.close(nested=True)
