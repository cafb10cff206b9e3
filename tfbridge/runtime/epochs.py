"""Counts a dataset's passes, whichever processes read them.

A DataLoader iterates its workers' copies of a dataset, never the parent's, and does not tell
them which pass it is. So the counts live in the ledger, where the workers of a pass meet to agree
on its epoch.
"""

from __future__ import annotations

import multiprocessing
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch.utils.data import get_worker_info

from tfbridge.runtime.cuts import Outcome
from tfbridge.runtime.ledger import Ledger, is_spawning, own_key
from tfbridge.runtime.lineage import Lineage, Start
from tfbridge.runtime.placement import Rank
from tfbridge.runtime.state import Position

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
        self._peeks = 0

    def __reduce_ex__(self, protocol: Any) -> Any:
        with self._entry() as entry:
            if entry["next"] is not None:
                self._start = Start(entry["next"], {})
        if is_spawning():
            return super().__reduce_ex__(protocol)
        return Epochs, (self.lineage, self._start, self.times_chosen)

    def upcoming(self, rank: Rank) -> Position:
        with self._entry() as entry:
            return self._next(entry, rank)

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
            self._move(entry, epoch)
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
                entry.update(next=position.epoch, marks=[])
                seed = worker.seed - worker.id
                return Position(self._join(entry, worker.id, worker.num_workers, seed)), False
            self._move(entry, position.epoch + 1)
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
        if entry["next"] is None:
            return Position(self._start.of(rank))
        return Position(entry["next"], entry.get("marks", []))

    def _move(self, entry: dict[str, Any], epoch: int) -> None:
        self._start = Start(epoch, {})
        entry.update(next=epoch, marks=[])

    def _join(self, entry: dict[str, Any], worker: int, workers: int, seed: int) -> int:
        """Join the pass that a sibling worker began, or begin it."""
        self._worker_passes += 1
        token = [seed, workers, self._worker_passes]
        # Seeds can repeat, but a parent numbers its children, and starts a pass's together.
        numbers = getattr(multiprocessing.current_process(), "_identity", None) or [worker]
        eldest = numbers[-1] - worker
        passes = entry["passes"]
        for begun in passes:
            if begun["token"] == token and abs(begun["eldest"] - eldest) < workers:
                break
        else:
            begun = {"token": token, "eldest": eldest, "epoch": entry["next"], "joined": 0}
            entry["next"] += 1
            passes.append(begun)
        begun["joined"] += 1
        unfinished = [other for other in passes if other["joined"] < other["token"][1]]
        entry["passes"] = unfinished[-_UNFINISHED_PASSES_KEPT:]
        return int(begun["epoch"])

    @contextmanager
    def _entry(self) -> Iterator[dict[str, Any]]:
        with self._ledger.edit() as entries:
            entry = entries.setdefault(own_key(self._name), {"next": None, "passes": []})
            peeked, self._given_back = self._given_back, None
            # Forked workers inherit the peek too, and only the first to come here may undo it.
            if peeked and entry["next"] == peeked.epoch + 1 and entry.get("peeks") != self._peeks:
                self._move(entry, peeked.epoch)
                entry.update(marks=peeked.marks, peeks=self._peeks)
            yield entry
