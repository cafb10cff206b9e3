"""How tensors leave a worker: large ones in segments, and small ones by value.

torch gives every tensor a shared-memory file of its own. That is slow, and a loop that keeps each
batch's labels runs out of descriptors. Other tensors in the process are left to torch.
"""

from __future__ import annotations

import contextlib
import copy
import io
import logging
import os
import pickle
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.multiprocessing import reductions

from tfbridge.columns.collate import is_plain, stacked
from tfbridge.columns.memory import LARGE_BYTES, Array
from tfbridge.columns.tree import replace_tensors
from tfbridge.compat.tensors import collate_with
from tfbridge.ipc.leases import Ticket
from tfbridge.ipc.segments import SharedMemory, own_segments
from tfbridge.ragged import is_variable, mark_variable

SHARED_MEMORY_ADVICE = "make /dev/shm larger (`docker run --shm-size`), or use num_workers=0"
_UNSHARED_BYTES = 1 << 20  # the next pass's queues keep their locks in /dev/shm too

_FEW_TENSORS = 2
_MEMORY = SharedMemory()

_torch_tensor_recipe: Callable[[Any], Any] = reductions.reduce_tensor
_torch_storage_recipe: Callable[[Any], Any] = reductions.reduce_storage


def dumps(value: Any) -> bytes:
    """A pickle for one other process to load, once."""
    stream = io.BytesIO()
    pickler: Any = ForkingPickler(stream)
    pickler.dispatch_table[torch.Tensor] = _tensor_recipe
    pickler.dispatch_table[torch.UntypedStorage] = _storage_recipe
    pickler.dump(value)
    return stream.getvalue()


class WorkerTensor(torch.Tensor):
    """Marks our tensors in a DataLoader's worker, whose pickler we do not own.

    It arrives as a plain tensor, and so are its copies and the results of any operation on it.
    """

    __torch_function__ = torch.nn.Parameter.__torch_function__

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _recast(self, torch.Tensor).__reduce_ex__(protocol)  # type: ignore[no-untyped-call]

    def __format__(self, spec: str) -> str:
        return format(_recast(self, torch.Tensor), spec)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(_recast(self, torch.Tensor))

    def __deepcopy__(self, memo: Any) -> Any:
        return copy.deepcopy(_recast(self, torch.Tensor), memo)


class WorkerBatch(dict[Any, Any]):
    """Marks a batch in a worker. It arrives as a plain dict.

    Its small tensors of one type and shape travel as one, since each costs more to pickle than to
    load.
    """

    def __copy__(self) -> WorkerBatch:
        return WorkerBatch(self)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return dict, (dict(self),)


def _batch_recipe(batch: WorkerBatch) -> Any:
    tensors = [value for value in batch.values() if isinstance(value, torch.Tensor)]
    if not all(type(one) is WorkerTensor and not one.requires_grad for one in tensors):
        return dict, (dict(batch),)  # a `collate_fn` has changed it
    for one in tensors:
        one.__class__ = torch.Tensor
    return pickle.loads, (dumps(Stacking(batch)),)


class Stacking(NamedTuple):
    """Arrives as its dict, whose tensors must be our own."""

    batch: dict[Any, Any]

    def __reduce__(self) -> Any:
        alike: defaultdict[Any, list[Any]] = defaultdict(list)
        batch, stacks = dict(self.batch), []
        for name, value in batch.items():
            if type(value) is torch.Tensor and 0 < value.nbytes < LARGE_BYTES:
                alike[value.dtype, value.shape].append(name)
        for names in alike.values():
            if len(names) > _FEW_TENSORS:
                stacks.append((names, _stack([*map(batch.__getitem__, names)])))
                batch.update(dict.fromkeys(names))
        return _batch, (batch, stacks)


def _stack(tensors: list[torch.Tensor]) -> torch.Tensor:
    size = len(tensors) * tensors[0].nbytes
    block = _MEMORY.tensor(_MEMORY.empty([size], np.uint8))
    return torch.stack(tensors, out=block.view(tensors[0].dtype).view(-1, *tensors[0].shape))


