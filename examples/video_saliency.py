"""A crop of a video frame, with a smaller map of the motion in it as its label.

The original had ten threads decode videos and put whole batches in a FIFOQueue.
"""

import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import av
import numpy as np

import tfbridge as tb
from tfbridge.vision import CenterCrop, Normalize, RandomCrop, Resize

CROP = 227


def frame_and_motion(channels: int, example: dict[str, Any]) -> dict[str, Any]:
    """One channel says how much each pixel changes; two say how it does before and after."""
    before, frame, after = example["video"].float()
    change = np.stack([(frame - before).abs().sum(-1), (after - frame).abs().sum(-1)], axis=-1)
    label = change if channels == 2 else change.sum(-1, keepdims=True)
    return {"image": frame, "label": label, "index": example["index"]}


def saliency(
    videos: tb.VideoDataset, batch_size: int, *, scale_factor: float, channels: int, training: bool
) -> tb.Dataset:
    """`videos` gives clips of three frames."""
    side = round(CROP * scale_factor)
    crop = (RandomCrop if training else CenterCrop)((CROP, CROP))
    data = (videos.shuffle() if training else videos).transform({"video": [crop]})
    data = data.map(partial(frame_and_motion, channels))
    ops = {"image": [Normalize(0, 255)], "label": [Resize((side, side), method="tf1")]}
    return data.transform(ops).batch(batch_size)


def write_videos(folder: Path, count: int) -> None:
    """A square that slides across, faster in each video."""
    for number in range(count):
        path = folder / f"class{number % 2}" / f"{number}.avi"
        path.parent.mkdir(exist_ok=True)
        with av.open(str(path), "w") as container:
            stream = container.add_stream("mpeg4", rate=25, width=320, height=240)
            for step in range(9):
                pixels = np.full((240, 320, 3), 20 * number, np.uint8)
                pixels[80:160, 60 + step * (number + 1) :][:, :80] = (255, 128, 0)
                container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
            container.mux(stream.encode())


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        write_videos(Path(folder), 6)
        # A list of paths works too, as does VideoDataset.from_list("list.txt", root=folder).
        videos = tb.VideoDataset(f"{folder}/**/*.avi", frames=3)
        for batch in tb.Loader(saliency(videos, 4, scale_factor=0.25, channels=1, training=True)):
            print(batch["index"], batch["image"].shape, batch["label"].shape)


if __name__ == "__main__":
    main()
