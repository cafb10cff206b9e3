"""Sends tensors from a worker: large ones in segments, and small ones by value.

torch gives every tensor a shared-memory file of its own. That is slow for a table of many small
columns, and a loop that keeps each batch's labels runs out of descriptors.
"""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Sequence
from functools import cache
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch.multiprocessing.reductions import reduce_storage
from torch.utils.data._utils.collate import collate, collate_tensor_fn, default_collate_fn_map

from tfbridge.ragged import Ragged
from tfbridge.runtime.memory import LARGE_BYTES, Array
from tfbridge.runtime.monitor import log
from tfbridge.runtime.segments import Ticket, own_segments

SHARED_MEMORY_ADVICE = "make /dev/shm larger (`docker run --shm-size`), or use num_workers=0"
_UNSHARED_BYTES = 1 << 20  # the next pass's queues keep their locks in /dev/shm too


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


def _is_plain(value: Any) -> bool:
    dense = type(value) is torch.Tensor and value.layout == torch.strided and not value.is_nested
    return dense and value.is_cpu and not value.is_quantized and not value.requires_grad


def _shared_empty(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor | None:
    segments = own_segments()
    block = segments.lend(math.prod(shape) * dtype.itemsize) if segments else None
    return None if block is None else torch.from_numpy(block).view(dtype).view(shape)


def _in_a_segment(tensor: torch.Tensor) -> torch.Tensor:
    segments = own_segments()
    if not segments or segments.holds(tensor.data_ptr()):
        return tensor
    if not tensor.is_contiguous() or tensor.is_shared():  # type: ignore[no-untyped-call]
        return tensor
    shared = _shared_empty(tensor.shape, tensor.dtype)
    return tensor if shared is None else shared.copy_(tensor)


def packed(value: Any) -> Any:
    """Something that is only fit for pickling, and unpickles as `value`."""
    if _is_plain(value):
        if value.nbytes >= LARGE_BYTES:
            return _in_a_segment(value)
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
def prepare_worker() -> None:
    ForkingPickler.register(torch.UntypedStorage, _reduced)
    default_collate_fn_map[_DictParcel] = _collated


def _collated(examples: list[Any], *, collate_fn_map: dict[Any, Any]) -> _DictParcel:
    """What torch would make of them, without a shared file for each field."""
    if collate_fn_map.get(torch.Tensor) is collate_tensor_fn:
        collate_fn_map = {**collate_fn_map, torch.Tensor: _stacked}
    return _DictParcel(collate([*map(dict, examples)], collate_fn_map=collate_fn_map))


def _stacked(tensors: Sequence[Any], *, collate_fn_map: Any) -> Any:
    first = tensors[0]
    if not _is_plain(first):
        return collate_tensor_fn(tensors, collate_fn_map=collate_fn_map)
    shape, large = (len(tensors), *first.shape), len(tensors) * first.nbytes >= LARGE_BYTES
    out = _shared_empty(shape, first.dtype) if large else None
    return torch.stack([*tensors], out=first.new_empty(shape) if out is None else out)


def _has_room(size: int) -> bool:
    """Asked first, because each attempt that fails leaks a descriptor and a file in torch."""
    try:
        status = os.statvfs("/dev/shm")
    except OSError:
        return True
    # Twice over, for a worker that is asking at the same moment. No blocks means no limit.
    return not status.f_blocks or status.f_bavail * status.f_frsize >= 2 * size + _UNSHARED_BYTES


def _reduced(storage: Any) -> Any:
    """This runs on the queue's thread, where a failure would drop the batch and leave the training
    process waiting for ever. So the last resort is a copy."""
    if storage.device.type != "cpu" or not storage.size():
        return reduce_storage(storage)  # type: ignore[no-untyped-call]
    segments = own_segments()
    if segments and (ticket := segments.ticket(storage.data_ptr(), storage.size())):
        return _redeemed, (ticket,)
    if storage.is_shared() or _has_room(storage.size()):
        # This also fails for reasons that more room would not mend, so it earns no warning.
        with contextlib.suppress(RuntimeError, OSError):
            return reduce_storage(storage)  # type: ignore[no-untyped-call]
    else:
        _warn_once()
    return _storage, (torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage).numpy(),)


def _redeemed(ticket: Ticket) -> torch.UntypedStorage:
    return _storage(ticket.redeem())


def _storage(content: Array) -> torch.UntypedStorage:
    return _tensor(content).untyped_storage()


@cache
def _warn_once() -> None:
    log.warning(
        "shared memory ran out, so batches are copied, which is slower; %s", SHARED_MEMORY_ADVICE
    )
