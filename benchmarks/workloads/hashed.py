"""A click log: 26 strings of 8 hex digits, each hashed to one of a million buckets."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from benchmarks import records
from benchmarks.contenders import tf_data
from benchmarks.spec import Columns, Job
from benchmarks.workloads import tabular

BUCKETS = 1_000_000
LAYOUT = records.Records({f"cat_{number:02}": records.Field("byte") for number in range(26)})


def draw(rng: np.random.Generator, count: int) -> Columns:
    return {
        name: np.array([b"%08x" % value for value in rng.integers(2**32, size=count)], object)
        for name in LAYOUT.fields
    }


def with_tensorflow(batch: dict[str, Any]) -> dict[str, Any]:
    import tensorflow as tf

    return {name: tf.strings.to_hash_bucket_fast(one, BUCKETS) for name, one in batch.items()}


def _recipe(job: Job) -> Any:
    import tfbridge as tb

    data = tb.TFRecordDataset(job.files, dict.fromkeys(LAYOUT.fields, tb.Hashed(BUCKETS)))
    return data.shuffle(job.buffer, seed=job.seed).repeat().batch(job.batch)


WORKLOAD = replace(
    tabular.WORKLOAD,
    name="hashed",
    required=4,
    write=partial(records.write, LAYOUT, draw),
    expected=partial(records.read_all, LAYOUT, with_tensorflow),
    dataset=_recipe,
    is_recipe=True,
    peers=tuple(tf_data.contenders(LAYOUT, with_tensorflow)),
)
