"""The tfrecord package, under a DataLoader with a persistent worker per core.

It verifies no checksums.
"""

import random
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

from benchmarks.records import Finish, Records
from benchmarks.spec import Batch, Contender, Job

NAME = "tfrecord"


def contender(records: Records, finish: Finish | None = None) -> Contender:
    """`finish` takes one example of NumPy arrays and bytes."""
    return Contender(NAME, partial(batches, records, finish), ("torch", NAME), ("torch", NAME))


def batches(
    records: Records, finish: Finish | None, job: Job, collate: Any = None
) -> Iterable[Batch]:
    from tfrecord.iterator_utils import shuffle_iterator
    from torch.utils.data import DataLoader, IterableDataset, get_worker_info

    workers = min(job.cores, len(job.files))

    # Whole files for each worker: MultiTFRecordDataset pays for a weighted draw on every record,
    # and needs indexes to keep workers from reading the same ones.
    class Examples(IterableDataset):
        def __iter__(self) -> Iterator[dict[str, Any]]:
            files = job.files[get_worker_info().id :: workers]
            examples = shuffle_iterator(endless(records, files), max(job.buffer // workers, 1))
            return map(finish, examples) if finish else examples

    return DataLoader(
        Examples(),
        job.batch,
        collate_fn=collate,
        num_workers=workers,
        persistent_workers=True,
        multiprocessing_context="fork",
    )


def endless(records: Records, files: list[str]) -> Iterator[dict[str, Any]]:
    from tfrecord.reader import tfrecord_loader

    description = {name: field.kind for name, field in records.fields.items()}
    compression = "gzip" if records.gzip else None
    while True:
        for file in random.sample(files, len(files)):
            yield from tfrecord_loader(file, None, description, compression_type=compression)
