"""Sends a batch's small tensors from a worker by value.

torch gives every tensor a shared-memory file of its own. That is slow for a table of many small
columns, and a loop that keeps each batch's labels runs out of descriptors.
"""

from __future__ import annotations

from typing import Any

import torch

from tfbridge.ragged import Ragged
from tfbridge.runtime.memory import LARGE_BYTES, Array


class Parcel(dict[str, Any]):
    """A dict that is unpickled as a plain one."""

    def __copy__(self) -> Parcel:
        return Parcel(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, ([(name, _packed(value)) for name, value in self.items()],)


class _Rebuilt:
    def __init__(self, build: Any, *arguments: Any) -> None:
        self._recipe = build, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._recipe


def _tensor(array: Array) -> torch.Tensor:
    return torch.from_numpy(array if array.flags.writeable else array.copy())


def _packed(value: Any) -> Any:
    if type(value) is torch.Tensor and value.layout == torch.strided and not value.is_nested:
        if value.nbytes >= LARGE_BYTES:
            return value
        try:
            return _Rebuilt(_tensor, value.numpy())
        except (TypeError, RuntimeError):  # NumPy cannot hold it
            return value
    if type(value) is Ragged:
        return _Rebuilt(Ragged, _packed(value.values), _packed(value.offsets))
    return Parcel(value) if type(value) is dict else value
