"""ImageNet evaluation of the `jpeg` pictures, with the pixels that torchvision gives."""

import io
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from benchmarks import records
from benchmarks.contenders import tfrecord_package
from benchmarks.spec import Batch, Columns, Job
from benchmarks.workloads import jpeg

SHORTER, SIDE = 256, 224
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_SCALES = 1 / np.float32(STD)[:, None, None] / 255
_SHIFTS = (np.float32(MEAN) / np.float32(STD))[:, None, None]


def dataset(job: Job) -> Iterable[Batch]:
    import tfbridge as tb
    from tfbridge.vision import CenterCrop, ChannelsFirst, Normalize, Resize, ToFloat

    ops = [Resize(SHORTER, "pillow_bicubic"), CenterCrop(SIDE), ToFloat(), Normalize(MEAN, STD)]
    features = {"image": tb.Image(3, dct="accurate"), "label": tb.Int()}
    data = tb.TFRecordDataset(job.files, features).transform({"image": [*ops, ChannelsFirst()]})
    return data.shuffle(job.buffer, seed=job.seed).repeat().batch(job.batch)


def with_pillow(example: dict[str, Any]) -> dict[str, Any]:
    from PIL import Image

    image = Image.open(io.BytesIO(example["image"]))
    width, height = (side * SHORTER // min(image.size) for side in image.size)
    left, top = (width - SIDE) // 2, (height - SIDE) // 2
    image = image.resize((width, height), Image.Resampling.BICUBIC)
    planes = np.asarray(image.crop((left, top, left + SIDE, top + SIDE))).transpose(2, 0, 1)
    pixels = planes.astype(np.float32, order="C")
    pixels *= _SCALES
    pixels -= _SHIFTS
    return example | {"image": pixels}


def expected(files: list[str]) -> Columns:
    def reference(batch: dict[str, Any]) -> dict[str, Any]:
        images = [with_pillow({"image": one.numpy()})["image"] for one in batch["image"]]
        return batch | {"image": np.stack(images)}

    return records.read_all(jpeg.LAYOUT, reference, files)


def peer(name: str, module: str, package: str, finish: Any) -> Any:
    """A library's work on each example, in DataLoader workers that read with `tfrecord`."""
    reader = tfrecord_package.contender(jpeg.LAYOUT, finish)
    imports, packages = (*reader.imports, module), (*reader.packages, package)
    return replace(reader, name=name, imports=imports, packages=packages)


WORKLOAD = replace(
    jpeg.WORKLOAD,
    name="eval",
    required=2,
    expected=expected,
    dataset=dataset,
    peers=(peer("Pillow", "PIL", "pillow", with_pillow),),
    tolerance=1e-5,
    is_recipe=True,
    unbatched_peer="",
    cold_peer="",
)
