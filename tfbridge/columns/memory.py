"""Where a batch's arrays live, so that loading can write them in their final place."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from functools import cache
from itertools import accumulate, pairwise
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray

from tfbridge.columns.spares import Block, Spares

Array: TypeAlias = NDArray[Any]

LARGE_BYTES = 1 << 17
_MOST_BLOCKS = 1024

# NumPy has no bfloat16, so its bits travel under this type until they become a tensor.
BFLOAT16 = np.dtype([("bfloat16", np.uint16)])


@cache
def numpy_dtype(dtype: torch.dtype) -> np.dtype[Any]:
    return BFLOAT16 if dtype == torch.bfloat16 else np.dtype(str(dtype).removeprefix("torch."))


def is_copied(array: Array, batches: int) -> bool:
    """Whether each batch gets a copy of its rows. Otherwise, keeping one keeps them all."""
    return array.nbytes < batches * LARGE_BYTES


class Memory:
    """Ordinary memory."""

    def __init__(self) -> None:
        self._blocks = Spares(Block.on_heap, _MOST_BLOCKS)

    def empty(self, shape: Sequence[int], dtype: DTypeLike) -> Array:
        """An array that will be delivered."""
        return self.scratch(shape, dtype)

    def empties(self, count: int, shape: Sequence[int], dtype: DTypeLike) -> list[Array]:
        """Several arrays to deliver. They are apart, so keeping one keeps no other."""
        return self.scratches(count, shape, dtype)

    def scratch(self, shape: Sequence[int], dtype: DTypeLike) -> Array:
        """An array for work in progress."""
        return self.scratches(1, shape, dtype)[0]

    def scratches(self, count: int, shape: Sequence[int], dtype: DTypeLike) -> list[Array]:
        size, dtype = math.prod(shape), np.dtype(dtype)
        if size * dtype.itemsize < LARGE_BYTES:
            return [np.empty(shape, dtype) for _ in range(count)]
        return [array.reshape(shape) for array in self._blocks.lend(size, dtype, count)]

    def columns(self, rows: int, kinds: Sequence[tuple[tuple[int, ...], Any]]) -> list[Array]:
        """An array to deliver for each row shape and dtype."""
        alike = {
            (shape, dtype): self.empties(count, (rows, *shape), dtype)
            for (shape, dtype), count in Counter(kinds).items()
        }
        return [alike[kind].pop() for kind in kinds]

    def batches(self, columns: dict[str, Array], sizes: Sequence[int]) -> list[Any]:
        """A dict of tensors for each run of rows, or what unpickles as one."""
        tensors = [self.split(array, sizes) for array in columns.values()]
        return [dict(zip(columns, own, strict=True)) for own in zip(*tensors, strict=True)]

    def split(self, array: Array, sizes: Sequence[int]) -> Sequence[torch.Tensor]:
        """A tensor for each run of rows. Small ones are copies, made without the GIL."""
        if is_copied(array, len(sizes)):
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
