"""How tensors leave a worker: large ones in segments, and small ones by value.

torch gives every tensor a shared-memory file of its own. That is slow, and a loop that keeps each
batch's labels runs out of descriptors.
"""

from __future__ import annotations

import contextlib
import gc
import os
from collections.abc import Callable, Sequence
from functools import cache
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch.multiprocessing import reductions
from torch.utils.data._utils.collate import collate_tensor_fn, default_collate_fn_map

from tfbridge.runtime.memory import LARGE_BYTES, Array
from tfbridge.runtime.monitor import log
from tfbridge.runtime.segments import Ticket, own_segments

SHARED_MEMORY_ADVICE = "make /dev/shm larger (`docker run --shm-size`), or use num_workers=0"
_UNSHARED_BYTES = 1 << 20  # the next pass's queues keep their locks in /dev/shm too

_torch_tensor_recipe: Callable[[Any], Any] = reductions.reduce_tensor
_torch_storage_recipe: Callable[[Any], Any] = reductions.reduce_storage


@cache
def prepare_worker() -> None:
    """Only what goes to another process is affected: a plain pickle still holds its values."""
    ForkingPickler.register(torch.Tensor, _tensor_recipe)
    ForkingPickler.register(torch.UntypedStorage, _storage_recipe)
    if default_collate_fn_map.get(torch.Tensor) is collate_tensor_fn:
        default_collate_fn_map[torch.Tensor] = _stacked
    gc.freeze()  # or each full collection would visit, and so copy, all that the worker inherited


def _is_plain(tensor: Any) -> bool:
    dense = type(tensor) is torch.Tensor and tensor.layout == torch.strided and not tensor.is_nested
    return dense and tensor.is_cpu and not tensor.is_quantized and not tensor.requires_grad


def _empty_like(model: torch.Tensor) -> torch.Tensor | None:
    """In a segment. `model` has no gaps."""
    segments = own_segments()
    block = segments.lend(model.nbytes) if segments and model.nbytes >= LARGE_BYTES else None
    if block is None:
        return None
    return torch.from_numpy(block).view(model.dtype).as_strided(model.shape, model.stride())


def _stacked(tensors: Sequence[Any], *, collate_fn_map: Any = None) -> Any:
    first = tensors[0]
    if not _is_plain(first):
        return collate_tensor_fn(tensors, collate_fn_map=collate_fn_map)
    shape, out = (len(tensors), *first.shape), None
    if len(tensors) * first.nbytes >= LARGE_BYTES:
        out = _empty_like(first.new_empty(shape, device="meta"))
    return torch.stack([*tensors], out=first.new_empty(shape) if out is None else out)


def _tensor_recipe(tensor: Any) -> Any:
    if tensor.is_conj() or tensor.is_neg():  # torch would send it without these flags
        tensor = tensor.detach().resolve_conj().resolve_neg().requires_grad_(tensor.requires_grad)
    # Whoever shared a tensor may want the two processes to see each other's changes.
    if not _is_plain(tensor) or tensor.is_shared():
        return _torch_tensor_recipe(tensor)
    if tensor.nbytes < LARGE_BYTES:
        with contextlib.suppress(TypeError):  # NumPy cannot hold it
            return _tensor, (tensor.numpy(force=True),)
        return _torch_tensor_recipe(tensor.clone())
    segments = own_segments()
    expanded = tensor.nbytes > tensor.untyped_storage().size()
    if segments and not expanded and not segments.holds(tensor.data_ptr()):
        copy = _empty_like(torch.empty_like(tensor, device="meta"))
        tensor = tensor if copy is None else copy.copy_(tensor)
    return _torch_tensor_recipe(tensor)


def _storage_recipe(storage: Any) -> Any:
    """Under a DataLoader a failure here would drop the batch, and leave the training process
    waiting for ever. So the last resort is a copy."""
    if storage.device.type != "cpu" or not storage.size():
        return _torch_storage_recipe(storage)
    size, shared = storage.size(), storage.is_shared()
    content = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)
    if not shared and (ticket := _ticket_for(content)):
        return _redeemed, (ticket,)
    if shared or (size >= LARGE_BYTES and _has_room(size)):
        # This also fails for reasons that more room would not mend, so it earns no warning.
        with contextlib.suppress(RuntimeError, OSError):
            return _torch_storage_recipe(storage)
    elif size >= LARGE_BYTES:
        _warn_once()
    return _storage, (content.numpy(),)


def _ticket_for(content: torch.Tensor) -> Ticket | None:
    """For the bytes where they lie, or for a copy if they are large and in no segment."""
    segments = own_segments()
    if segments and not segments.holds(content.data_ptr()):
        copy = _empty_like(content)
        content = content if copy is None else copy.copy_(content)
    return segments.ticket(content.data_ptr(), content.nbytes) if segments else None


def _has_room(size: int) -> bool:
    """Asked first, because each attempt that fails leaks a descriptor and a file in torch."""
    try:
        status = os.statvfs("/dev/shm")
    except OSError:
        return True
    # Twice over, for a worker that is asking at the same moment. No blocks means no limit.
    return not status.f_blocks or status.f_bavail * status.f_frsize >= 2 * size + _UNSHARED_BYTES


@cache
def _warn_once() -> None:
    log.warning(
        "shared memory ran out, so batches are copied, which is slower; %s", SHARED_MEMORY_ADVICE
    )


def _tensor(array: Array) -> torch.Tensor:
    return torch.from_numpy(array if array.flags.writeable else array.copy())


def _storage(content: Array) -> Any:
    return _tensor(content).untyped_storage()


def _redeemed(ticket: Ticket) -> Any:
    content = ticket.redeem()
    storage = _storage(content)
    # Passing a tensor on moves its storage to other memory, and NumPy views stay behind in this.
    storage.first_content = content
    return storage
