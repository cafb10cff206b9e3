"""RLDS episodes with two 256x256 JPEG cameras, read as shuffled steps with one camera decoded.

Both sides leave out the other fields, and keep images encoded until after the shuffle.
"""

import io
import json
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.spec import SHARDS, Batch, Columns, Contender, Job, Workload
from benchmarks.workloads._pictures import pan, texture

NAME = "tfds"
SIZE, STEPS = 256, 32
CAMERAS = ("image", "wrist_image")


def _features() -> Any:
    import tensorflow_datasets as tfds

    kinds = tfds.features
    camera = partial(kinds.Image, shape=(SIZE, SIZE, 3), encoding_format="jpeg")
    vector = kinds.Tensor(shape=(7,), dtype=np.float32)
    step = {
        "action": vector,
        "observation": {"state": vector, **{name: camera() for name in CAMERAS}},
        "language_instruction": kinds.Text(),
        "is_last": np.bool_,
    }
    return kinds.FeaturesDict({"steps": kinds.Dataset(step)})


def _jpeg(pixels: np.ndarray) -> bytes:
    from PIL import Image

    stream = io.BytesIO()
    Image.fromarray(pixels).save(stream, "JPEG", quality=95)
    return stream.getvalue()


def write(folder: Path, count: int) -> None:
    """`count` is in steps."""
    import tfbridge as tb

    length = min(STEPS, count // SHARDS)
    episodes = count // SHARDS // length
    for shard in range(SHARDS):
        rng = np.random.default_rng(shard)
        scene = texture(rng, 2 * SIZE, 2 * SIZE)
        with tb.TFRecordWriter(folder / f"robot-train.tfrecord-{shard:05}-of-{SHARDS:05}") as out:
            for _ in range(episodes):
                frames = [_jpeg(frame) for frame in pan(rng, scene, length, SIZE, SIZE)]
                steps = {
                    "action": rng.random((length, 7), np.float32),
                    "observation/state": rng.random((length, 7), np.float32),
                    "observation/image": frames,
                    "observation/wrist_image": frames[::-1],
                    "language_instruction": ["put the spoon in the pot"] * length,
                    "is_last": [0] * (length - 1) + [1],
                }
                out.write({f"steps/{name}": values for name, values in steps.items()})
    splits = [{"name": "train", "shardLengths": [episodes] * SHARDS}]
    info = {"name": "robot", "version": "1.0.0", "fileFormat": "tfrecord", "splits": splits}
    (folder / "dataset_info.json").write_text(json.dumps(info))
    _features().save_config(str(folder))


def folder_and_split(files: list[str]) -> tuple[str, str]:
    """A multiplied set is links with no metadata, so the split is repeated instead."""
    folder, times = Path(files[0]).parent, len(files) // SHARDS
    return str(folder if times == 1 else folder.with_name("full")), "+".join(["train"] * times)


def builder_at(folder: str) -> Any:
    import tensorflow_datasets as tfds

    tfds.core.utils.gcs_utils._is_gcs_disabled = True
    return tfds.builder_from_directory(folder)


def flat(step: Any) -> dict[str, Any]:
    seen = step["observation"]
    return {"action": step["action"], "state": seen["state"], "image": seen["image"]}


def expected(files: list[str]) -> Columns:
    episodes = builder_at(folder_and_split(files)[0]).as_dataset(split="train")
    steps = [flat(step) for episode in episodes for step in episode["steps"].as_numpy_iterator()]
    return {name: np.stack([step[name] for step in steps]) for name in steps[0]}


def _steps(episode: Any) -> Iterator[dict[str, Any]]:
    columns = flat(episode["steps"])
    return (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))


def dataset(job: Job) -> Any:
    import tfbridge as tb

    fields = ["steps/action", "steps/observation/state", "steps/observation/image"]
    episodes = tb.TFDSDataset(*folder_and_split(job.files), fields=fields, decode_images=False)
    return episodes.shuffle(seed=job.seed).flat_map(_steps).transform({"image": []})


def _tfds_batches(cycle_length: int, job: Job) -> Iterable[Batch]:
    import tensorflow as tf
    import tensorflow_datasets as tfds

    folder, split = folder_and_split(job.files)
    builder = builder_at(folder)
    step = builder.info.features["steps"].feature
    seen = {name: step["observation"][name] for name in ("state", "image")}
    # As a Sequence, an episode is plain tensors and not a dataset that must be built for each.
    wanted = {"steps": tfds.features.Sequence({"action": step["action"], "observation": seen})}
    builder.info._features = tfds.features.FeaturesDict(wanted)
    episodes = builder.as_dataset(
        split=split,
        shuffle_files=True,
        decoders={"steps": {"observation": {"image": tfds.decode.SkipDecoding()}}},
        read_config=tfds.ReadConfig(
            try_autocache=False,  # which would hold a small data set in memory
            skip_prefetch=True,
            interleave_cycle_length=cycle_length,
            interleave_block_length=1,
        ),
    )
    options = tf.data.Options()
    options.deterministic = False
    return (
        episodes.repeat()
        .map(lambda episode: flat(episode["steps"]))
        .unbatch()
        .shuffle(job.buffer, seed=job.seed)
        .map(
            lambda step: {**step, "image": seen["image"].decode_example(step["image"])},
            num_parallel_calls=tf.data.AUTOTUNE,
        )
        .batch(job.batch, drop_remainder=True)
        .prefetch(tf.data.AUTOTUNE)
        .with_options(options)
    )


WORKLOAD = Workload(
    name="rlds",
    records=4096,
    batch=64,
    buffer=1000,
    required=1.0,
    write=write,
    pattern="*.tfrecord-*",
    expected=expected,
    dataset=dataset,
    peers=tuple(
        Contender(
            NAME,
            partial(_tfds_batches, cycle_length),
            ("tensorflow", "tensorflow_datasets"),
            ("tensorflow", "tensorflow-cpu", "tensorflow-datasets"),
            variant,
        )
        for variant, cycle_length in (("", 1), ("parallel reads", 4))
    ),
    unbatched_peer=NAME,
    cold_peer=NAME,
)
