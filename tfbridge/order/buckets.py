"""Batches of similar length, and how a last few are split to give every rank one."""

from __future__ import annotations

import heapq
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tfbridge.order.refs import Integers, ascending
from tfbridge.order.shares import even_part


@dataclass(frozen=True)
class Limits:
    max_tokens: int | None
    batch_size: int | None
    multiple: int

    def padded(self, length: int) -> int:
        return -(-length // self.multiple) * self.multiple

    def batches(self, lengths: Integers) -> tuple[Integers, list[int]]:
        """The rows, longest first, and the edges of the batches among them."""
        order = ascending(lengths.max() - lengths)
        edges, count = [0], len(order)
        while (start := edges[-1]) < count:
            rows = self.batch_size or count
            if self.max_tokens:
                width = self.padded(max(lengths.item(order[start]), 1))
                rows = min(rows, max(self.max_tokens // width, 1))
            edges.append(min(start + rows, count))
        return order, edges

    def are_too_long(self, lengths: Integers) -> np.ndarray:
        most = self.max_tokens // self.multiple * self.multiple if self.max_tokens else np.inf
        return lengths > most


def split_into(sizes: Sequence[int], parts: int) -> list[tuple[int, range]] | None:
    """Cut batches of these sizes into so many, if they can be: each one's batch and rows."""
    if not len(sizes) <= parts <= sum(sizes):
        return None
    largest = [(-float(size), place, 1) for place, size in enumerate(sizes)]
    heapq.heapify(largest)
    for _ in range(parts - len(sizes)):
        _, place, count = largest[0]
        heapq.heapreplace(largest, (-sizes[place] / (count + 1), place, count + 1))
    return [
        (place, range(start, start + size))
        for place, count in sorted(one[1:] for one in largest)
        for start, size in (even_part(sizes[place], count, part) for part in range(count))
    ]
