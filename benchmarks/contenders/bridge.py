"""tfbridge under a plain DataLoader, with default options unless a variant says otherwise."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from benchmarks.records import Records
from benchmarks.results import OURS
from benchmarks.spec import Batch, Contender, Job, Workload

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
) -> Contender:
    batches = partial(_batches, workload.dataset, workload.is_recipe, threads, workers, uniform)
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
    job: Job,
) -> Iterable[Batch]:
    from torch.utils.data import DataLoader

    data = dataset(job)
    if not is_recipe:
        data = (
            data.shuffle(None if uniform else job.buffer, seed=job.seed).repeat().batch(job.batch)
        )
    if threads:
        data = data.options(threads=threads)
    return DataLoader(data, batch_size=None, num_workers=workers)


def _collated_batches(dataset: Callable[[Job], Any], job: Job) -> Iterable[Batch]:
    from torch.utils.data import DataLoader

    data = dataset(job).shuffle(job.buffer, seed=job.seed).repeat()
    return DataLoader(data, job.batch, num_workers=job.cores, persistent_workers=True)
