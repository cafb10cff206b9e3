"""The loader for the training process."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing, contextmanager, nullcontext
from copy import copy
from types import SimpleNamespace
from typing import Any, Self

import torch
import torch.distributed as dist

from tfbridge.dataset import Dataset
from tfbridge.errors import Error, whole_number
from tfbridge.order.deal import Reader
from tfbridge.runtime import passes
from tfbridge.runtime.bookmark import Bookmark
from tfbridge.runtime.closable import Closable
from tfbridge.runtime.delivery import Delivery, deliveries
from tfbridge.runtime.device import DeviceIterator, resolve_device
from tfbridge.runtime.memory import PinnedMemory
from tfbridge.runtime.monitor import log
from tfbridge.runtime.placement import Rank, plan_rank
from tfbridge.runtime.state import Position, States
from tfbridge.runtime.stats import Stats
from tfbridge.runtime.vote import Ballot, can_vote, vote
from tfbridge.runtime.workers import from_workers


class Loader:
    """Iterates a dataset: prefetched to a device, resumable, and in step with the other ranks.

    Args:
        dataset: usually ends in `.batch(n)`.
        device: where batches should arrive. For CUDA they are assembled in pinned memory and
            copied on a side stream.
        num_workers: loading processes. With 0, threads load in this process, which is fastest
            unless `map` functions spend long in Python.
        prefetch: batches kept ready on the device, and in each worker's queue (32 at most).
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
        self._plan = dataset._plan
        self._device = None if device is None else resolve_device(device)
        self._workers = whole_number("num_workers", num_workers)
        self._prefetch = whole_number("prefetch", prefetch, 1)
        self._group = group
        self._bookmark = Bookmark(dataset._epochs.chosen)
        self._choices_seen = dataset._epochs.times_chosen
        self._is_announced = self._is_read_ahead = False
        self._states, self._stats = States(self._plan), Stats()
        self._open: weakref.WeakSet[Closable] = weakref.WeakSet()

    def __iter__(self) -> Iterator[Any]:
        batches = Closable(self._batches)
        self._open.add(batches)
        return batches

    def __len__(self) -> int:
        return passes.length(self._plan, self._rank())

    def __bool__(self) -> bool:
        return True

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's epoch, as the dataset's `set_epoch` also does.

        Choosing the epoch of a state that was just loaded keeps its position.
        """
        self._choices_seen = self.dataset._epochs.times_chosen
        self._bookmark.choose(whole_number("epoch", epoch))

    @property
    def sampler(self) -> SimpleNamespace:
        """Frameworks such as Lightning call `loader.sampler.set_epoch`."""
        return SimpleNamespace(set_epoch=self._announce_epoch)

    def _announce_epoch(self, epoch: int) -> None:
        """With no length, Lightning reads a batch before it names the epoch, and stays ahead."""
        trail, was_announced, self._is_announced = self._bookmark.latest, self._is_announced, True
        has_length = self._plan.countable and not self._plan.endless
        if has_length or was_announced or not trail or trail.given != 1 or not self._started():
            self.set_epoch(epoch)
            return
        self._is_read_ahead = True
        if epoch > trail.start.epoch:
            raise Error(
                f"epoch {epoch} was chosen after epoch {trail.start.epoch} had begun. With "
                "Lightning, give this loader a length through Trainer(limit_train_batches=)"
            )

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch that you received, or after a pass the next's start."""
        self._follow_dataset()
        position = self._bookmark.position(one_behind=self._is_read_ahead)
        return self._states.save(position, self._reader())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass continue from a saved position.

        A global order resumes at any world size, worker count and batch size. State from other
        files or another chain raises `tb.Error`.
        """
        position = self._states.load(state)
        self._states.check_sharing(state, self._reader(), elastic=True)
        for batches in self._started():  # the others will start from the new position
            batches.close()
        self._is_announced = False
        self._choices_seen = self.dataset._epochs.times_chosen
        self._bookmark.restart_at(position)

    def stats(self) -> dict[str, Any]:
        """This rank's throughput, waiting time, buffer levels and skipped records, so far."""
        return self._stats.summary()

    def close(self) -> None:
        """End the passes in progress, with their threads and workers.

        This affects no other rank. From a signal handler or another thread, a pass that is waiting
        for a batch ends when that arrives, and does not give it.
        """
        for batches in list(self._open):
            batches.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_open": None, "_bookmark": copy(self._bookmark)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _open=weakref.WeakSet())

    def _started(self) -> list[Closable]:
        return [batches for batches in self._open if batches.is_started]

    def _rank(self) -> Rank:
        if self._group is None or self._plan.rank is not None:
            return plan_rank(self._plan)
        return Rank(dist.get_rank(self._group), dist.get_world_size(self._group))

    def _reader(self) -> Reader:
        return Reader(*self._rank(), 0, self._workers or 1)

    def _follow_dataset(self) -> None:
        if self._choices_seen != self.dataset._epochs.times_chosen:
            self.set_epoch(self.dataset._epochs.chosen)

    def _batches(self, closed: threading.Event) -> Generator[Any, None, None]:
        self._follow_dataset()
        reader = self._reader()
        alone = self._plan.is_alone(reader)
        voting = passes.needs_vote(self._plan, reader)
        if voting and not can_vote():
            passes.warn_of_uneven_ranks("they can only agree through torch.distributed")
            voting = False
        self._stats.begin_pass()
        trail = self._bookmark.begin(reader.workers if alone else 1)
        with self._failure_shared() if voting else nullcontext():
            arrivals = self._deliveries(reader, trail.start)
        with closing(arrivals):
            while True:
                delivery = self._agreed(arrivals) if voting else self._arrival(arrivals)
                if closed.is_set():
                    return
                if not delivery:
                    break
                self._follow_dataset()
                self._bookmark.advance(trail, delivery.note, alone=alone)
                self._stats.count(delivery.note)
                self._stats.tick(waited=True)
                yield delivery.value
                delivery = None
                self._stats.tick(waited=False)
        self._bookmark.end()
        self._is_announced = False

    def _deliveries(self, reader: Reader, start: Position) -> Any:
        plan, device = self._plan, self._device
        arrivals: Iterator[Delivery]
        if self._workers:
            arrivals = from_workers(plan, self._rank(), start, self._workers, self._prefetch)
            next(arrivals)  # so that they are forked by this thread, and not by the device's
        else:
            pinned = PinnedMemory(device) if device and device.type == "cuda" else None
            arrivals = deliveries(plan, reader, start, pinned)
        return arrivals if device is None else DeviceIterator(arrivals, device, self._prefetch)

    def _arrival(self, arrivals: Iterator[Delivery]) -> Delivery | None:
        for delivery in arrivals:
            self._stats.take_report(delivery.note)
            if delivery.value is not None:
                return delivery
        return None

    @contextmanager
    def _failure_shared(self) -> Iterator[None]:
        try:
            yield
        except Exception:
            vote(Ballot.FAILED, self._group)
            raise

    def _agreed(self, arrivals: Iterator[Delivery]) -> Delivery | None:
        with self._failure_shared():
            delivery = self._arrival(arrivals)
        outcome = vote(Ballot.READY if delivery else Ballot.ENDED, self._group)
        if outcome == Ballot.FAILED:
            raise Error("another rank failed while loading its data; its own error says why")
        if outcome == Ballot.ENDED and delivery:
            self._stats.stopped_early += 1
            log.warning(
                "another rank ran out of data, so rank %d ends this epoch with some unread",
                self._rank().rank,
            )
        return delivery if outcome == Ballot.READY else None
