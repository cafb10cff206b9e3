"""Deals rows into the parts of a split. Users rely on a seed's parts, so they must not change."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tfbridge import native
from tfbridge.order.refs import Integers, grouped_rows

_KEY = 0x73706C6974  # so that a split is unrelated to a shuffle with its seed


def _shuffled(count: int, seed: int, stream: int = 0) -> Integers:
    return native.permute(np.arange(count), count, seed % 2**64, _KEY + stream)


def apportioned(
    weights: NDArray[np.floating], total: int, ties: Integers | None = None
) -> Integers:
    """Whole numbers in these proportions: the largest remainders are rounded up."""
    exact = weights * total / (weights.sum() or 1)
    sizes = np.floor(exact).astype(np.int64)
    order = np.lexsort((np.arange(len(sizes)) if ties is None else ties, sizes - exact))
    sizes[order[: total - sizes.sum()]] += 1
    return sizes


def by_rows(sizes: Sequence[int], classes: Integers, seed: int) -> Integers:
    """Each row's part. Parts have exactly these sizes, and each class nearly its proportion."""
    left = np.bincount(classes)
    quotas = np.zeros((len(left), len(sizes)), np.int64)
    for part in np.argsort(
        sizes, kind="stable"
    ).tolist():  # the small ones suffer most from rounding
        ties = _shuffled(len(left), seed, 1 + part)
        quotas[:, part] = apportioned(left.astype(np.float64), sizes[part], ties)
        left = left - quotas[:, part]
    rows = _shuffled(len(classes), seed)
    owners = np.empty(len(classes), np.int64)
    by_class = rows[np.argsort(classes[rows], kind="stable")]
    owners[by_class] = np.tile(np.arange(len(sizes)), len(left)).repeat(quotas.ravel())
    return owners


def by_groups(shares: Sequence[float], classes: Integers, groups: Integers, seed: int) -> Integers:
    """Each row's part, the same for a whole group.

    A group is placed with the rarest class in it, and rare classes go first. What rounding to whole
    groups leaves a part short of is made up from the next class.
    """
    if not len(groups):
        return groups
    totals, wanted = np.bincount(classes), np.array(shares)
    rarity = np.argsort(np.argsort(totals, kind="stable"))[classes]
    totals, groups = np.sort(totals), _shuffled(int(groups.max()) + 1, seed)[groups]
    rarest = np.full(groups.max() + 1, len(totals))
    np.minimum.at(rarest, groups, rarity)
    placed, owed = np.zeros((len(totals), len(shares))), np.zeros(len(shares))
    owners = np.empty(len(groups), np.int64)
    for rank, rows in grouped_rows(rarest[groups]):
        _, members = np.unique(groups[rows], return_inverse=True)
        weights = np.bincount(members, rarity[rows] == rank)
        due = wanted * totals[rank] + owed
        need = np.maximum(due - placed[rank], 0) * (wanted > 0)
        need = need if need.any() else wanted
        edges = np.cumsum(need)[:-1] / need.sum() * weights.sum()
        owners[rows] = np.searchsorted(edges, np.cumsum(weights) - weights / 2, side="right")[
            members
        ]
        np.add.at(placed, (rarity[rows], owners[rows]), 1)
        owed = due - placed[rank]
    return _with_no_empty_part(owners, groups, wanted)


def _with_no_empty_part(
    owners: Integers, groups: Integers, wanted: NDArray[np.float64]
) -> Integers:
    """An empty part gets the smallest group of the part that has most, if that has several."""
    for part in np.flatnonzero((np.bincount(owners, minlength=len(wanted)) == 0) & (wanted > 0)):
        owner_of = np.zeros(groups.max() + 1, np.int64)
        owner_of[groups] = owners
        spare = np.flatnonzero(owner_of == np.bincount(owner_of).argmax())
        if len(spare) > 1:
            owners[groups == spare[np.bincount(groups)[spare].argmin()]] = part
    return owners
