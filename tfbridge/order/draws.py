"""Seeded, weighted draws among several orders."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from tfbridge import native
from tfbridge.order.refs import Block, BlockReader, Computed, Integers, Refs, gather, joined

_FIRST_RUN, LONGEST_RUN = 1 << 12, 1 << 20


class Run(NamedTuple):
    """Draws in a row that each gave a record, and the records that each input gave to them."""

    drawn: int  # before it
    retired: tuple[int, ...]
    draws: native.Draws
    parts: dict[int, Block]

    def block(self, first_files: Integers) -> Computed:
        """Only the positions that are asked for are worked out."""

        def at(positions: Integers) -> Refs:
            inputs, ranks = self.draws.find(positions)
            refs = gather(self.parts.__getitem__, inputs, ranks)
            refs.file[:] += first_files[inputs]
            return refs

        return Computed(at, len(self.draws))


@dataclass(frozen=True)
class Sampler:
    weights: tuple[float, ...]
    seed: int
    stops_at_first: bool

    def runs(
        self,
        inputs: Sequence[BlockReader],
        stream: int,
        drawn: int = 0,
        retired: Sequence[int] = (),
        longest: int = LONGEST_RUN,
    ) -> Iterator[Run]:
        """An input is read only when a draw needs it. A draw that finds it empty retires it."""
        retired, most = tuple(retired), _FIRST_RUN if longest <= LONGEST_RUN else longest
        while len(retired) < len(inputs):
            weights = np.array(self.weights)
            weights[[*retired]] = 0
            ends, short = [*accumulate(weights.tolist())], -1
            while short < 0 or inputs[short].available(1):
                limits = [min(one.ready, most) for one in inputs]
                draws = native.Draws(self.seed % 2**64, stream % 2**64, ends, drawn, most, limits)
                if len(draws):
                    counts = enumerate(draws.counts)
                    parts = [{at: joined(inputs[at].read(count)) for at, count in counts if count}]
                    yield Run(drawn, retired, draws, parts.pop())
                drawn, short = drawn + len(draws), draws.short_input
                most = min(2 * most, longest) if short < 0 else most
            if self.stops_at_first:
                return
            drawn, retired = drawn + 1, (*retired, short)
