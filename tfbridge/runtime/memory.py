"""Where a batch's arrays live, so that loading can write them in their final place."""

from __future__ import annotations

import math
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray

Array: TypeAlias = NDArray[Any]

LARGE_BYTES = 1 << 17
_ALIGNMENT = 64
_SPARES_OF_ONE_SIZE = 8

# NumPy has no bfloat16, so its bits travel under this type until they become a tensor.
BFLOAT16 = np.dtype([("bfloat16", np.uint16)])


def numpy_dtype(dtype: torch.dtype) -> np.dtype[Any]:
    return BFLOAT16 if dtype == torch.bfloat16 else np.dtype(str(dtype).removeprefix("torch."))


class Memory:
    """Ordinary memory.

    Fresh pages cost more to touch than most batches cost to fill, so a large block is used again,
    but only once nothing refers to any part of it.
    """

    def __init__(self) -> None:
        self._spare: defaultdict[int, deque[Array]] = defaultdict(
            lambda: deque(maxlen=_SPARES_OF_ONE_SIZE)
        )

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
        count = math.prod(shape)
        size = count * np.dtype(dtype).itemsize
        if size < LARGE_BYTES:
            return np.empty(shape, dtype)
        grain = 1 << (size.bit_length() - 4)
        capacity = -(-size // grain) * grain
        spare = self._spare[capacity]
        try:
            block = spare.pop()
        except IndexError:
            block = np.empty(capacity + _ALIGNMENT, np.uint8)
            block = block[-block.ctypes.data % _ALIGNMENT :]
        # Every view of `lease` refers to it, and not to `block`, because a memoryview lies between.
        lease = np.frombuffer(block.data, dtype, count)
        weakref.finalize(lease, _give_back, weakref.ref(spare), block).atexit = False
        return lease.reshape(shape)

    def tensor(self, array: Array) -> torch.Tensor:
        """The tensor over an array's memory."""
        if array.dtype is BFLOAT16:
            return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
        return torch.from_numpy(array)


def _give_back(spares: weakref.ref[deque[Array]], block: Array) -> None:
    if (spare := spares()) is not None:
        spare.append(block)


class _TorchMemory(Memory):
    """Memory from one of torch's allocators, which only knows it again through its own storage."""

    def _allocate(self, size: int) -> torch.Tensor | None:
        raise NotImplementedError

    def empty(self, shape: Sequence[int], dtype: DTypeLike) -> Array:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        block = self._allocate(size) if size else None
        return np.empty(shape, dtype) if block is None else block.numpy().view(dtype).reshape(shape)

    def tensor(self, array: Array) -> torch.Tensor:
        plain = super().tensor(array)
        owner: Any = array
        while isinstance(owner, np.ndarray):
            owner = owner.base
        if not isinstance(owner, torch.Tensor) or not array.size:
            return plain
        storage = owner.untyped_storage()
        offset = (plain.data_ptr() - storage.data_ptr()) // plain.element_size()
        return plain.new_empty(0).set_(storage, offset, plain.shape, plain.stride())


class SharedMemory(_TorchMemory):
    """For a worker process: large arrays reach the parent without a copy."""

    def _allocate(self, size: int) -> torch.Tensor | None:
        if size < LARGE_BYTES:
            return None
        storage = torch.UntypedStorage._new_shared(size)  # type: ignore[no-untyped-call]
        return torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)


class PinnedMemory(_TorchMemory):
    """For a CUDA device: arrays can be copied while the device computes."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device

    def empties(self, count: int, shape: Sequence[int], dtype: DTypeLike) -> list[Array]:
        # Pinned blocks are slow to get, and nobody keeps these once they are copied.
        return list(self.empty((count, *shape), dtype))

    def _allocate(self, size: int) -> torch.Tensor:
        # Without this, a loading thread would start a context on the first device.
        with torch.cuda.device(self._device):
            return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
