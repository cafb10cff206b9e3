"""Checks that all ranks read the same pass. Otherwise each would keep its part of another order.

A pass is known by its terms: files, order, epoch and position. Each rank counts itself in through
the store and reads on. It looks at the count again after 2, 4, 8... items, and waits for it only
at the pass's end. A rank that has not come may merely be slow, so an error needs a sign that it is
doing something else: each `_check` method looks for one.
"""

from __future__ import annotations

import threading
import time
from contextlib import suppress
from typing import Any

from tfbridge.errors import Error
from tfbridge.forks import Owner
from tfbridge.runtime.cursor import Position
from tfbridge.runtime.monitor import log
from tfbridge.runtime.peers import Peers
from tfbridge.runtime.plan import Plan
from tfbridge.runtime.state import digest, terms_of
from tfbridge.runtime.store import Store, pauses

# Passes that start side by side may start in another order on each rank.
GRACE_SECONDS = 5.0
_QUIET_SECONDS = 30.0
_LONGEST_PAUSE_SECONDS = 0.5
_PASSES_SEARCHED = 16

_ALONE = "To read all of it on one rank, as for evaluation, use .shard(world_size=1)"
_SAME_EPOCH = (
    "If one rank reads extra passes, give it a dataset of its own with .shard(world_size=1), or "
    "call set_epoch on all ranks; load a saved state on all ranks"
)
_ADVICE = {
    "files": f"Give every rank the same files. {_ALONE}, and likewise if each has its own files",
    "order": f"Give every rank the same stages and seeds. {_ALONE}",
    "sharing": f"Give every rank the same batch size and shard(). {_ALONE}",
    "epoch": _SAME_EPOCH,
    "position": _SAME_EPOCH,
}


