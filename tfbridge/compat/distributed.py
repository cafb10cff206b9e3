"""What `torch.distributed` does not say in public."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from multiprocessing.util import Finalize
from typing import Any

import torch.distributed as dist


def store_of(group: Any) -> Any:
    public = getattr(group, "get_group_store", None)  # which older versions lack
    return public() if public else dist.distributed_c10d._get_process_group_store(group)


def collectives_entered(group: Any) -> int | None:
    try:
        return int(group._get_sequence_number_for_group())
    except (AttributeError, RuntimeError):  # not every backend counts them
        return None


def may_be_in_collective(group: Any) -> bool:
    """gloo counts sends and receives too, so its count proves nothing unless the rank is waiting.

    Other backends queue a collective and wait somewhere later.
    """
    if "nccl" in str(dist.get_backend(group)):
        return True
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    module = frame.f_globals.get("__name__", "") if frame else ""
    return str(module).startswith(("torch.distributed.", "torch.autograd.", "torch.nn.parallel."))


def when_gone(owner: object, callback: Callable[[], None]) -> None:
    """As `weakref.finalize`, but it also runs as a `multiprocessing` child ends, and never in a
    process that was forked later."""
    Finalize(owner, callback, exitpriority=0)
