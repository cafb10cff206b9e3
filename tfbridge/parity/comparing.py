"""Matches the records of two pipelines."""

from __future__ import annotations

import re
from collections import Counter, defaultdict, deque
from collections.abc import Iterable
from typing import Any

import numpy as np

from tfbridge.dataset import Dataset, plan_of, rewritten
from tfbridge.parity import rows as records
from tfbridge.parity.report import Difference, Report
from tfbridge.parity.rows import Row


def compare(
    ours: Iterable[Any], reference: Iterable[Any], *, ordered: bool = True, atol: float = 0
) -> Report:
    """Read one pass of each side into memory, and report how they differ.

    Args:
        ours: a dataset, a loader, or any batches or examples.
        reference: the same from TensorFlow: a `tf.data.Dataset`, or one of the references here.
        ordered: False compares which records come, the batch sizes and the degree of mixing.
        atol: the largest difference between two numbers that still counts as equal.
    """
    dataset = getattr(ours, "dataset", ours)
    plan = plan_of(dataset).traits if isinstance(dataset, Dataset) else None
    if plan and plan.endless:
        raise ValueError("an endless dataset cannot be compared; end both sides with take(n)")
    collated = getattr(ours, "batch_size", None) is not None
    mine, my_sizes = records.read(ours, (bool(plan.batch) or collated) if plan else None)
    theirs, their_sizes = records.read(reference, None, like=mine[0] if mine else None)
    if not mine and not theirs:
        raise ValueError("neither side gave a record; has an iterator been read already?")
    names, their_names = [*map(records.identity, mine)], [*map(records.identity, theirs)]

    partners, surplus = _match_equal(names, their_names)
    equal = set(partners)
    _match_nearest(mine, theirs, partners, surplus, ordered)
    spare = [place for place in range(len(mine)) if place not in partners]
    given = Counter(names)
    repeated = [place for place in spare if given[names[place]] > 1]
    differing, first = _differences(
        mine, theirs, {p: partners[p] for p in sorted(partners.keys() - equal)}, atol
    )

    sequence = [(place, partners[place]) for place in sorted(partners)]
    expected = sorted(partners.values())
    disorder = (
        place
        for (place, partner), due in zip(sequence, expected, strict=True)
        if their_names[partner] != their_names[due]
    )
    stored = _stored_places(dataset, mine, names)
    their_stored = {partners[place]: at for place, at in stored.items() if place in partners}
    return Report(
        records=(len(mine), len(theirs)),
        missing=sorted(set(range(len(theirs))) - set(expected)),
        repeated=repeated,
        unexpected=sorted(set(spare) - set(repeated)),
        differing=differing,
        first_difference=first,
        out_of_order=next(disorder, None) if ordered else None,
        batch_sizes=(my_sizes, their_sizes),
        mixing=(_mixing(stored), _mixing(their_stored))
        if len(set(their_stored.values())) > 1
        else None,
    )


def _match_equal(names: list[bytes], their_names: list[bytes]) -> tuple[dict[int, int], set[int]]:
    """The reference's position for each of ours that it has; and ours that it has less often."""
    waiting: defaultdict[bytes, deque[int]] = defaultdict(deque)
    for place, name in enumerate(their_names):
        waiting[name].append(place)
    partners, surplus = {}, set()
    for place, name in enumerate(names):
        if waiting.get(name):
            partners[place] = waiting[name].popleft()
        elif name in waiting:
            surplus.add(place)
    return partners, surplus


def _match_nearest(
    mine: list[Row], theirs: list[Row], partners: dict[int, int], surplus: set[int], ordered: bool
) -> None:
    """Pair what is left: by position if that can be right, and otherwise by likeness."""
    left = [place for place in range(len(mine)) if place not in partners and place not in surplus]
    their_left = sorted(set(range(len(theirs))) - set(partners.values()))
    if ordered and left == their_left:
        partners.update(zip(left, left, strict=True))
    elif left and their_left:
        sketches = records.sketches(
            [mine[place] for place in left] + [theirs[p] for p in their_left]
        )
        own, other = np.split(sketches, [len(left)])
        penalty = (other**2).sum(axis=1)

        def distances(row: int) -> Any:
            return penalty - 2 * other @ own[row] + own[row] @ own[row]

        # The surest first, so that a record with no counterpart does not take another's.
        by_sureness = sorted(range(len(left)), key=lambda row: round(distances(row).min(), 6))
        for row in by_sureness[: len(their_left)]:
            nearest = int(distances(row).argmin())
            partners[left[row]], penalty[nearest] = their_left[nearest], np.inf


def _differences(
    mine: list[Row], theirs: list[Row], pairs: dict[int, int], atol: float
) -> tuple[int, Difference | None]:
    differing, first = set(), None
    for place, partner in pairs.items():
        for name in {**mine[place], **theirs[partner]}:
            error, detail = records.error(mine[place].get(name), theirs[partner].get(name))
            if error > atol:
                differing.add(place)
                first = first or Difference(name, place, error, detail)
                if name == first.field and error > first.largest_error:
                    first = first._replace(largest_error=error)
    return len(differing), first


def _stored_places(dataset: Any, mine: list[Row], names: list[bytes]) -> dict[int, Any]:
    """For our positions, something that sorts as the records are stored."""
    if mine and all("key" in row for row in mine):
        spelled = (re.split(r"(\d+)", ascii(row["key"].tolist())) for row in mine)
        return {
            place: tuple(part.zfill(20) if part.isdecimal() else part for part in parts)
            for place, parts in enumerate(spelled)
        }
    if isinstance(dataset, Dataset) and (traits := plan_of(dataset).traits).counted:
        in_order = rewritten(dataset, lambda root: root.as_stored())
        stored = [*map(records.identity, records.read(in_order, bool(traits.batch))[0])]
        times = Counter(stored)
        places = {name: at for at, name in enumerate(stored) if times[name] == 1}
        return {place: places[name] for place, name in enumerate(names) if name in places}
    # Failing those, a whole number that tells the records apart is taken for their number.
    for name, value in (mine[0] if mine else {}).items():
        if value.dtype.kind in "iu" and all(name in row and not row[name].ndim for row in mine):
            numbers = {place: int(row[name]) for place, row in enumerate(mine)}
            if len(set(numbers.values())) == len(set(names)):
                return numbers
    return {}


def _mixing(stored: dict[int, Any]) -> float:
    first_seen: dict[Any, int] = {}
    for place in sorted(stored):
        first_seen.setdefault(stored[place], place)
    return float(np.median(np.abs(np.diff([first_seen[at] for at in sorted(first_seen)]))))
