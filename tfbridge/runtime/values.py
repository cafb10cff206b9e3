"""Loaded values as an order, for the stages after `filter`, `flat_map` or a generator."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np

from tfbridge.order.deal import Share
from tfbridge.order.refs import Blocks, Computed, Refs
from tfbridge.ragged import Ragged

_BLOCK = 64
_BLOCK_SECONDS = 0.002


class Value(NamedTuple):
    """`key` is (epoch, file, record) for random draws.

    `mark` resumes whatever made this value just before it; None where that cannot be done.
    """

    value: Any
    key: tuple[int, int, int]
    mark: Any


# produce(epoch, mark) gives a reader's values, from the start if the mark is empty.
Produce = Callable[[int, Any], Generator[Value, None, None]]


def size_of(value: Any) -> int:
    """Roughly the bytes that a value holds."""
    if isinstance(value, Ragged):
        return size_of(value.values)
    if isinstance(value, bytes | str):
        return len(value)
    if isinstance(value, Mapping | list | tuple):
        return sum(map(size_of, value.values() if isinstance(value, Mapping) else value))
    try:
        return int(value.nbytes)
    except (AttributeError, RuntimeError, TypeError):
        return 8


class Values:
    """Implements `order.records.Order`, and remembers how far back a resume must go.

    Values are numbered, and the checkpoint is the last mark before the oldest that has not been
    dealt. On resuming, numbers stand in for the values before it, so the buffers that follow go
    through the same states without them. A checkpoint is (values in each finished epoch, values
    before the mark, the mark, what one value weighs in a buffer).
    """

    def __init__(self, produce: Produce, checkpoint: Sequence[Any]) -> None:
        self._produce = produce
        self._resumed = self.checkpoint = checkpoint or ((), 0, (), 0)
        self._lengths: tuple[int, ...] = ()
        self._weight: int = self._resumed[3]
        self._made = 0
        self._oldest: int = self._resumed[1]
        self._dealt: set[int] = set()
        self._marks: deque[tuple[Any, ...]] = deque()
        self._running: Generator[Any, None, None] | None = None

    def length(self) -> int:
        raise TypeError("the number of values is not known before they are made")

    def blocks(self, epoch: int, share: Share | None) -> Blocks:
        self.close()
        if self._running:  # the last epoch was left early, by a take
            self._lengths += (self._made - sum(self._lengths),)
        self._running = self._epoch(epoch)
        return self._running

    def note_dealt(self, numbers: Sequence[int]) -> None:
        self._dealt.update(number for number in numbers if number >= self._oldest)
        while self._oldest in self._dealt:
            self._dealt.remove(self._oldest)
            self._oldest += 1
        while self._marks and self._marks[0][1] <= self._oldest:
            self.checkpoint = self._marks.popleft()

    def close(self) -> None:
        if self._running:
            self._running.close()

    def _epoch(self, epoch: int) -> Generator[Any, None, None]:
        lengths, before, mark, _ = self._resumed
        turn = len(self._lengths)
        if turn <= len(lengths):
            yield self._numbers(lengths[turn] if turn < len(lengths) else before - self._made)
        if turn < len(lengths):
            return
        block: list[Value] = []
        deadline = 0.0
        with closing(self._produce(epoch, mark if turn == len(lengths) else ())) as values:
            try:
                for value in values:
                    self._weight = self._weight or max(size_of(value.value), 1)
                    if value.mark is not None:
                        number = self._made + len(block)
                        self._marks.append((self._lengths, number, value.mark, self._weight))
                    block.append(value)
                    if len(block) == _BLOCK or time.monotonic() > deadline:
                        yield self._held(block)
                        block, deadline = [], time.monotonic() + _BLOCK_SECONDS
            except Exception:
                yield self._held(block)  # what came before the error
                raise
        yield self._held(block)

    def _numbers(self, count: int) -> Computed:
        first, self._made = self._made, self._made + count
        return Computed(
            lambda at: Refs.of(0, at, offset=at, size=self._weight), first + count, first
        )

    def _held(self, block: list[Value]) -> Refs:
        keys = np.array([value.key for value in block], np.int64).reshape(-1, 3)
        numbers = np.arange(self._made, self._made + len(block))
        self._made += len(block)
        held = [value.value for value in block]
        return Refs.of(
            keys[:, 1], keys[:, 2], epoch=keys[:, 0], offset=numbers, size=self._weight, held=held
        )
