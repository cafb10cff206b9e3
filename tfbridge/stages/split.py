"""`split`."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from tfbridge.errors import whole_number
from tfbridge.order import partition
from tfbridge.order.refs import Integers
from tfbridge.runtime.facts import checked_facts
from tfbridge.runtime.node import IDENTITY, Fact, Node
from tfbridge.stages.select import as_array, counted, in_stored_order


def parts_of(
    input: Node, fractions: Any, seed: int, stratify: str | None, group: str | None
) -> list[Node]:
    seed = whole_number("seed", seed, None)
    input, count = counted(input, "split")
    _check_distinct(input, has_groups=group is not None)
    shares, sizes = _sizes(fractions, count)
    classes = (
        np.zeros(count, np.int64) if stratify is None else _numbered(input, stratify, "stratify")
    )
    if group is None:
        owners = partition.by_rows(sizes, classes, seed)
    else:
        groups = _numbered(input, group, "group")
        _check_groups(input, group, groups)
        owners = partition.by_groups(shares, classes, groups, seed)
    rows = [np.flatnonzero(owners == part) for part in range(len(sizes))]
    for part, own in enumerate(rows):
        if shares[part] and not len(own):
            reason = f"{count:,} examples" if group is None else f"the groups of {group!r}"
            raise ValueError(
                f"part {part} of the split would be empty, as {reason} are too few for a share of "
                f"{shares[part]:.3g}; give it a larger one"
            )
    return [in_stored_order(input, own, count, "split") for own in rows]


def _check_distinct(input: Node, *, has_groups: bool) -> None:
    """No part may get what another has."""
    if repeat := next((one for one in input.walk() if one.repeats_rows), None):
        raise ValueError(
            f"split cannot follow {repeat.name}, which gives a record more than once, as the parts "
            f"would share it; put {repeat.name} after it"
        )
    sources = [node.source for node in input.walk() if node.source]
    if not has_groups and any(node.overlaps for node in input.walk()):
        raise _sharing(input, "singly")
    names = [one.records_name(file) for one in sources for file in range(len(one.files))]
    if len({*names} - {None}) < len(names) - names.count(None):
        numbers = input.facts(Fact(IDENTITY, False, "split"))
        if numbers is not None and len(np.unique(numbers)) < len(numbers):
            raise ValueError(
                "split cannot divide data that has a record more than once, as the parts would "
                "share it. Split first, and then concatenate or sample the training part"
            )


def _check_groups(input: Node, field: str, groups: Integers) -> None:
    """Where rows overlap, all that are cut from one episode, video or volume need one group."""
    overlapping = [node for node in input.walk() if node.overlaps]
    is_single = sum(not node.inputs for node in input.walk()) == 1  # others number theirs alike
    for node in overlapping:
        if is_single and node.whole and _is_stored(input, node.whole):
            wholes = _numbered(input, node.whole, "group")
            of_wholes = np.empty(len(groups), np.int64)
            of_wholes[wholes] = groups
            is_apart = (of_wholes[wholes] != groups).any()
        else:
            is_apart = len(groups) > 1 and groups.max() == len(groups) - 1
        if is_apart:
            raise _sharing(input, f"by {field!r}")


def _is_stored(input: Node, field: str) -> bool:
    return field in (input.field_names() or ()) and not input.changer(field)


def _sharing(input: Node, how: str) -> ValueError:
    whole = next((node.whole for node in input.walk() if node.overlaps and node.whole), None)
    group = f'"{whole}"' if whole else " a field that names the episode"
    return ValueError(
        f"split cannot place clips, patches or windows that overlap {how}, as the parts would "
        f"share their values. Split the episodes or the list of files first, give group={group}, "
        "or cut them with a stride of their own length"
    )


def _sizes(fractions: Any, count: int) -> tuple[list[float], list[int]]:
    """Each part's share, and its size if rows may be placed singly."""
    given: Any = as_array([*fractions]).tolist() if isinstance(fractions, Iterable) else [None]
    if not given or not all(isinstance(one, int | float) and one >= 0 for one in given):
        raise ValueError(
            f"split takes a list of fractions or counts, none negative, such as [0.9, 0.1], not "
            f"{fractions!r}"
        )
    are_counts = all(isinstance(one, int) for one in given)
    if are_counts and sum(given) == count:
        return [one / max(count, 1) for one in given], given
    if not math.isclose(sum(given), 1, abs_tol=1e-6):
        raise ValueError(
            f"split's fractions must add up to 1, or its counts to the {count:,} examples, and "
            f"{given} add up to {sum(given):,.10g}"
        )
    shares = [one / sum(given) for one in given]
    return shares, partition.apportioned(np.array(shares), count).tolist()


def _numbered(input: Node, field: str, asker: str) -> Integers:
    """Each row's value, as its place among the different ones."""
    values = checked_facts(input, Fact(field, False, asker))
    if values.dtype == object:
        numbers: dict[Any, int] = {}
        each = (numbers.setdefault(repr(one), len(numbers)) for one in values)
        return np.fromiter(each, np.int64, len(values))
    rows = values.reshape(len(values), -1) if len(values) else values.reshape(0, 1)
    found = np.unique(rows[:, 0], return_inverse=True) if rows.shape[1] == 1 else None
    places: Integers = (found or np.unique(rows, axis=0, return_inverse=True))[1].ravel()
    return places
