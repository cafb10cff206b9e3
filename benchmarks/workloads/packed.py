"""Documents of log-normal lengths, joined into rows of 2,048 tokens with segments and positions."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import records
from benchmarks.contenders import tf_data
from benchmarks.spec import SHARDS, Batch, Columns, Contender, Job, Workload
from benchmarks.workloads.tokens import VOCABULARY

LENGTH, MEDIAN = 2048, 245


def write(folder: Path, count: int) -> None:
    import tensorflow as tf

    example = tf.train.Example()
    for shard in range(SHARDS):
        rng = np.random.default_rng(shard)
        lengths = rng.lognormal(np.log(MEDIAN), 1, len(range(shard, count, SHARDS)))
        with tf.io.TFRecordWriter(str(folder / f"{shard:05}-of-{SHARDS:05}.tfrecord")) as writer:
            for length in lengths.astype(int).clip(1, LENGTH):
                ids = (VOCABULARY ** rng.random(length)).astype(np.int64)
                example.features.feature["ids"].int64_list.value[:] = ids.tolist()
                writer.write(example.SerializeToString())


def as_table(documents: Iterable[Any]) -> Columns:
    """No token is 0."""
    return {"ids": np.stack([np.pad(one, (0, LENGTH - len(one))) for one in documents])}


def expected(files: list[str]) -> Columns:
    import tensorflow as tf

    parsed = map(tf.train.Example.FromString, tf.data.TFRecordDataset(files).as_numpy_iterator())
    return as_table(np.array(one.features.feature["ids"].int64_list.value) for one in parsed)


def documents(job: Job) -> Any:
    import tfbridge as tb

    data = tb.TFRecordDataset(job.files, {"ids": tb.Int((None,))})
    return data.shuffle(job.buffer, seed=job.seed).repeat()


def parsed_by_tf(job: Job) -> Any:
    """Ragged batches of documents."""
    import tensorflow as tf

    names = tf.data.Dataset.from_tensor_slices(job.files).shuffle(len(job.files), seed=job.seed)
    data = tf.data.TFRecordDataset(names.repeat()).shuffle(job.buffer, seed=job.seed)
    features = {"ids": tf.io.RaggedFeature(tf.int64, row_splits_dtype=tf.int64)}
    return data.batch(256).map(
        lambda serialized: tf.io.parse_example(serialized, features)["ids"],
        num_parallel_calls=tf.data.AUTOTUNE,
        deterministic=False,
    )


def _tf_data(job: Job) -> Iterable[Batch]:
    import tensorflow as tf

    def flat(ids: Any) -> tuple[Any, Any]:
        return ids.values, tf.ragged.range(ids.row_lengths()).values

    def rows(ids: Any, places: Any) -> Batch:
        ids, places = (tf.reshape(one, (job.batch, LENGTH)) for one in (ids, places))
        positions = tf.minimum(places, tf.range(LENGTH, dtype=tf.int64))
        segments = tf.cumsum(tf.cast(positions == 0, tf.int64), axis=1)
        return {"ids": ids, "segment_ids": segments, "positions": positions}

    data = parsed_by_tf(job).map(flat, num_parallel_calls=tf.data.AUTOTUNE)
    data = data.rebatch(job.batch * LENGTH, drop_remainder=True)
    return data.map(rows, num_parallel_calls=tf.data.AUTOTUNE).prefetch(tf.data.AUTOTUNE)


def _tokens(batch: Batch) -> int:
    return len(batch["ids"]) * LENGTH


def _unpacked(batches: list[Columns], expected: Columns) -> Columns:
    """A segment that starts a row goes on from the last, unless that is a whole document."""
    known = {row[row > 0].tobytes() for row in expected["ids"]}
    found = [b""]
    for batch in batches:
        for ids, segments, positions in zip(
            *(batch[name] for name in ("ids", "segment_ids", "positions")), strict=True
        ):
            lengths = np.bincount(segments)[1:]
            if not np.array_equal(positions, np.concatenate([*map(np.arange, lengths)])):
                raise ValueError("positions do not count from 0 in each segment")
            first, *rest = (one.tobytes() for one in np.split(ids, np.cumsum(lengths[:-1])))
            found += [first if found[-1] in known else found.pop() + first, *rest]
    return as_table(np.frombuffer(one, np.int64) for one in found[:-1])


def _dataset(job: Job) -> Any:
    return documents(job).pack(LENGTH, "ids").batch(job.batch)


WORKLOAD = Workload(
    name="packed",
    records=80_000,
    batch=32,
    buffer=10_000,
    required=4,
    write=write,
    pattern=records.PATTERN,
    expected=expected,
    dataset=_dataset,
    peers=(Contender(tf_data.NAME, _tf_data, ("tensorflow",), tf_data.PACKAGES),),
    is_recipe=True,
    unit="Tokens",
    size=_tokens,
    as_examples=_unpacked,
)
