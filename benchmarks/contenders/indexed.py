"""A map-style dataset under a DataLoader with a persistent worker per core."""

import random
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from benchmarks.spec import Batch, Job


def order(count: int, seed: int) -> Iterator[int]:
    """One endless pass, so that workers never drain at the end of an epoch."""
    rng = random.Random(seed)
    while True:
        yield from rng.sample(range(count), count)


def batches(load: Callable[[int], dict[str, Any]], count: int, job: Job) -> Iterable[Batch]:
    """`load(index)` gives one example, and runs only in the workers."""
    from torch.utils.data import DataLoader, Dataset

    class Examples(Dataset):
        def __getitem__(self, index: int) -> dict[str, Any]:
            return load(index)

    return DataLoader(
        Examples(),
        job.batch,
        sampler=order(count, job.seed),
        num_workers=job.cores,
        persistent_workers=True,
        multiprocessing_context="fork",
    )
