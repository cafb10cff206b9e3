"""Batches that a Loader's worker loaded together travel as the columns that they were loaded in.

They are cut apart on arrival, so the worker makes no tensor for each field of each batch.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, repeat
from math import prod
from operator import getitem
from typing import Any

import numpy as np
import torch

from tfbridge import native
from tfbridge.columns.memory import Array, Memory, is_copied
from tfbridge.ipc.segments import SharedMemory
from tfbridge.ipc.sending import keep_with


@dataclass(slots=True)
class _Table:
    """Arrives as a list of batches."""

    columns: dict[str, Array]
    sizes: Sequence[int]

    def __reduce__(self) -> tuple[Any, ...]:
        # Columns that will be copied apart on arrival share a block, as there may be hundreds.
        small = {name: one for name, one in self.columns.items() if is_copied(one, len(self.sizes))}
        order = sorted(small, key=lambda name: -small[name].itemsize)  # which keeps each aligned
        starts = [*accumulate((small[name].nbytes for name in order), initial=0)]
        block = _SHARED.empty([starts.pop()], np.uint8)
        native.Spans.of([_bytes(small[name]) for name in order]).join_into(block)
        places = dict(zip(order, zip(repeat(torch.from_numpy(block)), starts), strict=True))
        sent = {
            name: (one.shape, one.dtype, *(places.get(name) or (torch.from_numpy(_bytes(one)), 0)))
            for name, one in self.columns.items()
        }
        return _batches, (sent, self.sizes)


@dataclass(slots=True)
class Rows:
    """Arrives as one batch. Those of a table should share a pickle, which holds it once."""

    table: _Table
    number: int
    nbytes: int

    def __reduce__(self) -> tuple[Any, ...]:
        return getitem, (self.table, self.number)


class TableMemory(SharedMemory):
    """For a worker whose batches are only pickled."""

    def batches(self, columns: dict[str, Array], sizes: Sequence[int]) -> list[Any]:
        table = _Table(columns, sizes)
        row_bytes = sum(one.itemsize * prod(one.shape[1:]) for one in columns.values())
        return [Rows(table, number, size * row_bytes) for number, size in enumerate(sizes)]


class _Received(Memory):
    def views(self, array: Array, sizes: Sequence[int]) -> Sequence[torch.Tensor]:
        tensors = super().views(array, sizes)
        for tensor in tensors:
            keep_with(tensor.untyped_storage(), array)
        return tensors


_SHARED, _RECEIVED = SharedMemory(), _Received()


def _bytes(array: Array) -> Array:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def _batches(
    sent: dict[str, tuple[Any, Any, torch.Tensor, int]], sizes: Sequence[int]
) -> list[Any]:
    columns = {
        name: np.ndarray(shape, dtype, content.numpy(), start)
        for name, (shape, dtype, content, start) in sent.items()
    }
    return _RECEIVED.batches(columns, sizes)
