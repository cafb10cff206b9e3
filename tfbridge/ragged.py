"""Batches whose rows differ in length, and the collate function that makes them."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from tfbridge.errors import SchemaError


class Ragged:
    """Rows of different lengths, stored end to end: row i is `values[offsets[i]:offsets[i + 1]]`.

    `values` is itself a Ragged where the rows' items differ in length too.
    """

    __slots__ = ("offsets", "values")

    def __init__(self, values: torch.Tensor | Ragged, offsets: torch.Tensor) -> None:
        self.values = values
        self.offsets = offsets

    @property
    def lengths(self) -> torch.Tensor:
        """The length of each row."""
        return self.offsets.diff()

    @property
    def dtype(self) -> torch.dtype:
        """The type of the values."""
        return self.values.dtype

    @property
    def device(self) -> torch.device:
        """Where the values are."""
        return self.values.device

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, index: int | slice) -> torch.Tensor | Ragged:
        if isinstance(index, slice):
            start, stop, step = index.indices(len(self))
            if step != 1:
                raise ValueError(f"a Ragged is sliced with step 1, not {step}")
            offsets = self.offsets[start : max(start, stop) + 1]
            return Ragged(self.values[int(offsets[0]) : int(offsets[-1])], offsets - offsets[0])
        row = operator.index(index)
        if not -len(self) <= row < len(self):
            raise IndexError(f"row {row} is out of range for {len(self)} rows")
        row %= len(self)
        return self.values[int(self.offsets[row]) : int(self.offsets[row + 1])]

    def __iter__(self) -> Iterator[torch.Tensor | Ragged]:
        return (self.values[start:stop] for start, stop in pairwise(self.offsets.tolist()))

    def __repr__(self) -> str:
        return f"Ragged(values={self.values!r}, offsets={self.offsets!r})"

    def tolist(self) -> list[Any]:
        """The rows as nested Python lists."""
        return [row.tolist() for row in self]

    def padded(self, value: float = 0) -> torch.Tensor:
        """A dense [rows, longest, ...] tensor, with `value` after the end of each row."""
        values = self.values.padded(value) if isinstance(self.values, Ragged) else self.values
        lengths = self.lengths
        longest = int(lengths.max()) if len(self) else 0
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
        return self.values.is_pinned() and self.offsets.is_pinned()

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


def collate(examples: Sequence[Any]) -> Any:
    """Batch examples as `Dataset.batch` does; for `DataLoader(collate_fn=tb.collate)`.

    Tensors are stacked, and text and bytes become lists. Fields declared with a variable length,
    and any others whose lengths differ, become Ragged.
    """
    return _collate(examples, "example")


def has_rows(batch: Any, count: int) -> bool:
    """Whether every field has `count` rows, as `example_of` needs."""
    if isinstance(batch, Mapping | tuple):
        parts = batch.values() if isinstance(batch, Mapping) else batch
        return all(has_rows(part, count) for part in parts)
    is_sized = isinstance(batch, Ragged | list) or getattr(batch, "ndim", 0) > 0
    return is_sized and len(batch) == count


def example_of(batch: Any, row: int) -> Any:
    """Undoes `collate` for one row."""
    if isinstance(batch, Mapping):
        return {key: example_of(value, row) for key, value in batch.items()}
    if isinstance(batch, tuple):
        parts = [example_of(part, row) for part in batch]
        return type(batch)(*parts) if hasattr(batch, "_fields") else tuple(parts)
    value = batch[row]
    return mark_variable(value) if isinstance(batch, Ragged) and torch.is_tensor(value) else value


def _collate(items: Sequence[Any], name: str) -> Any:
    first = items[0]
    if isinstance(first, Mapping):
        for item in items:
            if item.keys() != first.keys():
                raise SchemaError(
                    f"cannot batch examples with different fields: {list(first)} and {list(item)}"
                )
        return {key: _collate([item[key] for item in items], key) for key in first}
    if isinstance(first, tuple):
        parts = [_collate(part, name) for part in zip(*items, strict=True)]
        return type(first)(*parts) if hasattr(first, "_fields") else tuple(parts)
    if isinstance(first, np.ndarray) and first.dtype.kind not in "biufc":
        return list(items)
    if any(isinstance(item, np.ndarray | torch.Tensor) for item in items):
        items = [
            item if torch.is_tensor(item) else torch.as_tensor(np.array(item)) for item in items
        ]
    if isinstance(items[0], torch.Tensor | Ragged):
        return _stack(items, name, all(map(is_variable, items)))
    if isinstance(first, bool | int | float | np.number | np.bool_):
        numbers = torch.from_numpy(np.array(items))
        python_floats = numbers.dtype == torch.float64 and not isinstance(first, np.generic)
        return numbers.to(torch.get_default_dtype()) if python_floats else numbers
    return list(items)


def _stack(rows: Sequence[Any], name: str, ragged: bool) -> torch.Tensor | Ragged:
    if isinstance(rows[0], Ragged):
        items = [item for row in rows for item in row]
        values = _stack(items, name, ragged=True) if items else rows[0]
        return Ragged(values, _offsets(rows))
    shapes = list(dict.fromkeys(tuple(row.shape) for row in rows))
    if len(shapes) == 1 and not (ragged and shapes[0]):
        stacked: torch.Tensor = default_collate(list(rows))
        return stacked
    images = not ragged and rows[0].dtype == torch.uint8 and _may_be_image(shapes[0])
    if (images and len(shapes) > 1) or not all(
        shape and shape[1:] == shapes[0][1:] for shape in shapes
    ):
        raise SchemaError(unequal_shapes(name, shapes[0], shapes[1]))
    return Ragged(torch.cat(list(rows)), _offsets(rows))


def _offsets(rows: Sequence[Any]) -> torch.Tensor:
    return torch.tensor([0, *accumulate(len(row) for row in rows)])


def _may_be_image(shape: Sequence[int]) -> bool:
    return len(shape) == 3 and shape[2] in (1, 3, 4)


def unequal_shapes(name: str | None, one: Sequence[int], other: Sequence[int]) -> str:
    """What to tell a user whose batch mixes two shapes. With no name, the caller adds it."""
    problem = f"cannot batch shapes {list(one)} and {list(other)}{f' of {name!r}' * bool(name)}. "
    resize = "tb.vision.Resize((height, width))"
    if len(one) != len(other):
        return problem + "Give every example the same number of axes, in a map before batch"
    if _may_be_image(one[-3:]) and _may_be_image(other[-3:]) and one[-1] != other[-1]:
        return problem + "Give images the same channels, as with tb.Image(channels=3)"
    if _may_be_image(one[-3:]) and one[-3:] != other[-3:]:
        remedy = f".transform({{{name!r}: [{resize}]}})" if name else f"transform it with {resize}"
        return problem + f"Give images one size first: {remedy}"
    return problem + (
        "Pad them to one shape in a map before batch; or, if one axis differs, move it to the "
        "front there, which gives a tb.Ragged"
    )
