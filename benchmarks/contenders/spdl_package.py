"""SPDL's pipeline, with a decoding thread for each core."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np

from benchmarks.spec import Batch, Contender, Job

Source = Callable[[Job], Iterable[Any]]
Load = Callable[[Job, Any], dict[str, Any]]


def contender(source: Source, load: Load, tolerance: float) -> Contender:
    batches = partial(_batches, source, load)
    return Contender("SPDL", batches, ("spdl.pipeline", "spdl.io"), ("spdl",), tolerance=tolerance)


def _batches(source: Source, load: Load, job: Job) -> Iterator[Batch]:
    from spdl.pipeline import PipelineBuilder

    pipeline = (
        PipelineBuilder()
        .add_source(source(job))
        .pipe(partial(load, job), concurrency=2 * job.cores)
        .aggregate(job.batch)
        .pipe(_stacked)
        .add_sink(2)
        .build(num_threads=job.cores + 1, max_failures=0)
    )
    with pipeline.auto_stop():
        yield from pipeline


def _stacked(examples: list[dict[str, Any]]) -> Batch:
    return {name: np.stack([example[name] for example in examples]) for name in examples[0]}
