"""`zip`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np

from tfbridge.columns.kinds import Columns, Objects
from tfbridge.columns.memory import Array
from tfbridge.columns.names import ROOT, Nested, is_among, parts_of
from tfbridge.forks import cached_property
from tfbridge.order.random import EPOCH_LIMIT
from tfbridge.order.refs import Block, Integers, Refs
from tfbridge.runtime.facts import facts_of, loaded_facts, planning_fact
from tfbridge.runtime.node import IDENTITY, Fact, Node, Place, Traits
from tfbridge.runtime.task import Loaded, Task
from tfbridge.stages.cutting import cut_from_whole
from tfbridge.stages.joining import Joining
from tfbridge.stages.positional import Positional, seekable_count


class Zip(Positional, Joining):
    """A reference's record is a position in every input. `keys` nest the inputs."""

    name = "zip"

    def __init__(self, inputs: Sequence[Node], keys: Sequence[str] | None) -> None:
        self._keys = keys
        counts = [seekable_count(one, self.name) for one in inputs]
        if len({*counts}) > 1:
            raise ValueError(f"zip needs equally many examples in each dataset, not {counts}")
        self.size = self.input_count = counts[0]
        if keys is None:
            _check_apart([one.field_names() or [] for one in inputs])
        super().__init__(*inputs)

    def own_traits(self) -> Traits:
        return replace(super().own_traits(), sliced=True)

    def describe(self) -> list[str]:
        return [f"zip({len(self.inputs)})"]

    def title(self) -> str:
        return self.name

    def signature(self) -> object:
        return self.describe(), self._keys

    def features(self) -> dict[str, Any]:
        each = enumerate(one.features() for one in self.inputs)
        return {self._outer(at, name): one for at, own in each for name, one in own.items()}

    def field_names(self) -> list[str] | None:
        each = [one.field_names() for one in self.inputs]
        if any(names is None for names in each):
            return None
        return [self._outer(at, name) for at, names in enumerate(each) for name in names or ()]

    def changer(self, field: str) -> str | None:
        found = self._owner(field)
        return found[0].changer(found[1]) if found else super().changer(field)

    def has_steps(self, field: str, lead: str) -> bool | None:
        found, leading = self._owner(field), self._owner(lead)
        is_beside = found and leading and found[0] is leading[0]
        return found[0].has_steps(found[1], leading[1]) if found and leading and is_beside else None

    def stored_counts(self, files: int, readers: int) -> Integers:
        return np.array([self.size])

    def stored_records(self, refs: Refs, readers: int) -> Integers:
        return refs.record

    def may_vary(self, field: str) -> bool:
        found = self._owner(field)
        return found[0].may_vary(found[1]) if found else True

    def lengths_of(self, field: str, refs: Refs) -> Integers:
        if found := self._owner(field):
            return found[0].lengths_of(found[1], self._inner(self.inputs.index(found[0]), refs))
        task = Task.alone(self.context.equipment.scratch)
        return loaded_facts(self, refs, planning_fact(field), task)

    def facts(self, fact: Fact) -> Array | None:
        if fact.field == IDENTITY:
            return self.input.facts(fact)
        found = self._owner(fact.field)
        return found and facts_of(found[0], fact._replace(field=found[1]))

    def file_count(self, readers: int) -> int:
        return 1

    def locate(self, ref: Refs, readers: int, field: str | None = None) -> Place:
        if not hasattr(
            self, "context"
        ):  # below a filter, whose input is open only in its own tasks
            return Place("a zip", int(ref.record[0]))
        input, inner = (field and self._owner(field)) or (self.input, None)
        return input.locate(self._inner(self.inputs.index(input), ref), readers, inner)

    def rows_at(self, epoch: int) -> Callable[[Integers], Refs]:
        assert self._blocks  # which counts the files here, and not on several threads
        return lambda positions: Refs.of(0, positions, epoch=epoch)

    def bytes_read(self, refs: Refs) -> int:
        return sum(one.bytes_read(self._inner(at, refs)) for at, one in enumerate(self.inputs))

    def load(self, refs: Refs, task: Task) -> Loaded:
        if task.window:
            return cut_from_whole(self, refs, task)
        parts: dict[int, Loaded] = {}
        for place, input in enumerate(self.inputs):
            fields = task.fields and self._own_fields(place, task.fields)
            if fields != []:
                own = task._replace(fields=fields, keeps_turn=False)
                parts[place] = input.load(self._inner(place, refs), own)
        if not parts:
            return self.load(refs, task._replace(fields=None))
        as_examples = any(ROOT in part.columns for part in parts.values())
        if as_examples:
            parts = {at: task.resolved(self.inputs[at], part) for at, part in parts.items()}
        whole = _in_all(Loaded(refs, {}), parts)
        if len(whole):
            whole.columns = self._examples(parts, task) if as_examples else self._columns(parts)
        return whole

    def _columns(self, parts: dict[int, Loaded]) -> Columns:
        if self._keys is None:
            _check_apart([[*part.columns] for part in parts.values()])
        pairs = ((at, *pair) for at, part in parts.items() for pair in part.columns.items())
        return {self._outer(place, name): column for place, name, column in pairs}

    def _examples(self, parts: dict[int, Loaded], task: Task) -> Columns:
        each = [task.examples(self.inputs[at], part)[1] for at, part in parts.items()]
        if self._keys is None:
            return {ROOT: Objects(map(_joined, *each))}
        keys = [self._keys[place] for place in parts]
        return {ROOT: Objects(dict(zip(keys, own, strict=True)) for own in zip(*each, strict=True))}

    @cached_property
    def _blocks(self) -> list[Block]:
        return [self.input_block(one, 0) for one in self.inputs]

    def _inner(self, place: int, refs: Refs) -> Refs:
        inner = self._blocks[place].gather(refs.record)
        inner.epoch[:] = (inner.epoch + refs.epoch % EPOCH_LIMIT) % EPOCH_LIMIT
        return inner

    def _outer(self, place: int, name: str) -> str:
        if self._keys is None:
            return name
        return Nested.of((self._keys[place], *parts_of(name)))

    def _own_fields(self, place: int, fields: Any) -> list[str] | None:
        """Those of an input; None if all of it may be wanted."""
        if self._keys is None:
            names = self.inputs[place].field_names()
            return names and [one for one in fields if any(is_among(name, [one]) for name in names)]
        key = self._keys[place]
        own = [one.removeprefix(f"{key}/") for one in fields if one.startswith(f"{key}/")]
        return None if key in fields else own

    def _owner(self, field: str) -> tuple[Node, str] | None:
        """The input that is known to have a field, and its name there."""
        for place, input in enumerate(self.inputs):
            if own := self._own_fields(place, [field]):
                return input, own[0]
        return None


def _in_all(whole: Loaded, parts: dict[int, Loaded]) -> Loaded:
    """Cut the parts, in place, to the rows that none has skipped."""
    if all(part.kept is None for part in parts.values()):
        return whole
    whole = whole.take(reduce(np.intersect1d, [part.places for part in parts.values()]))
    for place, part in parts.items():
        if part.error and (whole.error is None or part.end < whole.end):
            whole.error, whole.end = part.error, part.end
        parts[place] = part.take(np.searchsorted(part.places, whole.places))
    return whole


def _joined(*examples: Any) -> dict[str, Any]:
    if not all(isinstance(one, dict) for one in examples):
        raise TypeError('zip joins dicts; to keep other values apart, give {"a": a, "b": b}')
    _check_apart([[*one] for one in examples])
    return {name: value for one in examples for name, value in one.items()}


def _check_apart(names: Sequence[Sequence[str]]) -> None:
    seen: set[str] = set()
    for own in names:
        keys = {parts_of(name)[0] for name in own}
        if shared := seen & keys:
            raise ValueError(
                f"more than one of zip's datasets has the field {min(shared)!r}. Give a dict, "
                'as in tb.zip({"a": a, "b": b}), which nests each under its key'
            )
        seen |= keys
