"""Saved positions: small, versioned, and tied to the files and the chain that they came from."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any, Protocol, runtime_checkable

from tfbridge.errors import Error
from tfbridge.forks import cached_property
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
from tfbridge.storage.remote import is_remote
from tfbridge.storage.sizes import sizes_of

# Stored states must keep opening. Changing a mark, a description or an order needs a migration.
VERSION = 2
_FILES_SAMPLED = 32
_FILES_COMPARED = 1024
_VALUE_STAGES = ("map", "random_map(", "transform(")


@dataclass
class Position:
    """Just after the last delivered item. With no marks, the start of `epoch`."""

    epoch: int
    # One mark if readers share an order; one for each worker if they work alone.
    marks: list[Any] = field(default_factory=list)
    next_worker: int = 0
    steps: int = 0  # that this rank has taken in the epoch; 0 if that is not known
    # Whether the first of the two last steps, into which ranks have regrouped their rows, is past.
    in_tail: bool = False


def digest(parts: Iterable[object]) -> str:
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


@runtime_checkable
class Stored(Protocol):
    """A source that knows how to reach its files, wherever they are."""

    def file_sizes(self, files: Sequence[int]) -> list[int | None]: ...


def _sizes(source: Source, files: Sequence[int]) -> list[int | None]:
    if isinstance(source, Stored):
        return source.file_sizes(files)
    return sizes_of([name for file in files if not is_remote(name := source.files[file])])


def _names(plan: Plan) -> list[str]:
    return [file.partition("?")[0].rpartition("/")[2] for file in plan.files]


def terms_of(plan: Plan) -> dict[str, str]:
    """What ranks must have in common to share a plan's records. It is cheap for any data."""
    sizes: list[object] = []
    for source in plan.sources:
        files = range(0, len(source.files), len(source.files) // _FILES_COMPARED + 1)
        sizes += _sizes(source, [file for file in files if not is_remote(source.files[file])])
    stages = [part for part in _chain(plan) if not part.startswith(_VALUE_STAGES)]
    names = _names(plan)
    return {
        "files": f"{len(names)} files, whose names and sizes give {digest([names, sizes])}",
        "order": ", ".join(stages),
        "sharing": f"by={plan.by}, even={plan.even}, batch size {plan.batch and plan.batch.size}",
    }


def _upgraded(state: Mapping[str, Any]) -> Mapping[str, Any]:
    if state["version"] == 1:
        files = {**state["files"], "sizes": None}
        return {**state, "files": files, "steps": 0, "in_tail": False}
    if state["version"] != VERSION:
        raise Error(f"this state has version {state['version']!r}; upgrade tfbridge to load it")
    return state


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
            "sizes": digest(_sizes(one, range(len(one.files))) for one in self._plan.sources),
        }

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
            "steps": position.steps,
            "in_tail": position.in_tail,
        }

    def load(self, state: Mapping[str, Any]) -> Position:
        """The position in a state, if it is of this data and this chain."""
        if not isinstance(state, Mapping) or not {"version", "marks"} <= state.keys():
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
        return Position(
            state["epoch"],
            list(state["marks"]),
            state["next_worker"],
            state["steps"],
            state["in_tail"],
        )

    def check_sharing(self, state: Mapping[str, Any], reader: Reader, *, elastic: bool) -> None:
        """Only a global order, saved for all of a rank's workers at once, can be shared anew."""
        saved, now = state["sharing"], self._sharing(reader)
        begun = any(state["marks"]) or state.get("steps")
        if not begun or (elastic and saved["by"] == now["by"] == "records"):
            return
        for name, value in now.items():
            if saved[name] != value:
                hint = (
                    "each rank must load its own" if name == "rank" else "this order depends on it"
                )
                _refuse(f"it was saved with {name}={saved[name]!r}, not {value!r}, and {hint}")


def _refuse(reason: str) -> None:
    raise Error(f"cannot resume from this state: {reason}. To start an epoch afresh, use set_epoch")
