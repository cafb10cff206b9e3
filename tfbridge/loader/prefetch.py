"""`prefetch_to_device`: reading any loader ahead, without losing what was read."""

from __future__ import annotations

import copy
import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any, Generic, NamedTuple, NoReturn, TypeVar, cast

import torch

from tfbridge.dataset import MAX_READ_AHEAD, Dataset
from tfbridge.device.transfer import DeviceIterator, resolve_device
from tfbridge.errors import Error, whole_number
from tfbridge.loader import Loader

T = TypeVar("T")

# Iterators that were read ahead by a `prefetch_to_device` that no longer exists.
_abandoned: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_abandoned_builtins: deque[Any] = deque(maxlen=2)  # which cannot be referred to weakly


def prefetch_to_device(
    iterable: Iterable[T], device: torch.device | str | int, prefetch: int = 2
) -> DeviceIterable[T]:
    """Yield the batches of any loader, in order, with their tensors on `device`.

    On CUDA a background thread reads, pins and copies up to `prefetch` batches ahead. On other
    devices each batch is moved when it is asked for. The result can be iterated again, and has a
    length and a `state_dict`, if `iterable` does. Over an iterator, a second loop goes on where the
    first left off.

    ```python
    for batch in tb.prefetch_to_device(tb.ImageDataset("photos").batch(8), "cuda"):
        print(batch["image"].device)
    ```
    """
    source = Loader(iterable) if isinstance(iterable, Dataset) else iterable
    arguments = resolve_device(device), whole_number("prefetch", prefetch, 1, MAX_READ_AHEAD)
    if isinstance(source, Loader):
        return _OverLoader(source, *arguments)
    return (_Resumable if hasattr(source, "state_dict") else DeviceIterable)(source, *arguments)


class DeviceIterable(Generic[T]):
    """What `prefetch_to_device` returns."""

    def __init__(self, iterable: Any, device: torch.device, prefetch: int) -> None:
        if any(iterable is one for one in [*_abandoned.values(), *_abandoned_builtins]):
            raise Error(
                "an earlier prefetch_to_device read batches ahead from this iterator, and they "
                "were dropped with it. Call it once, and loop over its result again"
            )
        self._iterable, self._device, self._prefetch = iterable, device, prefetch
        self._passes: weakref.WeakSet[Any] = weakref.WeakSet()
        self._only_pass: Iterator[T] | None = None

    def __iter__(self) -> Iterator[T]:
        if self._only_pass:
            return self._only_pass
        if getattr(self._iterable, "persistent_workers", False):
            # Such a DataLoader rewinds its only iterator, which an earlier pass may be reading.
            self.close()
        source = iter(self._iterable)
        batches = self._moved(source)
        self._passes.add(batches)
        if source is self._iterable:
            self._only_pass = batches
        return batches

    def __len__(self) -> int:
        return len(cast(Sized, self._iterable))

    def __bool__(self) -> bool:
        return True

    def close(self) -> None:
        """End the passes in progress, and close their sources."""
        for batches in list(self._passes):
            batches.close()

    def _moved(self, source: Iterator[Any]) -> Iterator[Any]:
        if source is self._iterable and self._device.type == "cuda":
            source = _Watched(source)
        return DeviceIterator(source, self._device, self._prefetch)


class _Watched(Iterator[Any]):
    """Remembers a caller's own iterator if it is left before its end."""

    def __init__(self, source: Iterator[Any]) -> None:
        self._source, self._is_midway = source, False

    def __next__(self) -> Any:
        self._is_midway = False
        item = next(self._source)
        self._is_midway = True
        return item

    def close(self) -> None:
        if self._is_midway:
            try:
                _abandoned[id(self._source)] = self._source
            except TypeError:
                _abandoned_builtins.append(self._source)
        getattr(self._source, "close", tuple)()


class _OverLoader(DeviceIterable[T]):
    """The Loader prefetches by itself, so its own state stays right too."""

    def __iter__(self) -> Iterator[T]:
        loader: Loader = self._iterable
        moving = {"device": self._device, "prefetch": self._prefetch, "loads_pinned": False}
        batches = loader._new_pass(loader._settings._replace(**moving))  # type: ignore[arg-type]
        self._passes.add(batches)
        return batches

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch that you received."""
        return cast(Loader, self._iterable).state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass continue from a saved position."""
        self._iterable.load_state_dict(state)


class _Sealed:
    """Keeps a state's tensors off the device."""

    def __init__(self, state: Any) -> None:
        self.state = state


class _WithState(NamedTuple):
    batch: Any
    after: _Sealed


def _refuse_state() -> NoReturn:
    raise Error(
        "prefetch_to_device has read this loader ahead of your loop, so its own state would skip "
        "batches. Call state_dict() on what prefetch_to_device returned"
    )


class _Tracker:
    """The state after the last delivered batch. Meanwhile the loader's own is refused."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader
        self.delivered: _Sealed | None = None
        self._own = getattr(loader, "__dict__", {}).get("state_dict")

    def loaders_state(self) -> Any:
        own = None if self._own is _refuse_state else self._own
        return copy.deepcopy(own() if own else type(self._loader).state_dict(self._loader))

    def begin(self) -> None:
        if not hasattr(self._loader, "__dict__"):
            raise Error(
                f"prefetch_to_device would read this {type(self._loader).__name__} ahead of your "
                "loop, and cannot keep its state_dict() from skipping batches. Subclass it without "
                "__slots__, or move each batch yourself"
            )
        self.delivered = _Sealed(self.loaders_state())
        vars(self._loader)["state_dict"] = _refuse_state

    def end(self) -> None:
        self.delivered = None
        if getattr(self._loader, "__dict__", {}).get("state_dict") is _refuse_state:
            del vars(self._loader)["state_dict"]
            if self._own and self._own is not _refuse_state:
                vars(self._loader)["state_dict"] = self._own


class _Resumable(DeviceIterable[T]):
    """Over any other loader that has a state."""

    def __init__(self, iterable: Any, device: torch.device, prefetch: int) -> None:
        super().__init__(iterable, device, prefetch)
        self._tracker = _Tracker(iterable)

    def state_dict(self) -> Any:
        """The loader's state as it was after the last batch that you received."""
        delivered = self._tracker.delivered
        return copy.deepcopy(delivered.state) if delivered else self._tracker.loaders_state()

    def load_state_dict(self, state: Any) -> None:
        """Make the next pass continue from a saved state."""
        self.close()
        self._only_pass = None
        self._tracker.end()
        self._iterable.load_state_dict(state)

    def _moved(self, source: Iterator[Any]) -> Iterator[Any]:
        if self._device.type != "cuda":
            return super()._moved(source)
        tracker = self._tracker
        tracker.begin()
        return _delivered(
            DeviceIterator(_with_states(source, tracker), self._device, self._prefetch), tracker
        )


def _with_states(source: Iterator[Any], tracker: _Tracker) -> Iterator[_WithState]:
    try:
        for batch in source:
            yield _WithState(batch, _Sealed(tracker.loaders_state()))
            del batch
    finally:
        getattr(source, "close", tuple)()


def _delivered(staged: DeviceIterator[_WithState], tracker: _Tracker) -> Iterator[Any]:
    try:
        for batch, tracker.delivered in staged:
            yield batch
            del batch
        tracker.end()
    finally:
        staged.close()
