"""tf.data: batch first, then parse in a parallel map."""

from collections.abc import Iterable
from functools import partial

from benchmarks.records import Finish, Records, parse
from benchmarks.spec import Batch, Contender, Job

NAME = "tf.data"
PACKAGES = ("tensorflow", "tensorflow-cpu")


def contenders(records: Records, finish: Finish | None = None) -> tuple[Contender, ...]:
    """Both ways to read, because parallel reads help large records and slow small ones."""
    return tuple(
        Contender(
            NAME, partial(_batches, records, finish, parallel), ("tensorflow",), PACKAGES, variant
        )
        for variant, parallel in (("", False), ("parallel reads", True))
    )


def _batches(
    records: Records, finish: Finish | None, parallel_reads: bool, job: Job
) -> Iterable[Batch]:
    import tensorflow as tf

    files = tf.data.Dataset.from_tensor_slices(job.files).shuffle(len(job.files), seed=job.seed)
    options = tf.data.Options()
    options.deterministic = False
    # Batches stay TensorFlow tensors: the hand-over to PyTorch is not charged to the peer.
    return (
        tf.data.TFRecordDataset(
            files.repeat(),
            records.compression,
            num_parallel_reads=tf.data.AUTOTUNE if parallel_reads else None,
        )
        .shuffle(job.buffer, seed=job.seed)
        .batch(job.batch, drop_remainder=True)
        .map(
            lambda serialized: parse(records, finish, serialized),
            num_parallel_calls=tf.data.AUTOTUNE,
            deterministic=False,
        )
        .prefetch(tf.data.AUTOTUNE)
        .with_options(options)
    )
