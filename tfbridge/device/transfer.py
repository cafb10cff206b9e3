"""Moving batches to a device. On CUDA the copies run ahead, beside the training step."""

from __future__ import annotations

import functools
import threading
import time
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from queue import SimpleQueue
from typing import Any, NamedTuple, TypeAlias, TypeVar, cast

import torch

from tfbridge.columns.tree import replace_tensors
from tfbridge.device.capturing import ignore_other_captures
from tfbridge.errors import whole_number
from tfbridge.forks import Owner

T = TypeVar("T")
Note: TypeAlias = Callable[[float], object]

# Python cannot interrupt a thread, so a source that hangs must not hang Ctrl-C as well.
_SHUTDOWN_SECONDS = 10.0
THREAD_NAME = "tfbridge-device"


def resolve_device(device: torch.device | str | int) -> torch.device:
    """Check that a device can be used, and fill in the current index where CUDA has none."""
    if isinstance(device, bool) or not isinstance(device, torch.device | str | int):
        raise TypeError(f"device must be a torch.device, a name or a CUDA index, not {device!r}")
    try:
        named = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    except RuntimeError as error:
        raise ValueError(
            f"device must be like 'cpu', 'cuda' or 'cuda:1', not {device!r}"
        ) from error
    if named.type == "cuda":
        return _resolve_cuda(named)
    try:
        torch.empty(0, device=named)
    except (RuntimeError, AssertionError, ImportError) as error:  # each backend has its own
        raise RuntimeError(f"device '{named}' is not available to this PyTorch") from error
    return named


def _resolve_cuda(device: torch.device) -> torch.device:
    if not torch.cuda.is_available():
        has_backend = torch.version.cuda or torch.version.hip
        reason = "sees no GPU" if has_backend else "was built without CUDA"
        raise RuntimeError(
            f"device '{device}' is not available: PyTorch {torch.__version__} {reason}. "
            "Use device='cpu' to run without a GPU"
        )
    if device.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    count = torch.cuda.device_count()
    if device.index >= count:
        raise ValueError(f"device '{device}' does not exist: the last GPU is 'cuda:{count - 1}'")
    return device


class DeviceIterator(Iterator[T]):
    """One pass over `iterator`, which it owns and closes. Nothing is read before the first `next`.

    The pass closes itself when it ends, fails, is interrupted or is garbage collected.
    """

    def __init__(
        self,
        iterator: Iterator[T],
        device: torch.device | str | int,
        prefetch: int = 2,
        note: Note = float,
    ) -> None:
        """`note` is told the seconds that each batch took to move."""
        device = resolve_device(device)
        prefetch = whole_number("prefetch", prefetch, minimum=1)
        self._mover: _Prefetcher | _PlainMover
        if device.type == "cuda":
            self._mover = _Prefetcher(iterator, Cuda(device), prefetch, note)
        else:
            self._mover = _PlainMover(iterator, device, note)
        # The thread holds the mover and not this object, so dropping this object stops it.
        self._finalizer = weakref.finalize(self, self._mover.close)

    def __next__(self) -> T:
        if not self._finalizer.alive:
            raise StopIteration
        self._mover.check_process()
        try:
            return cast(T, self._mover.take())
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """Stop reading, release the staged batches and close the source. May be called twice."""
        self._finalizer()


@functools.cache
def copy_stream(device: torch.device) -> torch.cuda.Stream:
    """The one stream that copies to a device.

    The allocator keeps a pool for each stream, so a stream for each pass would strand memory.
    torch hands its few streams out in turn, and captures graphs on those of the usual priority.
    """
    return torch.cuda.Stream(device, priority=-1)  # type: ignore[no-untyped-call]


