"""Object detection records: one image and any number of boxes, cropped and flipped together."""

import tempfile
from typing import Any

import numpy as np
import torch

import tfbridge as tb
from tfbridge.vision import Boxes, ChannelsFirst, RandomFlip, RandomResizedCrop

EDGES = [f"image/object/bbox/{edge}" for edge in ("xmin", "ymin", "xmax", "ymax")]
FEATURES = {
    "image/encoded": tb.Image(channels=3),
    "image/object/class/label": tb.Int((None,)),
    **dict.fromkeys(EDGES, tb.Float((None,))),
}


def detections(files: list[str], batch_size: int) -> tb.Dataset:
    """Boxes follow the crop and the flip. One that is cropped away takes its label with it."""
    boxes = Boxes(EDGES, normalized=True, labels="image/object/class/label")
    ops = [RandomResizedCrop(64, scale=(0.4, 1)), RandomFlip(), ChannelsFirst()]
    data = tb.TFRecordDataset(files, FEATURES).transform({("image/encoded", boxes): ops})
    return data.shuffle().batch(batch_size).map(for_model)


def for_model(batch: dict[str, Any]) -> dict[str, Any]:
    labels = batch["image/object/class/label"]
    boxes = tb.Ragged(torch.stack([batch[edge].values for edge in EDGES], dim=1), labels.offsets)
    return {"image": batch["image/encoded"], "boxes": boxes, "labels": labels}


def write_squares(path: str, count: int) -> list[str]:
    """Images of several sizes, with up to two white boxes on black."""
    rng = np.random.default_rng(0)
    with tb.TFRecordWriter(path, features=FEATURES) as writer:
        for number in range(count):
            side = 40 * (1 + number % 4)
            image = np.zeros((side, side, 3), np.uint8)
            corners = rng.integers(0, 7, (number % 3, 2)) / 10
            boxes = np.hstack([corners, corners + 0.3])
            for left, top, right, bottom in (boxes * side).round().astype(int):
                image[top:bottom, left:right] = 255
            edges = dict(zip(EDGES, boxes.T, strict=True))
            writer.write(
                {"image/encoded": image, "image/object/class/label": [1] * len(boxes), **edges}
            )
    return list(writer.files)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        for batch in tb.Loader(detections(write_squares(f"{folder}/squares", 8), 4)):
            print(batch["image"].shape, batch["boxes"].lengths, batch["boxes"].padded().shape)


if __name__ == "__main__":
    main()
