"""SimCLR's two views of the `jpeg` pictures, as uint8.

Each is a random resized crop, a flip, colour jitter with probability 0.8, grey with 0.2 and a blur
with 0.5. The value check takes one box, and fixed amounts of the changes that need no order.
"""

import io
import random
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from benchmarks import records
from benchmarks.spec import Batch, Columns, Contender, Job
from benchmarks.workloads import eval as evaluation
from benchmarks.workloads import jpeg

SIDE, KERNEL, SIGMAS = 224, 23, (0.1, 2.0)
JITTER = {"brightness": 0.4, "contrast": 0.4, "saturation": 0.4, "hue": 0.1}
P_JITTER, P_GREY, P_BLUR = 0.8, 0.2, 0.5
CHECKED, CHECKED_SIGMA = {"brightness": 0.8, "contrast": 1.3, "saturation": 0.7, "hue": 0.08}, 1.5
VIEWS = ("a", "b")


class Choices(NamedTuple):
    box: tuple[int, int, int, int]
    flips: bool
    changes: list[tuple[str, float]]
    is_grey: bool
    sigma: float


def choose(fixed: bool, view: str, height: int, width: int) -> Choices:
    if fixed:
        box = *np.subtract((height, width), jpeg.CHECK_BOX) // 2, *jpeg.CHECK_BOX
        return Choices(box, True, [*CHECKED.items()], view == "b", CHECKED_SIGMA)
    changes = [(name, (name != "hue") + random.uniform(-by, by)) for name, by in JITTER.items()]
    return Choices(
        jpeg.random_box(height, width),
        random.random() < 0.5,
        random.sample(changes, 4) if random.random() < P_JITTER else [],
        random.random() < P_GREY,
        random.uniform(*SIGMAS) if random.random() < P_BLUR else 0,
    )


def dataset(job: Job) -> Iterable[Batch]:
    import tfbridge as tb
    from tfbridge import vision as v

    ops = [
        v.RandomResizedCrop(SIDE),
        v.RandomFlip(),
        v.RandomApply([v.ColorJitter(**JITTER)], P_JITTER),
        v.RandomGrayscale(P_GREY),
        v.RandomApply([v.GaussianBlur(KERNEL, SIGMAS)], P_BLUR),
    ]
    views = dict.fromkeys(VIEWS, ops)
    if job.checking:
        ops = [v.CenterCrop(jpeg.CHECK_BOX), v.Resize((SIDE, SIDE)), v.Flip()]
        ops += [v.ColorJitter(**{name: (by, by)}) for name, by in CHECKED.items()]
        blur = v.GaussianBlur(KERNEL, CHECKED_SIGMA)
        views = {view: [*ops, v.RandomGrayscale(view == "b"), blur] for view in VIEWS}
    data = tb.TFRecordDataset(job.files, {"image": tb.Image(3), "label": tb.Int()})
    data = data.transform({"image": views})
    return data.shuffle(job.buffer, seed=job.seed).repeat().batch(job.batch)


def with_pillow(fixed: bool, example: dict[str, Any]) -> dict[str, Any]:
    from PIL import Image, ImageEnhance, ImageFilter

    enhancers = {"brightness": "Brightness", "contrast": "Contrast", "saturation": "Color"}
    whole, views = Image.open(io.BytesIO(example["image"])), {}
    for view in VIEWS:
        (top, left, rows, columns), flips, changes, is_grey, sigma = choose(
            fixed, view, whole.height, whole.width
        )
        image = whole.crop((left, top, left + columns, top + rows))
        image = image.resize((SIDE, SIDE), Image.Resampling.BILINEAR)
        image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if flips else image
        for name, by in changes:
            if name == "hue":
                table = [*np.roll(range(256), -round(255 * by)).tolist(), *range(256), *range(256)]
                image = image.convert("HSV").point(table).convert("RGB")
            else:
                image = getattr(ImageEnhance, enhancers[name])(image).enhance(by)
        image = image.convert("L") if is_grey else image
        image = image.filter(ImageFilter.GaussianBlur(sigma)) if sigma else image
        views[f"image/{view}"] = np.array(image.convert("RGB"))
    return {"label": example["label"], **views}


