"""Keeps our threads from spoiling a CUDA graph that another thread is capturing.

While any thread captures in the default mode, every other is barred from calls such as allocating
pinned memory or waiting for an event, unless its own mode says otherwise.
torch has no call for that.
"""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable
from functools import cache
from typing import Any

import torch

_RELAXED = 2

_thread = threading.local()


@cache
def _exchange_mode() -> Callable[[Any], int]:
    if torch.version.hip:
        return ctypes.CDLL(
            f"{torch.__path__[0]}/lib/libtorch_hip.so"
        ).hipThreadExchangeStreamCaptureMode
    return ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode


def ignore_other_captures() -> None:
    """For the rest of this thread's life, which must be one of ours."""
    if not getattr(_thread, "is_relaxed", False):
        _thread.is_relaxed = _exchange_mode()(ctypes.byref(ctypes.c_int(_RELAXED))) == 0
