"""Turns an order of records into one rank's steps, and picks out one worker's."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import count, islice
from typing import Protocol

import numpy as np

from tfbridge.order.deal import ENDLESS, Deal
from tfbridge.order.records import Order, Window, repeat_epochs
from tfbridge.order.refs import Block, Cursor, Refs, concatenate, gather


class Steps(Protocol):
    def length(self) -> int:
        """The number of this rank's steps."""

    def steps(self, epoch: int, first: int) -> Iterator[list[Block]]:
        """Each of this rank's batches, but empty where it is another worker's.

        `first` is the place of the first step in the rank's whole pass, which fixes its worker.
        """


@dataclass(frozen=True)
class Batches:
    order: Order
    deal: Deal
    by_files: bool

    def length(self) -> int:
        return self.deal.steps(self.order.length())

    def steps(self, epoch: int, first: int) -> Iterator[list[Block]]:
        reader = self.deal.reader
        own_turns = ((step % reader.workers == reader.worker) for step in count(first))
        if self.by_files:
            return self._from_own_run(epoch, first % reader.workers, own_turns)
        return self._from_global_order(epoch, own_turns)

    def _from_global_order(self, epoch: int, own_turns: Iterator[bool]) -> Iterator[list[Block]]:
        deal, cursor = self.deal, Cursor(self.order.blocks(epoch, None))
        deal.check_enough(cursor.available(deal.lookahead))
        for own in own_turns:
            step_size = deal.step_size(cursor.available(deal.lookahead))
            start, size = deal.own_batch(step_size)
            if not size:
                return
            cursor.skip(start)
            blocks = cursor.read(size)
            cursor.skip(step_size - start - size)
            yield blocks if own else []

    def _from_own_run(
        self, epoch: int, first_worker: int, own_turns: Iterator[bool]
    ) -> Iterator[list[Block]]:
        deal, left = self.deal, self.order.length()
        deal.check_enough(left)
        cursor = Cursor(self.order.blocks(epoch, deal.share(left, first_worker)))
        for own in own_turns:
            step_size = deal.step_size(left)
            size = deal.own_batch(step_size)[1]
            if not size:
                return
            left -= step_size
            yield cursor.read(size) if own else []


@dataclass(frozen=True)
class RepeatedSteps:
    upstream: Steps
    count: int | None

    def length(self) -> int:
        return self.upstream.length() * (ENDLESS if self.count is None else self.count)

    def steps(self, epoch: int, first: int) -> Iterator[list[Block]]:
        done = 0
        for inner in repeat_epochs(self.count, epoch):
            for step in self.upstream.steps(inner, first + done):
                done += 1
                yield step
            if not done:
                return


@dataclass(frozen=True)
class WindowedSteps:
    upstream: Steps
    window: Window

    def length(self) -> int:
        return self.window.clip(self.upstream.length())[1]

    def steps(self, epoch: int, first: int) -> Iterator[list[Block]]:
        start, stop = min(self.window.start, 2**62), min(self.window.stop, 2**62)
        return islice(self.upstream.steps(epoch, first - start), start, stop)


def own_batches(steps: Steps, epoch: int) -> Iterator[Refs]:
    """This reader's batches."""
    return (concatenate(blocks) for blocks in steps.steps(epoch, 0) if blocks)


def own_examples(singles: Batches, epoch: int, group_size: Callable[[], int]) -> Iterator[Refs]:
    """This reader's batches of one, several at a time so that they can be loaded together."""
    deal, reader = singles.deal, singles.deal.reader
    if singles.by_files:
        records = singles.order.length()
        deal.check_enough(records)
        share = deal.share(records)
        own = share.among(deal.dealt(records))[1]
        cursor = Cursor(Cursor(singles.order.blocks(epoch, share)).stream(own))
        while blocks := cursor.read(group_size()):
            yield concatenate(blocks)
        return
    cursor = Cursor(singles.order.blocks(epoch, None))
    deal.check_enough(cursor.available(reader.world_size))
    place = reader.worker * reader.world_size + reader.rank
    while (size := deal.dealt(cursor.available(group_size() * reader.count))) > place:
        yield gather(cursor.read(size), np.arange(place, size, reader.count))
