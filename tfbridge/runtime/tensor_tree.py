"""Replacing the tensors inside a nested batch."""

from __future__ import annotations

import copy
import dataclasses
import operator
from collections import UserDict
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence

from tfbridge.ragged import Ragged, map_tensors

_Change = Callable[[torch.Tensor], torch.Tensor]
_PLAIN_TYPES = frozenset({bytes, str, int, float, bool, type(None)})


def replace_tensors(change: _Change, batch: Any) -> Any:
    """The batch with `change` applied once to each distinct tensor. The original is not modified.

    A jagged tensor is taken apart, so `change` sees its values and its offsets.
    """
    # Holding the originals keeps their ids from being reused.
    seen: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def change_once(tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) not in seen:
            seen[id(tensor)] = tensor, change(tensor)
        return seen[id(tensor)][1]

    return _replace(change_once, batch)


def _replace(change: _Change, node: Any) -> Any:
    if isinstance(node, torch.Tensor):
        return _replace_jagged(change, node) if node.layout == torch.jagged else change(node)
    if isinstance(node, Ragged):
        return map_tensors(change, node)
    if isinstance(node, PackedSequence):
        # Its batch_sizes must stay on the CPU.
        data, order, inverse = _replace(change, (node.data, *node[2:]))
        return PackedSequence(data, node.batch_sizes, order, inverse)
    if isinstance(node, Mapping):
        values = _changed_children(change, list(node.values()))
        return node if values is None else _mapping_like(node, dict(zip(node, values, strict=True)))
    if isinstance(node, list | tuple):
        items = _changed_children(change, node)
        if items is None:
            return node
        return node._make(items) if hasattr(node, "_make") else type(node)(items)
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        return _replace_fields(change, node)
    return node


def _changed_children(change: _Change, children: Collection[Any]) -> list[Any] | None:
    """The new children, or None when their container can be kept."""
    if _PLAIN_TYPES.issuperset(map(type, children)):  # no Python call for each string
        return None
    changed = [_replace(change, child) for child in children]
    return None if all(map(operator.is_, changed, children)) else changed


def _mapping_like(original: Mapping[Any, Any], items: dict[Any, Any]) -> Any:
    if isinstance(original, dict | UserDict):
        clone = copy.copy(original)  # keeps a subclass's attributes
        for key, value in items.items():
            clone[key] = value
        return clone
    constructor: Any = type(original)
    try:
        return constructor(items)
    except TypeError:
        return items


def _replace_fields(change: _Change, original: Any) -> Any:
    names = [field.name for field in dataclasses.fields(original) if hasattr(original, field.name)]
    values = _changed_children(change, [getattr(original, name) for name in names])
    if values is None:
        return original
    # dataclasses.replace would run __post_init__ again and refuse init=False fields.
    clone = copy.copy(original)
    for name, value in zip(names, values, strict=True):
        object.__setattr__(clone, name, value)
    return clone


def _replace_jagged(change: _Change, jagged: Any) -> Any:
    parts = _changed_children(change, (jagged.values(), jagged.offsets(), jagged.lengths()))
    if parts is None:
        return jagged
    values, offsets, lengths = parts
    axis = next(axis for axis, size in enumerate(jagged.shape) if isinstance(size, torch.SymInt))
    # Finding these again on a GPU would make attention wait for the device.
    known_bounds = {
        name: bound
        for name in ("min_seqlen", "max_seqlen")
        if (bound := getattr(jagged, f"_maybe_{name}", None)) is not None
    }
    return torch.nested.nested_tensor_from_jagged(values, offsets, lengths, axis, **known_bounds)
