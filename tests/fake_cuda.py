"""A stand-in for the CUDA calls of `tfbridge.device.transfer`, on CPU tensors.

It is the least helpful GPU that CUDA allows: a copy happens only once something waits for it,
and reads its source only then. `read` refuses any tensor that a real GPU might get wrong.
"""

import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from tfbridge.device import transfer as device


class Race(AssertionError):
    """On a GPU, the result would depend on timing."""


class Call(NamedTuple):
    name: str
    thread: threading.Thread
    stream: Any
    subject: Any


@dataclass(eq=False)
class Copy:
    source: torch.Tensor
    source_when_queued: torch.Tensor
    destination: torch.Tensor
    done: bool = False
    users: set = field(default_factory=set)

    def finish(self):
        if not self.done:
            self.destination.copy_(self.source)
            self.done = True


@dataclass(eq=False)
class Stream:
    name: str
    copies: list = field(default_factory=list)  # its own, and those it has waited for


@dataclass(eq=False)
class Event:
    stream: Stream
    copies: tuple


class FakeCuda:
    def __init__(self):
        self.default_stream = Stream("default")
        self.copy_stream = Stream("copy")
        self.calls = []
        self._pinned = {}
        self._copies = {}
        self._thread_state = threading.local()

    def install(self, monkeypatch):
        """Become the second of two GPUs, and the current one."""
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
        monkeypatch.setattr(torch.cuda, "current_device", lambda: 1)
        monkeypatch.setattr(device, "Cuda", lambda _device: self)
        return self

    def pin(self, tensor):
        """Count a tensor's storage as pinned."""
        self._pinned[_address(tensor)] = tensor
        return tensor

    def read(self, tensor):
        """The values that a kernel on the current stream would see."""
        copy, stream = self._copies[_address(tensor)], self.current_stream()
        if copy not in stream.copies:
            raise Race(f"stream {stream.name} read a tensor without waiting for its copy")
        if stream not in copy.users:
            raise Race(f"the allocator was not told that stream {stream.name} uses the tensor")
        copy.finish()
        if not torch.equal(copy.destination, copy.source_when_queued):
            raise Race("a pinned buffer was overwritten while its copy was in flight")
        return tensor.tolist()

    def called(self, name):
        return [call for call in self.calls if call.name == name]

    def _log(self, name, subject=None, stream=None):
        stream = stream or self.current_stream()
        self.calls.append(Call(name, threading.current_thread(), stream, subject))

    # The rest mirrors device.Cuda.

    def current_stream(self):
        return getattr(self._thread_state, "stream", self.default_stream)

    def select_device(self):
        self._log("select_device")

    def ignore_other_captures(self):
        self._log("ignore_other_captures")

    @contextmanager
    def on(self, stream):
        previous, self._thread_state.stream = self.current_stream(), stream
        try:
            yield
        finally:
            self._thread_state.stream = previous

    def is_on_device(self, tensor):
        return _address(tensor) in self._copies

    def is_pinned(self, tensor):
        return _address(tensor) in self._pinned

    def pinned_copy(self, tensor):
        self._log("pinned_copy", tensor)
        return self.pin(tensor.clone())

    def start_copy(self, tensor):
        assert self.is_pinned(tensor), "a copy from pageable memory overlaps with nothing"
        self._log("start_copy", tensor)
        copy = Copy(tensor, tensor.clone(), torch.zeros_like(tensor))
        self._copies[_address(copy.destination)] = copy
        self.current_stream().copies.append(copy)
        return copy.destination

    def blocking_copy(self, tensor):
        self._log("blocking_copy", tensor)
        return tensor.clone()

    def record_event(self, stream):
        event = Event(stream, tuple(stream.copies))
        self._log("record_event", event, stream)
        return event

    def stream_wait(self, stream, event):
        self._log("stream_wait", event, stream)
        stream.copies.extend(copy for copy in event.copies if copy not in stream.copies)

    def host_wait(self, event):
        self._log("host_wait", event)
        for copy in event.copies:
            copy.finish()

    def record_stream(self, tensor, stream):
        self._log("record_stream", tensor, stream)
        self._copies[_address(tensor)].users.add(stream)


def _address(tensor):
    return tensor.untyped_storage().data_ptr()
