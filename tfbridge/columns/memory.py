"""Where a batch's arrays live, so that loading can write them in their final place."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache
from itertools import accumulate, pairwise
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray

from tfbridge.columns.spares import Block, Spares

Array: TypeAlias = NDArray[Any]

LARGE_BYTES = 1 << 17
_COPIED_BYTES = 1 << 15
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

    def split(self, array: Array, sizes: Sequence[int]) -> Sequence[torch.Tensor]:
        """A tensor for each run of rows. Small ones are copies, made without the GIL."""
        if array.nbytes < len(sizes) * _COPIED_BYTES:
            split: Any = torch.split_with_sizes_copy  # whose stub has no result
            copies: Sequence[torch.Tensor] = split(self.tensor(array), sizes)
            return copies
        return self.views(array, sizes)

    def views(self, array: Array, sizes: Sequence[int]) -> Sequence[torch.Tensor]:
        bounds = pairwise(accumulate(sizes, initial=0))
        return [self.tensor(array[start:stop]) for start, stop in bounds]

    def tensor(self, array: Array) -> torch.Tensor:
        """The tensor over an array's memory."""
        if array.dtype.kind == "V":
            return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
        return torch.from_numpy(array)
