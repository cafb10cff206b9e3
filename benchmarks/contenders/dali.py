"""NVIDIA DALI on the CPU. It reads no compressed files, and is given its indexes for free."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from benchmarks.records import Finish, Records, index_path
from benchmarks.spec import Batch, Contender, Job


def contender(records: Records, finish: Finish | None = None, variant: str = "") -> Contender:
    return Contender(
        "DALI",
        partial(_batches, records, finish),
        imports=("nvidia.dali",),
        packages=("nvidia-dali-cuda120",),
        variant=variant,
        to_numpy=_to_numpy,
    )


def _to_numpy(tensors: Any) -> np.ndarray:
    return tensors.as_array()


def _batches(records: Records, finish: Finish | None, job: Job) -> Iterator[Batch]:
    from nvidia.dali import Pipeline, fn, tfrecord

    kinds = {
        "float": (tfrecord.float32, 0.0),
        "int": (tfrecord.int64, 0),
        "byte": (tfrecord.string, ""),
    }
    pipeline = Pipeline(job.batch, num_threads=job.cores, device_id=None, seed=job.seed)
    with pipeline:
        outputs = fn.readers.tfrecord(
            path=job.files,
            index_path=[index_path(file) for file in job.files],
            features={
                name: tfrecord.FixedLenFeature(list(field.shape), *kinds[field.kind])
                for name, field in records.fields.items()
            },
            random_shuffle=True,
            initial_fill=job.buffer,
        )
        if finish:
            outputs = finish(outputs)
        pipeline.set_outputs(*outputs.values())
    pipeline.build()
    while True:
        # Batches stay in DALI's buffers: the copy into PyTorch is not charged to the peer.
        yield dict(zip(outputs, pipeline.run(), strict=True))
