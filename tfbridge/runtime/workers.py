"""A Loader's worker processes."""

from __future__ import annotations

import errno
import multiprocessing.connection
import pickle
import signal
import threading
import traceback
from collections.abc import Iterator, Sequence
from multiprocessing.process import BaseProcess
from typing import Any, cast

import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from tfbridge.order.deal import Reader
from tfbridge.runtime.delivery import Delivery, Note, deliveries
from tfbridge.runtime.parcel import SHARED_MEMORY_ADVICE, packed
from tfbridge.runtime.passes import Report
from tfbridge.runtime.placement import Rank
from tfbridge.runtime.plan import Plan
from tfbridge.runtime.state import Position

_DYING_SECONDS = 1  # a process's pipes break a moment before its end is known
_ADVICE: dict[int, str] = {
    signal.SIGKILL: "memory may have run out, so allow more or use fewer workers",
    signal.SIGBUS: SHARED_MEMORY_ADVICE,
}


class _OnePass(IterableDataset[Any]):
    """A pass whose rank and position the training process has already decided."""

    def __init__(self, plan: Plan, rank: Rank, position: Position) -> None:
        self.plan, self.rank, self.position = plan, rank, position

    def __iter__(self) -> Iterator[Any]:
        info = get_worker_info()
        assert info is not None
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


class _Watch(threading.Thread):
    """Ends the other workers when one dies, since it may hold their queue's lock."""

    def __init__(self, workers: Sequence[BaseProcess]) -> None:
        super().__init__(name="tfbridge-workers", daemon=True)
        self._living = {worker.sentinel: worker for worker in workers}
        self.closing = False
        self.death: str | None = None

    def run(self) -> None:
        while self._living and not self.death:
            ended: Any = multiprocessing.connection.wait(self._living)[0]
            if self.closing:
                return
            worker = self._living.pop(ended)
            worker.join()
            if status := worker.exitcode:
                self.death = f"DataLoader worker (pid {worker.pid}) {_cause(status)}"
        for worker in self._living.values():
            worker.kill()


def _cause(status: int) -> str:
    advice = _ADVICE.get(-status, "run with num_workers=0 to see where")
    if status > 0:
        return f"exited with status {status}; {advice}"
    names = {number.value: number.name for number in signal.Signals}
    return f"was killed by {names.get(-status, f'signal {-status}')}; {advice}"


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
            self._items = cast(Any, iter(loader))
        except OSError as error:
            if error.errno == errno.ENOSPC:
                error.strerror = f"no room for the workers' locks; {SHARED_MEMORY_ADVICE}"
            raise
        # torch raises a worker's death from a signal handler, wherever the main thread happens to
        # be, which could be the middle of a collective. Here it is raised by the next read.
        torch._C._remove_worker_pids(id(self._items))
        self._items._worker_pids_set = False
        # With no writer left, reading half of a dead worker's message fails and does not hang.
        self._items._worker_result_queue._writer.close()
        self._watch = _Watch(self._items._workers)
        self._watch.start()

    def __next__(self) -> Delivery:
        try:
            delivery: Delivery = next(self._items)
        except StopIteration:
            raise
        except Exception:
            self._watch.join(_DYING_SECONDS)
            if self._watch.death:
                raise RuntimeError(self._watch.death) from None
            raise
        if delivery.note.error:
            raise delivery.note.error
        return delivery

    def close(self) -> None:
        self._watch.closing = True
        self._items._shutdown_workers()
        if threading.current_thread() is not self._watch:  # the collector may run on any thread
            self._watch.join(_DYING_SECONDS)
