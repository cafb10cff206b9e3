"""The stage that runs ops."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from tfbridge.columns.kinds import (
    Column,
    Columns,
    Objects,
    Scattered,
    Unequal,
    each_row,
)
from tfbridge.columns.memory import Array, Memory
from tfbridge.columns.names import (
    is_among,
)
from tfbridge.columns.tree import map_leaves
from tfbridge.errors import RowError, SchemaError
from tfbridge.features import Image, cell_of
from tfbridge.order.random import record_words
from tfbridge.order.refs import Refs
from tfbridge.ragged import mark_variable
from tfbridge.runtime.node import Change, Node, Traits
from tfbridge.runtime.task import Loaded, Task
from tfbridge.stages.transform.fields import Field, compiled
from tfbridge.stages.transform.groups import Group, View
from tfbridge.stages.transform.marks import moved_boxes, moved_keypoints
from tfbridge.stages.transform.masks import MaskField
from tfbridge.stages.transform.values import with_own_columns, with_views
from tfbridge.vision.program import (
    HEIGHT,
    WIDTH,
    Clips,
    Program,
)
from tfbridge.vision.targets import Boxes, Keypoints, Masks, Move, moves


class Transform(Change):
    name = "transform"
    # For ops that draw nothing: the form of the last batch's fields, and their compiled programs.
    _latest: tuple[object, dict[str, _Repeatable]] = None, {}

    def __init__(self, input: Node, groups: list[Group], seed: int, layout: str | None) -> None:
        self._groups, self._seed, self._layout = groups, seed, layout
        self.is_random = any(op.draws for one in groups for view in one.views for op in view.ops)
        self._reads = [name for group in groups for name in group.reads]
        self._changes = {*self._reads, *(name for group in groups for name in group.gives)}
        is_plain = all(group.images == [*group.gives] for group in groups)
        is_direct = len(self._changes) == len(self._reads) and layout != "channels_first"
        self._repeats = is_plain and is_direct and not self.is_random
        masks = [one.field for group in groups for one in group.pixels if isinstance(one, Masks)]
        self._colour_channels = {name: _colour_channels(input, name) for name in masks}
        super().__init__(input)

    def own_traits(self) -> Traits:
        traits = replace(self.input.traits, rowwise=False)
        return traits.with_stream(self._seed, draws=self.is_random)

    def describe(self) -> list[str]:
        return [f"transform(seed={self._seed})"]

    def title(self) -> str:
        return f"transform({', '.join(map(str, dict.fromkeys(self._reads)))})"

    def signature(self) -> object:
        exact = partial(map_leaves, lambda one: one.tolist() if hasattr(one, "tolist") else one)
        views = [view for group in self._groups for view in group.views]
        ops = [[(type(op).__name__, exact(vars(op))) for op in view.ops] for view in views]
        return [(one.pixels, one.marks, [*one.gives]) for one in self._groups], ops, self._layout

    def field_names(self) -> list[str] | None:
        if (names := self.input.field_names()) is None:
            return None
        for group in self._groups:
            made = [new for new, old in group.gives.items() if new != old]
            names = [name for name in names if not (made and name in group.reads)] + made
        return names

    def changer(self, field: str) -> str | None:
        return self.name if field in self._changes else self.input.changer(field)

    def _origin(self, field: str) -> str:
        for group in reversed(self._groups):
            field = group.gives.get(field, field)
        return field

    def has_steps(self, field: str, lead: str) -> bool | None:
        return self.input.has_steps(self._origin(field), self._origin(lead))

    def may_vary(self, field: str) -> bool:
        origin = self._origin(field)
        if any(name in group.thinned for group in self._groups for name in (field, origin)):
            return True
        is_pixels = any(origin in group.pixel_names for group in self._groups)
        return not is_pixels and self.input.may_vary(origin)

    def load(self, refs: Refs, task: Task) -> Loaded:
        groups, wanted = self._groups, task.fields
        if wanted is not None:
            groups = []
            for group in reversed(self._groups):
                if any(is_among(name, wanted) for name in group.gives):
                    others = [name for name in wanted if name not in group.gives]
                    groups, wanted = [group, *groups], [*others, *group.reads]
        given = self.input.load(refs, task._replace(fields=wanted, keeps_turn=False))
        if not groups:
            return given
        return task.sound(self, given, lambda rows: self._applied(groups, rows, task.memory))

    def _applied(self, groups: list[Group], rows: Loaded, memory: Memory) -> Columns:
        if self._repeats and (columns := self._repeated(groups, rows, memory)):
            return columns
        columns = rows.columns
        for group in groups:
            columns, listed = with_own_columns(columns, group.reads, len(rows))
            results = self._results(group, columns, listed, rows.refs, memory)
            for name in group.reads:
                own = [result[name] for result in results]
                views = {view.name: one for view, one in zip(group.views, own, strict=True)}
                columns = (
                    columns | {name: own[0]} if "" in views else with_views(columns, name, views)
                )
        return columns

    def _repeated(self, groups: list[Group], rows: Loaded, memory: Memory) -> Columns | None:
        inputs: dict[str, Any] = {
            name: rows.columns.get(name) for one in groups for name in one.images
        }
        if any(type(one) is not Scattered for one in inputs.values()):
            return None
        form = len(rows), [(name, one.shape, one.dtype) for name, one in inputs.items()]
        known, ready = self._latest
        if form != known:
            ready = {}
            for group in groups:
                fields = self._fields(group, rows.columns, len(rows), memory)
                for place, program in self._programs(group.views[0], fields, rows.refs).items():
                    ready[group.images[place]] = _Repeatable(program, fields[place].clips)
            if any(one.needs_fractions for one in ready.values()):
                return None
            self._latest = form, ready
        return rows.columns | {
            name: ready[name].result(one, memory) for name, one in inputs.items()
        }

    def _fields(self, group: Group, columns: Columns, rows: int, memory: Memory) -> list[Field]:
        fields: list[Field] = []
        for one, name in zip(group.pixels, group.pixel_names, strict=True):
            arguments = columns[name], rows, self._layout, memory
            if isinstance(one, Masks):
                lead = fields[0] if fields else None
                fields.append(MaskField(one, lead, self._colour_channels[name], *arguments))
            else:
                fields.append(Field(name, *arguments))
        return fields

    def _programs(self, view: View, fields: list[Field], refs: Refs) -> dict[int, Program]:
        stream = (self.context.first_stream + self.input.traits.streams) << 32 | view.number << 16
        draws = [
            record_words(self._seed, stream | place, refs, op.draws) / 2**32
            if op.draws
            else np.empty((len(refs), 0))
            for place, op in enumerate(view.ops)
        ]
        return dict(compiled(fields, view.ops, draws, len(refs)))

    def _results(
        self, group: Group, columns: Columns, listed: dict[str, bool], refs: Refs, memory: Memory
    ) -> list[Columns]:
        """For each view, what it makes of the group's fields."""
        fields = self._fields(group, columns, len(refs), memory)
        programs = [self._programs(view, fields, refs) for view in group.views]
        results = [dict(columns) for _ in programs]
        for place, (name, field) in enumerate(zip(group.pixel_names, fields, strict=True)):
            made = field.results([own[place] for own in programs])
            if name in listed and name not in group.thinned:
                made = [
                    _as_examples(one, listed[name] and field.clips.rank == 4, memory)
                    for one in made
                ]
            for result, column in zip(results, made, strict=True):
                result[name] = column
        for result, own in zip(results, programs, strict=True):
            path = partial(_path, fields[0], own[0], group.is_resumed)
            for mark in (one for one in group.marks if isinstance(one, Keypoints)):
                points: Any = result[mark.field]
                if listed.get(mark.field) is False and len({one.shape for one in points}) == 1:
                    points = np.stack(points)
                result[mark.field] = moved_keypoints(mark, points, path, memory)
            for boxes in (one for one in group.marks if isinstance(one, Boxes)):
                result |= moved_boxes(boxes, result, path, memory)
        return results


