"""One reader's pass over a plan, as an iterator."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, suppress
from functools import partial
from itertools import count, pairwise
from operator import sub
from typing import Any, NamedTuple

from tfbridge.columns.memory import Memory
from tfbridge.columns.moving import are_apart
from tfbridge.columns.tree import size_of
from tfbridge.errors import Error
from tfbridge.order.shares import Reader
from tfbridge.runtime.context import Equipment
from tfbridge.runtime.costs import Costs
from tfbridge.runtime.cursor import Cursor, Position
from tfbridge.runtime.monitor import Monitor
from tfbridge.runtime.node import Node
from tfbridge.runtime.plan import Plan
from tfbridge.runtime.pool import AheadOnThread
from tfbridge.runtime.reading import LEAST_VIEW_BYTES, Drawn, Pace, Stream
from tfbridge.runtime.takes import Outcome
from tfbridge.runtime.task import Task, Unfinished


class Report(NamedTuple):
    """One reader's counts so far, and how full its buffers are."""

    skipped: int = 0
    replaced: int = 0
    read_ahead_fill: float = 0.0
    shuffle_fill: float | None = None
    takes: Outcome = Outcome()
    costs: Costs = Costs()


class Item(NamedTuple):
    """One batch or example: None if its records were skipped.

    A Loader gets the later fields too. A reader's last item to it has no cursor, and may have its
    error.
    """

    value: Any
    cursor: Cursor | None = None
    examples: int = 0
    unfinished: Unfinished | None = None  # for its last batches, if ranks may regroup their rows
    worker: int = 0
    report: Report | None = None  # None for a batch that another rank loaded
    size: int = 0
    is_followed: bool = False  # by another at once
    in_tail: bool = False  # see `Position`
    error: BaseException | None = None
    given_out: Sequence[int] = ()  # in this step, of each rank's own batches

    def without_value(self) -> Item:
        return self._replace(value=None, unfinished=None)


class _Items(NamedTuple):
    items: list[Item]
    size: int = 0  # in bytes, roughly
    error: BaseException | None = None  # which comes after them
    drawn: Drawn | None = None  # kept only where a stand-in may load it again


def _examples(root: Node, drawn: Drawn, task: Task) -> _Items:
    loaded = root.load(drawn.refs, task)
    task.turn.release()
    loaded, examples = task.examples(root, loaded)
    values = [None] * (loaded.end if loaded.error else drawn.count)
    for place, example in zip(loaded.places.tolist(), examples, strict=True):
        values[place] = example
    items = [Item(value, drawn.cursor_after(row), 1) for row, value in enumerate(values, 1)]
    return _Items(items, task.size(loaded), loaded.error)


def _batches(root: Node, drawn: Drawn, task: Task) -> _Items:
    assert drawn.edges
    if drawn.count > 1 and root.traits.rowwise:
        with suppress(Exception):  # one at a time, it will come in its place
            return _batches_together(root, drawn, task)
        task.skipped.clear()
    items: list[Item] = []
    for number, (start, stop) in enumerate(pairwise(drawn.edges), 1):
        own = task._replace(unfinished=[]) if drawn.is_last else task
        try:
            loaded, batch = own.batch(root, drawn.refs.slice(start, stop))
        except Exception as error:
            return _Items(items, 0, error)
        unfinished = own.unfinished[0] if own.unfinished else None
        items.append(Item(batch, drawn.cursor_after(number), len(loaded), unfinished))
    return _Items(items, 0 if root.traits.calls else task.size(loaded) * len(items))


def _batches_together(root: Node, drawn: Drawn, task: Task) -> _Items:
    loaded, edges, batches = root.loader.load_batches(drawn.refs, drawn.edges or [], task)
    cursors, sizes = map(drawn.cursor_after, count(1)), map(sub, edges[1:], edges)
    least = 0 if are_apart(loaded.columns, len(batches)) else LEAST_VIEW_BYTES * len(batches)
    return _Items([*map(Item, batches, cursors, sizes)], max(task.size(loaded), least))


def _flagging_last(drawn: Iterator[Drawn], count: int) -> Iterator[Drawn]:
    """The last `count` batches come alone."""
    ahead: deque[Drawn] = deque()
    try:
        for one in drawn:
            ahead.append(one)
            del one
            while ahead and sum(later.count for later in ahead) - ahead[0].count >= count:
                yield ahead.popleft()
    except Exception:
        yield from ahead  # what came before the error
        raise
    batches = [one.part(number, number + 1) for one in ahead for number in range(one.count)]
    for place, one in enumerate(batches, -len(batches)):
        yield one._replace(is_last=place >= -count)


