"""Where a batch's arrays live, so that loading can write them in their final place."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray

from tfbridge.columns.spares import Block, Spares

Array: TypeAlias = NDArray[Any]

LARGE_BYTES = 1 << 17
_MOST_BLOCKS = 256

# NumPy has no bfloat16, so its bits travel under this type until they become a tensor.
BFLOAT16 = np.dtype([("bfloat16", np.uint16)])


@cache
def numpy_dtype(dtype: torch.dtype) -> np.dtype[Any]:
    return BFLOAT16 if dtype == torch.bfloat16 else np.dtype(str(dtype).removeprefix("torch."))


class Memory:
    """Ordinary memory."""

    def __init__(self) -> None:
        self._blocks = Spares(Block.on_heap, _MOST_BLOCKS)

    def empty(self, shape: Sequence[int], dtype: DTypeLike) -> Array:
        """An array that will be delivered."""
        return self.scratch(shape, dtype)

    def empties(self, count: int, shape: Sequence[int], dtype: DTypeLike) -> list[Array]:
        """Several arrays to deliver. They are apart, so keeping one keeps no other."""
        small = math.prod(shape) * np.dtype(dtype).itemsize < LARGE_BYTES
        allocate: Callable[..., Array] = np.empty if small else self.empty
        return [allocate(shape, dtype) for _ in range(count)]

    def scratch(self, shape: Sequence[int], dtype: DTypeLike) -> Array:
        """An array for work in progress."""
        count, dtype = math.prod(shape), np.dtype(dtype)
        if count * dtype.itemsize < LARGE_BYTES:
            return np.empty(shape, dtype)
        return self._blocks.lend(count, dtype).reshape(shape)

    def tensor_maker(self, arrays: Iterable[Array]) -> Callable[[Array], torch.Tensor]:
        """What does the work of `tensor` fastest, for parts of these."""
        is_plain = type(self).tensor is Memory.tensor
        has_bits = any(array.dtype is BFLOAT16 for array in arrays)
        return torch.from_numpy if is_plain and not has_bits else self.tensor

    def tensor(self, array: Array) -> torch.Tensor:
        """The tensor over an array's memory."""
        if array.dtype is BFLOAT16:
            return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
        return torch.from_numpy(array)
