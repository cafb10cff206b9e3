"""Datasets that are not made from files."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from tfbridge.dataset import Dataset, checked_function
from tfbridge.errors import one_of, whole_number
from tfbridge.order.mix import Sampler
from tfbridge.runtime.plan import Generated, Mix, Plan, Shard


def from_generator(fn: Callable[[Shard], Iterable[Any]]) -> Dataset:
    """The examples that `fn(shard)` yields.

    Every reader calls `fn` in every epoch, and must yield only part `shard.index` of
    `shard.count`. `shard.epoch` and `shard.seed` are the same for all readers. Values are
    copied as they are yielded, so `fn` may reuse them. A dataset that `fn` reads is read whole.
    """
    return Dataset._of(Plan(Generated(checked_function(fn), copied=True)))


def mix(
    datasets: Sequence[Dataset],
    weights: Sequence[float] | None = None,
    *,
    seed: int = 0,
    stop: str = "all",
) -> Dataset:
    """Take each example from a dataset drawn at random, by default with equal weights.

    With `stop="all"` an exhausted input is retired, and with `"first"` it ends the mix. The order
    is global if every input can seek; otherwise each reader mixes its own shares.
    """
    one_of("stop", stop, ("all", "first"))
    if isinstance(datasets, Dataset) or not all(isinstance(one, Dataset) for one in datasets):
        raise TypeError(f"mix takes a list of tfbridge datasets, not {datasets!r}")
    shares = [1.0] * len(datasets) if weights is None else [*map(float, weights)]
    sound = all(0 <= share < math.inf for share in shares) and sum(shares) > 0
    if len(shares) != len(datasets) or not sound:
        raise ValueError(
            f"mix needs one weight for each of its {len(datasets)} datasets, none negative and "
            f"some positive, not {shares}"
        )
    inputs = [one for one, share in zip(datasets, shares, strict=True) if share]
    plans = [one._plan for one in inputs]
    if any(plan.batch for plan in plans):
        raise ValueError("mix takes unbatched datasets; call batch on the mix")
    if len({(plan.rank, plan.world_size) for plan in plans}) > 1:
        raise ValueError("the datasets have different ranks; call shard on the mix")
    sampler = Sampler(
        tuple(filter(None, shares)), whole_number("seed", seed, None), stop == "first"
    )
    mixed = plans[0].over(Mix(tuple(plans), sampler))
    even, skips = all(plan.even for plan in plans), all(plan.skip_errors for plan in plans)
    return Dataset._of(replace(mixed, by="auto", even=even, skip_errors=skips), inputs)
