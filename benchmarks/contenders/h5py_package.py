"""h5py, under a DataLoader with a persistent worker per core: its lock rules out threads."""

import functools
import random
from collections.abc import Iterable, Iterator
from typing import Any

from benchmarks.contenders import indexed
from benchmarks.spec import Batch, Contender, Job

NAME = "h5py"
IMPORTS = ("torch", NAME)


def contenders() -> tuple[Contender, ...]:
    return (
        Contender(NAME, _whole_files, IMPORTS, IMPORTS, "whole files"),
        Contender(NAME, _by_row, IMPORTS, IMPORTS, "by row"),
    )


def read_file(path: str) -> dict[str, Any]:
    import h5py

    with h5py.File(path) as file:
        return {name: dataset[()] for name, dataset in file.items()}


def _whole_files(job: Job) -> Iterable[Batch]:
    """One read for each dataset, so that every chunk is inflated once."""
    from torch.utils.data import DataLoader, IterableDataset, get_worker_info

    workers = min(job.cores, len(job.files))

    class Examples(IterableDataset):
        def __iter__(self) -> Iterator[dict[str, Any]]:
            rows = _endless(job.files[get_worker_info().id :: workers])
            buffer = [next(rows) for _ in range(max(job.buffer // workers, 1))]
            for row in rows:
                slot = random.randrange(len(buffer))
                yield buffer[slot]
                buffer[slot] = row

    return DataLoader(
        Examples(),
        job.batch,
        num_workers=workers,
        persistent_workers=True,
        multiprocessing_context="fork",
    )


def _endless(files: list[str]) -> Iterator[dict[str, Any]]:
    while True:
        for path in random.sample(files, len(files)):
            columns = read_file(path)
            for values in zip(*columns.values(), strict=True):
                yield dict(zip(columns, values, strict=True))


def _by_row(job: Job) -> Iterable[Batch]:
    import h5py

    rows = []
    for path in job.files:
        with h5py.File(path) as file:
            rows += [(path, row) for row in range(len(next(iter(file.values()))))]

    # Opened after the fork and kept: a new Dataset object loses its reader and its chunk cache.
    @functools.cache
    def datasets(path: str) -> dict[str, Any]:
        return dict(h5py.File(path))

    def load(index: int) -> dict[str, Any]:
        path, row = rows[index]
        return {name: dataset[row] for name, dataset in datasets(path).items()}

    return indexed.batches(load, len(rows), job)
