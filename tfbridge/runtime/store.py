"""A process group's key-value store, for its ranks and their workers."""

from __future__ import annotations

import json
import os
import socket
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import partial
from typing import Any

import torch.distributed

from tfbridge.forks import Working

dist: Any = torch.distributed  # its stores are not typed

_CONNECT_SECONDS = 60


class Store:
    """A connection. No call waits for another rank. Once the host has left, all raise a
    `RuntimeError`."""

    def __init__(self, torch_store: Any, is_gone: Callable[[], bool]) -> None:
        self._store, self._is_gone = torch_store, is_gone

    def under(self, prefix: str) -> Store:
        return Store(dist.PrefixStore(prefix, self._store), self._is_gone)

    def add(self, key: str, amount: int = 0) -> int:
        with self._calling() as store:
            return int(store.add(key, amount))

    def decrease(self, key: str, count: int) -> bool:
        """Take 1 from a number if it is still `count`."""
        with self._calling() as store:
            return int(store.compare_set(key, str(count), str(count - 1))) < count

    def put(self, key: str, value: Any) -> None:
        with self._calling() as store:
            store.set(key, json.dumps(value))

    def put_first(self, key: str, value: Any) -> Any:
        """Put a value unless there is one, and return whichever is there."""
        with self._calling() as store:
            return json.loads(store.compare_set(key, "", json.dumps(value)))

    def get(self, key: str) -> Any:
        with self._calling() as store:
            return json.loads(store.get(key)) if store.check([key]) else None

    def for_gloo(self, timeout: timedelta) -> Any:
        return _Polling(self._calling, timeout)

    @contextmanager
    def _calling(self) -> Iterator[Any]:
        # Asked first, since torch would print a stack trace, or wait for the file to come back.
        if self._is_gone():
            raise RuntimeError("the process group's store is gone")
        with Working():
            yield self._store


class _Polling(dist.Store):  # type: ignore[misc]
    """torch's own `wait` would hold the connection, which other threads need."""

    def __init__(self, calling: Callable[[], Any], timeout: timedelta) -> None:
        super().__init__()
        self._calling, self._seconds = calling, timeout.total_seconds()

    def set(self, key: str, value: bytes) -> None:
        with self._calling() as store:
            store.set(key, value)

    def get(self, key: str) -> Any:
        self.wait([key])
        with self._calling() as store:
            return store.get(key)

    def check(self, keys: list[str]) -> bool:
        with self._calling() as store:
            return bool(store.check(keys))

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        for waited in pauses():
            if self.check(keys):
                return
            if waited > self._seconds:
                raise RuntimeError("a rank did not come in time")


def pauses(longest: float = 0.05) -> Iterator[float]:
    """Sleeps a little longer each time, and yields how long it has all taken."""
    began, pause = time.monotonic(), 0.0005
    while True:
        yield time.monotonic() - began
        time.sleep(pause)
        pause = min(2 * pause, longest)


class Address:
    """Where a group's store is. A worker's copy makes a connection of its own."""

    def __init__(self, group_store: Any) -> None:
        # A worker can only be told where the root store is, and several jobs may share that.
        self._prefix = f"tfbridge-{uuid.uuid4().hex}"
        self._root, self._process = root_of(group_store), os.getpid()
        self._path = self._root.path if isinstance(self._root, dist.FileStore) else None
        self._reopen: Callable[[], Any] | None = self._path and partial(_opened, self._path)
        self._idle: socket.socket | None = None  # closes when the host leaves
        with suppress(RuntimeError, OSError):  # it has left, which only a shared pass will mind
            if isinstance(self._root, dist.TCPStore):
                place = self._root.host, self._root.port
                self._reopen = partial(_connected, *place)
                self._idle = socket.create_connection(place, _CONNECT_SECONDS)
                self._idle.setblocking(False)
            self._prefix = group_store.compare_set("tfbridge", "", self._prefix).decode()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_root": None, "_idle": None}

    def __del__(self) -> None:
        if self._idle:
            self._idle.close()

    def store(self) -> Store | None:
        """None in a worker that cannot reach this kind of store."""
        root, is_here = self._root, self._process == os.getpid()
        # Each further FileStore would keep the file from being removed, if its process is killed.
        if not (root and self._path) and not is_here and not self._is_gone():
            root = self._reopen() if self._reopen else None
        return None if root is None else Store(root, self._is_gone).under(self._prefix)

    def _is_gone(self) -> bool:
        if self._path:
            return not os.path.exists(self._path)
        try:
            return self._idle is not None and not self._idle.recv(1, socket.MSG_PEEK)
        except OSError as error:
            return not isinstance(error, BlockingIOError)


def root_of(store: Any) -> Any:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store


def for_forked_worker(group_store: Any) -> Any:
    """A worker must not use its parent's connection. None if this torch cannot make another."""
    if isinstance(root_of(group_store), dist.FileStore):
        return group_store
    return group_store.clone() if hasattr(group_store, "clone") else None


def _connected(host: str, port: int) -> Any:
    timeout = timedelta(seconds=_CONNECT_SECONDS)
    return dist.TCPStore(host, port, timeout=timeout, wait_for_workers=False)


def _opened(path: str) -> Any:
    return dist.FileStore(path, -1)
