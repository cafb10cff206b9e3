"""Turns an order of records into one rank's steps, and picks out one worker's.

Every step comes with a mark: a few integers from which the steps after it can be produced. Marks
are stored in checkpoints, so their meaning must not change.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count, islice
from typing import Protocol, TypeAlias

import numpy as np

from tfbridge.order.deal import ENDLESS, Deal, Share
from tfbridge.order.records import Order, Repeated, Settle, Window, patience, repeat_epochs
from tfbridge.order.refs import Block, Blocks, Cursor, Refs, concatenate, gather

Mark: TypeAlias = Sequence[int]  # empty at the start
Step: TypeAlias = tuple[list[Block], Mark]


class Steps(Protocol):
    def length(self) -> int:
        """The number of this rank's steps."""

    def steps(self, epoch: int, first: int, mark: Mark) -> Iterator[Step]:
        """Each of this rank's batches after `mark`, but empty where it is another worker's.

        `first` is the place of the first step in the rank's whole pass, which fixes its worker.
        """


@dataclass(frozen=True)
class Batches:
    """Its mark is the records dealt over all ranks, and the steps taken."""

    order: Order
    deal: Deal
    by_files: bool
    # Shown what a resumed pass is about to skip, so that finished files need not be read.
    rehearse: Callable[[Callable[[], Blocks]], None]
    # Given if the order ends alike in each epoch: how many steps later stages take of it.
    fixed_order_steps: int | None = None

    def length(self) -> int:
        return self.deal.steps(self.order.length())

    def steps(self, epoch: int, first: int, mark: Mark) -> Iterator[Step]:
        deal, reader = self.deal, self.deal.reader
        dealt, done = mark or (0, 0)
        cursor, total = self._open(epoch, first % reader.workers, dealt)
        for step in count(done):
            own = (first + step) % reader.workers == reader.worker
            left = cursor.available(deal.lookahead) if total is None else total - dealt
            step_size = deal.step_size(max(left, 0))
            start, size = deal.own_batch(step_size)
            if not size:
                return
            if total is None:
                cursor.skip(start)
                blocks = cursor.read(size)
                cursor.skip(step_size - start - size)
            else:
                blocks = cursor.read(size * own)
            dealt += step_size
            yield blocks if own else [], (dealt, step + 1)

    def examples(
        self, epoch: int, mark: Mark, group_size: Callable[[], int]
    ) -> Iterator[tuple[Refs, list[Mark]]]:
        """This reader's batches of one, several at a time so that they can be loaded together."""
        reader = self.deal.reader
        dealt, done = mark or (0, 0)
        wait = (reader.worker - done) % reader.workers
        marks = zip(
            count(dealt + (wait + 1) * reader.world_size, reader.count),
            count(done + wait + 1, reader.workers),
        )
        cursor, total = self._open(epoch, 0, dealt)
        if total is not None:
            among, end = self.deal.share(total).among, self.deal.dealt(total)
            cursor = Cursor(cursor.stream(among(end)[1] - among(min(dealt, end))[1]))
        if total is not None or reader.count == 1:
            while blocks := cursor.read(min(group_size(), cursor.at_hand())):
                yield (refs := concatenate(blocks)), [*islice(marks, len(refs))]
            return
        place = wait * reader.world_size + reader.rank
        while (size := self.deal.dealt(cursor.available(group_size() * reader.count))) > place:
            refs = gather(cursor.read(size), np.arange(place, size, reader.count))
            yield refs, [*islice(marks, len(refs))]

    def _open(self, epoch: int, first_worker: int, dealt: int) -> tuple[Cursor, int | None]:
        """A cursor past what has been dealt; and, if it reads this reader's own run, the total."""
        deal, order = self.deal, self.order
        if self.fixed_order_steps is not None:
            deal.check_tail(order.length(), dealt, self.fixed_order_steps)
        share: Share | None = None
        total, passed = None, dealt
        if self.by_files:
            total = order.length()
            share = deal.share(total, first_worker)
            passed = share.among(min(dealt, total))[1]
        if passed:
            if isinstance(order, Repeated):
                order = replace(order, passed=passed)
            self.rehearse(lambda: Cursor(order.blocks(epoch, share)).stream(passed))
        cursor = Cursor(order.blocks(epoch, share))
        cursor.skip(passed)
        if not dealt and deal.reader.world_size > 1:
            deal.check_enough(cursor.available(deal.reader.world_size) if total is None else total)
        return cursor, total


@dataclass(frozen=True)
class RepeatedSteps:
    """Its mark is the repetition in progress, the steps before that, and all steps so far."""

    upstream: Steps
    count: int | None
    equal_epochs: bool

    def length(self) -> int:
        return self.upstream.length() * (ENDLESS if self.count is None else self.count)

    def steps(self, epoch: int, first: int, mark: Mark) -> Iterator[Step]:
        start, before, done, *inner_mark = mark or (0, 0, 0)
        empty = 0
        for turn, inner in islice(enumerate(repeat_epochs(self.count, epoch)), start, None):
            for blocks, reached in self.upstream.steps(inner, first + before, inner_mark):
                done += 1
                yield blocks, (turn, before, done, *reached)
            empty = 0 if done > before else empty + 1
            if empty == patience(self.count, self.equal_epochs):
                return
            before, inner_mark = done, []


@dataclass(frozen=True)
class WindowedSteps:
    """Its mark is the steps that it has read."""

    upstream: Steps
    window: Window
    settle: Settle | None = None  # given if other readers have parts of their own

    def length(self) -> int:
        return self.window.clip(self.upstream.length())[1]

    def steps(self, epoch: int, first: int, mark: Mark) -> Iterator[Step]:
        read, *inner_mark = mark or (0,)
        steps = self.upstream.steps(epoch, first - self.window.start, inner_mark)
        for _, (blocks, reached) in zip(range(read, self.window.stop), steps, strict=False):
            read += 1
            if read > self.window.start:
                yield blocks, (read, *reached)
        if self.settle:
            self.settle(read < self.window.stop, lambda: next(steps, None))


def own_batches(steps: Steps, epoch: int, mark: Mark) -> Iterator[tuple[Refs, list[Mark]]]:
    """As with `Batches.examples`, each mark ends in the number of steps that the rank has taken."""
    *inner_mark, done = mark or (0,)
    for step, (blocks, reached) in enumerate(steps.steps(epoch, 0, inner_mark), done + 1):
        if blocks:
            yield concatenate(blocks), [(*reached, step)]
