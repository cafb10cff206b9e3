"""Deals rows into the parts of a split. Users rely on a seed's parts, so they must not change."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tfbridge import native
from tfbridge.order.refs import Integers, inverse

_MOST_TURNS = 200_000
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

    Groups are lined up with those that are like them, and each in turn goes to the part that is
    furthest short of its share. So sizes are right to about a group, and so is each kind of group.
    """
    if not len(groups):
        return groups
    sizes = np.bincount(groups)
    line = _lined_up(classes, groups, sizes, math.ceil(1 / min(filter(None, shares))), seed)
    bundle = -(-len(line) // _MOST_TURNS)  # with very many, neighbours take a turn together
    short, turns = [0.0 if share else -math.inf for share in shares], []
    for size in np.add.reduceat(sizes[line], np.arange(0, len(line), bundle)).tolist():
        short = [lack + share * size for lack, share in zip(short, shares, strict=True)]
        turns.append(part := short.index(max(short)))
        short[part] -= size
    owners = np.repeat(turns, bundle)[inverse(line)][groups]
    return _with_no_empty_part(owners, groups, np.array(shares))


def _lined_up(
    classes: Integers, groups: Integers, sizes: Integers, spread: int, seed: int
) -> Integers:
    """By the rarest class in each and its density; and at random among `spread` in a row."""
    rarity = inverse(np.argsort(np.bincount(classes), kind="stable"))[classes]
    rarest = np.full(len(sizes), rarity.max())
    np.minimum.at(rarest, groups, rarity)
    density = np.bincount(groups, rarity == rarest[groups]) / sizes
    line = np.lexsort((_shuffled(len(sizes), seed), density, rarest))
    kinds = rarest[line]
    runs = (np.arange(len(line)) - np.searchsorted(kinds, kinds)) // spread
    return line[np.lexsort((_shuffled(len(line), seed, 1), runs, kinds))]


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
