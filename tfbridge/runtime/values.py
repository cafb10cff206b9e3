"""Loaded values as an order, for the stages after `filter`, `flat_map` or a generator."""

from __future__ import annotations

import time
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tfbridge.order.deal import Share
from tfbridge.order.refs import Block, Blocks, Computed, Refs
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


@dataclass(slots=True, weakref_slot=True)
class Held:
    """What a reference to a value holds."""

    value: Any
    dealt: bool = False


class Values:
    """Implements `order.records.Order`, and remembers how far back a resume must go.

    That is to the last mark before the oldest value still waiting in some buffer. On resuming,
    bare references stand in for the values before it, so the buffers go through the same states
    without them. A checkpoint is (each finished epoch and its count, an epoch, its values before
    the mark, the mark, what one value weighs in a buffer).
    """

    def __init__(self, produce: Produce, checkpoint: Sequence[Any], may_wait: bool) -> None:
        self._block_size = 1 if may_wait else _BLOCK
        self._produce = produce
        self._resumed = self._checkpoint = checkpoint or ((), -1, 0, (), 0)
        self._counts: dict[int, int] = dict(self._resumed[0])
        self._weight: int = self._resumed[4]
        # A value that is skipped or dropped is never dealt, but it is freed.
        self._waiting: deque[tuple[weakref.ref[Held], Any]] = deque()
        self._running: Generator[Block, None, None] | None = None

    def length(self) -> int:
        raise TypeError("the number of values is not known before they are made")

    def blocks(self, epoch: int, share: Share | None) -> Blocks:
        self.close()  # `take` may have left the last epoch early
        self._running = self._epoch(epoch)
        return self._running

    def checkpoint_after(self, dealt: Iterable[Held]) -> Any:
        for held in dealt:
            held.dealt = True
        while self._waiting:
            reference, checkpoint = self._waiting[0]
            self._checkpoint = checkpoint or self._checkpoint
            if (oldest := reference()) and not oldest.dealt:
                break
            self._waiting.popleft()
        return self._checkpoint

    def close(self) -> None:
        if self._running:
            self._running.close()

    def _epoch(self, epoch: int) -> Generator[Block, None, None]:
        if epoch in self._counts:
            yield self._bare(self._counts[epoch])
            return
        finished = tuple(self._counts.items())
        made, mark = self._resumed[2:4] if epoch == self._resumed[1] else (0, ())
        block: list[tuple[Held, tuple[int, int, int]]] = []
        deadline = 0.0
        try:
            yield self._bare(made)
            with closing(self._produce(epoch, mark)) as values:
                for value, key, before in values:
                    self._weight = self._weight or max(size_of(value), 1)
                    block.append((Held(value), key))
                    checkpoint = (
                        None if before is None else (finished, epoch, made, before, self._weight)
                    )
                    self._waiting.append((weakref.ref(block[-1][0]), checkpoint))
                    made += 1
                    if len(block) == self._block_size or time.monotonic() > deadline:
                        yield self._referred(block)
                        block, deadline = [], time.monotonic() + _BLOCK_SECONDS
        except Exception:
            yield self._referred(block)  # what came before the error
            raise
        finally:
            self._counts[epoch] = made
        yield self._referred(block)

    def _bare(self, count: int) -> Computed:
        return Computed(lambda at: Refs.of(0, at, size=self._weight), count)

    def _referred(self, block: list[tuple[Held, tuple[int, int, int]]]) -> Refs:
        epochs, files, records = np.array([key for _, key in block], np.int64).reshape(-1, 3).T
        held = [held for held, _ in block]
        return Refs.of(files, records, epoch=epochs, size=self._weight, held=held)
