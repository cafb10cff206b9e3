"""What a queue's elements look like: checking them, splitting batches and making batches."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from tfbridge.columns.collate import collate
from tfbridge.errors import SchemaError, whole_number


@dataclass(frozen=True)
class Component:
    label: str
    dtype: torch.dtype | None  # None for strings
    shape: tuple[int | None, ...] | None

    def checked(self, value: Any) -> Any:
        """A copy, so that a producer may reuse its buffer."""
        if self.dtype is None:
            value = np.array(value, object)
            if not all(isinstance(one, str | bytes) for one in value.flat):
                raise SchemaError(f"{self.label} must hold str or bytes, not {value.tolist()!r}")
        else:
            value = self._tensor(value, self.dtype)
        if self.shape is not None and (
            len(self.shape) != value.ndim
            or any(n not in (None, m) for n, m in zip(self.shape, value.shape, strict=True))
        ):
            raise SchemaError(
                f"{self.label} must have shape {list(self.shape)}, not {list(value.shape)}"
            )
        return value.tolist() if self.dtype is None else value

    def batch(self, values: Sequence[Any]) -> Any:
        if self.dtype is None:
            return list(values)
        if values:
            return collate([{self.label: value} for value in values])[self.label]
        return torch.empty((0, *(n or 0 for n in self.shape or ())), dtype=self.dtype)

    def _tensor(self, value: Any, dtype: torch.dtype) -> torch.Tensor:
        if isinstance(value, torch.Tensor):
            if value.dtype != dtype:
                raise SchemaError(f"{self.label} must be {dtype}, not {value.dtype}")
            return value.detach().clone()
        try:
            array = np.array(value, order="C")
            given = torch.from_numpy(array.astype(array.dtype.newbyteorder("="), copy=False))
        except (TypeError, ValueError) as error:
            raise SchemaError(f"{self.label} must be an array of {dtype}: {error}") from None
        if array.size and not torch.can_cast(given.dtype, dtype):
            raise SchemaError(f"{self.label} must be {dtype}, not {array.dtype}")
        tensor = given.to(dtype)
        narrowed = given.dtype != dtype and not (dtype.is_floating_point or dtype.is_complex)
        if narrowed and not np.array_equal(tensor.numpy(), array):
            raise SchemaError(
                f"{self.label} must fit in {dtype}, and has {array.min()} to {array.max()}"
            )
        return tensor


class Declared:
    """As in TensorFlow: one value, a tuple of several, or with names a dict."""

    def __init__(self, dtypes: Any, shapes: Any, names: Sequence[str] | str | None) -> None:
        dtypes = list(dtypes) if isinstance(dtypes, list | tuple) else [dtypes]
        if not dtypes:
            raise ValueError("dtypes is empty; give None for a queue of anything")
        if shapes is None:
            shapes = [None] * len(dtypes)
        elif len(dtypes) == 1 and all(n is None or hasattr(n, "__index__") for n in shapes):
            shapes = [shapes]
        self._names = [names] if isinstance(names, str) else None if names is None else [*names]
        labels = range(len(dtypes)) if self._names is None else self._names
        if not len(dtypes) == len(shapes) == len(labels) == len(set(labels)):
            raise ValueError(
                f"{len(dtypes)} dtypes need as many shapes and different names, not "
                f"shapes={shapes!r} and names={names!r}"
            )
        self._components = [
            Component(f"component {label!r}", _dtype(dtype), _shape(shape))
            for label, dtype, shape in zip(labels, dtypes, shapes, strict=True)
        ]

    def checked(self, element: Any) -> Any:
        return self._row(self._parts(element))

    def split(self, batch: Any) -> list[Any]:
        return [self._row(row) for row in _rows(self._parts(batch))]

    def batch(self, elements: list[Any]) -> Any:
        rows = [self._parts(element) for element in elements]
        return self._whole(
            [one.batch([row[at] for row in rows]) for at, one in enumerate(self._components)]
        )

    def _row(self, parts: Sequence[Any]) -> Any:
        pairs = zip(self._components, parts, strict=True)
        return self._whole([component.checked(part) for component, part in pairs])

    def _parts(self, element: Any) -> Sequence[Any]:
        is_dict, count = isinstance(element, Mapping), len(self._components)
        if self._names is not None:
            if not is_dict or set(element) != set(self._names):
                given = list(element) if is_dict else type(element).__name__
                raise SchemaError(f"this queue takes dicts of {self._names}, not {given}")
            return [element[name] for name in self._names]
        if is_dict:
            raise SchemaError("a queue with dtypes needs names= to take dicts")
        if count == 1:
            return [element]
        if not isinstance(element, list | tuple) or len(element) != count:
            raise SchemaError(f"this queue takes tuples of {count} components, not {element!r}")
        return element

    def _whole(self, parts: list[Any]) -> Any:
        if self._names is not None:
            return dict(zip(self._names, parts, strict=True))
        return parts[0] if len(parts) == 1 else tuple(parts)


class Undeclared:
    """Any Python values, neither checked nor copied."""

    def checked(self, element: Any) -> Any:
        return element

    def split(self, batch: Any) -> list[Any]:
        if isinstance(batch, Mapping):
            rows = _rows([self.split(column) for column in batch.values()])
            return [dict(zip(batch, row, strict=True)) for row in rows]
        if isinstance(batch, tuple):
            return _rows([self.split(column) for column in batch])
        return [value for (value,) in _rows([batch])]

    def batch(self, elements: list[Any]) -> Any:
        return collate(elements) if elements else []


def _rows(columns: Sequence[Any]) -> list[tuple[Any, ...]]:
    for column in columns:
        scalar = isinstance(column, str | bytes) or getattr(column, "ndim", 1) == 0
        if scalar or not hasattr(column, "__len__"):
            raise SchemaError(f"enqueue_many needs a first axis to split, and {column!r} has none")
    lengths = [len(column) for column in columns]
    if len(set(lengths)) > 1:
        raise SchemaError(f"enqueue_many needs components of one length, not {lengths}")
    return list(zip(*columns, strict=True))


def _dtype(dtype: Any) -> torch.dtype | None:
    if isinstance(dtype, torch.dtype):
        return dtype
    name = getattr(dtype, "name", dtype)  # NumPy's and TensorFlow's dtypes both have one
    if name in (str, bytes, "string"):
        return None
    found = getattr(torch, np.dtype(name).name if isinstance(name, type) else str(name), None)
    if not isinstance(found, torch.dtype):
        raise TypeError(f"a dtype is numeric, such as 'float32', or 'string'; not {dtype!r}")
    return found


def _shape(shape: Any) -> tuple[int | None, ...] | None:
    if shape is None:
        return None
    if hasattr(shape, "__index__"):
        raise TypeError(f"shapes takes one tuple for each dtype, not {shape!r}")
    return tuple(None if n is None else whole_number("a dimension", n) for n in shape)
