"""Keeps a `take` that is divided among independent readers from giving less than was asked."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeAlias

from tfbridge.errors import Error
from tfbridge.runtime.node import Node

_BITS = 62  # they travel between ranks as an int64

# Told whether a reader fell short of its part of a `take`, and how to see if it has more.
Settle: TypeAlias = Callable[[bool, Callable[[], object]], None]


class Outcome(NamedTuple):
    """How readers' parts of each `take` came out, with a bit for each."""

    short: int = 0
    spare: int = 0

    def merged(self, other: Outcome) -> Outcome:
        """Raises if one reader fell short while another had more."""
        both = Outcome(self.short | other.short, self.spare | other.spare)
        if both.short & both.spare:
            raise Error(
                "take is divided evenly among readers where counts are unknown, and one ran out "
                "while another had more, so it would give too few. Take fewer, put take before "
                "filter or flat_map, or use one reader"
            )
        return both

    def check_unshared(self) -> None:
        """For ranks that cannot compare their outcomes."""
        if self.short:
            raise Error(
                "take is divided evenly among readers where counts are unknown, and this one ran "
                "out while other ranks may have more. Take fewer, leave take out to read all, or "
                "put it before filter or flat_map"
            )


class Takes:
    """Collects one reader's outcome."""

    def __init__(self, root: Node) -> None:
        self._root = root
        self._short: set[int] = set()
        self._spare: set[int] = set()
        self.outcome = Outcome()

    def settler(self, stage: Node) -> Settle:
        place = next(place for place, one in enumerate(self._root.walk()) if one is stage)
        return partial(self._settle, 1 << place % _BITS)

    def _settle(self, bit: int, short: bool, read_on: Callable[[], object]) -> None:
        if short:
            self._short.add(bit)
        elif bit not in self._spare and _finds_more(read_on):
            self._spare.add(bit)
        self.outcome = Outcome(sum(self._short), sum(self._spare))


def _finds_more(read_on: Callable[[], object]) -> bool:
    try:
        return bool(read_on())
    except Exception:  # a fault in what was not taken harms nobody
        return True
