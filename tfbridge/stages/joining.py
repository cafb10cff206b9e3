"""What the stages share that have several inputs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate

import numpy as np

from tfbridge.features import Audio, StringIds
from tfbridge.forks import cached_property
from tfbridge.order.refs import Integers, Refs, grouped_rows
from tfbridge.runtime.context import Context
from tfbridge.runtime.node import Node, Traits
from tfbridge.runtime.task import Loaded, Task


class Joining(Node):
    """File numbers run on from one input's to the next, and so do streams of random draws."""

    def own_traits(self) -> Traits:
        each = [one.traits for one in self.inputs]
        reorderers = [one.reordered_by for one in each if one.reordered_by]
        moves = zip(each, _stream_moves(each), strict=True)
        return Traits(
            seeks=all(one.seeks for one in each),
            counted=all(one.counted for one in each),
            by_files=any(one.by_files for one in each),
            held=any(one.held for one in each),
            endless=any(one.endless for one in each),
            shuffled=all(one.shuffled for one in each),
            reordered_by="shuffle" if "shuffle" in reorderers else next(iter(reorderers), None),
            rows_vary=any(one.rows_vary for one in each),
            count_varies=any(one.count_varies for one in each),
            planned=any(one.planned for one in each),
            sliced=any(one.sliced for one in each),
            may_wait=any(one.may_wait for one in each),
            calls=any(one.calls for one in each),
            skips=any(one.skips for one in each),
            rowwise=all(one.rowwise for one in each),
            epochs_in_pass=max(one.epochs_in_pass for one in each),
            streams=sum(one.streams for one in each),
            draws=frozenset(draw for one, move in moves for draw in _moved(one, move)),
        )

    def field_names(self) -> list[str] | None:
        each = [one.field_names() for one in self.inputs]
        return each[0] if all(names and {*names} == {*(each[0] or ())} for names in each) else None

    def contexts(self, context: Context) -> list[Context]:
        moves = _stream_moves([one.traits for one in self.inputs])
        shared, contexts, drawing = (
            replace(context, rows_at_once=1, is_weighed=False),
            [],
            set[str](),
        )
        for place, (input, move) in enumerate(zip(self.inputs, moves, strict=True)):
            own = {
                one.source.describe() for one in input.walk() if one.source and one.source.random
            }
            twin = (*context.twin, place) if own & drawing else context.twin
            contexts.append(replace(shared, first_stream=context.first_stream + move, twin=twin))
            drawing |= own
        return contexts

    @cached_property
    def first_files(self) -> Integers:
        readers = self.context.reader.count
        return np.array([0, *accumulate(one.file_count(readers) for one in self.inputs)])

    def lengths_of(self, field: str, refs: Refs) -> Integers:
        lengths = np.empty(len(refs), np.int64)
        for place, rows, own in self._by_input(refs):
            lengths[rows] = self.inputs[place].lengths_of(field, own)
        return lengths

    def bytes_read(self, refs: Refs) -> int:
        return sum(self.inputs[place].bytes_read(own) for place, _, own in self._by_input(refs))

    def _by_input(self, refs: Refs) -> Iterator[tuple[int, Integers, Refs]]:
        """Each input's place, which rows are its, and its own references to them."""
        owners = np.searchsorted(self.first_files, refs.file, side="right") - 1
        for place, rows in grouped_rows(owners):
            traits = self.inputs[place].traits
            own = refs.gather(rows).moved(-int(self.first_files[place]))
            # Beside a stream's references, those that can seek carry blanks.
            yield place, rows, Refs(own.table) if traits.seeks and not traits.planned else own

    def load_by_input(self, refs: Refs, task: Task) -> Loaded:
        """Where each row is one input's: load each one's rows together, and merge them."""
        groups = [*self._by_input(refs)]
        own = task._replace(keeps_turn=False)
        if len(groups) > 1:
            own = own._replace(memory=task.scratch)
        parts = []
        for place, rows, asked in groups:
            first, part = int(self.first_files[place]), self.inputs[place].load(asked, own)
            places, end = rows[part.places], int(rows[part.end])
            parts.append(Loaded(part.refs.moved(first), part.columns, places, part.error, end))
        return task.merged(self, parts)


def _stream_moves(inputs: Sequence[Traits]) -> Iterator[int]:
    """An input that would draw as an earlier one does gets the streams after theirs."""
    taken, streams = set[tuple[int, int]](), 0
    for traits in inputs:
        yield (move := streams if traits.draws & taken else 0)
        taken |= _moved(traits, move)
        streams += traits.streams


def _moved(traits: Traits, move: int) -> set[tuple[int, int]]:
    return {(seed, stream + move) for seed, stream in traits.draws}


def _meaning(feature: object) -> dict[str, object]:
    """The arguments of a declaration that decide what its numbers stand for."""
    names = "rate", "channels", "buckets", "vocabulary", "oov"
    cell = getattr(feature, "step", feature)
    own = vars(cell) if isinstance(cell, Audio | StringIds) else {}
    return {name: own[name] for name in names if name in own}


def check_agreement(inputs: Sequence[Node]) -> None:
    """One number must not stand for two classes or words, nor one field have two rates."""
    meanings: dict[str, dict[str, object]] = {}
    for input in inputs:
        for name, feature in input.features().items():
            own = {} if input.changer(name) else _meaning(feature)
            if own and meanings.setdefault(name, own) != own:
                raise ValueError(
                    f"{name!r} has {meanings[name]} in one dataset and {own} in another; give each "
                    "the same declaration"
                )
    first: dict[str, list[str]] = {}
    for input in inputs:
        for name, classes in input.class_names().items():
            if not input.changer(name) and first.setdefault(name, classes) != classes:
                raise ValueError(
                    f"the datasets number the classes of {name!r} differently. Give each the same "
                    "classes=, or split one dataset of all their files, or renumber them with map"
                )
