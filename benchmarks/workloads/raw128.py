"""Raw 128x128x3 images, resized to 64x64 by TF1's bilinear method and mapped to [-1, 1].

TF1 samples output pixel i at input position 2i here, which is exactly every second pixel. NumPy
and DALI have no TF1 resize, so they may take that shortcut, although it holds only where the size
divides evenly. DALI also runs with real interpolation, and the faster of the two counts.
"""

from functools import partial
from typing import Any

import numpy as np

from benchmarks import records
from benchmarks.contenders import dali, tf_data, tf_queues, tfrecord_package
from benchmarks.spec import Columns, Job, Workload

SHAPE = (128, 128, 3)
SIZE = (64, 64)
LAYOUT = records.Records({"image": records.Field("byte")})


def draw(rng: np.random.Generator, count: int) -> Columns:
    return {"image": rng.integers(256, size=(count, *SHAPE), dtype=np.uint8)}


def dataset(job: Job) -> Any:
    import tfbridge as tb

    ops = [tb.vision.Resize(SIZE, method="tf1"), tb.vision.Normalize(127.5, 127.5)]
    source = tb.TFRecordDataset(job.files, {"image": tb.Raw("uint8", SHAPE)})
    return source.transform({"image": ops})


def with_tensorflow(batch: dict[str, Any]) -> dict[str, Any]:
    import tensorflow as tf

    images = tf.reshape(tf.io.decode_raw(batch["image"], tf.uint8), (-1, *SHAPE))
    return {"image": tf.compat.v1.image.resize_bilinear(images, SIZE) / 127.5 - 1}


def with_numpy(example: dict[str, Any]) -> dict[str, Any]:
    image = np.frombuffer(example["image"], np.uint8).reshape(SHAPE)
    # `take` copies whole pixels, which is faster than casting a strided view.
    pixels = image[::2].take(np.arange(0, SHAPE[1], 2), axis=1).astype(np.float32)
    pixels /= 127.5
    pixels -= 1
    return {"image": pixels}


def with_dali_bilinear(example: dict[str, Any]) -> dict[str, Any]:
    from nvidia.dali import fn, types

    image = _dali_resize(example["image"], types.INTERP_LINEAR)
    return {"image": fn.crop_mirror_normalize(image, mean=127.5, std=127.5, output_layout="HWC")}


def with_dali_nearest(example: dict[str, Any]) -> dict[str, Any]:
    from nvidia.dali import fn, types

    image = _dali_resize(example["image"], types.INTERP_NN)
    return {"image": fn.normalize(image, mean=127.5, stddev=127.5)}


def _dali_resize(pixels: Any, interpolation: Any) -> Any:
    from nvidia.dali import fn

    # DALI samples at pixel centres. Moving its window by half a pixel gives TF1's positions.
    return fn.resize(
        fn.reshape(pixels, shape=SHAPE, layout="HWC"),
        size=SIZE,
        roi_start=(-0.5, -0.5),
        roi_end=(SHAPE[0] - 0.5, SHAPE[1] - 0.5),
        interp_type=interpolation,
        antialias=False,
    )


WORKLOAD = Workload(
    name="raw128",
    records=8192,
    batch=128,
    buffer=1280,
    required=4,
    write=partial(records.write, LAYOUT, draw),
    pattern=records.PATTERN,
    expected=partial(records.read_all, LAYOUT, with_tensorflow),
    dataset=dataset,
    peers=(
        *tf_data.contenders(LAYOUT, with_tensorflow),
        tf_queues.contender(LAYOUT, with_tensorflow),
        tfrecord_package.contender(LAYOUT, with_numpy),
        dali.contender(LAYOUT, with_dali_bilinear, "bilinear"),
        dali.contender(LAYOUT, with_dali_nearest, "nearest shortcut"),
    ),
    unbatched_peer=tfrecord_package.NAME,
    cold_peer=tf_data.NAME,
    # x / 127.5 - 1 and (x - 127.5) * (1 / 127.5) round differently in float32, by about 1e-7.
    # One grey level is 8e-3.
    tolerance=1e-6,
)
