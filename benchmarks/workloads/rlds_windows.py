"""The rlds episodes as shuffled windows: 2 frames of one camera, and 8 actions.

tf.data cuts its windows before it decodes. Its buffer holds 4,096 of them, since only then are
they as well mixed as by our shuffle of all steps.
"""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from benchmarks.contenders import tf_data
from benchmarks.spec import Batch, Columns, Contender, Job
from benchmarks.workloads import rlds

IMAGE, ACTION = "steps/observation/image", "steps/action"
OFFSETS = {IMAGE: [-1, 0], ACTION: [*range(8)]}


def expected(files: list[str]) -> Columns:
    episodes = rlds.builder_at(rlds.folder_and_split(files)[0]).as_dataset(split="train")
    windows: dict[str, list[np.ndarray]] = {"image": [], "action": []}
    for episode in episodes:
        steps = [*map(rlds.flat, episode["steps"].as_numpy_iterator())]
        for name, offsets in zip(windows, OFFSETS.values(), strict=True):
            places = np.add.outer(range(len(steps)), offsets).clip(0, len(steps) - 1)
            windows[name] += [*np.stack([step[name] for step in steps])[places]]
    return {name: np.stack(own) for name, own in windows.items()}


def _flat(batch: Any) -> Batch:
    return {"image": batch["steps"]["observation"]["image"], "action": batch["steps"]["action"]}


def dataset(job: Job) -> Any:
    import tfbridge as tb

    episodes = tb.TFDSDataset(*rlds.folder_and_split(job.files))
    return episodes.windows(OFFSETS).shuffle(seed=job.seed).repeat().batch(job.batch).map(_flat)


def _tf_data(parallel_reads: bool, job: Job) -> Iterable[Batch]:
    import tensorflow as tf

    def windows(serialized: Any) -> Batch:
        features = {IMAGE: tf.io.RaggedFeature(tf.string), ACTION: tf.io.RaggedFeature(tf.float32)}
        images, actions = map(tf.io.parse_single_example(serialized, features).get, OFFSETS)
        steps = tf.range(tf.size(images))[:, None]
        at = [tf.clip_by_value(steps + own, 0, tf.size(images) - 1) for own in OFFSETS.values()]
        return {
            "image": tf.gather(images, at[0]),
            "action": tf.gather(tf.reshape(actions, (-1, 7)), at[1]),
        }

    def decoded(window: Batch) -> Batch:
        frames = [tf.io.decode_jpeg(window["image"][place], 3) for place in range(2)]
        return {**window, "image": tf.stack(frames)}

    names = tf.data.Dataset.from_tensor_slices(job.files).shuffle(len(job.files), seed=job.seed)
    data = tf.data.TFRecordDataset(names.repeat(), num_parallel_reads=4 if parallel_reads else None)
    data = data.map(windows).unbatch().shuffle(job.buffer, seed=job.seed)
    data = data.map(decoded, num_parallel_calls=tf.data.AUTOTUNE, deterministic=False)
    return data.batch(job.batch, drop_remainder=True).prefetch(tf.data.AUTOTUNE)


WORKLOAD = replace(
    rlds.WORKLOAD,
    name="rlds_windows",
    buffer=4096,
    required=1.3,
    expected=expected,
    dataset=dataset,
    peers=tuple(
        Contender(
            tf_data.NAME, partial(_tf_data, parallel), ("tensorflow",), tf_data.PACKAGES, variant
        )
        for variant, parallel in (("", False), ("parallel reads", True))
    ),
    is_recipe=True,
)
