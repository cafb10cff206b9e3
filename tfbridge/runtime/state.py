"""Saved positions: small, versioned, and tied to the files and the chain that they came from."""

from __future__ import annotations

import hashlib
import logging
from collections.abc import Iterable, Mapping, Sequence
from itertools import zip_longest
from typing import Any

from tfbridge.errors import Error
from tfbridge.forks import cached_property
from tfbridge.order.shares import Reader
from tfbridge.runtime.cursor import Position
from tfbridge.runtime.node import Change
from tfbridge.runtime.plan import Plan
from tfbridge.storage.remote import is_remote

# Stored states must keep opening. Changing a cursor, a description or an order needs a migration.
VERSION = 4
_OWN_STATE = "each rank must load its own, or the one that state_dict(gather=True) gives"
_REPLAYING = (
    "this state is rank %s's, so rank %s loads its first %s batches of the epoch again to find its "
    "place. state_dict(gather=True) spares that"
)
_FILES_SAMPLED = 32
_FILES_COMPARED = 1024
_QUICKLY_REPLAYED = 100


def digest(parts: Iterable[object]) -> str:
    return hashlib.sha256(ascii(list(parts)).encode()).hexdigest()[:16]


def _chain(plan: Plan) -> list[str]:
    """Functions and ops are left unnamed: they do not move the position, and may be mended."""
    return [part for node in plan.root.walk() for part in node.describe()]


def _names(plan: Plan) -> list[str]:
    return [file.partition("?")[0].rpartition("/")[2] for file in plan.files]


