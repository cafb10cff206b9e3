"""Single examples into a batch, and back."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from tfbridge.columns.memory import LARGE_BYTES, Memory
from tfbridge.columns.tree import each_leaf, map_leaves
from tfbridge.errors import SchemaError
from tfbridge.ragged import Ragged, is_variable, mark_variable


def collate(examples: Sequence[Any]) -> Any:
    """Batch examples as `Dataset.batch` does; for `DataLoader(collate_fn=tb.collate)`.

    Tensors are stacked, and text and bytes become lists. Fields declared with a variable length,
    and any others whose lengths differ, become Ragged.

    ```python
    batch = tb.collate(list(tb.TFRecordDataset("train-*.tfrecord").take(8)))
    ```
    """
    return collated(examples, "example", None)


def has_rows(batch: Any, count: int) -> bool:
    """Whether every field has `count` rows, as `example_of` needs."""
    return all(
        (isinstance(field, Ragged | list) or getattr(field, "ndim", 0) > 0) and len(field) == count
        for field in each_leaf(batch, into_lists=False)
    )


def example_of(batch: Any, row: int) -> Any:
    """Undoes `collate` for one row."""

    def row_of(field: Any) -> Any:
        value = field[row]
        is_row = isinstance(field, Ragged) and torch.is_tensor(value)
        return mark_variable(value) if is_row else value

    return map_leaves(row_of, batch, into_lists=False)


def is_plain(tensor: Any) -> bool:
    """Whether this is a dense CPU tensor that is nothing but its numbers."""
    dense = type(tensor) is torch.Tensor and tensor.layout == torch.strided and not tensor.is_nested
    return dense and tensor.is_cpu and not tensor.is_quantized and not tensor.requires_grad


def stacked(tensors: Sequence[Any], memory: Memory) -> torch.Tensor:
    """`torch.stack`, into `memory` if the result is large."""
    first, out = tensors[0], None
    is_large = is_plain(first) and len(tensors) * first.nbytes >= LARGE_BYTES
    if is_large and all(is_plain(one) and one.dtype == first.dtype for one in tensors):
        block = memory.tensor(memory.empty([len(tensors) * first.nbytes], np.uint8))
        out = block.view(first.dtype).view(len(tensors), *first.shape)
    return torch.stack([*tensors], out=out)


def collated(items: Sequence[Any], name: str, memory: Memory | None) -> Any:
    first = items[0]
    if isinstance(first, Mapping):
        for item in items:
            if item.keys() != first.keys():
                raise SchemaError(
                    f"cannot batch examples with different fields: {list(first)} and {list(item)}"
                )
        return {key: collated([item[key] for item in items], key, memory) for key in first}
    if isinstance(first, tuple):
        parts = [collated(part, name, memory) for part in zip(*items, strict=True)]
        return type(first)(*parts) if hasattr(first, "_fields") else tuple(parts)
    if isinstance(first, np.ndarray) and first.dtype.kind not in "biufc":
        return list(items)
    if any(isinstance(item, np.ndarray | torch.Tensor) for item in items):
        items = [
            item if torch.is_tensor(item) else torch.as_tensor(np.array(item)) for item in items
        ]
    if isinstance(items[0], torch.Tensor | Ragged):
        return _stack(items, name, all(map(is_variable, items)), memory)
    if isinstance(first, bool | int | float | np.number | np.bool_):
        numbers = torch.from_numpy(np.array(items))
        python_floats = numbers.dtype == torch.float64 and not isinstance(first, np.generic)
        return numbers.to(torch.get_default_dtype()) if python_floats else numbers
    return list(items)


def _stack(
    rows: Sequence[Any], name: str, ragged: bool, memory: Memory | None
) -> torch.Tensor | Ragged:
    if isinstance(rows[0], Ragged):
        items = [item for row in rows for item in row]
        values = _stack(items, name, True, memory) if items else rows[0]
        return Ragged(values, _offsets(rows))
    shapes = list(dict.fromkeys(tuple(row.shape) for row in rows))
    if len(shapes) == 1 and not (ragged and shapes[0]):
        dense: torch.Tensor = stacked(rows, memory) if memory else default_collate(list(rows))
        return dense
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
    return problem + "Pad them with batch(pad=0), or give them one shape in a map before batch"
