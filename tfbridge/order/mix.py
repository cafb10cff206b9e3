"""Seeded, weighted sampling from several orders."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tfbridge import native
from tfbridge.order.deal import ENDLESS, Share
from tfbridge.order.records import Order, unread
from tfbridge.order.refs import Blocks, Computed, Cursor, Integers, concatenate

_BLOCK = 4096


@dataclass(frozen=True)
class Sampler:
    weights: tuple[float, ...]
    seed: int
    stop_at_first: bool

    def choices(self, stream: int, start: int, count: int, retired: Sequence[int]) -> Integers:
        """The inputs that draws `start` onwards pick."""
        active = np.delete(np.arange(len(self.weights)), [*retired])
        ends = np.cumsum(np.take(self.weights, active))
        draws = native.philox_words(self.seed % 2**64, stream, start, count) / 2**32
        chosen: Integers = active[np.searchsorted(ends, draws * ends[-1], side="right")]
        return chosen

    def stream(self, epoch: int) -> int:
        # Stopping at the first, the length depends on the draws, and it must not vary by epoch.
        return 0 if self.stop_at_first else epoch


@dataclass(frozen=True)
class Mixed:
    """File numbers run on from one input's to the next, from `first_files`."""

    inputs: Sequence[Order]
    first_files: Sequence[int]
    sampler: Sampler

    def length(self) -> int:
        lengths = [order.length() for order in self.inputs]
        if not self.sampler.stop_at_first or min(lengths) > ENDLESS // 2:
            return sum(lengths)
        cursors = [Cursor([Computed(unread, min(length, 2**62))]) for length in lengths]
        total = 0
        for chosen in self._choices(cursors, 0):
            for cursor, taken in zip(cursors, np.bincount(chosen).tolist(), strict=False):
                cursor.skip(taken)
            total += len(chosen)
        return total

    def blocks(self, epoch: int, share: Share | None) -> Blocks:
        cursors = [Cursor(order.blocks(epoch, None)) for order in self.inputs]
        for chosen in self._choices(cursors, epoch):
            counts = np.bincount(chosen, minlength=len(cursors))
            pairs = zip(cursors, counts.tolist(), strict=True)
            refs = concatenate([block for cursor, count in pairs for block in cursor.read(count)])
            order = np.argsort(np.argsort(chosen, kind="stable"))
            mixed = refs.gather(order)
            mixed.file[:] += np.take(self.first_files, chosen)
            yield mixed

    def _choices(self, cursors: list[Cursor], epoch: int) -> Iterator[Integers]:
        """Runs of choices that the cursors can supply. The caller takes them before the next."""
        drawn, retired = 0, list[int]()
        while len(retired) < len(cursors):
            chosen = self.sampler.choices(self.sampler.stream(epoch), drawn, _BLOCK, retired)
            reach = _BLOCK
            for place in np.unique(chosen).tolist():
                turns = np.flatnonzero(chosen == place)
                if (has := cursors[place].available(len(turns))) < len(turns):
                    reach = min(reach, int(turns[has]))
            if reach:
                yield chosen[:reach]
            drawn += min(reach + 1, _BLOCK)
            if reach < _BLOCK:
                if self.sampler.stop_at_first:
                    return
                retired.append(int(chosen[reach]))
