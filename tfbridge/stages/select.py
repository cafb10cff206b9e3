"""`select`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from tfbridge.columns.memory import Array
from tfbridge.ipc.shared import SharedArray
from tfbridge.order.refs import Integers, Refs
from tfbridge.runtime.facts import check_fixed
from tfbridge.runtime.node import Fact, Node, Traits
from tfbridge.runtime.queries import count_of
from tfbridge.stages.positional import Positional, check_seeks, with_own_draws


def as_array(values: Any) -> Array:
    if isinstance(values, torch.Tensor):
        values = (values.double() if values.is_floating_point() else values).numpy(force=True)
    if isinstance(values, range):
        return np.arange(values.start, values.stop, values.step)
    return np.asarray(values)


def positions_of(rows: Any, count: int, asker: str) -> Integers:
    """Integer positions, a slice or a mask, as positions from 0."""
    if isinstance(rows, slice):
        return np.arange(*rows.indices(count))
    given = as_array(rows)
    if given.ndim != 1 or (given.dtype.kind not in "biu" and len(given)):
        raise TypeError(
            f"{asker} takes a list of integer positions, a slice or a boolean mask, not "
            f"{given.dtype} values of shape {list(given.shape)}"
        )
    if given.dtype == np.bool_:
        if len(given) != count:
            raise ValueError(f"the mask has {len(given):,} values for {count:,} examples")
        return np.flatnonzero(given)
    if given.dtype == np.uint8 and len(given) == count > 2 and given.max() <= 1:
        raise TypeError("these uint8 values could be a mask or positions; make them bool or int64")
    for row in (int(given.min()), int(given.max())) if len(given) else ():
        if not -count <= row < count:
            raise _OutOfRangeError(f"row {row:,} is out of range for {count:,} examples")
    return given.astype(np.int64) % max(count, 1)


class _OutOfRangeError(IndexError, ValueError):
    """A wrong argument to `select`, and the end of a loop over `indexed()`."""


def counted(input: Node, asker: str) -> tuple[Node, int]:
    """The input, with any remote files counted, and its rows."""
    check_fixed(input, asker)
    input = input.with_sources(lambda one: one if one.countable else one.changed(countable=True))
    if not input.traits.counted:
        cause = next(one.name for one in input.walk() if not one.traits.counted)
        raise ValueError(
            f"{asker} needs to know how many rows there are, and cannot after {cause}. Put it "
            f"before that, or store the rows first, as in data.cache().{asker}(...)"
        )
    return input, count_of(input)


def selected(input: Node, rows: Any) -> Node:
    if isinstance(rows, slice) and not input.traits.counted:
        input.cuts.add(("skip", rows.start or 0))  # a take of these, divided among readers, leaks
    input, count = counted(input, "select")
    positions = positions_of(rows, count, "select")
    if (np.diff(positions) > 0).all() and (
        isinstance(rows, slice | range) or as_array(rows).dtype == bool
    ):
        if any(one.source and one.source.cycle_length > 1 for one in input.walk()):
            check_seeks(input, "select with a cycle_length")  # or the order would change
        return in_stored_order(input, positions, count, "select")
    check_seeks(input, "select by position")
    return Select(input, positions, count)


def in_stored_order(input: Node, positions: Integers, count: int, asker: str) -> Node:
    """The files take a selection over where they can, so that a later shuffle can reorder them."""
    if view := input.selected(positions):
        return view
    check_seeks(input, f"{asker} after repeat")
    return Select(input, positions, count)


class Select(Positional):
    name = "select"

    def __init__(self, input: Node, positions: Integers, input_count: int) -> None:
        self._rows, self.input_count = SharedArray(positions), input_count
        self.size, seen = len(positions), np.zeros(input_count, bool)
        seen[positions] = True
        self.repeats_rows = int(seen.sum()) < self.size
        super().__init__(input)

    def own_traits(self) -> Traits:
        return replace(self.input.traits, sliced=True, most_permuted=0)

    def describe(self) -> list[str]:
        return [f"select({self.size} rows, {self._rows.digest})"]

    def title(self) -> str:
        return f"select({self.size:,} rows)"

    def facts(self, fact: Fact) -> Array | None:
        values = self.input.facts(fact)
        return None if values is None else values.take(self._rows.values, axis=0)

    def rows_at(self, epoch: int) -> Callable[[Integers], Refs]:
        block = self.input_block(self.input, epoch)

        def at(positions: Integers) -> Refs:
            refs = block.gather(self._rows.values[positions])
            return with_own_draws(refs, positions) if self.repeats_rows else refs

        return at