class ReaderPass(Iterator[Item]):
    """A reader's items. Its threads start at once, and stop when it ends, fails or is dropped.

    Its last `unfinished` batches also come as they were before the functions that follow `batch`.
    """

    def __init__(
        self,
        plan: Plan,
        reader: Reader,
        epoch: int,
        cursor: Cursor | None = None,
        memory: Memory | None = None,
        report_to: Callable[[Error], None] | None = None,
        unfinished: int = 0,
    ) -> None:
        self._monitor = monitor = Monitor(plan.root, first=reader.index == 0, report_to=report_to)
        self.takes = monitor.takes
        self._unchecked = plan.sources if reader.index == 0 else []
        equipment, traits = Equipment(plan, reader, monitor), plan.traits
        stream: Stream[_Items] = Stream(plan.root, reader, cursor, equipment, even=plan.even)
        in_step = plan.even and reader.world_size > 1 and not plan.is_independent(reader)
        load = _batches if traits.batch else _examples

        def work(drawn: Drawn, task: Task) -> tuple[_Items, bool, int]:
            items = load(stream.root, drawn, task)
            has_rows = any(item.value is not None for item in items.items)
            return items._replace(drawn=drawn) if in_step else items, has_rows, items.size

        if traits.batch:
            # Functions take turns batch by batch, and would keep a longer task's loads waiting.
            several = not (traits.calls or traits.may_wait or plan.read_ahead)
            pace = Pace.of_batches() if several else Pace()
            drawn = _flagging_last(stream.batches(epoch, pace), unfinished)
        else:
            drawn, memory = stream.rows(epoch, pace := Pace.of_rows(as_examples=True)), None
        ahead = stream.ahead(drawn, work, pace, memory=memory, after_closing=equipment.close)
        assert isinstance(ahead, AheadOnThread)
        latest: list[list[Item]] = [[]]

        def checked(result: tuple[_Items, Task, bool]) -> _Items:
            latest[0] = (items := stream.checked(result)).items
            return items

        results, self._latest = map(checked, ahead), latest
        again = partial(stream.run, work, memory=memory)
        self._items = _with_stand_ins(results, again, monitor) if in_step else _flattened(results)
        self._fill = ahead.fill
        self._shut_down = weakref.finalize(self, _shut_down, monitor, ahead)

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

    @property
    def has_ready(self) -> bool:
        """Whether the next item was loaded with the last."""
        return bool(self._latest[0])

    def report(self) -> Report:
        monitor, takes = self._monitor, self.takes.outcome
        fills = self._fill(), monitor.shuffle_fill
        return Report(monitor.skipped, monitor.replaced, *fills, takes, monitor.meter.total)

    def close(self) -> None:
        self._shut_down()
        self._items, self._fill, self._unchecked = iter(()), lambda: 0.0, []
        self._latest[0] = []


def _shut_down(monitor: Monitor, ahead: AheadOnThread[Any]) -> None:
    monitor.cancelled = True
    ahead.close(may_be_collecting=True)
    monitor.end_progress()


def _flattened(results: Iterator[_Items]) -> Iterator[Item]:
    for result in results:
        result.items.reverse()
        while result.items:
            yield result.items.pop()  # so that each is freed when its consumer has done with it
        if result.error is not None:
            raise result.error


def _with_stand_ins(
    results: Iterator[_Items], load: Callable[[Drawn], tuple[_Items, Task, bool]], monitor: Monitor
) -> Iterator[Item]:
    """Load the last sound item again in place of an empty one: the user may have changed it."""
    sound: tuple[Drawn, int] | None = None
    owed: list[Item] = []
    for result in results:
        assert result.drawn
        for number, item in enumerate(_flattened(iter([result]))):
            if item.value is None:
                owed.append(item)
            else:
                sound = result.drawn, number
            while owed and sound:
                monitor.replaced += 1
                again = load(sound[0].part(sound[1], sound[1] + 1))[0]
                if again.error is not None:
                    raise again.error
                yield owed.pop(0)._replace(value=again.items[0].value)
            if item.value is not None:
                yield item
            del item
    if owed:
        raise Error("every record of this reader was skipped, so ranks cannot stay in step")


def reported(
    plan: Plan, reader: Reader, position: Position, memory: Memory | None = None
) -> Generator[Item, None, None]:
    """A reader's items, each with what a Loader must know of it."""
    cursors = position.cursors or [None] * reader.workers
    cursor, batch, unfinished = (
        cursors[reader.worker * plan.is_independent(reader)],
        plan.traits.batch,
        0,
    )
    if batch and plan.needs_vote(reader) and plan.can_regroup:
        # Enough batches, the last of them short, to make one more batch for every other rank.
        fewest = 2 if batch.is_bucketed else batch.size
        unfinished = -(-(reader.world_size - 1) // (fewest - 1)) + 1
    with closing(ReaderPass(plan, reader, position.epoch, cursor, memory, None, unfinished)) as own:
        report, is_followed = None, False
        for item in own:
            report = report if is_followed else own.report()
            is_followed = own.has_ready
            about = reader.worker, report, size_of(item.value), is_followed
            yield Item(*item[:4], *about)
            del item
        yield Item(None, worker=reader.worker, report=own.report())