class Handshake:
    """One rank's side of one pass. A peek is never announced."""

    def __init__(
        self, peers: Peers, plan: Plan, start: Position, *, independent: bool, random: bool
    ) -> None:
        self._peers, self._owner, self._lock = peers, Owner(), threading.RLock()
        terms = terms_of(plan)
        self._data = digest(terms.values())
        self._kind = digest([terms["sharing"], *plan.stage_names])
        # A shared order's cursor is the same on all ranks, unless they may differ in their steps.
        cursor = start.cursors[0] if start.cursors else None
        place = start.steps if independent else cursor and [*cursor.counts]
        self._terms = terms | {
            "epoch": f"epoch {start.epoch}" if random else "any epoch",
            "position": f"position {place}" if place and plan.even else "the epoch's start",
        }
        self.key = digest(self._terms.values())
        self._store: Store | None = None
        self._name = ""  # the key, with how many such passes this rank has begun
        self._awaited = ""  # likewise, without those that only some ranks dropped
        self._is_agreed = self._is_over = self._came_too_late = self._is_numbered = False
        self._suspects: dict[str, float] = {}  # since when each sign has stood
        self._blamed: str | None = None

    def check(self, given: int) -> None:
        """Call this when another item is asked for, after 1, 2, 4... have been given."""
        self._look(given, waiting=False)

    def while_waiting(self) -> None:
        """For a pass that cannot go on until the other ranks have begun it."""
        self._look(0, waiting=True, may_be_peek=True)

    def end(self, given: int) -> None:
        """Wait until every rank has begun this pass."""
        is_logged = False
        for waited in pauses(_LONGEST_PAUSE_SECONDS):
            self._look(given, waiting=True)
            if self._is_agreed or self._is_over:
                break
            if waited > self._peers.timeout.total_seconds():
                raise self._unshared(f"some have not begun it {waited:.0f} s later")
            if waited > _QUIET_SECONDS and not is_logged:
                log.warning("waiting for other ranks to begin the pass that has ended. %s", _ALONE)
                is_logged = True
        if self._came_too_late:
            raise self._unshared("the others had left before it began")
        self._finish(None)

    def leave(self, given: int, *, was_peek: bool = False) -> None:
        """Say how far the pass came, if it was left early."""
        if self._owner.is_here():
            self._blamed = None if was_peek else self._blamed
            self._finish(given)

    def _finish(self, given: int | None) -> None:
        with self._lock, suppress(RuntimeError):
            store, self._store, self._is_over = self._store, None, True
            if store and given is None:
                store.add(f"{self.key}/ended/{self._peers.rank}", 1)
            if store and (given is not None or self._name != self._awaited):
                left = {"rank": self._peers.rank, "given": given, "blamed": self._blamed}
                store.put(f"{self._name}/left", left)
            if (
                store
                and given is not None
                and store.add(f"{self._name}/leavers", 1) == self._peers.size
            ):
                store.add(f"{self.key}/dropped", 1)

    def _look(self, given: int, *, waiting: bool, may_be_peek: bool = False) -> None:
        with self._lock:
            if self._is_over:
                return
            try:
                store = self._store or self._announce()
                if store and not (self._is_numbered or may_be_peek):
                    self._is_numbered = True
                    self._check_same_epoch(store)
                    self._check_previous_pass(store)
                if store:
                    self._check_early_leaver(store, given)
                    self._is_agreed = (
                        self._is_agreed or store.add(self._awaited) >= self._peers.size
                    )
                if store and not self._is_agreed:
                    self._check_other_passes(store)
                if store and waiting and not self._is_agreed:
                    self._check_held_up(store)
            except RuntimeError:
                # The store's host has left. It waited for this rank, if it read the whole pass.
                self._store, self._is_over, self._came_too_late = None, True, not self._name

    def _announce(self) -> Store | None:
        store, rank = self._peers.address.store(), self._peers.rank
        self._store, self._is_over = store, store is None
        if store:
            store.put(f"{self._data}/latest/{rank}", {"key": self.key, "terms": self._terms})
            self._name = f"{self.key}/{store.add(f'{self.key}/begun/{rank}', 1)}"
            shared = store.add(f"{self.key}/ended/{rank}") + store.add(f"{self.key}/dropped")
            self._awaited = f"{self.key}/{shared + 1}"
            if store.add(self._name, 1) == 1:
                entry = {"name": self._name, "rank": rank, "terms": self._terms}
                store.put(f"passes/{store.add('passes', 1)}", entry)
        return store

    def _has_begun(self, store: Store, name: str, rank: int) -> bool:
        key, _, number = name.partition("/")
        return store.add(f"{key}/begun/{rank}") >= int(number)

    def _numbered(self, store: Store, series: str) -> tuple[int, dict[str, Any]]:
        """This pass's number in a series, and the pass that first took that number on any rank."""
        rank = self._peers.rank
        number = store.add(f"{series}/count/{rank}", 1)
        own = {"name": self._name, "rank": rank, "terms": self._terms, "data": self._data}
        store.put(f"{series}/last/{rank}", own)
        return number, store.put_first(f"{series}/{number}", own)

    def _check_same_epoch(self, store: Store) -> None:
        """Every rank's n-th pass over some data has one epoch and position."""
        _, first = self._numbered(store, self._data)
        if first["terms"] != self._terms:
            self._blamed = first["name"]
            raise self._differing(first["rank"], first["terms"])

    def _check_previous_pass(self, store: Store) -> None:
        """For passes too short to be caught while they last: this rank has left one, and another
        read other data in its place."""
        rank = self._peers.rank
        own = store.get(f"{self._kind}/last/{rank}")
        number, _ = self._numbered(store, self._kind)
        other = own and store.get(f"{own['name']}/left") and store.get(f"{self._kind}/{number - 1}")
        if other and not (
            store.add(f"{other['data']}/count/{rank}")
            or store.add(f"{own['data']}/count/{other['rank']}")
        ):
            raise self._differing(other["rank"], other["terms"])

    def _check_early_leaver(self, store: Store, given: int) -> None:
        """Another rank dropped this pass before this point, and went on to a later epoch."""
        left = store.get(f"{self._name}/left")
        if left and left["given"] is not None and left["given"] < given:
            rank, (key, _, number) = left["rank"], self._name.partition("/")
            latest = store.get(f"{self._data}/latest/{rank}")
            if latest["key"] != key and not self._has_begun(
                store, f"{key}/{int(number) + 1}", rank
            ):
                raise self._differing(rank, latest["terms"])

    def _check_other_passes(self, store: Store) -> None:
        """Another rank is in a pass that this one has not begun."""
        newest = store.add("passes")
        for number in range(newest, max(newest - _PASSES_SEARCHED, 0), -1):
            other = store.get(f"passes/{number}")
            if not other or self._has_begun(store, other["name"], self._peers.rank):
                continue
            left = store.get(f"{other['name']}/left")
            if left["blamed"] == self._name if left else self._persists(other["name"]):
                self._blamed = other["name"]
                raise self._differing(other["rank"], other["terms"])

    def _check_held_up(self, store: Store) -> None:
        """Another rank has gone past this pass. A few stand for all."""
        peers = self._peers
        for rank in {0, 1, (peers.rank + 1) % peers.size} - {peers.rank}:
            sign = f"rank {rank}"
            if not peers.is_held_up(store, rank) or self._has_begun(store, self._awaited, rank):
                self._suspects.pop(sign, None)
            elif self._persists(sign):
                raise self._unshared(f"rank {rank} has gone on without beginning it")

    def _persists(self, sign: str) -> bool:
        now = time.monotonic()
        return now - self._suspects.setdefault(sign, now) >= GRACE_SECONDS

    def _unshared(self, reason: str) -> Error:
        peers = self._peers
        return Error(
            f"rank {peers.rank} reads only its part of this pass, which is shared among "
            f"{peers.size} ranks, and {reason}. {_ALONE}"
        )

    def _differing(self, rank: int, theirs: dict[str, str]) -> Error:
        for term, own in self._terms.items():
            if theirs[term] != own:
                return Error(
                    f"the ranks are reading different passes, so records would be lost or "
                    f"repeated: rank {self._peers.rank} has {own}, and rank {rank} has "
                    f"{theirs[term]}. {_ADVICE[term]}"
                )
        return self._unshared(f"rank {rank} has begun another number of such passes")
