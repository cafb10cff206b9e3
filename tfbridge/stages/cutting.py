"""Cuts windows out of whole episodes, where their steps cannot be loaded alone."""

from __future__ import annotations

from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from tfbridge.columns.kinds import Column, Columns, FileBytes, Grouped, grouped, resolved
from tfbridge.columns.memory import Array, Memory
from tfbridge.columns.moving import taken
from tfbridge.columns.names import is_among
from tfbridge.columns.sequences import by_field, column_named
from tfbridge.columns.steps import detached, items_at, step_counts
from tfbridge.errors import ArgumentError, RowError, SchemaError
from tfbridge.order.refs import Integers, Refs
from tfbridge.runtime.node import Node
from tfbridge.runtime.task import Loaded, Task, Window

_BYTES_AT_ONCE = 32 << 20


def in_windows(items: Column, rows: int, offsets: Integers) -> Column:
    """A row for each window, of the steps at these offsets."""
    return grouped(items, np.arange(rows + 1) * offsets.size, fixed=True) if offsets.ndim else items


def whole_episodes(node: Node, refs: Refs, task: Task, named: Collection[str]) -> Loaded:
    """Those whose named fields have equally many steps. Each has that number as its size."""
    own = task._replace(window=None, memory=task.scratch, for_batch=False, keeps_turn=False)
    loaded = own.sound(node, node.load(refs, own), partial(_checked, named, task.scratch))
    loaded.refs = Refs(loaded.refs.table.copy())
    if len(loaded) and named:
        loaded.refs.size[:] = step_counts(loaded.columns[lead := next(iter(named))], lead)
    return loaded


def _checked(named: Collection[str], memory: Memory, rows: Loaded) -> Columns:
    columns, counts = dict(by_field(rows.columns, len(rows), memory)), {}
    for name in named:
        if name not in columns and (below := [one for one in columns if is_among(one, [name])]):
            problem = f"after a function, windows needs each field of this dict named: {below}"
            raise RowError(ArgumentError, 0, problem, name)
        column = column_named(columns, len(rows), name, "windows", memory)
        columns[name] = column if isinstance(column, Grouped) else resolved(column, memory)
        counts[name] = step_counts(columns[name], name)
        first, lengths = next(iter(counts.items()))
        for row in np.flatnonzero(counts[name] != lengths)[:1].tolist():
            problem = (
                f"this has {counts[name][row]:,} steps and {first!r} has {lengths[row]:,}, but "
                "windows needs them equal; cut them in a map, or leave the episode out"
            )
            raise RowError(SchemaError, row, problem, name)
    return columns


def cut(episodes: Loaded, rows: Integers, refs: Refs, window: Window, scratch: Memory) -> Columns:
    """The windows of `refs`, whose episodes are those rows."""
    columns = {}
    for name, column in episodes.columns.items():
        if (offsets := window.offsets.get(name)) is not None:
            steps = window.steps(name, refs, scratch).ravel()
            items = items_at(column, rows.repeat(offsets.size), steps, name)
            columns[name] = in_windows(items, len(rows), offsets)
        elif name in window.repeated or not window.has_steps(
            name, partial(_fits_steps, column, episodes.refs.size)
        ):
            columns[name] = detached(taken(column, rows))
    return columns


def _fits_steps(column: Any, steps: Integers) -> Array:
    with suppress(RowError):
        if not isinstance(column, FileBytes):
            own = column if isinstance(column, Grouped) else resolved(column, Memory())
            return np.asarray(step_counts(own, "") == steps)
    return np.zeros(len(steps), bool)


class TimeAxes:
    """Says whether a field has steps, alike for every episode of a pass.

    What the source declares holds through a function. Anything else goes by its first lengths.
    """

    def __init__(self, input: Node, lead: str) -> None:
        self._input, self._lead, self._told = input, lead, dict[str, bool]()

    def __call__(self, field: str, fits: Callable[[], Array]) -> bool:
        if (declared := self._input.has_steps(field, self._lead)) is not None:
            return declared
        each = fits()
        if self._told.setdefault(field, bool(each.all())) and not each.all():
            raise ValueError(
                f"{field!r} is as long as some episodes and not others, so windows cannot tell "
                f"whether it has steps. To repeat it in each window, add {field!r}: None to the "
                "offsets; otherwise drop it in your map"
            )
        return self._told[field]


def cut_from_whole(node: Node, refs: Refs, task: Task) -> Loaded:
    """Load `task.window`, a few episodes at a time, as they may be large."""
    assert task.window
    names = refs.file * (refs.record.max() + 1) + refs.record
    _, firsts, owners = np.unique(names, return_index=True, return_inverse=True)
    ranks = np.argsort(np.argsort(firsts))  # so that an error comes in its place
    firsts, owners, parts, done, count = np.sort(firsts), ranks[owners], [], 0, 1
    while done < len(firsts):
        own = task._replace(sizes=[])
        episodes = whole_episodes(
            node, refs.gather(firsts[done : done + count]), own, task.window.offsets
        )
        if not task.window.offsets:
            episodes.refs.size[:] = refs.size[firsts[done + episodes.places]]
        places = np.flatnonzero(np.isin(owners - done, episodes.places))
        part = Loaded(refs.gather(places), {}, places)
        if len(part):
            rows = np.searchsorted(episodes.places, owners[places] - done)
            part.columns = cut(episodes, rows, part.refs, task.window, task.scratch)
        parts.append(part)
        if episodes.error:
            part.error, part.end = episodes.error, int(firsts[done + episodes.end])
            break
        fitting = _BYTES_AT_ONCE * count // max(own.size(episodes), 1)
        done, count = done + count, max(min(fitting, 4 * count), 1)
    return task.merged(node, parts)
