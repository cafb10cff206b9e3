"""Arrays and files that child processes share with their parent."""

from __future__ import annotations

import hashlib
import os
import tempfile
import weakref
from multiprocessing import resource_sharer
from multiprocessing.context import get_spawning_popen, set_spawning_popen
from multiprocessing.reduction import DupFd, ForkingPickler
from types import SimpleNamespace
from typing import Any

import numpy as np

from tfbridge import native
from tfbridge.columns.memory import LARGE_BYTES, Array


def is_spawning() -> bool:
    """Whether the pickling in progress is for a child process that is being started."""
    return get_spawning_popen() is not None


def as_if_spawning(value: Any) -> bytes:
    """Pickled for a child that is running already, with what only a new one may inherit."""
    running = SimpleNamespace(duplicate_for_child=int, DupFd=resource_sharer.DupFd)
    set_spawning_popen(running)  # type: ignore[arg-type]
    try:
        return bytes(ForkingPickler.dumps(value))
    finally:
        set_spawning_popen(None)


def anonymous_file(name: str) -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create(name)
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


class SharedArray:
    """A flat array that never changes. A forked child shares it, and a spawned one maps it."""

    _descriptor: int | None = None

    def __init__(self, values: Array, digest: str | None = None) -> None:
        self.values = np.ascontiguousarray(values)
        self.digest = digest or hashlib.sha256(self.values.data).hexdigest()[:16]

    def __reduce__(self) -> tuple[Any, ...]:
        if not is_spawning() or self.values.nbytes < LARGE_BYTES:
            return SharedArray, (self.values, self.digest)
        if self._descriptor is None:
            descriptor = anonymous_file("tfbridge-rows")
            with open(descriptor, "wb", closefd=False) as file:
                file.write(self.values.data)
            self._map(descriptor, self.values.dtype)
        assert self._descriptor is not None
        return _inherit, (DupFd(self._descriptor), self.values.dtype, self.digest)

    def _map(self, descriptor: int, dtype: np.dtype[Any]) -> None:
        weakref.finalize(self, os.close, descriptor)
        mapped = native.map_file(descriptor, os.fstat(descriptor).st_size, False)
        self._descriptor, self.values = descriptor, mapped.view(dtype)


def _inherit(handle: Any, dtype: np.dtype[Any], digest: str) -> SharedArray:
    shared = SharedArray(np.empty(0), digest)
    shared._map(handle.detach(), dtype)
    return shared
