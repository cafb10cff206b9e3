"""Datasets that are not made from files."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from tfbridge.dataset import Dataset, dataset_of, plan_of
from tfbridge.stages.generate import Generate, Shard
from tfbridge.stages.mix import Mix


def from_generator(fn: Callable[[Shard], Iterable[Any]]) -> Dataset:
    """The examples that `fn(shard)` yields.

    Every reader calls `fn` in every epoch, and must yield only part `shard.index` of
    `shard.count`. `shard.epoch` and `shard.seed` are the same for all readers. Values are
    copied as they are yielded, so `fn` may reuse them. A dataset that `fn` reads is read whole.
    """
    return dataset_of(Generate(fn, copies=True))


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
    if isinstance(datasets, Dataset) or not all(isinstance(one, Dataset) for one in datasets):
        raise TypeError(f"mix takes a list of tfbridge datasets, not {datasets!r}")
    node = Mix([plan_of(one).root for one in datasets], weights, seed, stop)
    return dataset_of(node, [datasets[place] for place in node.used])
