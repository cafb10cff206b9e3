"""Saved positions: small, versioned, and tied to the files and the chain that they came from."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import zip_longest
from typing import Any

from tfbridge.errors import Error
from tfbridge.order.deal import ENDLESS, Reader
from tfbridge.order.records import Window
from tfbridge.runtime.plan import (
    Batch,
    Flattened,
    Map,
    Mix,
    Plan,
    Repeat,
    Shuffle,
    Stage,
    Transform,
)
from tfbridge.runtime.source import Source

# Stored states must keep opening. Changing a mark, a description or an order needs a migration.
VERSION = 1
_FILES_SAMPLED = 32


@dataclass
class Position:
    """Just after the last delivered item. With no marks, the start of `epoch`."""

    epoch: int
    # One mark if readers share an order; one for each worker if they work alone.
    marks: list[Any] = field(default_factory=list)
    next_worker: int = 0


def _digest(parts: Iterable[object]) -> str:
    return hashlib.sha256(ascii(list(parts)).encode()).hexdigest()[:16]


def _stage(stage: Stage) -> str:
    """Functions and ops are left unnamed: they do not move the position, and may be mended."""
    match stage:
        case Shuffle(size, seed, files):
            return f"shuffle({size}, seed={seed}, shuffle_files={files})"
        case Repeat(count):
            return f"repeat({count})"
        case Window(start, stop):
            return f"take({stop})" if stop < ENDLESS else f"skip({start})"
        case Batch(_, drop_last):
            return f"batch(drop_last={drop_last})"
        case Map(_, seed):
            return "map" if seed is None else f"random_map(seed={seed})"
        case Transform(_, seed):
            return f"transform(seed={seed})"


def _chain(plan: Plan) -> list[str]:
    source, inner = plan.source, [part for one in plan.inputs for part in _chain(one)]
    if isinstance(source, Source):
        head = [source.describe(), f"interleave({plan.cycle_length}, {plan.block_length})"]
    elif isinstance(source, Flattened):
        head = [*inner[:-1], source.name]
    elif isinstance(source, Mix):
        stop = "first" if source.sampler.stop_at_first else "all"
        head = [*inner, f"mix({list(source.sampler.weights)}, {source.sampler.seed}, {stop})"]
    else:
        head = ["from_generator"]
    return [*head, *map(_stage, plan.stages)]


class States:
    """Saves and checks positions in one plan."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan

    @cached_property
    def _data(self) -> dict[str, Any]:
        """Without folders or times, so that data may be copied to another machine."""
        samples: list[object] = []
        for source in self._plan.sources:
            count = len(source.files)
            samples += map(source.fingerprint, range(0, count, -(-count // _FILES_SAMPLED)))
        names = [os.path.basename(file.partition("?")[0]) for file in self._plan.files]
        return {"number": len(names), "names": _digest(names), "contents": _digest(samples)}

    def _sharing(self, reader: Reader) -> dict[str, Any]:
        plan = self._plan
        return {
            "by": "files" if plan.by_files else "records",
            "world_size": reader.world_size,
            "workers": reader.workers,
            "batch_size": plan.batch.size if plan.batch else 1,
            "even": plan.even,
            "rank": reader.rank if plan.is_alone(reader) else None,
        }

    def save(self, position: Position, reader: Reader) -> dict[str, Any]:
        return {
            "version": VERSION,
            "files": dict(self._data),
            "chain": _chain(self._plan),
            "sharing": self._sharing(reader),
            "epoch": position.epoch,
            "marks": list(position.marks),
            "next_worker": position.next_worker,
        }

    def load(self, state: Mapping[str, Any]) -> Position:
        """The position in a state, if it is of this data and this chain."""
        if not isinstance(state, Mapping) or not {"version", "marks"} <= state.keys():
            raise ValueError("this is not a state from tfbridge's state_dict()")
        if state["version"] != VERSION:
            raise Error(f"this state has version {state['version']!r}; upgrade tfbridge to load it")
        saved, now = state["files"], self._data
        if saved["number"] != now["number"]:
            _refuse(f"it was saved with {saved['number']} files, and there are now {now['number']}")
        if saved["names"] != now["names"]:
            _refuse("the files have other names, or are in another order")
        if saved["contents"] != now["contents"]:
            _refuse("the files have other sizes or contents")
        for before, after in zip_longest(state["chain"], _chain(self._plan), fillvalue="nothing"):
            if before != after:
                _refuse(f"its chain had {before} where this one has {after}")
        return Position(state["epoch"], list(state["marks"]), state["next_worker"])

    def check_sharing(self, state: Mapping[str, Any], reader: Reader, *, elastic: bool) -> None:
        """Only a global order, saved for all of a rank's workers at once, can be shared anew."""
        saved, now = state["sharing"], self._sharing(reader)
        if not any(state["marks"]) or (elastic and saved["by"] == now["by"] == "records"):
            return
        for name, value in now.items():
            if saved[name] != value:
                hint = (
                    "each rank must load its own" if name == "rank" else "this order depends on it"
                )
                _refuse(f"it was saved with {name}={saved[name]!r}, not {value!r}, and {hint}")


def _refuse(reason: str) -> None:
    raise Error(f"cannot resume from this state: {reason}. To start an epoch afresh, use set_epoch")
