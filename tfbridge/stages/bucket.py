"""`bucket`, which turns an order of records into steps whose batches have similar lengths."""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import count, islice, pairwise
from typing import Any, NamedTuple

import numpy as np

from tfbridge.columns.kinds import Blaming, Columns, Grouped, resolved
from tfbridge.columns.sequences import column_named, lengths_of
from tfbridge.columns.sounds import Sounds
from tfbridge.errors import RowError, SchemaError, whole_number
from tfbridge.order.buckets import Limits, split_into
from tfbridge.order.random import record_words
from tfbridge.order.refs import Block, BlockReader, Integers, Refs, concatenate
from tfbridge.order.shares import ENDLESS, Reader, Schedule, lost_batches
from tfbridge.runtime.context import Context
from tfbridge.runtime.cursor import Cursor
from tfbridge.runtime.node import Batching, Counts, CursorAfter, Node, Step, Traits
from tfbridge.runtime.task import Loaded, Task
from tfbridge.stages.batch import MAX_BATCH_SIZE, Batch
from tfbridge.stages.holding import Holding, Lot, restart_at_parent
from tfbridge.stages.planning import Planning

_STREAM = 2**63 - 1  # apart from those of other random stages
_LENGTH = "length"  # which each reference carries


class _Place(NamedTuple):
    """The counts. `ranks` is 0, unless the first of two last steps of split batches is past."""

    stretch: int = 0
    batch: int = 0
    ranks: int = 0
    steps: int = 0


class _Batch(NamedTuple):
    refs: Refs  # of its whole stretch
    rows: range
    stretch: int
    number: int
    origin: Any  # its input's, before the stretch