def _colour_channels(input: Node, mask: str) -> float:
    """With how many channels a mask that comes decoded may have lost its ids."""
    declared, changer = cell_of(input.features().get(mask)), input.changer(mask)  # type: ignore[arg-type]
    if not (isinstance(declared, Image) and declared.palette) or changer == Transform.name:
        return math.inf
    return 3 if changer else 1


def _path(lead: Field, program: Program, is_resumed: bool, rows: Array) -> list[Move]:
    """A record's marks follow its first frame."""
    for item in np.flatnonzero(~np.isin(rows, lead.rows))[:1].tolist():
        raise RowError(SchemaError, item, "its record has no image for it to follow")
    extent = lead.clips.sizes[:, [WIDTH, HEIGHT]]
    first, *rest = moves(program, extent, np.searchsorted(lead.rows, rows))
    return [first._replace(is_stored=not is_resumed), *rest]


def _as_examples(column: Column, are_variable: bool, memory: Memory) -> Column:
    """Results as the user's values that they came from."""
    if not (are_variable or isinstance(column, Unequal)):
        return column
    tensors = each_row(column, memory)
    return Objects(map(mark_variable, tensors) if are_variable else tensors)


class _Repeatable:
    """Ops that draw nothing, compiled once for all batches of one shape."""

    def __init__(self, program: Program, clips: Clips) -> None:
        self._transformer, self._dtype = program.transformer(clips), program.dtype
        self.needs_fractions = program.needs_fractions and clips.is_float  # which must be checked
        self._shape = len(clips.sizes), *program.shapes()[0].tolist()

    def result(self, column: Scattered, memory: Memory) -> Array:
        out = memory.empty(self._shape, self._dtype)
        self._transformer.run(column.spans, out)
        return out
