"""Turns an order of records into one rank's steps, and picks out one worker's."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from itertools import count

import numpy as np

from tfbridge.errors import Error
from tfbridge.order import lanes
from tfbridge.order.refs import BlockReader, Blocks, Refs, concatenate, joined
from tfbridge.order.shares import ENDLESS, Reader, Schedule, Share
from tfbridge.runtime.context import Context
from tfbridge.runtime.node import Batching, Counts, Node, Step
from tfbridge.runtime.plan import Sharing

_SINGLE = Batching(1, drop_last=False)
_FEWEST_MERGED = 128  # rows that are taken from a rank's lanes at a time
_MOST_LOOKED_AT = 1 << 20  # rows over all readers, to find one reader's


class Steps:
    """Its counts are the records used over all ranks, and the steps taken."""

    def __init__(self, records: Node, context: Context, batch: Batching = _SINGLE) -> None:
        self._records, self._in_runs = records, context.sharing is Sharing.RUNS
        self._reader = reader = Reader() if context.is_independent else context.reader
        self._lanes = context.lanes
        if self._lanes:
            lanes.check(self._lanes, reader, None if batch is _SINGLE else batch.size)
        even = context.even or bool(self._lanes and batch.drop_last)
        self._schedule = Schedule(reader, batch.size, batch.drop_last, even)
        ends_alike = not (records.traits.shuffled or records.traits.endless)
        self._may_lose_tail = ends_alike and context.even and reader.world_size > 1
        self._keeps_tail = self._may_lose_tail and not batch.drop_last
        self._may_lose_tail &= batch == _SINGLE

    def count(self, epoch: int) -> int:
        return self._schedule.steps(self._records.count(epoch))

    def counts_after(self, epoch: int, steps: int) -> tuple[int, Counts]:
        steps = min(steps, self._schedule.full_steps(self._records.count(epoch)))
        return steps, (steps * self._schedule.full_step, steps)

    def examples_in(self, epoch: int, steps: int) -> int:
        return self._schedule.delivered(self._records.count(epoch), steps)

    def steps(self, epoch: int, first: int, counts: Counts, needed: int) -> Iterator[Step]:
        schedule, reader = self._schedule, self._reader
        used, done = counts or (0, 0)
        order, total = self._open(epoch, first % reader.workers, used, needed)
        lookahead, full_step = schedule.lookahead, schedule.full_step
        full = schedule.own_batch(full_step)
        for step in count(done):
            own = (first + step) % reader.workers == reader.worker
            left = order.available(lookahead) if total is None else total - used
            step_size = full_step if left >= lookahead else schedule.step_size(max(left, 0))
            start, size = full if step_size == full_step else schedule.own_batch(step_size)
            if self._lanes:
                size = self._own_before(used + step_size) - self._own_before(used)
            if not size:
                return
            if total is None and size < step_size:
                order.skip(start)
                blocks = order.read(size)
                order.skip(step_size - start - size)
            else:
                blocks = order.read(size if total is None else size * own)
            used += step_size
            yield blocks if own else [], (used, step + 1)

    def rows(
        self, epoch: int, counts: Counts, group_size: Callable[[], int], most_bytes: int
    ) -> Iterator[tuple[Refs, Callable[[int], Counts]]]:
        """This reader's steps of one record, several at a time, with the counts after each."""
        reader = self._reader
        used, done = counts or (0, 0)
        wait = (reader.worker - done) % reader.workers

        def counts_after(earlier: int, rows: int) -> Counts:
            if not (given := earlier + rows):
                return counts
            steps = wait + 1 + (given - 1) * reader.workers
            return used + steps * reader.world_size, done + steps

        given = 0
        for refs in self._own_rows(epoch, used, wait, group_size, most_bytes):
            yield refs, partial(counts_after, given)
            given += len(refs)
            del refs

    def _own_rows(
        self, epoch: int, used: int, wait: int, group_size: Callable[[], int], most_bytes: int
    ) -> Iterator[Refs]:
        schedule, reader = self._schedule, self._reader
        order, total = self._open(epoch, 0, used, ENDLESS)
        if total is not None:
            among, end = schedule.share(total).among, schedule.delivered(total)
            order = BlockReader(order.stream(among(end)[1] - among(min(used, end))[1]))
        if total is not None or reader.count == 1:
            is_cheap = not self._records.traits.held  # to read further ahead
            while ready := order.at_hand(group_size() if is_cheap else 1, most_bytes):
                yield concatenate(order.read(min(group_size(), ready)))
            return
        place, most = wait * reader.world_size + reader.rank, _MOST_LOOKED_AT // reader.count + 1
        while True:
            size = schedule.delivered(order.available(min(group_size(), most) * reader.count))
            if size <= place:
                return
            yield joined(order.read(size)).gather(np.arange(place, size, reader.count))

    def _own_before(self, position: int) -> int:
        return lanes.owned_before(position, self._reader.world_size, self._reader.rank)

    def _open(
        self, epoch: int, first_worker: int, used: int, needed: int
    ) -> tuple[BlockReader, int | None]:
        """The order past what has been used; and, if it is this reader's own run, the total."""
        schedule, records = self._schedule, self._records
        if self._may_lose_tail:
            schedule.check_tail(records.count(epoch), used, needed)
        total = records.count(epoch) if self._in_runs else None
        shares: list[Share | None] = [None]
        if self._lanes:
            own = lanes.own_lanes(self._lanes, self._reader, used)
            shares = [Share.even(Reader(lane, self._lanes)) for lane in own]
        elif total is not None:
            shares = [schedule.share(total, first_worker)]
        skips = [share.among(min(used, total or 0))[1] if share else used for share in shares]
        for share, skipped in zip(shares, skips, strict=True):
            if skipped:
                records.dry_run(partial(_first_rows, records, epoch, share, skipped))
        orders = [
            BlockReader(records.order(epoch, *own)) for own in zip(shares, skips, strict=True)
        ]
        for order, skipped in zip(orders, skips, strict=True):
            order.skip(skipped)
        if len(orders) > 1:
            rounds = max(2 * schedule.batch_size, _FEWEST_MERGED) // len(orders) + 1
            order = BlockReader(lanes.in_turn(orders, rounds))
        if not used and (ranks := self._reader.world_size) > 1:
            schedule.check_enough(order.available(ranks) if total is None else total)
        if used and self._keeps_tail and (ranks := self._reader.world_size) > 1:
            left = order.available(ranks) if total is None else total - used
            if 0 < left < ranks:
                raise Error(
                    f"this state leaves {left} records of the epoch, too few for {ranks} ranks. "
                    "Finish it with fewer ranks or with .shard(even=False), or go on to the next "
                    "with set_epoch"
                )
        return order, total


def _first_rows(records: Node, epoch: int, share: Share | None, count: int) -> Blocks:
    return BlockReader(records.order(epoch, share, count)).stream(count)