class Bucket(Planning):
    name = "bucket"
    is_random = True
    _origin: Any = ()  # after the last step that it gave

    def __init__(
        self,
        input: Node,
        field: str,
        max_tokens: int | None,
        batch_size: int | None,
        multiple: int,
        buffer_size: int,
        seed: int,
    ) -> None:
        if max_tokens is None and batch_size is None:
            raise ValueError("bucket needs max_tokens, batch_size or both")
        multiple = whole_number("multiple", multiple, 1, MAX_BATCH_SIZE)
        if max_tokens is not None:
            max_tokens = whole_number("max_tokens", max_tokens, multiple, 2**40)
        if batch_size is not None:
            batch_size = whole_number("batch_size", batch_size, 1, MAX_BATCH_SIZE)
        self._limits = Limits(max_tokens, batch_size, multiple)
        self._stretch = whole_number("buffer_size", buffer_size, 1, MAX_BATCH_SIZE)
        self._seed = whole_number("seed", seed, None)
        super().__init__(input, [field])

    def own_traits(self) -> Traits:
        traits, limits = super().own_traits(), self._limits
        batch = Batching(limits.batch_size or limits.max_tokens or 1, False, is_bucketed=True)
        return replace(traits, batch=batch, reordered_by=traits.reordered_by or self.name)

    def describe(self) -> list[str]:
        given = {**vars(self._limits), "buffer_size": self._stretch, "seed": self._seed}
        return [f"bucket({self._fields[0]!r}, {', '.join(f'{k}={v}' for k, v in given.items())})"]

    def title(self) -> str:
        return f"bucket({self._fields[0]})"

    def as_stored(self) -> Node:
        return Batch(self.input.as_stored(), 1, False)

    def ties_world_size(self, cursor: Cursor) -> bool:
        return _Place(*cursor.counts[-1 - len(_Place._fields) : -1]).ranks > 0

    def opened(self, context: Context) -> Node:
        context = replace(context, rows_at_once=self._stretch)
        if self.traits.planned:
            return super().opened(context)
        node = copy.copy(self)
        node.context = context
        node.inputs = (_Measured(self.input, self._fields[0]).opened(context),)
        return node

    def count(self, epoch: int) -> int:
        def own_steps() -> int:
            return sum(len(batches) > reader.rank for batches, _, _ in self._steps(epoch, _Place()))

        reader = self._reader
        return self.remembered(epoch, own_steps, reader.rank, reader.world_size, self.context.even)

    def counts_after(self, epoch: int, steps: int) -> tuple[int, Counts]:
        return 0, ()

    def examples_in(self, epoch: int, steps: int) -> int:
        first = islice(self._steps(epoch, _Place()), steps if steps < 2**62 else None)
        return sum(len(batch.rows) for batches, _, _ in first for batch in batches)

    def steps(self, epoch: int, first: int, counts: Counts, needed: int) -> Iterator[Step]:
        reader = self._reader
        if self._must_not_lose_tail and needed >= ENDLESS:
            self.count(epoch)  # which would raise now, and not at the end
        for batches, place, origin in self._steps(epoch, _Place(*counts)):
            self._origin = origin
            if len(batches) <= reader.rank:
                return
            refs, rows, *_ = batches[reader.rank]
            is_own = (first + place.steps - 1) % reader.workers == reader.worker
            yield [refs.slice(rows.start, rows.stop)] if is_own else [], place
            del batches, refs

    def origin_after(self, blocks: Sequence[Block]) -> CursorAfter:
        origin = self._origin
        return lambda rows: origin

    def load(self, refs: Refs, task: Task) -> Loaded:
        carried = dict(refs.carried)
        are_refused = self._limits.are_too_long(carried.pop(_LENGTH))
        loaded = self.input.load(Refs(refs.table, carried), task._replace(for_batch=True))
        if not are_refused.any():
            return loaded
        return task.sound(self, loaded, partial(self._checked, refs.carried[_LENGTH]))

    def _checked(self, lengths: Integers, rows: Loaded) -> Columns:
        if not (are_refused := self._limits.are_too_long(lengths[rows.places])).any():
            return rows.columns
        length = int(lengths[rows.places[row := int(are_refused.argmax())]])
        padded = self._limits.padded(length)
        problem = (
            f"its length, {length:,}{f' padded to {padded:,}' * (padded > length)}, is over "
            f"bucket's max_tokens={self._limits.max_tokens}. Raise that, cut it in a map, or leave "
            "it out with select or filter"
        )
        raise RowError(SchemaError, row, problem, self._fields[0])

    @property
    def _reader(self) -> Reader:
        return Reader() if self.context.is_independent else self.context.reader

    @property
    def _must_not_lose_tail(self) -> bool:
        ends_alike = not (self.traits.shuffled or self.traits.endless)
        return ends_alike and self.context.even and self._reader.world_size > 1

    def _steps(self, epoch: int, start: _Place) -> Iterator[tuple[list[_Batch], _Place, Any]]:
        """Each step's batches for all ranks, and the counts and the origin after it."""
        ranks, steps = self._reader.world_size, count(start.steps + 1)
        is_even = self.context.even and ranks > 1
        upcoming, ahead = self._batches(epoch, start), deque[_Batch]()

        def step(batches: list[_Batch]) -> tuple[list[_Batch], _Place, Any]:
            last = batches[-1]
            return batches, _Place(last.stretch, last.number + 1, 0, next(steps)), last.origin

        while True:
            ahead.extend(islice(upcoming, ranks * (1 + is_even) - len(ahead)))
            if not ahead or (is_even and len(ahead) % ranks):
                break
            yield step([ahead.popleft() for _ in range(min(ranks, len(ahead)))])
        left = [*ahead]
        if is_even and start == _Place() and len(left) < ranks:
            Schedule(self._reader).check_enough(self.input.count(epoch))
        whole, spare = left[: len(left) // ranks * ranks], left[len(left) // ranks * ranks :]
        if not (parts := _split(spare, ranks)) and (both := _split(left, 2 * ranks)):
            if not start.ranks:
                place = _Place(left[0].stretch, left[0].number, ranks, next(steps))
                yield both[:ranks], place, left[0].origin
            yield step(both[ranks:])
            return
        if spare and not parts and self._must_not_lose_tail:
            raise lost_batches(len(spare), ranks)
        yield from map(step, filter(None, [whole, parts]))

    def _batches(self, epoch: int, start: _Place) -> Iterator[_Batch]:
        skipped, first = start.stretch * self._stretch, start.batch
        order = BlockReader(self.input.order(epoch, None, skipped))
        order.skip(skipped)
        for stretch in count(start.stretch):
            origin = self.input.origin_after([])(0) if self.traits.planned else None
            if not (blocks := order.read(self._stretch)):
                return
            refs = concatenate(blocks)
            if self.traits.planned:
                lengths = self.input.lengths_of(self._fields[0], refs)
                refs = Refs(refs.table, {**refs.carried, _LENGTH: lengths.clip(0)})
            else:
                origin = self.input.origin_after([refs])(0)
            longest_first, edges = self._limits.batches(refs.carried[_LENGTH])
            refs, bounds = refs.gather(longest_first), [*pairwise(edges)]
            turns = self._turns(epoch, stretch, len(bounds)).tolist()
            for number, turn in islice(enumerate(turns), first, None):
                yield _Batch(refs, range(*bounds[turn]), stretch, number, origin)
            del blocks, refs
            first = 0

    def _turns(self, epoch: int, stretch: int, batches: int) -> Integers:
        reader = self.context.reader.index * self.context.is_independent
        key = Refs.of(reader, np.array([stretch]), epoch=epoch)
        return np.argsort(record_words(self._seed, _STREAM, key, batches)[0], kind="stable")


def _split(batches: list[_Batch], parts: int) -> list[_Batch]:
    cuts = split_into([len(batch.rows) for batch in batches], parts) or ()
    return [
        batches[at]._replace(rows=batches[at].rows[rows.start : rows.stop]) for at, rows in cuts
    ]


class _Measured(Holding):
    """A reader's own rows, which carry their lengths. Its cursor is its input's."""

    name = "bucket"

    def __init__(self, input: Node, field: str) -> None:
        self._field = field
        super().__init__(input)

    def own_traits(self) -> Traits:
        return self.held_traits(self.input.traits)

    def lots(self, epoch: int, cursor: Any) -> Generator[Lot, None, None]:
        calls = self.input.traits.calls
        own = self.groups(self.input, self.context, epoch, cursor, self._sized, as_examples=calls)
        with closing(own):
            for refs, parents, asked, cursor_after, _ in own:
                refs.carried[_LENGTH] = refs.size.copy()
                yield Lot(refs, partial(restart_at_parent, parents, asked, cursor_after))
                del refs

    def _sized(self, input: Node, refs: Refs, task: Task) -> Loaded:
        """With each row's length as its size."""

        def lengths(rows: Loaded) -> Columns:
            column = column_named(rows.columns, len(rows), self._field, self.name, task.scratch)
            try:
                with Blaming(self._field):
                    is_known = isinstance(column, Grouped | Sounds)
                    own = column if is_known else resolved(column, task.scratch)
                    return {_LENGTH: lengths_of(own)}
            except TypeError:
                problem = "this is one value, and has no length; bucket by a list or an array"
                raise RowError(SchemaError, 0, problem, self._field) from None

        loaded = input.load(refs, task)
        task.turn.release()
        loaded = task.resolved(input, loaded, but_files=not input.traits.skips)
        sound = task.sound(input, loaded, lengths)
        if len(sound) < len(loaded):
            loaded = loaded.take(np.searchsorted(loaded.places, sound.places))
        own = sound.refs.moved(0)
        own.size[:] = np.asarray(sound.columns.get(_LENGTH, 0))
        return Loaded(own, loaded.columns, sound.kept, sound.error, sound.end)
