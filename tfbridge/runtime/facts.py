"""Facts: one small value for each row, such as a label or a length."""

from __future__ import annotations

from contextlib import closing
from functools import partial
from typing import Any

import numpy as np
import torch

from tfbridge.columns.collate import collate
from tfbridge.columns.kinds import Blaming, Columns, Grouped, Objects, Unequal, as_examples
from tfbridge.columns.memory import BFLOAT16, Array
from tfbridge.columns.names import ROOT, field_of, no_such_field
from tfbridge.columns.sequences import lengths_of
from tfbridge.columns.sounds import Sounds
from tfbridge.errors import Error
from tfbridge.order.refs import Refs
from tfbridge.runtime.node import Fact, Node
from tfbridge.runtime.queries import scanned
from tfbridge.runtime.task import Loaded, Task


def planning_fact(field: str) -> Fact:
    """A plan gives a bad record a little room, so that the reader that gets it meets the fault."""
    return Fact(field, True, "planning by length", -1)


def check_fixed(node: Node, asker: str) -> None:
    """Positions mean something only in an order that every epoch has."""
    traits = node.traits
    if traits.batch:
        raise ValueError(f"{asker} cannot follow batch; put it before")
    if traits.endless:
        raise ValueError(f"{asker} cannot follow an endless repeat; put it before")
    if traits.reordered_by or traits.draws:
        varies = "another order" if traits.reordered_by else "other values"
        stage = traits.reordered_by or next(one.name for one in node.walk() if one.traits.draws)
        raise ValueError(
            f"{asker} cannot follow {stage}, which gives each epoch {varies}; put {stage} after it"
        )


def checked_facts(node: Node, fact: Fact) -> Array:
    """For every row, in order. Strings are objects."""
    if not isinstance(fact.field, str):
        raise TypeError(f"{fact.asker} takes the name of a field, not {fact.field!r}")
    check_fixed(node, fact.asker)
    if changer := node.changer(fact.field):
        raise ValueError(
            f"{fact.asker} reads stored fields, and {fact.field!r} may have been changed by "
            f"{changer}. Move that stage after it, or store its results with cache()"
        )
    if (names := node.field_names()) is not None and fact.field not in names:
        raise no_such_field(dict.fromkeys(names), fact.field, fact.asker)
    return facts_of(node, fact)


def facts_of(node: Node, fact: Fact) -> Array:
    try:
        known = node.facts(fact)
    except Error as error:
        if not (error.skippable and node.traits.sliced):
            raise
        known = None  # the bad record may be one that it leaves out
    if known is not None:
        return known

    def work(root: Node, refs: Refs, task: Task) -> tuple[Array, int]:
        values = loaded_facts(root, refs, fact, task)
        return values, max([values.nbytes, *task.sizes])

    with closing(scanned(node, work, f"reading {fact.field!r}")) as results:
        return concatenated([values for values, _ in results], fact)


def concatenated(parts: list[Array], fact: Fact) -> Array:
    parts = [part for part in parts if len(part)] or parts[:1] or [np.empty(0, np.int64)]
    if len(forms := {f"{part.dtype}{list(part.shape[1:])}" for part in parts}) > 1:
        one, other = sorted(forms)[:2]
        raise _not_a_column(fact, f"its values differ in type or shape, as in {one} and {other}")
    return np.concatenate(parts)


def loaded_facts(node: Node, refs: Refs, fact: Fact, task: Task) -> Array:
    task = task._replace(fields=[fact.field], for_batch=True, singly=False)
    loaded = node.load(refs, task)
    column = loaded.columns.get(fact.field)
    if fact.is_length and isinstance(column, Sounds):
        loaded = task.sound(node, loaded, partial(_sound_lengths, fact.field))
        fact = fact._replace(is_length=False)
    elif not (fact.is_length and isinstance(column, Grouped)):
        loaded = task.resolved(node, loaded)
    if task.skipped and fact.stand_in is not None:
        _check_not_hopeless(task)
        values = np.full(len(refs), fact.stand_in)
        values[loaded.places] = _facts_in(loaded, fact, task) if len(loaded) else 0
        return values
    if task.skipped:
        error = task.skipped[0][0]
        error.add_note(
            f"This cannot be skipped: {fact.asker} needs a value for every record. Leave the "
            "record out for good with cache()."
        )
        raise error
    return _facts_in(loaded, fact, task)


def _sound_lengths(field: str, rows: Loaded) -> Columns:
    with Blaming(field):
        return {field: lengths_of(rows.columns[field])}


def _check_not_hopeless(task: Task) -> None:
    """A wrong declaration spoils every record, and finding each fault would take long."""
    error, limit = task.skipped[0]
    if len(task.skipped) > limit:
        raise error


def _facts_in(loaded: Loaded, fact: Fact, task: Task) -> Array:
    columns = loaded.columns
    column: Any = columns.get(fact.field)
    if column is None and ROOT in columns:
        examples = as_examples(columns, len(loaded), task.memory)
        column = Objects(field_of(one, fact.field, fact.asker) for one in examples)
    if column is None:
        raise no_such_field(columns, fact.field, fact.asker)
    return _lengths(column, fact) if fact.is_length else _values(column, fact)


def _lengths(column: Any, fact: Fact) -> Array:
    try:
        return lengths_of(column)
    except TypeError:
        advice = "use column" if fact.stand_in is None else "name a field that is a sequence"
        raise ValueError(f"{fact.field!r} is one number, so it has no length; {advice}") from None


def _values(column: Any, fact: Fact) -> Array:
    if isinstance(column, Objects):
        are_floats = all(type(one) is float for one in column)  # which collate would round
        column = np.array(column) if are_floats else collate(column)
    if isinstance(column, torch.Tensor):
        is_half = column.dtype == torch.bfloat16
        column = column.view(torch.int16).numpy().view(BFLOAT16) if is_half else column.numpy()
    if isinstance(column, np.ndarray):
        return column.copy()  # which frees the task's memory
    if isinstance(column, Unequal) or not isinstance(column, list):
        raise _not_a_column(fact, "its rows differ in size; for their sizes, use lengths")
    return np.fromiter(column, object, len(column))


def _not_a_column(fact: Fact, reason: str) -> ValueError:
    return ValueError(f"{fact.asker} cannot make one tensor of {fact.field!r}, as {reason}")
