"""`sample`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from tfbridge import native
from tfbridge.columns.memory import Array
from tfbridge.errors import flag, whole_number
from tfbridge.ipc.shared import SharedArray
from tfbridge.order.refs import Integers, Refs
from tfbridge.runtime.node import Node, Traits
from tfbridge.stages.positional import Positional, seekable_count, with_own_draws
from tfbridge.stages.select import as_array

_STREAM = 2**63 + 1  # apart from those of functions and ops


class Sample(Positional):
    name = "sample"
    is_random = True

    def __init__(
        self, input: Node, weights: Any, count: int | None, seed: int, replacement: bool
    ) -> None:
        self._seed, self._replaces = (
            whole_number("seed", seed, None),
            flag("replacement", replacement),
        )
        self.input_count = seekable_count(input, self.name)
        shares = _checked(weights, self.input_count)
        most = self.input_count if self._replaces else int(np.count_nonzero(shares))
        self.size = most if count is None else whole_number("count", count, 0, 2**62)
        if self.size > most and not self._replaces:
            raise ValueError(
                f"sample cannot draw {self.size:,} examples without replacement from the {most:,} "
                "that have a weight; give a smaller count, or replacement=True"
            )
        self._weights = SharedArray(np.cumsum(shares) if self._replaces else shares)
        super().__init__(input)

    def own_traits(self) -> Traits:
        traits = replace(self.input.traits, shuffled=True, reordered_by=self.name, most_permuted=0)
        return replace(traits, rows_vary=True).with_stream(self._seed, draws=True)

    def describe(self) -> list[str]:
        how = f"seed={self._seed}, replacement={self._replaces}"
        return [f"sample({self.size}, weights {self._weights.digest}, {how})"]

    def title(self) -> str:
        return f"sample({self.size:,} rows)"

    def as_stored(self) -> Node:
        return self.input.as_stored()

    def rows_at(self, epoch: int) -> Callable[[Integers], Refs]:
        block, weights = self.input_block(self.input, epoch), self._weights.values
        if not self._replaces:
            # Each row waits a time that shrinks with its weight, and the first to come are drawn.
            rows = np.flatnonzero(weights)
            waits = np.log(-np.log1p(-self._fractions(epoch, rows))) - np.log(weights[rows])
            drawn = rows[np.argsort(waits, kind="stable")[: self.size]]
            return lambda positions: block.gather(drawn[positions])

        def at(positions: Integers) -> Refs:
            points = self._fractions(epoch, positions) * weights[-1]
            order = np.argsort(points)  # searching in order misses far fewer caches
            rows = np.empty_like(positions)
            rows[order] = np.searchsorted(weights, points[order], side="right")
            return with_own_draws(block.gather(rows), positions)

        return at

    def _fractions(self, epoch: int, numbers: Integers) -> Array:
        """Between 0 and 1, and neither."""
        epochs, files = (np.broadcast_to(np.int64(one), len(numbers)) for one in (epoch, 0))
        stream = _STREAM + self.context.first_stream
        words = native.record_words(self._seed % 2**64, stream, epochs, files, numbers, 2)
        fractions: Array = ((words.view(np.uint64) >> np.uint64(12)) + 0.5) / 2**52
        return fractions


def _checked(weights: Any, count: int) -> Array:
    given = as_array(weights)
    if given.dtype.kind not in "biuf" or given.shape != (count,):
        raise ValueError(
            f"sample needs one weight for each of its {count:,} examples, not {given.dtype} values "
            f"of shape {list(given.shape)}. For a weight by class, give weights[labels]"
        )
    shares: Array = given.astype(np.float64)
    for row in np.flatnonzero(~((shares >= 0) & (shares < np.inf)))[:1].tolist():
        raise ValueError(f"weights must be finite and not negative, and row {row} has {given[row]}")
    if not shares.any():
        raise ValueError("sample needs some weight above 0")
    shares /= shares.max()
    return shares
