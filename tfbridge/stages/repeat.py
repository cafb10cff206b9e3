"""`repeat`, of records or of steps."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from tfbridge.errors import whole_number
from tfbridge.order.files import FileShuffle
from tfbridge.order.random import EPOCH_LIMIT, EPOCHS_IN_ENDLESS_PASS, SCATTER
from tfbridge.order.refs import Block, Blocks, Computed, Integers, Refs, Skipped, gather, unread
from tfbridge.order.shares import ENDLESS, WHOLE, Part, Share
from tfbridge.runtime.context import Context
from tfbridge.runtime.node import Counts, CursorAfter, Node, Step, Traits
from tfbridge.runtime.plan import Sharing

_EMPTY_EPOCHS = 50
_FEW_EPOCHS, _EPOCHS_KEPT = 16, 4096


class _Start(NamedTuple):
    """Where a repetition begins in a pass. If they differ in length, the origin keeps the last two,
    so that resuming need not count those before."""

    epoch: int
    done: int = 0
    position: int = 0


class Repeat(Node):
    """Its counts are the repetition in progress, the steps before that, and all steps so far."""

    name = "repeat"
    _part = WHOLE  # of a later `take` or `skip`, where readers have runs of their own
    _starts: tuple[_Start, ...] = ()

    def __init__(self, input: Node, count: int | None) -> None:
        endless = count is None or count == -1
        self._given = None if endless else whole_number("count", count)
        self._times = ENDLESS if self._given is None else self._given
        self.epochs_in_pass = EPOCHS_IN_ENDLESS_PASS if endless else self._times or 1
        self.repeats_rows = self._times > 1
        super().__init__(input)

    def own_traits(self) -> Traits:
        traits = self.input.traits
        return replace(
            traits,
            endless=self._given is None or (traits.endless and self._times > 0),
            epochs_in_pass=traits.epochs_in_pass * self.epochs_in_pass,
        )

    def describe(self) -> list[str]:
        return [f"repeat({self._given})"]

    def title(self) -> str:
        return "repeat()" if self._given is None else f"repeat({self._given})"

    def as_stored(self) -> Node:
        return self.input.as_stored()

    def count(self, epoch: int) -> int:
        if not self.input.traits.count_varies or self._given is None:
            return self._part.clip(self.input.count(self._epoch(epoch, 0)) * self._times)[1]
        return sum(self.input.count(self._epoch(epoch, done)) for done in range(self._times))

    def opened(self, context: Context) -> Node:
        if not self._keeps_starts:
            return super().opened(context)
        starts, inner = context.origin or ((), ())
        node = super().opened(replace(context, origin=inner))
        assert isinstance(node, Repeat)
        node._starts = tuple(_Start(*one) for one in starts)
        return node

    def origin_after(self, blocks: Sequence[Block]) -> CursorAfter:
        inner, starts = self.input.origin_after(blocks), self._starts
        return (lambda rows: (starts, inner(rows))) if self._keeps_starts else inner

    def sliced(self, part: Part) -> Node | None:
        if self.context.sharing is not Sharing.RUNS or not self.input.sliced(WHOLE):
            return None
        node = self.over(self.input)
        node._part = self._part.then(part)
        return node

    def with_files_shuffled(self, shuffle: FileShuffle) -> Node | None:
        # Reordering the files would change what a slice chose.
        inner = self.input.with_files_shuffled(shuffle) if self._part is WHOLE else None
        return inner and self.over(inner)

    def order(self, epoch: int, share: Share | None, skipped: int) -> Blocks:
        return self._own_run(epoch, share, skipped) if share else self._whole(epoch, skipped)

    def block(self, epoch: int, share: Share | None) -> Block:
        if share or self._times <= _FEW_EPOCHS or self.traits.count_varies:
            return super().block(epoch, share)
        block_of = lru_cache(_EPOCHS_KEPT)(
            lambda done: self.input.block(self._epoch(epoch, done), None)
        )
        first, traits = block_of(0), self.input.traits
        if not isinstance(first, Computed):  # such an epoch is costly to make again
            return super().block(epoch, share)

        def at(positions: Integers) -> Refs:
            done, places = np.divmod(positions, len(first))
            if traits.reordered_by or traits.epochs_in_pass > 1:
                return gather(block_of, done, places)
            refs = first.gather(places)
            refs.epoch[:] = (refs.epoch + done) % EPOCH_LIMIT
            return refs

        return Computed(at, len(first) * self._times)

    def steps(self, epoch: int, first: int, counts: Counts, needed: int) -> Iterator[Step]:
        start, before, done, *inner = counts or (0, 0, 0)
        empty = 0
        for turn in range(start, self._times):
            own = self.input.steps(self._epoch(epoch, turn), first + before, (*inner,), ENDLESS)
            for blocks, reached in own:
                done += 1
                yield blocks, (turn, before, done, *reached)
                del blocks
            empty = 0 if done > before else empty + 1
            if empty == self._patience:
                return
            before, inner = done, []

    def counts_after(self, epoch: int, steps: int) -> tuple[int, Counts]:
        if self.traits.count_varies or not (length := self.input.count(epoch)) or not self._times:
            return 0, ()
        before = (turn := min(steps // length, self._times - 1)) * length
        passed, inner = self.input.counts_after(epoch, steps - before)
        return before + passed, (turn, before, before + passed, *inner)

    def examples_in(self, epoch: int, steps: int) -> int:
        if self.traits.count_varies:
            examples = done = 0
            while steps > 0 and done < self._times:
                own, done = self._epoch(epoch, done), done + 1
                examples += self.input.examples_in(own, steps)
                steps -= self.input.count(own) or steps
            return examples
        length = self.input.count(epoch)
        epochs, rest = divmod(min(steps, length * self._times), length or 1)
        return epochs * self.input.examples_in(epoch, ENDLESS) + self.input.examples_in(epoch, rest)

    def _whole(self, epoch: int, skipped: int) -> Blocks:
        # Where counting is costly, the first epoch shows how long they all are.
        varies = self.traits.count_varies
        length = self.input.count(epoch) if skipped and self.traits.seeks and not varies else 0
        skipped *= not self.context.is_independent  # since its epochs differ in length
        known = (one for one in self._starts if one.epoch == epoch and one.position <= skipped)
        _, done, position = max(known, default=_Start(epoch))
        if position:
            yield Skipped(unread, position)
        empty = 0
        while done < self._times and empty < self._patience:
            if (passed := length and min((skipped - position) // length, self._times - done)) > 0:
                yield Skipped(unread, passed * length)
                done, position = done + passed, position + passed * length
                continue
            before = position
            if varies:  # rows are read ahead, so the last start may lie after a cursor
                self._starts = (*self._starts[-1:], _Start(epoch, done, position))
            for block in self.input.order(self._epoch(epoch, done), None, max(skipped - before, 0)):
                position += len(block)
                yield block
                del block
            done, length = done + 1, 0 if varies else position - before
            empty = 0 if position > before else empty + 1

    def _own_run(self, epoch: int, share: Share, skipped: int) -> Blocks:
        length = self.input.count(epoch)
        start, size = self._part.clip(length * self._times)
        for done in range(start // length, -(-(start + size) // length)) if length else ():
            before = done * length
            part = Part(max(start - before, 0), min(start + size - before, length))
            own = share.after(max(before - start, 0))
            rows = own.among(part.stop - part.start)[1]
            if 0 < rows <= skipped:
                yield Skipped(unread, rows)
            else:
                input = self.input if part == Part(0, length) else self.input.sliced(part)
                assert input
                yield from input.order(self._epoch(epoch, done), own, skipped)
            skipped = max(skipped - rows, 0)

    def _epoch(self, epoch: int, done: int) -> int:
        """The input's epoch, in one pass over this."""
        first = epoch * self.epochs_in_pass
        # Two endless repeats pass the limit, and a plain remainder would lose the outer epoch.
        return (first + first // EPOCH_LIMIT * int(SCATTER) + done) % EPOCH_LIMIT

    @property
    def _keeps_starts(self) -> bool:
        return self.traits.count_varies and not self.traits.batch

    @property
    def _patience(self) -> int:
        """After how many empty epochs in a row it ends, so that repeating nothing is no hang."""
        if not self.context.is_independent:
            return 1
        return _EMPTY_EPOCHS if self._given is None else self._given
