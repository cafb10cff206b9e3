"""A click-through recipe: three logs, each shuffled, mixed 6:3:1, without 40% of their rows."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any

from benchmarks import records
from benchmarks.contenders import bridge, tf_data
from benchmarks.spec import Batch, Columns, Contender, Job
from benchmarks.workloads import tabular

WEIGHTS = (0.6, 0.3, 0.1)
# The field has ten equally likely values.
FIELD, KEPT_BELOW = "cat_00", 6


def _parts(job: Job) -> list[list[str]]:
    return [job.files[:5], job.files[5:7], job.files[7:]]


def _is_kept(batch: Batch) -> Any:
    return batch[FIELD] < KEPT_BELOW


def mixed(job: Job) -> Any:
    import tfbridge as tb

    logs = [bridge.numeric_dataset(tabular.LAYOUT, replace(job, files=own)) for own in _parts(job)]
    logs = [log.shuffle(job.buffer, seed=job.seed).repeat() for log in logs]
    return tb.mix(logs, WEIGHTS, seed=job.seed)


def _recipe(job: Job) -> Any:
    return mixed(job).filter(_is_kept, batched=True).batch(job.batch)


def _expected(files: list[str]) -> Columns:
    columns = records.read_all(tabular.LAYOUT, None, files)
    return {name: column[_is_kept(columns)] for name, column in columns.items()}


def _tf_data(run: int, filtered: bool, job: Job) -> Iterable[Batch]:
    """Mixing runs of records spares most of the draws, at the price of a coarser mix."""
    import tensorflow as tf

    def log(files: list[str]) -> Any:
        names = tf.data.Dataset.from_tensor_slices(files).shuffle(len(files), seed=job.seed)
        data = tf.data.TFRecordDataset(names.repeat()).shuffle(job.buffer, seed=job.seed)
        return data.batch(run, drop_remainder=True) if run > 1 else data

    def kept(serialized: Any) -> Batch:
        batch = records.parse(tabular.LAYOUT, None, tf.reshape(serialized, [-1]))
        if not filtered:
            return batch
        rows = tf.where(_is_kept(batch))[:, 0]
        return {name: tf.gather(column, rows) for name, column in batch.items()}

    data = tf.data.Dataset.sample_from_datasets([*map(log, _parts(job))], WEIGHTS, seed=job.seed)
    data = data.batch(4 * job.batch // run, drop_remainder=True)
    data = data.map(kept, num_parallel_calls=tf.data.AUTOTUNE, deterministic=False)
    options = tf.data.Options()
    options.deterministic = False
    return data.rebatch(job.batch).prefetch(tf.data.AUTOTUNE).with_options(options)


def peers(*, filtered: bool) -> tuple[Contender, ...]:
    return tuple(
        Contender(
            tf_data.NAME,
            partial(_tf_data, run, filtered),
            ("tensorflow",),
            tf_data.PACKAGES,
            variant,
        )
        for run, variant in ((64, "runs of 64"), (1, "single records"))
    )


WORKLOAD = replace(
    tabular.WORKLOAD,
    name="ctr",
    required=4,
    expected=_expected,
    dataset=_recipe,
    is_recipe=True,
    peers=peers(filtered=True),
)
