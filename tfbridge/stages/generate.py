"""The node whose rows a user's generator yields."""

from __future__ import annotations

import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, nullcontext
from typing import Any, NamedTuple

import numpy as np

from tfbridge.columns.copying import copied
from tfbridge.columns.kinds import Objects
from tfbridge.columns.names import ROOT
from tfbridge.errors import Error
from tfbridge.forks import Working
from tfbridge.order.random import epoch_pair
from tfbridge.order.refs import Refs
from tfbridge.runtime.costs import Costs
from tfbridge.runtime.nesting import Enclosing
from tfbridge.runtime.node import Place, Traits
from tfbridge.runtime.task import Loaded
from tfbridge.stages.holding import Holding, Lot
from tfbridge.stages.map import checked_function

WAITING = object()
"""What a generator that waits may yield, so that its pass can be cancelled."""

_ENDED = object()
_LOT_SECONDS = 0.01


class Shard(NamedTuple):
    """Which part of its data a generator should give: part `index` of `count`.

    `seed` is the same for all readers and differs in each epoch.
    """

    index: int  # type: ignore[assignment]
    count: int  # type: ignore[assignment]
    epoch: int
    seed: int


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
        self.varies |= place in (2, 3, -1, -2)
        return super().__getitem__(place)

    def __iter__(self) -> Iterator[int]:
        self.was_read = True
        return super().__iter__()

    def __repr__(self) -> str:
        return repr(Shard(*super().__iter__()))


class Generate(Holding):
    """Its cursor is the number of examples so far, since it can only resume by running again.

    Args:
        copies: whether the function might write again to arrays that it has yielded.
        is_shared: False for a queue, which is one reader's own.
    """

    name = "from_generator"
    level = "examples"
    is_random = runs_users_code = True

    def __init__(
        self, function: Callable[[Shard], Any], *, copies: bool = False, is_shared: bool = True
    ) -> None:
        self._function, self._copies, self._is_shared = (
            checked_function(function),
            copies,
            is_shared,
        )
        super().__init__()

    def own_traits(self) -> Traits:
        return self.held_traits(Traits(may_wait=True))

    def field_names(self) -> None:
        return None

    def changer(self, field: str) -> str:
        return self.name

    def file_count(self, readers: int) -> int:
        return readers

    def locate(self, ref: Refs, readers: int, field: str | None = None) -> Place:
        return Place("a generator", int(ref.record[0]))

    def lots(self, epoch: int, cursor: Any) -> Generator[Lot, None, None]:
        (number,) = cursor or (0,)
        # It may be waiting for the consumer, so it is never asked for more than a batch needs.
        together = self.context.rows_at_once if self._is_shared else 1
        due, values, deadline = together, Objects(), 0.0
        try:
            with closing(self._values(epoch, number)) as made:
                for value in made:
                    values.append(value)
                    due = due - 1 or together
                    if len(values) == 1:
                        deadline = time.monotonic() + _LOT_SECONDS
                    if due == together or time.monotonic() > deadline:
                        ready, values = [self._lot(values, epoch, number)], Objects()
                        number += len(ready[0].refs)
                        yield ready.pop()
        except Exception:
            yield self._lot(values, epoch, number)  # what came before the error
            raise
        yield self._lot(values, epoch, number)

    def _lot(self, values: Objects, epoch: int, first: int) -> Lot:
        numbers = np.arange(first, first + len(values))
        refs = Refs.of(self.context.reader.index, numbers, epoch=epoch)
        return Lot(self.hold(Loaded(refs, {ROOT: values})), lambda row: (row, (first + row,)))

    def _values(self, epoch: int, start: int) -> Generator[Any, None, None]:
        reader, monitor = self.context.reader, self.context.monitor
        if start and not self._is_shared:
            raise Error(
                "a queue cannot be resumed, as it would have to drop elements to find its place; "
                "do not load this state, or use tb.from_generator"
            )
        shard = _WatchedShard(reader.index, reader.count, epoch, epoch_pair(0, epoch)[0])
        enclosing, working = Enclosing(epoch), Working() if self._is_shared else nullcontext()
        with enclosing, working:
            values: Iterator[Any] = iter(self._function(shard))
        try:
            number, unmetered = 0, 0.0
            while True:
                began = time.perf_counter()
                with enclosing, working:
                    value = next(values, _ENDED)
                if (unmetered := unmetered + time.perf_counter() - began) > _LOT_SECONDS:
                    monitor.meter.add(Costs(in_order=unmetered))
                    unmetered = 0.0
                if value is _ENDED:
                    break
                monitor.check_cancelled()
                if value is not WAITING:
                    self._check(value, shard, enclosing)
                    if number >= start:
                        yield copied(value) if self._copies else value
                    number += 1
        finally:
            getattr(values, "close", tuple)()
        if number < start:
            raise Error(
                f"the generator ended after {number} examples, and had given {start} when this "
                "state was saved. It must repeat itself; to start afresh, use set_epoch"
            )

    def _check(self, value: Any, shard: _WatchedShard, enclosing: Enclosing) -> None:
        if value is None:
            raise TypeError("the generator yielded None, not an example")
        if not shard.was_read and self._is_shared and (readers := self.context.reader.count) > 1:
            raise Error(
                f"the generator yielded without reading shard.index, so each of the {readers} "
                "readers would give the same examples. Yield only this reader's part, as in "
                "itertools.islice(examples, shard.index, None, shard.count)"
            )
        if self.context.fixed_for and (shard.varies or enclosing.passes):
            raise Error(
                "cache cannot store a generator that changes with the epoch; shuffle after it"
                if self.context.fixed_for == "cache"
                else "take and skip cannot split a generator whose order changes with the epoch, "
                "as a training and a validation set would share examples; split inside it, or give "
                "it one order and use cache() and split"
            )