def terms_of(plan: Plan) -> dict[str, str]:
    """What ranks must have in common to share a plan's records. It is cheap for any data."""
    sizes: list[object] = []
    for source in plan.sources:
        files = range(0, len(source.files), len(source.files) // _FILES_COMPARED + 1)
        sizes += source.file_sizes([file for file in files if not is_remote(source.files[file])])
    stages = [
        part for one in plan.root.walk() if not isinstance(one, Change) for part in one.describe()
    ]
    batch = plan.traits.batch
    names, shard = _names(plan), f"by={plan.by}, even={plan.even}, lanes={plan.lanes}"
    return {
        "files": f"{len(names)} files, whose names and sizes give {digest([names, sizes])}",
        "order": ", ".join(stages),
        "sharing": f"{shard}, batch size {batch and batch.size}",
    }


def _upgraded(state: Mapping[str, Any]) -> Mapping[str, Any]:
    if state["version"] == 1:
        files = {**state["files"], "sizes": None}
        state = {**state, "version": 2, "files": files, "steps": 0, "in_tail": False}
    if state["version"] == 2:
        state = {**state, "version": 3, "cursors": state["marks"]}
    if state["version"] == 3:
        sharing = {**state["sharing"], "lanes": 0}
        state = {**state, "version": 4, "sharing": sharing, "given_out": [], "replay": 0}
    if state["version"] != VERSION:
        raise Error(f"this state has version {state['version']!r}; upgrade tfbridge to load it")
    return state


def gathered(states: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """One state for all ranks: the first, with what the others' differ in."""
    first, by_rank = states[0], {state["sharing"]["rank"]: state for state in states}
    if None in by_rank:
        return dict(first)
    own = ("epoch", "cursors", "next_worker", "steps", "in_tail", "replay")
    return {**first, "ranks": [[rank, {n: one[n] for n in own}] for rank, one in by_rank.items()]}


def of_rank(state: Mapping[str, Any], reader: Reader) -> Mapping[str, Any]:
    """A rank's own state, if it can be had from another's."""
    state = _upgraded(state)
    sharing, rank = state["sharing"], reader.rank
    if sharing["rank"] in (None, rank) or sharing["world_size"] != reader.world_size:
        return state
    as_own = {**state, "sharing": {**sharing, "rank": rank}}
    if own := dict(state.get("ranks", ())).get(rank):
        return {**as_own, **own}
    if not state["given_out"]:
        return state
    batches = state["given_out"][rank]
    if batches > _QUICKLY_REPLAYED:
        logging.getLogger("tfbridge").warning(_REPLAYING, sharing["rank"], rank, batches)
    cursors = [None] * len(state["cursors"])
    return as_own | {"cursors": cursors, "next_worker": 0, "replay": batches}


class States:
    """Saves and checks positions in one plan, whose files it looks at once."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan

    @cached_property
    def _data(self) -> dict[str, Any]:
        """Without folders or times, so that data may be copied to another machine."""
        samples: list[object] = []
        for source in self._plan.sources:
            count = len(source.files)
            samples += map(source.fingerprint, range(0, count, -(-count // _FILES_SAMPLED)))
        names = _names(self._plan)
        return {
            "number": len(names),
            "names": digest(names),
            "contents": digest(samples),
            "sizes": digest(one.file_sizes(range(len(one.files))) for one in self._plan.sources),
        }

    def _sharing(self, reader: Reader) -> dict[str, Any]:
        plan = self._plan
        return {
            "by": "files" if plan.traits.by_files and plan.by != "records" else "records",
            "lanes": plan.lanes,
            "world_size": reader.world_size,
            "workers": reader.workers,
            "batch_size": plan.traits.batch.size if plan.traits.batch else 1,
            "even": plan.even,
            "rank": reader.rank if plan.is_independent(reader) else None,
        }

    def save(self, position: Position, reader: Reader) -> dict[str, Any]:
        return {
            "version": VERSION,
            "files": dict(self._data),
            "chain": _chain(self._plan),
            "sharing": self._sharing(reader),
            **position.stored(),
        }

    def load(self, state: Mapping[str, Any]) -> Position:
        """The position in a state, if it is of this data and this chain."""
        if not isinstance(state, Mapping) or not {"version", "chain"} <= state.keys():
            raise ValueError("this is not a state from tfbridge's state_dict()")
        state = _upgraded(state)
        saved, now = state["files"], self._data
        if saved["number"] != now["number"]:
            _refuse(f"it was saved with {saved['number']} files, and there are now {now['number']}")
        if saved["names"] != now["names"]:
            _refuse("the files have other names, or are in another order")
        if saved["contents"] != now["contents"] or saved["sizes"] not in (None, now["sizes"]):
            _refuse("the files have other sizes or contents")
        for before, after in zip_longest(state["chain"], _chain(self._plan), fillvalue="nothing"):
            if before != after:
                _refuse(f"its chain had {before} where this one has {after}")
        return Position.of(state)

    def check_sharing(self, state: Mapping[str, Any], reader: Reader, *, elastic: bool) -> None:
        """Only a global order, saved for all of a rank's workers at once, can be shared anew."""
        current = _upgraded(state)
        saved, now = current["sharing"], self._sharing(reader)
        begun = any(current["cursors"]) or state.get("steps")
        is_global = saved["by"] == now["by"] == "records" and not self._plan.traits.held
        if not begun or (elastic and saved["lanes"] == now["lanes"] > 0):
            return
        if elastic and is_global:
            cursor = Position.of(current).cursors[0]
            is_tied = cursor and self._plan.root.ties_world_size(cursor)
            if is_tied and (saved["world_size"], saved["even"]) != (now["world_size"], now["even"]):
                _refuse(
                    f"it was saved among bucket's last batches, which were split for world_size="
                    f"{saved['world_size']}, so only that many ranks can finish the epoch"
                )
            return
        for name, value in now.items():
            if saved[name] != value:
                hint = _OWN_STATE if name == "rank" else "this order depends on it"
                _refuse(f"it was saved with {name}={saved[name]!r}, not {value!r}, and {hint}")


def _refuse(reason: str) -> None:
    raise Error(f"cannot resume from this state: {reason}. To start an epoch afresh, use set_epoch")
