"""A Loader's worker processes. Each has its own socket and they share no lock, so a worker's death
is an error at its next turn.

Under a DataLoader it could leave the others waiting for ever, and is raised by a signal handler
wherever the main thread happens to be, which may be the middle of a collective.
"""

from __future__ import annotations

import gc
import multiprocessing
import os
import pickle
import random
import signal
import socket
import threading
import time
import weakref
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager, suppress
from multiprocessing.connection import Connection
from multiprocessing.context import BaseContext
from typing import Any, NamedTuple

import numpy as np
import torch

from tfbridge.compat.tensors import announce_worker
from tfbridge.ipc.leases import release_mappings
from tfbridge.ipc.sending import SHARED_MEMORY_ADVICE, Stacking, dumps
from tfbridge.ipc.sent_errors import sendable
from tfbridge.ipc.shared import as_if_spawning
from tfbridge.ipc.tables import Rows, TableMemory
from tfbridge.order.shares import Reader
from tfbridge.runtime.costs import Meter
from tfbridge.runtime.cursor import Position, stored
from tfbridge.runtime.passes import Item, reported
from tfbridge.runtime.placement import Rank
from tfbridge.runtime.plan import Plan

_CHECK_SECONDS = 1  # another process may hold a dead one's end of the socket
_CLOSE_SECONDS = 5
_MOST_IN_FLIGHT = 32  # unread receipts must fit in the socket, or both ends would wait to write
_PICKLING_ADVICE = "a worker's items are pickled; give values that allow it, or use num_workers=0"
_STARTING_ADVICE = (
    "unless workers are forked, the dataset is pickled; define its functions at the top of a "
    "module, or use num_workers=0"
)
_ADVICE: dict[int, str] = {
    signal.SIGKILL: "memory may have run out, so allow more or use fewer workers",
    signal.SIGBUS: SHARED_MEMORY_ADVICE,
}


class _Job(NamedTuple):
    plan: Plan
    reader: Reader
    position: Position
    prefetch: int
    seed: int
    is_kept: bool


def _main(first: list[Any], control: Connection) -> None:
    """Serves one pass after another, each over a socket of its own."""
    gc.freeze()  # or each full collection would visit, and so copy, all that it inherited
    gc.enable()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGINT, lambda *_: None)  # Ctrl-C is the training process's to handle
    threading.Thread(target=_end_with, args=(os.getppid(),), daemon=True).start()
    job, link = first.pop()
    with suppress(EOFError, ConnectionError):
        while True:
            with link:
                _serve(job, link)
            if not job.is_kept:
                return
            del job
            job, link = _next_job(control)


def _next_job(control: Connection) -> Any:
    """Says that it is idle, now and whenever it is asked."""
    message = b""
    while not message:
        control.send_bytes(b"")
        message = control.recv_bytes()
    return pickle.loads(message)


def _serve(job: _Job, parent: Connection) -> None:
    _become_worker(job)
    # The training process may open what was sent until it hangs up, so only that ends this.
    with suppress(EOFError, ConnectionError), closing(_messages(job)) as messages:
        for sent, message in enumerate(messages, 1):
            parent.send_bytes(message)
            if sent >= min(job.prefetch, _MOST_IN_FLIGHT):
                parent.recv_bytes()
        while True:
            parent.recv_bytes()


def _become_worker(job: _Job) -> None:
    """What a user's functions expect of a DataLoader's worker."""
    torch.set_num_threads(1)
    random.seed(job.seed)
    torch.manual_seed(job.seed)
    np.random.seed(job.seed % 2**32)
    announce_worker(job.reader.worker, job.reader.workers, job.seed)


def _end_with(parent: int) -> None:
    """`parent` may be a fork server, and a forked sibling may hold the trainer's sentinel."""
    trainer = multiprocessing.parent_process()
    while os.getppid() == parent and trainer and trainer.is_alive():
        time.sleep(_CHECK_SECONDS)
    os._exit(1)


