"""ImageNet-sized JPEGs: a random resized crop to 224x224 and a random flip, as uint8.

Everyone draws torchvision's boxes and resizes bilinearly without antialiasing. The value check
takes a central box instead, and always flips.
"""

import io
import math
import random
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from benchmarks import records
from benchmarks.contenders import dali, spdl_package, tf_data, tf_queues, tfrecord_package
from benchmarks.spec import Batch, Columns, Contender, Job, Workload
from benchmarks.workloads._pictures import texture

SIZE = (224, 224)
AREA = (0.08, 1.0)
RATIO = (3 / 4, 4 / 3)
LOG_RATIO = (math.log(RATIO[0]), math.log(RATIO[1]))
ATTEMPTS = 10
# Heights are odd and widths even, so this box has one centre however a library rounds.
CHECK_BOX = (281, 320)
LAYOUT = records.Records({"image": records.Field("byte"), "label": records.Field("int")})
OPENCV = "tfrecord + OpenCV"


def draw(rng: np.random.Generator, count: int) -> Columns:
    from PIL import Image

    # Cutting each picture from one scene is much quicker than making each anew.
    scene = texture(rng, 1024, 1024, finest=1)
    images = np.empty(count, object)
    for row in range(count):
        height, width = (375, 500) + 2 * rng.integers(-20, 21, size=2)
        top, left = rng.integers(np.subtract(scene.shape[:2], (height, width)))
        picture = Image.fromarray(scene[top : top + height, left : left + width])
        stream = io.BytesIO()
        picture.save(stream, "JPEG", quality=96, subsampling="4:2:0")
        images[row] = stream.getvalue()
    return {"image": images, "label": rng.integers(1000, size=count)}


def dataset(job: Job) -> Any:
    import tfbridge as tb

    if job.checking:
        ops = [tb.vision.CenterCrop(CHECK_BOX), tb.vision.Resize(SIZE), tb.vision.Flip()]
    else:
        ops = [tb.vision.RandomResizedCrop(SIZE, AREA, RATIO), tb.vision.RandomFlip()]
    source = tb.TFRecordDataset(job.files, {"image": tb.Image(3), "label": tb.Int()})
    return source.transform({"image": ops})


def reference(batch: dict[str, Any]) -> dict[str, Any]:
    """Decodes whole images, so that it owes nothing to anyone's region decoding."""
    import tensorflow as tf

    boxes = [
        tf.image.resize_with_crop_or_pad(tf.io.decode_jpeg(image, 3), *CHECK_BOX)
        for image in batch["image"]
    ]
    images = tf.image.flip_left_right(tf.image.resize(tf.stack(boxes), SIZE))
    return batch | {"image": tf.cast(tf.round(images), tf.uint8)}


def random_box(height: int, width: int) -> tuple[int, int, int, int]:
    """Top, left, height and width."""
    for _ in range(ATTEMPTS):
        area = height * width * random.uniform(*AREA)
        ratio = math.exp(random.uniform(*LOG_RATIO))
        rows, columns = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
        if rows <= height and columns <= width:
            break
    else:
        rows, columns = min(height, round(width / RATIO[0])), min(width, round(height * RATIO[1]))
    return random.randint(0, height - rows), random.randint(0, width - columns), rows, columns


def random_box_in_graph(whole: Any) -> Any:
    """`random_box` for TensorFlow, whose `sample_distorted_bounding_box` draws other sizes."""
    import tensorflow as tf

    whole = tf.cast(whole, tf.float32)
    draws = tf.random.uniform((ATTEMPTS + 1, 2))
    area = tf.reduce_prod(whole) * (AREA[0] + (AREA[1] - AREA[0]) * draws[1:, :1])
    log_ratio = LOG_RATIO[0] + (LOG_RATIO[1] - LOG_RATIO[0]) * draws[1:, 1:]
    tried = tf.sqrt(area * tf.exp(log_ratio * [-1.0, 1.0]))
    largest = tf.minimum(whole, whole[::-1] * [1 / RATIO[0], RATIO[1]])
    sizes = tf.round(tf.concat([tried, [largest]], axis=0))
    # argmax gives the first that fits, and the last always does.
    size = sizes[tf.argmax(tf.reduce_all(sizes <= whole, axis=1))]
    corner = tf.minimum(draws[0] * (whole - size + 1), whole - size)
    return tf.cast(tf.concat([corner, size], axis=0), tf.int32)


