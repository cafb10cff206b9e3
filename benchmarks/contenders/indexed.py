"""A map-style dataset under a DataLoader with a persistent worker per core."""

import random
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from benchmarks.spec import Batch, Job


def batches(load: Callable[[int], dict[str, Any]], count: int, job: Job) -> Iterable[Batch]:
    """`load(index)` gives one example, and runs only in the workers."""
    from torch.utils.data import DataLoader, Dataset

    class Examples(Dataset):
        def __getitem__(self, index: int) -> dict[str, Any]:
            return load(index)

    # One endless pass, so that workers never drain at the end of an epoch.
    def order() -> Iterator[int]:
        rng = random.Random(job.seed)
        while True:
            yield from rng.sample(range(count), count)

    return DataLoader(
        Examples(),
        job.batch,
        sampler=order(),
        num_workers=job.cores,
        persistent_workers=True,
        multiprocessing_context="fork",
    )
