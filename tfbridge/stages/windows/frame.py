"""Which windows an episode has, and the fields that are added to each."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tfbridge.columns.kinds import Blaming, Columns
from tfbridge.columns.memory import Memory
from tfbridge.columns.names import is_among
from tfbridge.columns.sequences import name_beside
from tfbridge.columns.steps import zeroed
from tfbridge.errors import one_of, whole_number
from tfbridge.order.random import EPOCH_LIMIT, SCATTER
from tfbridge.order.refs import Integers, Refs
from tfbridge.runtime.node import Node
from tfbridge.runtime.task import Loaded

MAX_WINDOW = 1_000_000
INDEXES = EPISODE, STEP = "episode_index", "step_index"
IS_PAD = "_is_pad"


@dataclass(frozen=True)
class Frame:
    offsets: dict[str, Integers]
    pad: str | None
    stride: int
    repeated: list[str]  # as the user says

    @staticmethod
    def of(offsets: Any, pad: str | None, stride: int, names: list[str] | None) -> Frame:
        """The path of a dict stands for all that is known to lie below it."""
        one_of("pad", pad, ("edge", "zero", None))
        if not (
            isinstance(offsets, Mapping) and offsets and all(isinstance(n, str) for n in offsets)
        ):
            raise TypeError(
                'windows takes the offsets of each field, as in {"state": [-1, 0], "action": '
                f"range(16)}}, not {offsets!r}"
            )
        each: dict[str, Any] = {}
        for path, own in sorted(offsets.items(), key=lambda pair: pair[0] in (names or ())):
            below = [name for name in names or () if is_among(name, [path])]
            each |= dict.fromkeys(below or [path], None if own is None else _checked(path, own))
        stepped = {name: own for name, own in each.items() if own is not None}
        repeated = [name for name in each if name not in stepped]
        if not stepped:
            raise ValueError("windows needs the offsets of at least one field")
        if unknown := [name for name in repeated if names and name not in names]:
            raise ValueError(f"windows names the field {unknown[0]!r}, but its input has {names}")
        return Frame(stepped, pad, whole_number("stride", stride, 1, 2**62), repeated)

    @property
    def overlaps(self) -> bool:
        return any(np.ptp(own) >= self.stride for own in self.offsets.values())

    @property
    def reach(self) -> tuple[int, int]:
        """How many steps a window must have before it and after it."""
        every = np.concatenate([[0], *map(np.ravel, self.offsets.values())])
        return (0, 0) if self.pad else (-int(every.min()), int(every.max()))

    def counts(self, lengths: Integers) -> Integers:
        return -((sum(self.reach) - lengths) // self.stride).clip(max=0)

    def references(self, episodes: Refs, rows: Integers, numbers: Integers) -> Refs:
        """Those windows of those rows, whose sizes are their steps. Each has draws of its own."""
        refs = Refs(episodes.table.take(rows, axis=0))
        refs.offset[:] = self.reach[0] + numbers * self.stride
        refs.epoch[:] = (refs.epoch + _turn(refs)) % EPOCH_LIMIT
        return refs

    def episodes(self, refs: Refs) -> Refs:
        """The same windows, with their episodes' draws."""
        own = Refs(refs.table.copy())
        own.epoch[:] = (refs.epoch - _turn(refs)) % EPOCH_LIMIT
        return own

    def finished(self, rows: Loaded, memory: Memory) -> Columns:
        """With padding and `step_index`."""
        columns: dict[str, Any] = {}
        for name, column in rows.columns.items():
            columns[name] = column
            if (offsets := self.offsets.get(name)) is None:
                continue
            are_pad = np.greater.outer(-rows.refs.offset, offsets)
            are_pad |= np.less_equal.outer(rows.refs.size - rows.refs.offset, offsets)
            if self.pad == "zero" and offsets.any():
                with Blaming(name):
                    columns[name] = zeroed(column, are_pad, name, memory)
            columns[name_beside(name, IS_PAD)] = are_pad
        check_free(rows.columns, self.offsets)
        return columns | {STEP: rows.refs.offset.copy()}


def check_free(names: Iterable[str], named: Iterable[str]) -> None:
    if taken := {*INDEXES, *(name + IS_PAD for name in named)}.intersection(names):
        raise ValueError(
            f"windows adds {min(taken)!r}, which is a field already; leave that one out, or rename "
            "it in a map"
        )


def _turn(refs: Refs) -> Integers:
    turns: Integers = ((refs.offset + 1).view(np.uint64) * SCATTER >> np.uint64(2)).view(np.int64)
    return turns


def _checked(field: str, offsets: Any) -> Integers:
    hint = f"an offset of {field!r}"
    if not isinstance(offsets, Iterable) or getattr(offsets, "ndim", 1) == 0:
        return np.array(whole_number(hint, offsets, -(2**40), 2**40))
    listed = [one for one, _ in zip(offsets, range(MAX_WINDOW + 1), strict=False)]
    if not 0 < len(listed) <= MAX_WINDOW:
        raise ValueError(f"{field!r} needs between 1 and {MAX_WINDOW:,} offsets")
    return np.array([whole_number(hint, one, -(2**40), 2**40) for one in listed])


class EpisodeNumbers:
    """Numbers an input's records in stored order. It counts few files beyond the last one met."""

    def __init__(self, input: Node, readers: int) -> None:
        self._input, self._readers, self._lock = input, readers, threading.Lock()
        self._starts = np.zeros(1, np.int64)

    def of(self, refs: Refs) -> Integers:
        with self._lock:
            if (last := int(refs.file.max())) >= len(self._starts):
                files = max(
                    last, min(2 * len(self._starts), self._input.file_count(self._readers) - 1)
                )
                self._starts = np.cumsum([0, *self._input.stored_counts(files, self._readers)])
        return self._starts[refs.file] + self._input.stored_records(refs, self._readers)
