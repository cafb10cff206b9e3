"""Batches that can be copied while the device computes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike

from tfbridge.columns.memory import Array, Memory
from tfbridge.columns.spares import LINE_BYTES
from tfbridge.device.capturing import ignore_other_captures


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
        size, spare = math.prod(shape), LINE_BYTES // np.dtype(dtype).itemsize  # see next_stagger
        return [row[:size].reshape(shape) for row in self.empty((count, size + spare), dtype)]

    def split(self, array: Array, sizes: Sequence[int]) -> Sequence[torch.Tensor]:
        return self.views(array, sizes)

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
            ignore_other_captures()
            return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
