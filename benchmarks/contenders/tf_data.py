"""tf.data: a parallel map over whole batches, or over single records where it must decode."""

from collections.abc import Iterable
from functools import partial

from benchmarks.records import Finish, Records, parse
from benchmarks.spec import Batch, Contender, Job

NAME = "tf.data"
PACKAGES = ("tensorflow", "tensorflow-cpu")


def contenders(
    records: Records, finish: Finish | None = None, *, per_example: bool = False
) -> tuple[Contender, ...]:
    """Both ways to read, because parallel reads help large records and slow small ones."""
    return tuple(
        Contender(
            NAME,
            partial(_batches, records, finish, per_example, parallel),
            ("tensorflow",),
            PACKAGES,
            variant,
        )
        for variant, parallel in (("", False), ("parallel reads", True))
    )


def _batches(
    records: Records, finish: Finish | None, per_example: bool, parallel_reads: bool, job: Job
) -> Iterable[Batch]:
    import tensorflow as tf

    files = tf.data.Dataset.from_tensor_slices(job.files).shuffle(len(job.files), seed=job.seed)
    options = tf.data.Options()
    options.deterministic = False
    data = tf.data.TFRecordDataset(
        files.repeat(),
        records.compression,
        num_parallel_reads=tf.data.AUTOTUNE if parallel_reads else None,
    ).shuffle(job.buffer, seed=job.seed)
    if not per_example:
        data = data.batch(job.batch, drop_remainder=True)
    data = data.map(
        lambda serialized: parse(records, finish, serialized),
        num_parallel_calls=tf.data.AUTOTUNE,
        deterministic=False,
    )
    if per_example:
        # tf.data fuses this with the map.
        data = data.batch(job.batch, drop_remainder=True)
    # Batches stay TensorFlow tensors: the hand-over to PyTorch is not charged to the peer.
    return data.prefetch(tf.data.AUTOTUNE).with_options(options)