class Cuda:
    """Every CUDA call that prefetching makes, so that tests can stand in for a GPU."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.copy_stream = copy_stream(device)

    def current_stream(self) -> torch.cuda.Stream:
        return torch.cuda.current_stream(self.device)

    def select_device(self) -> None:
        torch.cuda.set_device(self.device)

    def ignore_other_captures(self) -> None:
        ignore_other_captures()

    def on(self, stream: torch.cuda.Stream) -> AbstractContextManager[Any]:
        return torch.cuda.stream(stream)

    def is_on_device(self, tensor: torch.Tensor) -> bool:
        return tensor.device == self.device

    def is_pinned(self, tensor: torch.Tensor) -> bool:
        return tensor.is_pinned()

    def pinned_copy(self, tensor: torch.Tensor) -> torch.Tensor:
        # Unlike pin_memory(), this closes a view's gaps, and it keeps layouts like channels_last.
        return torch.empty_like(tensor, pin_memory=True).copy_(tensor)

    def start_copy(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self.device, non_blocking=True)

    def blocking_copy(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self.device)

    def record_event(self, stream: torch.cuda.Stream) -> torch.cuda.Event:
        # With blocking=True, a thread that waits for it sleeps instead of spinning.
        event = torch.cuda.Event(blocking=True)  # type: ignore[no-untyped-call]
        stream.record_event(event)
        return event

    def stream_wait(self, stream: torch.cuda.Stream, event: torch.cuda.Event) -> None:
        stream.wait_event(event)

    def host_wait(self, event: torch.cuda.Event) -> None:
        event.synchronize()

    def record_stream(self, tensor: torch.Tensor, stream: torch.cuda.Stream) -> None:
        tensor.record_stream(stream)


class _PlainMover:
    def __init__(self, source: Iterator[Any], device: torch.device, note: Note) -> None:
        self._source, self._note = source, note
        self._device = device

    def check_process(self) -> None:
        """It has no thread, so that is up to the source."""

    def take(self) -> Any:
        batch, began = next(self._source), time.perf_counter()
        moved = replace_tensors(lambda tensor: tensor.to(self._device), batch)
        self._note(time.perf_counter() - began)
        return moved

    def close(self) -> None:
        source, self._source = self._source, iter(())
        _close(source)


class _Staged(NamedTuple):
    batch: Any
    tensors: list[torch.Tensor]
    copied: torch.cuda.Event


class _Prefetcher:
    """Stages batches on a thread and hands them over in order.

    The two sides share only SimpleQueues, because the garbage collector may call `close` at any
    point on any thread, where taking a lock could deadlock.
    """

    def __init__(self, source: Iterator[Any], cuda: Cuda, prefetch: int, note: Note) -> None:
        self._source, self._note = source, note
        self._cuda = cuda
        # A source that uses the GPU itself runs on the stream it would have without prefetching.
        self._source_stream = cuda.current_stream()
        self._ready: SimpleQueue[_Staged | BaseException] = SimpleQueue()
        self._free_slots: SimpleQueue[None] = SimpleQueue()
        for _ in range(prefetch):
            self._free_slots.put(None)
        self._closed, self._owner = False, Owner()
        self._thread = threading.Thread(target=self._run, name=THREAD_NAME, daemon=True)

    def check_process(self) -> None:
        self._owner.check()

    def take(self) -> Any:
        if self._thread.ident is None:
            self._thread.start()
        staged = self._ready.get()
        if isinstance(staged, BaseException):
            try:
                raise staged
            finally:
                del staged  # or the traceback and this frame keep each other, and the source, alive
        self._free_slots.put(None)
        consumer = self._cuda.current_stream()
        self._cuda.stream_wait(consumer, staged.copied)
        for tensor in staged.tensors:
            # Otherwise a later copy could be given this memory while the consumer still reads it.
            self._cuda.record_stream(tensor, consumer)
        return staged.batch

    def close(self) -> None:
        if not self._owner.is_here():
            return
        self._closed = True
        self._free_slots.put(None)
        if self._thread.ident is None:
            self._close_source()
        elif self._thread is not threading.current_thread():
            self._thread.join(_SHUTDOWN_SECONDS)
            if self._thread.is_alive():
                warnings.warn(
                    f"the source did not return within {_SHUTDOWN_SECONDS:g} s of closing; "
                    "its prefetch thread will end when it does",
                    RuntimeWarning,
                    stacklevel=1,
                )
        # A consumer waiting on another thread holds the old queue and needs waking.
        abandoned, self._ready = self._ready, SimpleQueue()
        abandoned.put(StopIteration())
        self._ready.put(StopIteration())

    def _run(self) -> None:
        try:
            self._cuda.select_device()
            self._cuda.ignore_other_captures()
            with self._cuda.on(self._source_stream):
                while self._wait_for_slot():
                    self._stage(next(self._source))
        except BaseException as error:  # StopIteration too: the consumer raises it in its turn
            self._ready.put(error)
        finally:
            # Here, because a generator cannot be closed while another thread is running it.
            self._close_source()

    def _wait_for_slot(self) -> bool:
        self._free_slots.get()
        return not self._closed

    def _stage(self, batch: Any) -> None:
        cuda, began = self._cuda, time.perf_counter()
        on_device: list[torch.Tensor] = []
        borrowed: list[torch.Tensor] = []

        def upload(tensor: torch.Tensor) -> torch.Tensor:
            if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
                # These do not all support pinning and record_stream.
                with cuda.on(self._source_stream):
                    return cuda.blocking_copy(tensor)
            if cuda.is_on_device(tensor):
                cuda.stream_wait(cuda.copy_stream, cuda.record_event(self._source_stream))
            elif not tensor.is_cpu:
                tensor = cuda.start_copy(tensor)
            elif tensor.is_contiguous() and cuda.is_pinned(tensor):
                borrowed.append(tensor)
                tensor = cuda.start_copy(tensor)
            else:
                # The host allocator withholds this temporary's memory until the copy has ended.
                tensor = cuda.start_copy(cuda.pinned_copy(tensor))
            on_device.append(tensor)
            return tensor

        with cuda.on(cuda.copy_stream):
            moved = replace_tensors(upload, batch)
        copied = cuda.record_event(cuda.copy_stream)
        self._ready.put(_Staged(moved, on_device, copied))
        if borrowed:
            # The source may write its next batch into the memory that is being copied.
            cuda.host_wait(copied)
        self._note(time.perf_counter() - began)

    def _close_source(self) -> None:
        source, self._source = self._source, iter(())
        _close(source)


def _close(source: Iterator[Any]) -> None:
    if hasattr(source, "close"):
        source.close()
