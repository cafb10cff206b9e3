"""Values inside nested containers, and their names."""

from __future__ import annotations

import copy
import dataclasses
import operator
from collections import UserDict
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence

from tfbridge.compat.tensors import known_lengths
from tfbridge.ragged import Ragged, map_tensors

_Change = Callable[[Any], Any]
_BYTES = operator.attrgetter("nbytes")
_PLAIN_TYPES = frozenset({bytes, str, int, float, bool, type(None)})


def _children(node: Any, into_lists: bool) -> Collection[Any] | None:
    """None for a leaf. In a batch, a list is one field."""
    if isinstance(node, Mapping):
        return node.values()
    is_sequence = isinstance(node, (list, tuple) if into_lists else tuple)
    return node if is_sequence and not isinstance(node, PackedSequence) else None


def _like(node: Any, children: list[Any]) -> Any:
    if not isinstance(node, Mapping):
        return node._make(children) if hasattr(node, "_make") else type(node)(children)
    items = dict(zip(node, children, strict=True))
    if isinstance(node, dict | UserDict):
        clone = copy.copy(node)  # keeps a subclass's attributes
        for key, value in items.items():
            clone[key] = value
        return clone
    constructor: Any = type(node)
    try:
        return constructor(items)
    except TypeError:
        return items


def each_leaf(node: Any, *, into_lists: bool = True) -> Iterator[Any]:
    children = _children(node, into_lists)
    if children is None:
        yield node
    for child in children or ():
        yield from each_leaf(child, into_lists=into_lists)


def map_leaves(change: _Change, node: Any, *, into_lists: bool = True) -> Any:
    """The same containers around changed leaves. The original is not modified.

    A list of nothing but strings and numbers is kept as it is, to spare a call for each.
    """
    children = _children(node, into_lists)
    if children is None:
        return change(node)
    if into_lists and _PLAIN_TYPES.issuperset(map(type, children)):
        return node
    changed = [map_leaves(change, child, into_lists=into_lists) for child in children]
    return node if all(map(operator.is_, changed, children)) else _like(node, changed)


def size_of(value: Any) -> int:
    """Roughly the bytes that a value holds. Seeded orders depend on this."""
    if type(value) is dict and {*map(type, value.values())} == {torch.Tensor}:
        with suppress(RuntimeError):  # a sparse one
            return sum(map(_BYTES, value.values()))
    return sum(map(_leaf_size, each_leaf(value)))


def _leaf_size(leaf: Any) -> int:
    if isinstance(leaf, Ragged):
        return _leaf_size(leaf.values)
    if isinstance(leaf, bytes | str):
        return len(leaf)
    try:
        return int(leaf.nbytes)
    except (AttributeError, RuntimeError, TypeError):
        return 8


def replace_tensors(change: Callable[[torch.Tensor], torch.Tensor], batch: Any) -> Any:
    """The batch with `change` applied once to each distinct tensor.

    A jagged tensor is taken apart, so `change` sees its values and its offsets.
    """
    # Holding the originals keeps their ids from being reused.
    seen: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def once(tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) not in seen:
            seen[id(tensor)] = tensor, change(tensor)
        return seen[id(tensor)][1]

    return _replaced(once, batch)


def _replaced(change: _Change, node: Any) -> Any:
    def replaced(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return _replace_jagged(change, leaf) if leaf.layout == torch.jagged else change(leaf)
        if isinstance(leaf, Ragged):
            return map_tensors(change, leaf)
        if isinstance(leaf, PackedSequence):
            # Its batch_sizes must stay on the CPU.
            data, order, inverse = _replaced(change, (leaf.data, *leaf[2:]))
            return PackedSequence(data, leaf.batch_sizes, order, inverse)
        if dataclasses.is_dataclass(leaf) and not isinstance(leaf, type):
            return _replace_fields(change, leaf)
        return leaf

    return map_leaves(replaced, node)


def _replace_fields(change: _Change, original: Any) -> Any:
    names = [field.name for field in dataclasses.fields(original) if hasattr(original, field.name)]
    values = [getattr(original, name) for name in names]
    if (changed := _replaced(change, values)) is values:
        return original
    # dataclasses.replace would run __post_init__ again and refuse init=False fields.
    clone = copy.copy(original)
    for name, value in zip(names, changed, strict=True):
        object.__setattr__(clone, name, value)
    return clone


def _replace_jagged(change: _Change, jagged: Any) -> Any:
    parts = [jagged.values(), jagged.offsets(), jagged.lengths()]
    if (changed := _replaced(change, parts)) is parts:
        return jagged
    values, offsets, lengths = changed
    axis = next(axis for axis, size in enumerate(jagged.shape) if isinstance(size, torch.SymInt))
    # Finding these again on a GPU would make attention wait for the device.
    bounds = known_lengths(jagged)
    return torch.nested.nested_tensor_from_jagged(values, offsets, lengths, axis, **bounds)