def _messages(job: _Job) -> Generator[Any, None, None]:
    """Each is a list of the items that were loaded together."""
    number, pickling = job.reader.worker, 0.0
    is_ours = not any(node.runs_users_code for node in job.plan.root.walk())
    try:
        with closing(reported(job.plan, job.reader, job.position, TableMemory())) as items:
            for group in _groups(items):
                began, report = time.perf_counter(), group[-1].report
                assert report
                costs = report.costs._replace(moving=pickling / job.reader.workers)
                group[-1] = group[-1]._replace(report=report._replace(costs=costs))
                ready = [*_pickles(group, is_ours=is_ours)]
                pickling += time.perf_counter() - began
                del group
                while ready:
                    if isinstance(ready[0], Exception):
                        raise ready.pop()
                    yield ready.pop(0)
    except Exception as error:
        failure = sendable(error, f"worker {number}")
        yield pickle.dumps([Item(None, worker=number, error=failure)])


def _groups(items: Iterator[Item]) -> Iterator[list[Item]]:
    group: list[list[Item]] = [[]]
    try:
        for item in items:
            group[0].append(item)
            del item
            if not group[0][-1].is_followed:
                group.append([])
                yield group.pop(0)
    except Exception:
        yield from filter(None, group)  # what came before the error
        raise


def _stacking(item: Item) -> Item:
    return item._replace(value=Stacking(item.value)) if type(item.value) is dict else item


class _Apart:
    """A user's items may share an object, and must not arrive sharing it by chance of grouping."""

    def __init__(self, item: Item) -> None:
        self._pickled = bytes(dumps(item))

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self._pickled,)


def _pickles(group: list[Item], *, is_ours: bool) -> Iterator[Any]:
    """One for all; or else one for each, up to the first that fails, and then its error."""
    is_ours |= all(type(item.value) is Rows for item in group)
    group = [*map(_stacking, group)] if is_ours else group
    with suppress(Exception):
        if len(group) > 1:
            yield dumps(group) if is_ours else pickle.dumps([*map(_Apart, group)])
            return
    try:
        yield from map(_pickled, group)
    except Exception as error:
        yield error


def _pickled(item: Item) -> Any:
    try:
        return dumps([item])
    except StopIteration as error:  # which would pass for the end of the items
        raise RuntimeError(f"pickling raised StopIteration; {_PICKLING_ADVICE}") from error
    except Exception as error:
        error.add_note(_PICKLING_ADVICE)
        raise