def _batch(batch: dict[Any, Any], stacks: list[Any]) -> Any:
    copied_apart: Any = torch.unbind_copy  # whose stub has no result
    for names, stack in stacks:
        batch.update(zip(names, copied_apart(stack), strict=True))
    return batch


def for_dataloader(item: Any, is_ours: bool, is_batch: bool = False) -> Any:
    """Tensors that no user's code has seen are marked in place, which is several times quicker."""
    if not (is_ours and type(item) is dict):
        return replace_tensors(_marked, item)
    for name, value in item.items():
        if type(value) is torch.Tensor:
            value.__class__ = WorkerTensor
        else:
            item[name] = replace_tensors(_marked, value)
    return WorkerBatch(item) if is_batch else item


def _marked(tensor: torch.Tensor) -> torch.Tensor:
    return _recast(tensor, WorkerTensor) if is_plain(tensor) else tensor


def _recast(tensor: Any, kind: type[torch.Tensor]) -> torch.Tensor:
    other: torch.Tensor = tensor.as_subclass(kind)
    return mark_variable(other) if is_variable(tensor) else other


def _worker_tensor_recipe(marked: WorkerTensor) -> Any:
    tensor = _recast(marked, torch.Tensor)
    if tensor.nbytes < LARGE_BYTES and (recipe := _tensor_recipe(tensor))[0] is _tensor:
        return recipe  # which spares a pickler for each
    return pickle.loads, (dumps(tensor),)


def _collated(tensors: Sequence[Any], *, collate_fn_map: Any = None) -> Any:
    is_large = len(tensors) * tensors[0].nbytes >= LARGE_BYTES
    plain = [_recast(one, torch.Tensor) for one in tensors] if is_large else tensors
    return _marked(stacked(plain, _MEMORY))


ForkingPickler.register(WorkerBatch, _batch_recipe)
ForkingPickler.register(WorkerTensor, _worker_tensor_recipe)
collate_with(WorkerTensor, _collated)


def _empty_like(model: torch.Tensor) -> torch.Tensor | None:
    """In a segment. `model` has no gaps."""
    segments = own_segments()
    block = segments.bytes(model.nbytes) if segments and model.nbytes >= LARGE_BYTES else None
    if block is None:
        return None
    return torch.from_numpy(block).view(model.dtype).as_strided(model.shape, model.stride())


def _tensor_recipe(tensor: Any) -> Any:
    if is_variable(tensor):
        return mark_variable, (tensor.as_subclass(torch.Tensor),)
    if tensor.is_conj() or tensor.is_neg():  # torch would send it without these flags
        tensor = tensor.detach().resolve_conj().resolve_neg().requires_grad_(tensor.requires_grad)
    # Whoever shared a tensor may want the two processes to see each other's changes.
    if not is_plain(tensor) or tensor.is_shared():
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
    is_whole = tensor.is_contiguous() and tensor.nbytes == tensor.untyped_storage().size()
    if segments and is_whole and (ticket := segments.ticket(tensor.data_ptr(), tensor.nbytes)):
        return _redeemed_tensor, (*ticket, tensor.dtype, *tensor.shape)  # which is quicker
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
    logging.getLogger("tfbridge").warning(
        "shared memory ran out, so batches are copied, which is slower; %s", SHARED_MEMORY_ADVICE
    )


def _tensor(array: Array) -> torch.Tensor:
    return torch.from_numpy(array if array.flags.writeable else array.copy())


def _storage(content: Array) -> Any:
    return _tensor(content).untyped_storage()


def keep_with(storage: Any, content: Array) -> Any:
    """Passing a tensor on moves its storage to other memory, and NumPy views stay behind."""
    storage.first_content = content
    return storage


def _redeemed(ticket: Ticket) -> Any:
    content = ticket.redeem()
    return keep_with(_storage(content), content)


def _redeemed_tensor(path: str, inode: int, start: int, size: int, dtype: Any, *shape: int) -> Any:
    content = Ticket(path, inode, start, size).redeem()
    tensor = torch.frombuffer(content, dtype=dtype)
    keep_with(tensor.untyped_storage(), content)
    return tensor.resize_(shape)
