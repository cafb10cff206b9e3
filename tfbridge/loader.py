"""The loader for the training process."""

from __future__ import annotations

import weakref
from collections.abc import Generator, Iterator
from typing import Any, Self

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, IterableDataset

from tfbridge.dataset import Dataset
from tfbridge.errors import whole_number
from tfbridge.runtime import passes
from tfbridge.runtime.device import DeviceIterator, resolve_device
from tfbridge.runtime.memory import PinnedMemory
from tfbridge.runtime.placement import Rank, plan_rank, this_reader
from tfbridge.runtime.plan import Plan


class _OnePass(IterableDataset[Any]):
    """A pass whose epoch and rank the training process has already decided."""

    def __init__(self, plan: Plan, rank: Rank, epoch: int) -> None:
        self.plan, self.rank, self.epoch = plan, rank, epoch

    def __iter__(self) -> Iterator[Any]:
        return passes.Pass(self.plan, lambda: (this_reader(self.rank), self.epoch))


def _unchanged(item: Any) -> Any:
    return item


class _Workers(Iterator[Any]):
    """A DataLoader's iterator that can be closed; left to the collector, it takes seconds."""

    def __init__(self, one_pass: _OnePass, count: int, prefetch: int) -> None:
        loader = DataLoader(
            one_pass, None, collate_fn=_unchanged, num_workers=count, prefetch_factor=prefetch
        )
        self._items: Any = iter(loader)

    def __next__(self) -> Any:
        return next(self._items)

    def close(self) -> None:
        self._items._shutdown_workers()


class Loader:
    """Iterates a dataset, and prefetches its batches to a device.

    Args:
        dataset: usually ends in `.batch(n)`.
        device: where batches should arrive. For CUDA they are assembled in pinned memory and
            copied on a side stream.
        num_workers: loading processes. With 0, threads load in this process, which is fastest
            unless `map` functions spend long in Python.
        prefetch: batches kept ready on the device, and in each worker's queue.
        group: the process group whose ranks share the data, if not the default one.
    """

    def __init__(
        self,
        dataset: Dataset,
        *,
        device: torch.device | str | int | None = None,
        num_workers: int = 0,
        prefetch: int = 2,
        group: dist.ProcessGroup | None = None,
    ) -> None:
        if not isinstance(dataset, Dataset):
            raise TypeError(
                f"Loader takes a tfbridge dataset, not {type(dataset).__name__}; for any other "
                "iterable use tb.prefetch_to_device"
            )
        self.dataset = dataset
        self._device = None if device is None else resolve_device(device)
        self._workers = whole_number("num_workers", num_workers)
        self._prefetch = whole_number("prefetch", prefetch, 1)
        self._group = group
        self._epoch = dataset._epochs.chosen
        self._choices_seen = dataset._epochs.times_chosen
        self._open: weakref.WeakSet[Generator[Any, None, None]] = weakref.WeakSet()

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's epoch, as the dataset's `set_epoch` also does."""
        self._epoch = whole_number("epoch", epoch)
        self._choices_seen = self.dataset._epochs.times_chosen

    def __iter__(self) -> Iterator[Any]:
        batches = self._batches()
        self._open.add(batches)
        return batches

    def __len__(self) -> int:
        return passes.length(self.dataset._plan, self._rank())

    def __bool__(self) -> bool:
        return True

    def close(self) -> None:
        """End the passes in progress, with their threads and workers."""
        for batches in list(self._open):
            batches.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()

    def _rank(self) -> Rank:
        if self._group is None or self.dataset._plan.rank is not None:
            return plan_rank(self.dataset._plan)
        return Rank(dist.get_rank(self._group), dist.get_world_size(self._group))

    def _batches(self) -> Generator[Any, None, None]:
        if self._choices_seen != self.dataset._epochs.times_chosen:
            self.set_epoch(self.dataset._epochs.chosen)
        self._epoch += 1
        batches = self._on_host(self._rank(), self._epoch - 1)
        if self._device is not None:
            batches = DeviceIterator(batches, self._device, self._prefetch)
        try:
            yield from batches
        finally:
            if close := getattr(batches, "close", None):
                close()

    def _on_host(self, rank: Rank, epoch: int) -> Iterator[Any]:
        plan, device = self.dataset._plan, self._device
        if not self._workers:
            pinned = PinnedMemory(device) if device and device.type == "cuda" else None
            reader = this_reader(rank)
            return passes.Pass(plan, lambda: (reader, epoch), pinned)
        return _Workers(_OnePass(plan, rank, epoch), self._workers, self._prefetch)
