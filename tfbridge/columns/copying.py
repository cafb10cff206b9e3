"""Copies a value, with the arrays in whatever containers it has."""

from __future__ import annotations

import copy
import dataclasses
from collections import UserDict
from collections.abc import Callable, Iterator
from types import FunctionType, MappingProxyType
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from tfbridge.columns.tree import each_leaf
from tfbridge.ragged import is_variable, mark_variable

_IMMUTABLE = (str, bytes, int, float, np.number, np.bool_, type(None), type, FunctionType)


class _Cloning(TorchFunctionMode):
    """`deepcopy` would otherwise copy the whole storage behind each view."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.__deepcopy__:
            return copied(args[0])
        return func(*args, **(kwargs or {}))


def copied(value: Any) -> Any:
    if isinstance(value, _IMMUTABLE):
        return value
    if isinstance(value, torch.Tensor):
        if value.requires_grad and value.is_leaf:  # which torch does not let anyone overwrite
            return value
        return mark_variable(value.clone()) if is_variable(value) else value.clone()
    if isinstance(value, memoryview):
        return np.array(value).data
    if type(value) is np.ndarray and not value.dtype.hasobject:
        return value.copy()
    if type(value) is dict:
        return {name: copied(item) for name, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(copied, value))
    if isinstance(value, MappingProxyType):
        return MappingProxyType(copied(dict(value)))
    try:
        with _Cloning():
            return copy.deepcopy(value)
    except TypeError as error:
        if isinstance(value, dict | list | tuple | UserDict) or dataclasses.is_dataclass(value):
            error.add_note("Loading runs ahead, so values are copied; give this one as a dict")
            raise
        return value  # a handle, such as an open file


class ReuseGuard:
    """Copies a function's results if it writes each into the same array, as its first two show."""

    def __init__(self) -> None:
        self._first: dict[int, Any] | None = None  # kept, so that their memory is not used again
        self._copies: bool | None = None

    def call(self, function: Callable[..., Any], value: Any, *rest: Any) -> Any:
        given = dict(_arrays(value)) if self._copies is None else {}
        result = function(value, *rest)
        if self._copies is None:
            made = {address: array for address, array in _arrays(result) if address not in given}
            if self._first is None:
                self._first = made
            else:
                self._copies, self._first = not made.keys().isdisjoint(self._first), {}
        is_safe = self._copies is False or not (self._copies or self._first)
        return result if is_safe else copied(result)


def _arrays(value: Any) -> Iterator[tuple[int, Any]]:
    """Each array in plain containers, after its address."""
    for leaf in each_leaf(value):
        if isinstance(leaf, np.ndarray) and leaf.size:
            yield leaf.ctypes.data, leaf
        elif type(leaf) is torch.Tensor and leaf.layout == torch.strided and leaf.numel():
            yield leaf.data_ptr(), leaf
