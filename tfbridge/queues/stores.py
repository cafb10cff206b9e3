"""Which element leaves a queue next."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from itertools import count
from typing import Any

from tfbridge import native
from tfbridge.order.random import seed_pair

_WORDS_AT_ONCE = 1024


class InOrder:
    """First in, first out."""

    def __init__(self) -> None:
        self.items: deque[Any] = deque()

    def take(self) -> Any:
        return self.items.popleft()

    def put_back(self, taken: list[Any]) -> None:
        self.items.extendleft(reversed(taken))


class AtRandom:
    """TensorFlow's draws: the last element fills the gap, and returned ones go on the end."""

    def __init__(self, seed: int) -> None:
        self.items: list[Any] = []
        self._words = _words(seed)

    def take(self) -> Any:
        items = self.items
        at = next(self._words) % len(items)
        items[at], items[-1] = items[-1], items[at]
        return items.pop()

    def put_back(self, taken: list[Any]) -> None:
        self.items.extend(reversed(taken))


def _words(seed: int) -> Iterator[int]:
    for start in count(0, _WORDS_AT_ONCE):
        yield from native.philox_words(*seed_pair(seed), start, _WORDS_AT_ONCE).tolist()
