"""Counts a dataset's passes, whichever processes read them.

A DataLoader iterates its workers' copies of a dataset, never the parent's, and does not tell
them which pass it is. So the counts live in the ledger, where the workers of a pass meet to agree
on its epoch.
"""

from __future__ import annotations

import multiprocessing
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch.utils.data import get_worker_info

from tfbridge.ipc.shared import is_spawning
from tfbridge.runtime.cursor import Position
from tfbridge.runtime.ledger import Ledger
from tfbridge.runtime.lineage import Lineage, Start
from tfbridge.runtime.placement import Rank
from tfbridge.runtime.takes import Outcome

_UNFINISHED_PASSES_KEPT = 1024


class Epochs:
    """One dataset's counter. A copy, or another rank that inherits it, counts on alone."""

    def __init__(self, lineage: Lineage, start: Start | None = None, times_chosen: int = 0) -> None:
        self.lineage = lineage
        self.times_chosen = times_chosen
        """Lets Loaders follow `set`."""
        self._start = start or lineage.start()  # for a training process with no entry yet
        self._ledger = Ledger.get()
        self._name = self._ledger.name_for(self)
        self._worker_passes = 0
        self._worker_next: int | None = None
        self._is_first = True
        self._given_back: Position | None = None
        self._peeks = self._opened = 0
        self._open: dict[int, None] = {}

    def __reduce_ex__(self, protocol: Any) -> Any:
        with self._entry() as entry:
            if "next" in entry:
                self._start = Start(entry["next"]["epoch"], {})
        if is_spawning():
            return super().__reduce_ex__(protocol)
        return Epochs, (self.lineage, self._start, self.times_chosen)

    def upcoming(self, rank: Rank) -> Position:
        with self._entry() as entry:
            return self._next(entry, rank)

    def current(self, rank: Rank) -> int:
        """The epoch of the latest pass that is in progress, or else of the next."""
        with self._entry() as entry:
            passes = self._open_passes(entry)
            return passes[-1][2] if passes else self._next(entry, rank).epoch

    def open_pass(self, epoch: int) -> Callable[[], None]:
        """Note a pass for `current`, until the result is called or this process ends."""
        self._opened += 1
        self._open[self._opened], own = None, [os.getpid(), self._opened, epoch]
        with self._entry() as entry:
            entry["open"] = [*self._open_passes(entry), own][-_UNFINISHED_PASSES_KEPT:]
        return partial(self._end_pass, self._opened)

    def _end_pass(self, number: int) -> None:
        del self._open[number]
        # In the training process, the garbage collector may call this in the middle of an edit.
        if get_worker_info():
            with self._entry() as entry:
                entry["open"] = self._open_passes(entry)

    def _open_passes(self, entry: dict[str, Any]) -> list[list[int]]:
        """Each one's process, its number there, and its epoch."""
        own, children = os.getpid(), {one.pid for one in multiprocessing.active_children()}
        return [
            one
            for one in entry.get("open", ())
            if (one[1] in self._open if one[0] == own else get_worker_info() or one[0] in children)
        ]

    def set(self, epoch: int) -> None:
        self.lineage = self.lineage.restarted(epoch)
        self.times_chosen += 1
        if get_worker_info():
            # Each worker makes this call at its own time, so the ledger cannot serve them.
            self._worker_next = epoch
        else:
            self.resume_at(epoch)

    def resume_at(self, epoch: int) -> None:
        """Make `epoch` the next pass's."""
        with self._entry() as entry:
            self._move(entry, Position(epoch))
            entry.pop("open", None)
        self._is_first = True

    def begin(self, rank: Rank) -> tuple[Position, bool]:
        """Where the pass that starts now starts, and whether it may be given back."""
        worker, nested = get_worker_info(), self.lineage.nested_epoch()
        if nested is not None:
            return Position(nested), False
        if self._worker_next is not None:
            self._worker_next += 1
            return Position(self._worker_next - 1), False
        with self._entry() as entry:
            position = self._next(entry, rank)
            if worker:
                seed = worker.seed - worker.id
                epoch = self._join(entry, position.epoch, worker.id, worker.num_workers, seed)
                return Position(epoch), False
            self._move(entry, Position(position.epoch + 1))
        was_first, self._is_first = self._is_first, False
        return position, was_first

    def give_back(self, position: Position) -> None:
        """Undo a peek. The garbage collector may call this in the middle of an edit."""
        self._given_back, self._peeks = position, self._peeks + 1

    def pooled(self, epoch: int, workers: int, outcome: Outcome) -> Outcome:
        """One worker's outcome with those that its siblings have had in this pass."""
        with self._entry() as entry:
            if entry.get("takes", [None])[0] == [epoch, workers]:
                outcome = outcome.merged(Outcome(*entry["takes"][1]))
            entry["takes"] = [[epoch, workers], outcome]
        return outcome

    def _next(self, entry: dict[str, Any], rank: Rank) -> Position:
        return Position.of(entry["next"]) if "next" in entry else Position(self._start.of(rank))

    def _move(self, entry: dict[str, Any], position: Position) -> None:
        self._start = Start(position.epoch, {})
        entry["next"] = position.stored()

    def _join(self, entry: dict[str, Any], epoch: int, worker: int, workers: int, seed: int) -> int:
        """Join the pass that a sibling worker began, or begin it."""
        self._worker_passes += 1
        token = [seed, workers, self._worker_passes]
        # Seeds can repeat, but a parent numbers its children, and starts a pass's together.
        numbers = getattr(multiprocessing.current_process(), "_identity", None) or [worker]
        eldest = numbers[-1] - worker
        passes = entry.get("passes", [])
        for begun in passes:
            if begun["token"] == token and abs(begun["eldest"] - eldest) < workers:
                break
        else:
            begun = {"token": token, "eldest": eldest, "epoch": epoch, "joined": 0}
            entry["next"] = Position(epoch + 1).stored()
            passes.append(begun)
        begun["joined"] += 1
        unfinished = [other for other in passes if other["joined"] < other["token"][1]]
        entry["passes"] = unfinished[-_UNFINISHED_PASSES_KEPT:]
        return int(begun["epoch"])

    @contextmanager
    def _entry(self) -> Iterator[dict[str, Any]]:
        with self._ledger.edit(self._name) as entry:
            peeked, self._given_back = self._given_back, None
            is_last = peeked and entry.get("next", {}).get("epoch") == peeked.epoch + 1
            # Forked workers inherit the peek too, and only the first to come here may undo it.
            if peeked and is_last and entry.get("peeks") != self._peeks:
                self._move(entry, peeked)
                entry["peeks"] = self._peeks
            yield entry
