"""tfbridge under a plain DataLoader, with default options unless a variant says otherwise."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from benchmarks.records import Records
from benchmarks.results import OURS
from benchmarks.spec import Batch, Contender, Job, Workload

_PAGE_BYTES = 4096
PACKAGES = ("torch", "tfbridge")
# tfbridge loads its modules on first use, and imports are not timed.
IMPORTS = (
    *PACKAGES,
    "tfbridge.sources.tfrecord",
    "tfbridge.sources.hdf5.source",
    "tfbridge.sources.tfds",
    "tfbridge.sources.video",
)


def contender(
    workload: Workload,
    variant: str = "",
    *,
    threads: int | None = None,
    workers: int = 0,
    uniform: bool = False,
    loader: bool = False,
    touched: bool = False,
) -> Contender:
    """With `loader` it is under `tb.Loader`. With `touched`, every page of each batch is read."""
    settings = threads, workers, uniform, loader
    batches = partial(_batches, workload.dataset, workload.is_recipe, *settings)
    batches = partial(_touched, batches) if touched else batches
    return Contender(OURS, batches, IMPORTS, PACKAGES, variant)


def unbatched_contender(workload: Workload) -> Contender:
    batches = partial(_collated_batches, workload.dataset)
    return Contender(OURS, batches, IMPORTS, PACKAGES, "unbatched")


def numeric_dataset(records: Records, job: Job) -> Any:
    import tfbridge as tb

    kinds = {"float": tb.Float, "int": tb.Int}
    features = {name: kinds[field.kind](field.shape) for name, field in records.fields.items()}
    return tb.TFRecordDataset(job.files, features)


def _batches(
    dataset: Callable[[Job], Any],
    is_recipe: bool,
    threads: int | None,
    workers: int,
    uniform: bool,
    loader: bool,
    job: Job,
) -> Iterable[Batch]:
    from torch.utils.data import DataLoader

    import tfbridge as tb

    data = dataset(job)
    if not is_recipe:
        data = (
            data.shuffle(None if uniform else job.buffer, seed=job.seed).repeat().batch(job.batch)
        )
    if threads:
        data = data.options(threads=threads)
    if loader:
        return tb.Loader(data, num_workers=workers)
    return DataLoader(data, batch_size=None, num_workers=workers)


def _touched(batches: Callable[[Job], Iterable[Batch]], job: Job) -> Iterable[Batch]:
    """A batch from a worker is not mapped until it is read."""
    import torch

    for batch in batches(job):
        for value in batch.values():
            if torch.is_tensor(value):
                bytes(value.numpy().reshape(-1).view("u1").data[::_PAGE_BYTES])
        yield batch


def _collated_batches(dataset: Callable[[Job], Any], job: Job) -> Iterable[Batch]:
    from torch.utils.data import DataLoader

    data = dataset(job).shuffle(job.buffer, seed=job.seed).repeat()
    return DataLoader(data, job.batch, num_workers=job.cores, persistent_workers=True)
