"""Batches whose rows differ in length."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any, cast

import torch

from tfbridge.errors import whole_number


class Ragged:
    """Rows of different lengths, stored end to end: row i is `values[offsets[i]:offsets[i + 1]]`.

    `values` is itself a Ragged where the rows' items differ in length too.

    ```python
    batch = next(iter(tb.TFRecordDataset("train-*.tfrecord").batch(8)))
    dense, lengths = batch["tokens"].padded(), batch["tokens"].lengths
    ```
    """

    __slots__ = ("offsets", "values")

    def __init__(self, values: Any, offsets: Any) -> None:
        # Tensors in all that is delivered, and NumPy arrays while a batch is being loaded.
        self.values = values
        self.offsets = offsets

    @property
    def lengths(self) -> torch.Tensor:
        """The length of each row."""
        return torch.diff(self.offsets)

    @property
    def dtype(self) -> torch.dtype:
        """The type of the values."""
        return self._values.dtype

    @property
    def device(self) -> torch.device:
        """Where the values are."""
        return self._values.device

    @property
    def _values(self) -> torch.Tensor | Ragged:
        return cast("torch.Tensor | Ragged", self.values)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, index: Any) -> torch.Tensor | Ragged:
        """One row; or a Ragged of the rows that a slice, a mask or a list of numbers chooses."""
        if isinstance(index, list) or getattr(index, "ndim", 0) > 0:
            return self._chosen(index)
        if isinstance(index, slice):
            start, stop, step = index.indices(len(self))
            if step != 1:
                return self._chosen([*range(start, stop, step)])
            offsets = self.offsets[start : max(start, stop) + 1]
            return Ragged(self.values[int(offsets[0]) : int(offsets[-1])], offsets - offsets[0])
        row = operator.index(index)
        if not -len(self) <= row < len(self):
            raise IndexError(f"row {row} is out of range for {len(self)} rows")
        row %= len(self)
        return self._values[int(self.offsets[row]) : int(self.offsets[row + 1])]

    def _chosen(self, index: Any) -> Ragged:
        offsets = self.offsets
        rows = torch.arange(len(self), device=offsets.device)[index]
        if rows.ndim != 1:
            raise IndexError(f"rows are chosen along one axis, not {rows.ndim}")
        lengths = self.lengths[rows]
        own = torch.cat([offsets.new_zeros(1), lengths.cumsum(0)])
        moves = (offsets[rows] - own[:-1]).repeat_interleave(lengths)
        return Ragged(self.values[torch.arange(len(moves), device=offsets.device) + moves], own)

    def __iter__(self) -> Iterator[torch.Tensor | Ragged]:
        return (self.values[start:stop] for start, stop in pairwise(self.offsets.tolist()))

    def __repr__(self) -> str:
        return f"Ragged(values={self.values!r}, offsets={self.offsets!r})"

    def tolist(self) -> list[Any]:
        """The rows as nested Python lists."""
        return [row.tolist() for row in self]

    def padded(self, value: float = 0, *, length: int | None = None) -> torch.Tensor:
        """A dense [rows, length, ...] tensor, with `value` after the end of each row.

        By default `length` is the longest row's. A row that is longer is an error.
        """
        values = self.values.padded(value) if isinstance(self.values, Ragged) else self.values
        lengths = self.lengths
        longest = int(lengths.max()) if len(self) else 0
        if length is not None and longest > whole_number("length", length):
            raise ValueError(
                f"row {int(lengths.argmax())} has {longest:,} items, more than length={length}; "
                f"to cut it, use padded()[:, :{length}]"
            )
        longest = longest if length is None else length
        dense = values.new_full((len(self), longest, *values.shape[1:]), value)
        dense[torch.arange(longest, device=lengths.device) < lengths[:, None]] = values
        return dense

    def nested(self) -> torch.Tensor:
        """The same rows as a jagged `torch.nested` tensor, without a copy."""
        if isinstance(self.values, Ragged):
            raise ValueError("a nested tensor has one ragged axis and this has two: use padded()")
        return torch.nested.nested_tensor_from_jagged(self.values, self.offsets)

    def to(self, *args: Any, **kwargs: Any) -> Ragged:
        """As `Tensor.to`. The offsets follow the device and stay int64."""
        values = self.values.to(*args, **kwargs)
        non_blocking = kwargs.get("non_blocking", False)
        return Ragged(values, self.offsets.to(values.device, non_blocking=non_blocking))

    def cpu(self) -> Ragged:
        """As `Tensor.cpu`."""
        return self.to("cpu")

    def cuda(self, device: Any = None, non_blocking: bool = False) -> Ragged:
        """As `Tensor.cuda`."""
        return map_tensors(lambda part: part.cuda(device, non_blocking), self)

    def pin_memory(self) -> Ragged:
        """As `Tensor.pin_memory`."""
        return map_tensors(torch.Tensor.pin_memory, self)

    def is_pinned(self) -> bool:
        """As `Tensor.is_pinned`."""
        return self._values.is_pinned() and bool(self.offsets.is_pinned())

    def record_stream(self, stream: Any) -> None:
        """As `Tensor.record_stream`."""
        self.values.record_stream(stream)
        self.offsets.record_stream(stream)


def map_tensors(change: Callable[[torch.Tensor], torch.Tensor], ragged: Ragged) -> Ragged:
    """Apply `change` to the values and the offsets at every level."""
    inner = ragged.values
    values = map_tensors(change, inner) if isinstance(inner, Ragged) else change(inner)
    return Ragged(values, change(ragged.offsets))


_VARIABLE = "_tfbridge_variable"


def mark_variable(row: torch.Tensor) -> torch.Tensor:
    """Have `collate` make a Ragged of this row even where its neighbours share its length."""
    setattr(row, _VARIABLE, True)
    return row


def is_variable(row: object) -> bool:
    return hasattr(row, _VARIABLE)
