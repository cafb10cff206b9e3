"""Orders of records. Each is a pure function of its epoch, built on the one before it."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol, TypeAlias

from tfbridge.order import shuffle
from tfbridge.order.deal import ENDLESS, Share, even_part
from tfbridge.order.refs import Blocks, Computed, Cursor, Integers, Refs

EPOCHS_IN_ENDLESS_PASS = 2**32
EPOCH_LIMIT = 2**62
_EMPTY_EPOCHS = 50
_SCATTER = 0x9E3779B97F4A7C15  # its multiples lie far apart

# Told whether a reader fell short of its part of a `take`, and how to see if it has more.
Settle: TypeAlias = Callable[[bool, Callable[[], object]], None]


class Order(Protocol):
    def length(self) -> int:
        """The number of records over all readers. This may count every file."""

    def blocks(self, epoch: int, share: Share | None) -> Blocks:
        """One epoch: the global order, or with a `share`, one reader's own."""


def patience(count: int | None, equal_epochs: bool) -> int:
    """After how many empty epochs in a row a repeat ends, so that repeating nothing is no hang."""
    if equal_epochs:
        return 1
    return _EMPTY_EPOCHS if count is None else count


def repeat_epochs(count: int | None, epoch: int) -> Iterator[int]:
    """The epochs that one pass over `repeat(count)` runs."""
    first = epoch * (EPOCHS_IN_ENDLESS_PASS if count is None else count)
    rounds = itertools.count() if count is None else range(count)
    # Two endless repeats pass the limit, and a plain remainder would lose the outer epoch.
    first += first // EPOCH_LIMIT * _SCATTER
    return ((first + done) % EPOCH_LIMIT for done in rounds)


@dataclass(frozen=True)
class Buffered:
    upstream: Order
    capacity: int
    seed: int
    watch: Callable[[float], None]  # told how full it is
    in_bytes: bool = False

    def length(self) -> int:
        return self.upstream.length()

    def blocks(self, epoch: int, share: Share | None) -> Blocks:
        blocks = self.upstream.blocks(epoch, share)
        return shuffle.buffered(
            blocks, self.capacity, self.seed, epoch, self.watch, in_bytes=self.in_bytes
        )


@dataclass(frozen=True)
class Permuted:
    upstream: Order
    seed: int

    def length(self) -> int:
        return self.upstream.length()

    def blocks(self, epoch: int, share: Share | None) -> Blocks:
        yield shuffle.permuted(self.upstream.blocks(epoch, share), self.seed, epoch)


def unread(positions: Integers) -> Refs:
    """Stands for records that are only counted."""
    return Refs.of(0, positions)


class Passed(Computed):
    """A whole epoch that a resumed pass is about to skip."""


@dataclass(frozen=True)
class Repeated:
    """The first `passed` records will be skipped, so epochs among them need not be computed."""

    upstream: Order
    count: int | None
    equal_epochs: bool = True  # not so where a reader's share is filtered or uncounted
    passed: int = 0

    def length(self) -> int:
        return self.upstream.length() * (ENDLESS if self.count is None else self.count)

    def blocks(self, epoch: int, share: Share | None) -> Blocks:
        length = self.upstream.length() if share else 0
        position = empty = 0
        for done, inner in enumerate(repeat_epochs(self.count, epoch)):
            own = share.after(done * length) if share else None
            # Without a share, the first epoch shows how long they all are.
            size, before = own.among(length)[1] if own else length, position
            if self.equal_epochs and size and position + size <= self.passed:
                position += size
                yield Passed(unread, size)
                continue
            for block in self.upstream.blocks(inner, own):
                position += len(block)
                yield block
            length = length if share else position - before
            empty = 0 if length else empty + 1
            if empty == patience(self.count, self.equal_epochs):
                return


@dataclass(frozen=True)
class Window:
    """What `skip` and `take` leave: positions from `start` up to `stop`."""

    start: int = 0
    stop: int = ENDLESS**2

    def then(self, later: Window) -> Window:
        start = min(self.start + later.start, self.stop)
        return Window(start, min(self.start + later.stop, self.stop))

    def part(self, index: int, parts: int) -> Window:
        """One reader's part of this window, where readers cannot know each other's counts."""
        return Window(*(even_part(edge, parts, index)[1] for edge in (self.start, self.stop)))

    def clip(self, length: int) -> tuple[int, int]:
        """The start and size of this window on an order of some length."""
        start = min(self.start, length)
        return start, min(self.stop, length) - start


@dataclass(frozen=True)
class Windowed:
    upstream: Order
    window: Window
    settle: Settle | None = None  # given if this is one reader's part of a larger window

    def length(self) -> int:
        return self.window.clip(self.upstream.length())[1]

    def blocks(self, epoch: int, share: Share | None) -> Blocks:
        start, size = self.window.start, self.window.stop - self.window.start
        if share:
            start, size = self.window.clip(self.upstream.length())
            even = Share.even(share.reader)
            widened = even.then(start, share.then(size, even))
            start, size, share = even.among(start)[1], share.among(size)[1], widened
        cursor = Cursor(self.upstream.blocks(epoch, share))
        cursor.skip(start)
        for block in cursor.stream(size):
            size -= len(block)
            yield block
        if self.settle:
            self.settle(size > 0, lambda: cursor.available(1))