@contextmanager
def _collector_off() -> Iterator[None]:
    """A forked worker must not finalise the trainer's garbage, which may hold CUDA objects."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@contextmanager
def _pickling() -> Iterator[None]:
    try:
        yield
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        error.add_note(_STARTING_ADVICE)
        raise


class _Worker:
    def __init__(self, job: _Job, context: Any) -> None:
        self._number, self._received = job.reader.worker, deque[Item]()
        (self._link, link), (self._control, control) = context.Pipe(), context.Pipe()
        self._process = context.Process(target=_main, args=([(job, link)], control), daemon=True)
        with link, control, _collector_off(), _pickling():
            self._process.start()

    def begin(self, job: _Job) -> bool:
        """Start another pass, with the dataset as it is now. False if the worker has died."""
        with suppress(ConnectionError):
            self._control.send_bytes(b"")  # a fork server may not have told of its death yet
        if not self.is_idle(time.monotonic() + _CLOSE_SECONDS):
            return False
        self._number = job.reader.worker
        self._link, link = multiprocessing.Pipe()
        with link, _pickling():
            self._control.send_bytes(as_if_spawning((job, link)))
        return True

    def is_idle(self, deadline: float) -> bool:
        """Waits for it to have closed its pass."""
        with suppress(EOFError, ConnectionError):
            if self._control.poll(max(deadline - time.monotonic(), 0)):
                return not self._control.recv_bytes()
        return False

    def receive(self, moving: Meter) -> Item:
        if not self._received:
            self._received.extend(self._next_group(moving))
        return self._received.popleft()

    def _next_group(self, moving: Meter) -> list[Item]:
        try:
            while not self._link.poll(_CHECK_SECONDS):
                if not self._process.is_alive():
                    raise EOFError
            began = time.perf_counter()
            group: list[Item] = self._link.recv()
            moving.add_moving(time.perf_counter() - began)
        except Exception as error:
            self._process.join(_CHECK_SECONDS)  # its socket breaks a moment before it has ended
            if self._process.is_alive():
                error.add_note(f"while unpickling an item from worker {self._number}")
                raise
            raise RuntimeError(self._death()) from None
        with suppress(ConnectionError):
            self._link.send_bytes(b"")  # makes room for one more
        return group

    def hang_up(self) -> None:
        """Closing would not be enough, since processes forked later have this end too."""
        self._received.clear()
        with suppress(OSError):
            link = socket.socket(fileno=self._link.fileno())
            try:
                link.shutdown(socket.SHUT_RDWR)
            finally:
                link.detach()
        self._link.close()

    def end(self, deadline: float) -> None:
        self._control.close()
        self._process.join(max(deadline - time.monotonic(), 0))
        self._process.kill()
        self._process.join()
        del self._process  # with its descriptors, which an error's traceback would keep open

    def _death(self) -> str:
        status = self._process.exitcode or 0
        names = {number.value: number.name for number in signal.Signals}
        killed = f"was killed by {names.get(-status, f'signal {-status}')}"
        cause = killed if status < 0 else f"exited with status {status}"
        advice = _ADVICE.get(-status, "see what it printed, or run with num_workers=0")
        return f"worker {self._number} (pid {self._process.pid}) {cause}; {advice}"


class Workers:
    """Starting one takes seconds unless it is forked, so those others wait for the next pass."""

    def __init__(self, count: int, context: Any) -> None:
        if not isinstance(context, BaseContext | str | None):
            raise TypeError(f'multiprocessing_context is one such as "spawn", not {context!r}')
        if context is not None and not count:
            raise ValueError("multiprocessing_context says how workers start; give num_workers too")
        self.count, self._idle = count, list[_Worker]()
        self._context = (
            multiprocessing.get_context(context) if isinstance(context, str) else context
        )
        self._owner = os.getpid()
        weakref.finalize(self, _end, self._idle, self._owner)

    def __reduce__(self) -> tuple[Any, ...]:
        return Workers, (self.count, self._context and self._context.get_start_method())

    def end_idle(self) -> None:
        _end(self._idle, self._owner)

    def items(
        self, plan: Plan, rank: Rank, position: Position, prefetch: int, moving: Meter
    ) -> Generator[Item, None, None]:
        """Each worker's items in turn. The first `next` starts them, and gives an empty item."""
        # With the cursors, a resumed pass does not draw the numbers that its first steps had.
        place = stored(position.cursors) if any(position.cursors) else ""
        named = f"{torch.initial_seed()} {position.epoch} {rank.rank}{place}"
        seed = random.Random(named).getrandbits(62)
        workers: list[_Worker] = []
        parent, context = os.getpid(), self._context or multiprocessing.get_context()
        are_kept = context.get_start_method() != "fork" and parent == self._owner
        try:
            for turn in range(self.count):
                number = (position.next_worker + turn) % self.count
                reader = Reader(*rank, number, self.count)
                job = _Job(plan, reader, position, prefetch, seed + number, are_kept)
                workers.append(self._given(job) or _Worker(job, context))
            yield Item(None)
            yield from _in_turn(workers, moving)
        finally:
            if os.getpid() == parent:  # a forked child has these objects, but they are not its own
                for worker in workers:
                    worker.hang_up()
                deadline = time.monotonic() + _CLOSE_SECONDS
                for worker in workers:
                    if are_kept and worker.is_idle(deadline):
                        self._idle.append(worker)
                    else:
                        worker.end(deadline)
                release_mappings()

    def _given(self, job: _Job) -> _Worker | None:
        """An idle worker, which has begun the job."""
        while job.is_kept and self._idle:
            if self._idle[-1].begin(job):
                return self._idle.pop()
            self._idle.pop().end(0)
        return None


def _end(workers: list[_Worker], owner: int) -> None:
    while workers and os.getpid() == owner:
        workers.pop().end(0)


def _in_turn(workers: list[_Worker], moving: Meter) -> Iterator[Item]:
    waiting = deque(workers)
    while waiting:
        worker = waiting.popleft()
        item = worker.receive(moving)
        if item.error is not None:
            raise item.error
        if item.cursor is None:
            worker.hang_up()
        else:
            waiting.append(worker)
        yield item
        del item
