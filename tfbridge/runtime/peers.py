"""The other ranks of a process group, and whether one has gone on without this one."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch.utils.data import get_worker_info

from tfbridge.compat import distributed
from tfbridge.errors import Error
from tfbridge.runtime import nesting
from tfbridge.runtime.placement import plan_rank
from tfbridge.runtime.plan import Plan
from tfbridge.runtime.store import Address, Store, for_forked_worker

_WATCH_SECONDS = 1.0

_known: weakref.WeakKeyDictionary[Any, Peers] = weakref.WeakKeyDictionary()
_grouped_processes: set[int] = set()
_groups_ended: list[None] = []  # a store can outlive a group, and serve the next one


class Peers:
    """One rank's view of its group. A worker can have a copy."""

    def __init__(self, group: Any, group_store: Any) -> None:
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        self.timeout: timedelta = group_store.timeout
        self.address = Address(group_store)
        self.expecting: set[int] = set()  # passes that the others can see only by their vote

    def is_held_up(self, store: Store, rank: int) -> bool:
        """Whether a rank has left the group, or waits in a collective that this one is not in."""
        theirs, own = store.get(f"stalled/{rank}"), store.get(f"stalled/{self.rank}")
        return bool(theirs and own and theirs["waiting"] and theirs["at"] > own["at"])


class _Witness:
    """Says where this rank is whenever it stands still, and when it leaves."""

    def __init__(self, peers: Peers, group: Any) -> None:
        self._peers, self._era, self._stop = peers, len(_groups_ended), threading.Event()
        self._group: Callable[[], Any] = weakref.ref(group)
        self._thread = threading.Thread(target=self._run, name="tfbridge-ranks", daemon=True)
        self._thread.start()
        distributed.when_gone(group, self._leave)

    def _run(self) -> None:
        before = reported = None
        while not self._stop.wait(_WATCH_SECONDS):
            try:
                waiting = distributed.may_be_in_collective(self._group())
            except ValueError:  # the group was destroyed, but something still refers to it
                self._report(self._era + 1, -1, waiting=True)
                return
            entered = distributed.collectives_entered(self._group()) or 0
            now = entered, waiting and not self._peers.expecting
            if now == before != reported:
                self._report(self._era, entered, waiting=now[1])
                reported = now
            elif now != before and reported:
                self._report(self._era, None, waiting=False)
                reported = None
            before = now

    def _leave(self) -> None:
        self._stop.set()
        if self._thread is not threading.current_thread():
            self._thread.join(_WATCH_SECONDS)
        _groups_ended.append(None)
        self._report(self._era + 1, -1, waiting=True)

    def _report(self, era: int, entered: int | None, *, waiting: bool) -> None:
        """`entered` counts collectives, and is None while the rank is moving on."""
        with suppress(RuntimeError):
            if store := self._peers.address.store():
                stall = None if entered is None else {"at": [era, entered], "waiting": waiting}
                store.put(f"stalled/{self._peers.rank}", stall)


def peers_of(group: Any = None) -> Peers | None:
    """None without a process group of several ranks. From the first call on, the others can see
    that this rank is not reading a pass that they share with it."""
    if not (dist.is_available() and dist.is_initialized()) or dist.get_world_size(group) < 2:
        return None
    group = group or dist.group.WORLD
    if group not in _known and get_worker_info():
        store = for_forked_worker(distributed.store_of(group))
        return store and Peers(group, store)
    if group not in _known:
        peers = Peers(group, distributed.store_of(group))
        if _known.setdefault(group, peers) is peers:
            _Witness(peers, group)
            _grouped_processes.add(os.getpid())
    return _known[group]


def peers_for(plan: Plan, group: Any = None, inherited: Peers | None = None) -> Peers | None:
    """The ranks with which a plan is shared, if it takes its shard from a process group."""
    if plan.rank is not None or nesting.current():
        return None
    return peers_of(group) or (inherited if get_worker_info() else None)


def peers_of_pass(plan: Plan, group: Any = None, inherited: Peers | None = None) -> Peers | None:
    """As `peers_for`, for a pass that is about to be read."""
    peers, trainer = (
        peers_for(plan, group, inherited),
        os.getppid() if get_worker_info() else os.getpid(),
    )
    if not peers and plan.rank is None and trainer in _grouped_processes:
        rank, size = plan_rank(plan)
        if size > 1 and not dist.is_initialized():
            raise Error(
                f"the process group is gone, but RANK and WORLD_SIZE would still give this process "
                f"one part in {size} of the data. To read all of it, use .shard(world_size=1); to "
                f"read that part, .shard(rank={rank}, world_size={size})"
            )
    return peers