def with_opencv(fixed: bool, example: dict[str, Any]) -> dict[str, Any]:
    import cv2

    cv2.setNumThreads(0)  # there is already a worker on every core
    flags = cv2.IMREAD_COLOR_RGB | cv2.IMREAD_IGNORE_ORIENTATION
    whole, views = cv2.imdecode(np.frombuffer(example["image"], np.uint8), flags), {}
    for view in VIEWS:
        (top, left, rows, columns), flips, changes, is_grey, sigma = choose(
            fixed, view, *whole.shape[:2]
        )
        image = cv2.resize(whole[top : top + rows, left : left + columns], (SIDE, SIDE))
        image = cv2.flip(image, 1) if flips else image
        for name, by in changes:
            image = _changed_by_opencv(image, name, by)
        image = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY) if is_grey else image
        if sigma:  # over no more pixels than its weights reach
            size = min(2 * int(3 * sigma) + 3, KERNEL)
            image = cv2.GaussianBlur(image, (size, size), sigma)
        views[f"image/{view}"] = cv2.cvtColor(image, cv2.COLOR_GRAY2RGB) if is_grey else image
    return {"label": example["label"], **views}


def _changed_by_opencv(image: np.ndarray, name: str, by: float) -> np.ndarray:
    import cv2

    if name == "brightness":
        return cv2.convertScaleAbs(image, alpha=by)
    if name == "hue":
        colours = cv2.cvtColor(image, cv2.COLOR_RGB2HSV_FULL)
        colours[..., 0] += np.uint8(round(256 * by) % 256)
        return cv2.cvtColor(colours, cv2.COLOR_HSV2RGB_FULL)
    grey = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)
    if name == "contrast":
        return cv2.addWeighted(image, by, image, 0, (1 - by) * cv2.mean(grey)[0])
    return cv2.addWeighted(image, by, cv2.cvtColor(grey, cv2.COLOR_GRAY2RGB), 1 - by, 0)


def reference(batch: dict[str, Any]) -> dict[str, Any]:
    import tensorflow as tf

    def grey(images: Any) -> Any:
        return tf.image.rgb_to_grayscale(images)

    def blended(images: Any, other: Any, name: str) -> Any:
        return tf.clip_by_value(other + (images - other) * CHECKED[name], 0, 255)

    images = tf.cast(jpeg.reference(batch)["image"], tf.float32) * CHECKED["brightness"]
    images = blended(images, tf.reduce_mean(grey(images), (1, 2), keepdims=True), "contrast")
    images = tf.image.adjust_hue(blended(images, grey(images), "saturation"), CHECKED["hue"])
    weights = np.exp(-0.5 * ((np.arange(KERNEL) - KERNEL // 2) / CHECKED_SIGMA) ** 2)
    kernel = np.float32(np.outer(weights, weights) / weights.sum() ** 2)[..., None, None]
    images = tf.pad(images, [[0, 0], *[[KERNEL // 2] * 2] * 2, [0, 0]], "REFLECT")
    images = tf.nn.depthwise_conv2d(images, kernel.repeat(3, axis=2), [1] * 4, "VALID")
    views = images, tf.repeat(grey(images), 3, axis=3)
    made = {
        f"image/{name}": tf.cast(tf.round(one), tf.uint8)
        for name, one in zip(VIEWS, views, strict=True)
    }
    return {"label": batch["label"], **made}


def expected(files: list[str]) -> Columns:
    return records.read_all(jpeg.LAYOUT, reference, files)


def _peer(name: str, module: str, package: str, finish: Any, tolerance: int) -> Contender:
    timed, checked = (
        evaluation.peer(name, module, package, partial(finish, fixed)) for fixed in (False, True)
    )
    # They use the accurate DCT, round after every change, and keep a hue in one byte.
    return replace(
        timed, batches=partial(jpeg.timed_or_checked, timed, checked), tolerance=tolerance
    )


WORKLOAD = replace(
    evaluation.WORKLOAD,
    name="augment",
    required=1.5,
    expected=expected,
    dataset=dataset,
    peers=(
        _peer("Pillow", "PIL", "pillow", with_pillow, 16),  # which also antialiases
        _peer("OpenCV", "cv2", "opencv-python-headless", with_opencv, 12),
    ),
    tolerance=1,
)
