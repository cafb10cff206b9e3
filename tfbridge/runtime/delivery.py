"""Brings one rank's items to the training process, from its own threads or from workers."""

from __future__ import annotations

import errno
import pickle
import traceback
from collections.abc import Generator, Iterator
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from tfbridge.order.deal import Reader
from tfbridge.runtime.memory import Memory
from tfbridge.runtime.parcel import SHARED_MEMORY_ADVICE, fall_back_on_copies, packed
from tfbridge.runtime.passes import Report, Running
from tfbridge.runtime.placement import Rank
from tfbridge.runtime.plan import Plan
from tfbridge.runtime.state import Position
from tfbridge.runtime.values import size_of


class Note(NamedTuple):
    """What travels with an item. A reader's last note has no mark, and may have its error."""

    worker: int
    report: Report
    mark: Any = None
    examples: int = 0
    size: int = 0
    error: BaseException | None = None


class Delivery(NamedTuple):
    value: Any
    note: Note


def deliveries(
    plan: Plan, reader: Reader, position: Position, memory: Memory | None = None
) -> Generator[Delivery, None, None]:
    marks = position.marks or [()] * reader.workers
    running = Running(
        plan, reader, position.epoch, marks[reader.worker * plan.is_alone(reader)], memory
    )
    try:
        for item in running:
            yield Delivery(
                item.value,
                Note(
                    reader.worker, running.report(), item.mark, item.examples, size_of(item.value)
                ),
            )
            del item
        yield Delivery(None, Note(reader.worker, running.report()))
    finally:
        running.close()


class _OnePass(IterableDataset[Any]):
    """A pass whose rank and position the training process has already decided."""

    def __init__(self, plan: Plan, rank: Rank, position: Position) -> None:
        self.plan, self.rank, self.position = plan, rank, position

    def __iter__(self) -> Iterator[Any]:
        info = get_worker_info()
        assert info is not None
        fall_back_on_copies()
        # A DataLoader always starts at its first worker, so that one takes the next turn.
        worker = (info.id + self.position.next_worker) % info.num_workers
        try:
            for value, note in deliveries(
                self.plan, Reader(*self.rank, worker, info.num_workers), self.position
            ):
                yield Delivery(packed(value), note)
        except Exception as error:
            try:
                # A DataLoader would rebuild the error from its text, and lose its attributes.
                copy = pickle.loads(pickle.dumps(error))
            except Exception:
                raise error from None
            copy.add_note(
                f"In worker {worker}:\n{''.join(traceback.format_tb(error.__traceback__))}"
            )
            yield Delivery(None, Note(worker, Report(), error=copy))


def _unchanged(item: Any) -> Any:
    return item


class Workers(Iterator[Delivery]):
    """A DataLoader's iterator that can be closed; left to the collector, it takes seconds."""

    def __init__(self, plan: Plan, rank: Rank, position: Position, count: int, prefetch: int):
        loader = DataLoader(
            _OnePass(plan, rank, position),
            batch_size=None,
            collate_fn=_unchanged,
            num_workers=count,
            prefetch_factor=prefetch,
            # Its own, so that starting a pass does not move the model's random numbers.
            generator=torch.Generator().manual_seed(torch.initial_seed() ^ position.epoch),
        )
        try:
            self._items: Any = iter(loader)
        except OSError as error:
            if error.errno == errno.ENOSPC:
                error.strerror = f"no room for the workers' locks; {SHARED_MEMORY_ADVICE}"
            raise

    def __next__(self) -> Delivery:
        delivery: Delivery = next(self._items)
        if delivery.note.error:
            raise delivery.note.error
        return delivery

    def close(self) -> None:
        self._items._shutdown_workers()
