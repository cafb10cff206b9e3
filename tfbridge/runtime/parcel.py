"""Sends tensors from a worker by value: small ones, and any for which /dev/shm has no room.

torch gives every tensor a shared-memory file of its own. That is slow for a table of many small
columns, and a loop that keeps each batch's labels runs out of descriptors.
"""

from __future__ import annotations

import contextlib
from functools import cache
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch.multiprocessing.reductions import reduce_storage

from tfbridge.ragged import Ragged
from tfbridge.runtime.memory import LARGE_BYTES, Array, can_share
from tfbridge.runtime.monitor import log

SHARED_MEMORY_ADVICE = "make /dev/shm larger (`docker run --shm-size`), or use num_workers=0"


class _DictParcel(dict[str, Any]):
    def __copy__(self) -> _DictParcel:
        return _DictParcel(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, ([(name, packed(value)) for name, value in self.items()],)


class _ListParcel(list[Any]):
    def __copy__(self) -> _ListParcel:
        return _ListParcel(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return list, ([*map(packed, self)],)


def parcelled(item: Any, is_batch: bool) -> Any:
    """An item that a DataLoader can still convert or collate, and that unpickles as a plain one."""
    fall_back_on_copies()
    if type(item) is dict:
        return _DictParcel(item)
    # A DataLoader turns a batch's tuple into a list anyway.
    return _ListParcel(item) if is_batch and type(item) in (list, tuple) else item


class _Rebuilt:
    def __init__(self, build: Any, *arguments: Any) -> None:
        self._recipe = build, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._recipe


def _tensor(array: Array) -> torch.Tensor:
    return torch.from_numpy(array if array.flags.writeable else array.copy())


def packed(value: Any) -> Any:
    """Something that is only fit for pickling, and unpickles as `value`."""
    if type(value) is torch.Tensor and value.layout == torch.strided and not value.is_nested:
        if value.nbytes >= LARGE_BYTES:
            return value
        try:
            return _Rebuilt(_tensor, value.numpy())
        except (TypeError, RuntimeError):  # NumPy cannot hold it
            return value
    if type(value) is Ragged:
        return _Rebuilt(Ragged, packed(value.values), packed(value.offsets))
    if type(value) in (list, tuple) and value and not isinstance(value[0], bytes | str):
        return type(value)(map(packed, value))
    return _DictParcel(value) if type(value) is dict else value


@cache
def fall_back_on_copies() -> None:
    """For a worker. torch shares a tensor on its queue's thread, where a failure drops the batch
    and leaves the training process waiting for ever."""
    ForkingPickler.register(torch.UntypedStorage, _reduced)


def _reduced(storage: Any) -> Any:
    if storage.device.type != "cpu" or not storage.size():
        return reduce_storage(storage)  # type: ignore[no-untyped-call]
    if storage.is_shared() or can_share(storage.size()):
        # This also fails for reasons that more room would not mend, so it earns no warning.
        with contextlib.suppress(RuntimeError, OSError):
            return reduce_storage(storage)  # type: ignore[no-untyped-call]
    else:
        _warn_once()
    return _storage, (torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage).numpy(),)


def _storage(content: Array) -> torch.UntypedStorage:
    return _tensor(content).untyped_storage()


@cache
def _warn_once() -> None:
    log.warning(
        "shared memory ran out, so batches are copied, which is slower; %s", SHARED_MEMORY_ADVICE
    )