def with_tensorflow(fixed: bool, example: dict[str, Any]) -> dict[str, Any]:
    import tensorflow as tf

    whole = tf.io.extract_jpeg_shape(example["image"])[:2]
    if fixed:
        box = tf.concat([(whole - CHECK_BOX) // 2, CHECK_BOX], axis=0)
    else:
        box = random_box_in_graph(whole)
    image = tf.io.decode_and_crop_jpeg(example["image"], box, channels=3)
    # Cast first: there is then a quarter as much to flip.
    image = tf.cast(tf.image.resize(image, SIZE), tf.uint8)
    flip = tf.image.flip_left_right if fixed else tf.image.random_flip_left_right
    return example | {"image": flip(image)}


def with_dali(fixed: bool, example: dict[str, Any]) -> dict[str, Any]:
    from nvidia.dali import fn, types

    # Both decode only the box, with the fast DCT that TensorFlow uses.
    if fixed:
        image = fn.decoders.image_crop(example["image"], crop=CHECK_BOX, use_fast_idct=True)
    else:
        image = fn.decoders.image_random_crop(
            example["image"],
            random_area=AREA,
            random_aspect_ratio=RATIO,
            num_attempts=ATTEMPTS,
            use_fast_idct=True,
        )
    image = fn.resize_crop_mirror(
        image,
        size=SIZE,
        mirror=1 if fixed else fn.random.coin_flip(),
        interp_type=types.INTERP_LINEAR,
        antialias=False,
    )
    return example | {"image": image}


def with_opencv(fixed: bool, example: dict[str, Any]) -> dict[str, Any]:
    import cv2

    # There is already a worker on every core.
    cv2.setNumThreads(0)
    flags = cv2.IMREAD_COLOR_RGB | cv2.IMREAD_IGNORE_ORIENTATION
    image = cv2.imdecode(np.frombuffer(example["image"], np.uint8), flags)
    if fixed:
        top, left, rows, columns = *np.subtract(image.shape[:2], CHECK_BOX) // 2, *CHECK_BOX
    else:
        top, left, rows, columns = random_box(*image.shape[:2])
    image = cv2.resize(image[top : top + rows, left : left + columns], SIZE[::-1])
    return example | {"image": cv2.flip(image, 1) if fixed or random.getrandbits(1) else image}


def with_spdl(job: Job, example: dict[str, Any]) -> dict[str, Any]:
    import spdl.io

    packets = spdl.io.demux_image(example["image"])
    whole = packets.codec.height, packets.codec.width
    if job.checking:
        top, left, rows, columns = *np.subtract(whole, CHECK_BOX) // 2, *CHECK_BOX
    else:
        top, left, rows, columns = random_box(*whole)
    filters = [
        f"crop={columns}:{rows}:{left}:{top}:exact=1",
        f"scale={SIZE[1]}:{SIZE[0]}:flags=bilinear",
        *(["hflip"] if job.checking or random.getrandbits(1) else []),
        "format=pix_fmts=rgb24",
    ]
    frames = spdl.io.decode_packets(packets, filter_desc=",".join(filters))
    image = spdl.io.to_numpy(spdl.io.convert_frames(frames))
    return {"image": image, "label": example["label"][0]}


def _stored(job: Job) -> Iterable[dict[str, Any]]:
    """SPDL has no reader of TFRecords."""
    from tfrecord.iterator_utils import shuffle_iterator

    return shuffle_iterator(tfrecord_package.endless(LAYOUT, job.files), job.buffer)


def _peers(fixed: bool) -> list[Contender]:
    finish = partial(with_tensorflow, fixed)
    tensorflow = [
        *tf_data.contenders(LAYOUT, finish, per_example=True),
        tf_queues.contender(LAYOUT, finish, per_example=True),
    ]
    opencv = tfrecord_package.contender(LAYOUT, partial(with_opencv, fixed))
    return [
        # The cast truncates, and region decoding upsamples chroma without the pixels beside the
        # box, which moves its edges by up to 5 levels. A box one pixel off differs by 60 or more.
        *(replace(peer, tolerance=6) for peer in tensorflow),
        # Its scaler rounds a few values the other way.
        replace(dali.contender(LAYOUT, partial(with_dali, fixed)), tolerance=1),
        replace(
            opencv,
            name=OPENCV,
            imports=(*opencv.imports, "cv2"),
            packages=(*opencv.packages, "opencv-python-headless"),
            # OpenCV offers only the accurate DCT, up to 10 levels from the fast one here.
            tolerance=12,
        ),
        # FFmpeg's scaler antialiases, and scales chroma before it converts.
        spdl_package.contender(_stored, with_spdl, tolerance=40),
    ]


def timed_or_checked(timed: Contender, checked: Contender, job: Job) -> Iterable[Batch]:
    return (checked if job.checking else timed).batches(job)


WORKLOAD = Workload(
    name="jpeg",
    records=2048,
    batch=64,
    buffer=1000,
    required=1.15,
    write=partial(records.write, LAYOUT, draw),
    pattern=records.PATTERN,
    expected=partial(records.read_all, LAYOUT, reference),
    dataset=dataset,
    peers=tuple(
        replace(timed, batches=partial(timed_or_checked, timed, checked))
        for timed, checked in zip(_peers(fixed=False), _peers(fixed=True), strict=True)
    ),
    unbatched_peer=OPENCV,
    cold_peer=tf_data.NAME,
)
