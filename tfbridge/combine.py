"""Datasets that are not made from files."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

from tfbridge.dataset import Dataset, dataset_of, plan_of
from tfbridge.runtime.node import Node
from tfbridge.stages.concatenate import Concatenate
from tfbridge.stages.generate import Generate, Shard
from tfbridge.stages.mix import Mix
from tfbridge.stages.zip import Zip


def from_generator(fn: Callable[[Shard], Iterable[Any]]) -> Dataset:
    """The examples that `fn(shard)` yields.

    Every reader calls `fn` in every epoch, and must yield only part `shard.index` of
    `shard.count`. `shard.epoch` and `shard.seed` are the same for all readers. Values are
    copied as they are yielded, so `fn` may reuse them. A dataset that `fn` reads is read whole.

    ```python
    def numbers(shard):
        return ({"n": n} for n in range(shard.index, 100, shard.count))

    batches = tb.from_generator(numbers).batch(8)
    ```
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

    ```python
    parts = [tb.ImageDataset(f"photos/{name}").shuffle() for name in ("flower", "temple")]
    mixed = tb.mix([part.repeat() for part in parts], [0.8, 0.2])
    ```
    """
    node = Mix(_roots(datasets, "mix"), weights, seed, stop)
    return dataset_of(node, [datasets[place] for place in node.used])


def concatenate(datasets: Sequence[Dataset]) -> Dataset:
    """One after another, as one dataset; `a + b` is the same. They must have the same fields.

    ```python
    both = tb.concatenate([tb.ImageDataset("photos/flower"), tb.ImageDataset("photos/temple")])
    ```
    """
    return dataset_of(Concatenate(_roots(datasets, "concatenate")), datasets)


def zip(datasets: Sequence[Dataset] | Mapping[str, Dataset]) -> Dataset:
    """Row i of each, as one dict. They must seek, and have equally many rows.

    A list joins their fields, which must differ. A dict nests each dataset under its key.

    ```python
    pairs = tb.zip({name: tb.ImageDataset(f"photos/{name}") for name in ("flower", "temple")})
    ```
    """
    keys = [*datasets] if isinstance(datasets, Mapping) else None
    if keys and not all(isinstance(key, str) for key in keys):
        raise TypeError(f"zip's keys are text, not {keys}")
    inputs = [*datasets.values()] if isinstance(datasets, Mapping) else datasets
    return dataset_of(Zip(_roots(inputs, "zip"), keys), inputs)


def _roots(datasets: Sequence[Dataset], asker: str) -> list[Node]:
    is_list = isinstance(datasets, Collection) and not isinstance(datasets, Dataset)
    if not (is_list and all(isinstance(one, Dataset) for one in datasets)):
        raise TypeError(f"{asker} takes a list of tfbridge datasets, not {datasets!r}")
    if not len(datasets):
        raise ValueError(f"{asker} needs at least one dataset")
    return [plan_of(one).root for one in datasets]
