"""The three things that make values for one reader: a generator, a flattened plan and a mix."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing, nullcontext
from typing import Any, NamedTuple

from tfbridge.errors import Error
from tfbridge.forks import Working
from tfbridge.order.deal import Reader
from tfbridge.order.random import epoch_pair
from tfbridge.order.refs import Refs
from tfbridge.runtime.copying import copied
from tfbridge.runtime.cuts import split_generators
from tfbridge.runtime.loading import Unfinished
from tfbridge.runtime.monitor import Monitor
from tfbridge.runtime.nesting import Enclosing
from tfbridge.runtime.plan import Flattened, Generated, Mix, Plan, Shard
from tfbridge.runtime.values import Value

_DRAWS = 256
_ENDED = object()
_WHOLE = "whole"  # starts a mark


class Item(NamedTuple):
    """One batch or example: None if its records were skipped. `mark` resumes just after it."""

    value: Any
    mark: Any
    refs: Refs
    row: int
    examples: int
    unfinished: Unfinished | None = None

    def key(self) -> tuple[int, int, int]:
        file, record, epoch = self.refs.table[self.row, :3].tolist()
        return epoch, file, record


# read(plan, reader, epoch, mark) gives a reader's items of an inner plan.
Read = Callable[[Plan, Reader, int, Any], Generator[Item, None, None]]


def produce(
    plan: Plan, reader: Reader, monitor: Monitor, read: Read, epoch: int, mark: Any
) -> Generator[Value, None, None]:
    if isinstance(plan.source, Generated):
        return _generated(plan.source, reader, monitor, epoch, mark)
    if isinstance(plan.source, Flattened):
        return _flattened(read(plan.inputs[0], reader, epoch, mark), mark)
    assert isinstance(plan.source, Mix)
    return _mixed(plan.source, plan, reader, read, epoch, mark)


class _WatchedShard(Shard):
    """Knows whether its index has been read, in any of a tuple's ways, and its epoch or seed."""

    was_read = varies = False

    @property
    def index(self) -> int:  # type: ignore[override]
        return int(self[0])

    @property
    def epoch(self) -> int:
        self.varies = True
        return int(self[2])

    @property
    def seed(self) -> int:
        self.varies = True
        return int(self[3])

    def __getitem__(self, place: Any) -> Any:
        self.was_read |= isinstance(place, slice) or place in (0, -len(self))
        return super().__getitem__(place)

    def __iter__(self) -> Iterator[int]:
        self.was_read = True
        return super().__iter__()

    def __repr__(self) -> str:
        return repr(Shard(*super().__iter__()))


def _generated(
    source: Generated, reader: Reader, monitor: Monitor, epoch: int, mark: Any
) -> Generator[Value, None, None]:
    """A generator can only be resumed by running it again."""
    (start,) = mark or (0,)
    if start and not source.sharded:
        raise Error(
            "a queue cannot be resumed, as it would have to drop elements to find its place; do "
            "not load this state, or use tb.from_generator"
        )
    shard = _WatchedShard(reader.index, reader.count, epoch, epoch_pair(0, epoch)[0])
    is_split = any(one is source for one in split_generators(monitor.takes.plan))
    enclosing, working = Enclosing(epoch), Working() if source.sharded else nullcontext()
    with enclosing, working:
        values: Iterator[Any] = iter(source.function(shard))
    try:
        number = 0
        while True:
            with enclosing, working:
                value = next(values, _ENDED)
            if value is _ENDED and number < start:
                raise Error(
                    f"the generator ended after {number} examples, and had given {start} when this "
                    "state was saved. It must repeat itself; to start afresh, use set_epoch"
                )
            if value is _ENDED:
                return
            monitor.check_cancelled()
            if value is None:
                raise TypeError("the generator yielded None, not an example")
            if value is Generated.WAITING:
                continue
            if reader.count > 1 and source.sharded and not shard.was_read:
                raise Error(
                    "the generator yielded without reading shard.index, so each of the "
                    f"{reader.count} readers would give the same examples. Yield only this "
                    "reader's part, as in itertools.islice(examples, shard.index, None, "
                    "shard.count)"
                )
            if is_split and (shard.varies or enclosing.passes):
                raise Error(
                    "take and skip cannot split a generator whose order changes with the epoch, as "
                    "a training and a validation set would share examples; split inside it"
                )
            if number >= start:
                own = copied(value) if source.copied else value
                yield Value(own, (epoch, reader.index, number), (number,))
            number += 1
    finally:
        if close := getattr(values, "close", None):
            close()


def _flattened(items: Generator[Item, None, None], mark: Any) -> Generator[Value, None, None]:
    with closing(items):
        for item in items:
            epoch, file, record = item.key()
            for place, value in enumerate(item.value or ()):
                # Each child gets random draws of its own, as if from an epoch of its own.
                own_epoch = (epoch * 0x9E3779B97F4A7C15 + (place + 1 << 40)) % 2**63
                yield Value(value, (own_epoch, file, record), None if place else mark)
            mark = item.mark


def _share_or_whole(
    plan: Plan, reader: Reader, read: Read, epoch: int, mark: Any
) -> Generator[Item, None, None]:
    """An endless input ends only for a reader whose share is empty. That one reads all of it,
    so that it does not train on other proportions."""
    is_whole = bool(mark) and mark[0] == _WHOLE
    if not is_whole:
        yield from read(plan, reader, epoch, mark)
    if is_whole or (plan.endless and reader.count > 1):
        own_epoch = epoch * reader.count + reader.index
        with closing(read(plan, Reader(), own_epoch, mark[1] if is_whole else ())) as items:
            for item in items:
                yield item._replace(mark=(_WHOLE, item.mark))


def _mixed(
    source: Mix, mix: Plan, reader: Reader, read: Read, epoch: int, mark: Any
) -> Generator[Value, None, None]:
    """The mark is (draws made, retired inputs, each input's mark)."""
    inputs, first_files = mix.inputs, mix.first_files(reader.count)
    drawn, retired, marks = mark or (0, (), [()] * len(inputs))
    retired, marks = tuple(retired), list(marks)
    stream = (epoch * reader.count + reader.index) % 2**64
    with ExitStack() as stack:
        items = [
            stack.enter_context(closing(_share_or_whole(plan, reader, read, epoch, own)))
            for plan, own in zip(inputs, marks, strict=True)
        ]
        while len(retired) < len(inputs):
            for place in source.sampler.choices(stream, drawn, _DRAWS, retired).tolist():
                before, drawn = (drawn, retired, tuple(marks)), drawn + 1
                item = next(items[place], None)
                if item is None and source.sampler.stop_at_first:
                    return
                if item is None:
                    retired += (place,)
                    break
                marks[place] = item.mark
                if item.value is not None:
                    own_epoch, file, record = item.key()
                    yield Value(item.value, (own_epoch, first_files[place] + file, record), before)
