"""Where a batch's arrays live, so that loading can write them in their final place."""

from __future__ import annotations

import math
import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray

Array: TypeAlias = NDArray[Any]

LARGE_BYTES = 1 << 17
_ALIGNMENT = 64
_MOST_SPARES = 64

# NumPy has no bfloat16, so its bits travel under this type until they become a tensor.
BFLOAT16 = np.dtype([("bfloat16", np.uint16)])


@cache
def numpy_dtype(dtype: torch.dtype) -> np.dtype[Any]:
    return BFLOAT16 if dtype == torch.bfloat16 else np.dtype(str(dtype).removeprefix("torch."))


def capacity_for(size: int) -> int:
    """Rounded up by at most an eighth, so that a block fits batches of nearly its size."""
    grain = 1 << (size.bit_length() - 4)
    return -(-size // grain) * grain


class _Lease(weakref.ref[Array]):
    """Watches the array through which a block is in use."""

    __slots__ = ("block",)
    block: memoryview


class _Blocks:
    """Fresh pages cost more to touch than most batches cost to fill, so large blocks are used
    again, each once nothing refers to any part of it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._lent: dict[int, _Lease] = {}
        self._returned: deque[_Lease] = deque()  # the garbage collector must not need the lock
        self._spare: list[memoryview] = []  # the latest last
        self._lent_bytes = self._most_lent = 0

    def lend(self, count: int, dtype: np.dtype[Any]) -> Array:
        with self._lock:
            block = self._take(capacity_for(count * dtype.itemsize))
        # Every view of this refers to it, and not to the block, because a memoryview lies between.
        array = np.frombuffer(block, dtype, count)
        lease = _Lease(array, self._returned.append)
        lease.block, self._lent[id(lease)] = block, lease
        return array

    def _take(self, capacity: int) -> memoryview:
        spare = self._spare
        while self._returned:
            spare.append(self._lent.pop(id(self._returned.popleft())).block)
            self._lent_bytes -= len(spare[-1])
        del spare[:-_MOST_SPARES]
        self._lent_bytes += capacity
        self._most_lent = max(self._most_lent, self._lent_bytes)
        for place in range(len(spare) - 1, -1, -1):
            if len(spare[place]) == capacity:
                return spare.pop(place)
        # Where sizes vary, spares of every size would pile up.
        while sum(map(len, spare)) > self._most_lent:
            del spare[0]
        block = np.empty(capacity + _ALIGNMENT, np.uint8)
        return block[-block.ctypes.data % _ALIGNMENT :][:capacity].data


class Memory:
    """Ordinary memory."""

    def __init__(self) -> None:
        self._blocks = _Blocks()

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

    def tensor(self, array: Array) -> torch.Tensor:
        """The tensor over an array's memory."""
        if array.dtype is BFLOAT16:
            return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
        return torch.from_numpy(array)


class PinnedMemory(Memory):
    """For a CUDA device: arrays can be copied while the device computes."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device

    def empty(self, shape: Sequence[int], dtype: DTypeLike) -> Array:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if not size:
            return np.empty(shape, dtype)
        return self._allocate(size).numpy().view(dtype).reshape(shape)

    def empties(self, count: int, shape: Sequence[int], dtype: DTypeLike) -> list[Array]:
        # Pinned blocks are slow to get, and nobody keeps these once they are copied.
        return list(self.empty((count, *shape), dtype))

    def tensor(self, array: Array) -> torch.Tensor:
        """torch's allocator only knows its memory again through its own storage."""
        plain = super().tensor(array)
        owner: Any = array
        while isinstance(owner, np.ndarray):
            owner = owner.base
        if not isinstance(owner, torch.Tensor) or not array.size:
            return plain
        storage = owner.untyped_storage()
        offset = (plain.data_ptr() - storage.data_ptr()) // plain.element_size()
        return plain.new_empty(0).set_(storage, offset, plain.shape, plain.stride())

    def _allocate(self, size: int) -> torch.Tensor:
        # Without this, a loading thread would start a context on the first device.
        with torch.cuda.device(self._device):
            return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
