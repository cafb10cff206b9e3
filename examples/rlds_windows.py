"""RLDS episodes to shuffled windows of steps, with no TensorFlow and flat memory.

Only the chosen camera is read, and its frames stay JPEG until a window leaves the shuffle buffer.
Give a prepared folder with these fields, or nothing to have a small one written.
"""

import io
import json
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image

import tfbridge as tb
from tfbridge.vision import RandomResizedCrop


def cut(episode: dict[str, Any], length: int) -> Iterator[dict[str, Any]]:
    steps = episode["steps"]
    for start in range(len(steps["action"]) - length + 1):
        window = slice(start, start + length)
        yield {
            # A view would keep its whole episode's actions alive in the buffer.
            "action": steps["action"][window].clone(),
            "observation": {"image": steps["observation"]["image"][window]},
            "instruction": steps["language_instruction"][start],
        }


def windows(directory: str, length: int = 4, buffer: int = 1000, batch: int = 32) -> tb.Dataset:
    fields = ["steps/action", "steps/observation/image", "steps/language_instruction"]
    return (
        tb.TFDSDataset(directory, "train", fields=fields, decode_images=False)
        .shuffle(seed=1)  # whole episodes, which costs no memory
        .flat_map(partial(cut, length=length))
        .shuffle(buffer, seed=2)
        .transform({"observation/image": [RandomResizedCrop((64, 64))]})  # one crop for a window
        .batch(batch)
    )


def write_folder(folder: str, episodes: int = 12, size: int = 96) -> None:
    """What `tfds build` would leave: a shard and two JSON files."""
    rng = np.random.default_rng(0)

    def frame() -> bytes:
        picture, stream = rng.integers(256, size=(6, 6, 3), dtype=np.uint8), io.BytesIO()
        PIL.Image.fromarray(picture).resize((size, size)).save(stream, "JPEG")
        return stream.getvalue()

    frames = [frame() for _ in range(32)]
    with tb.TFRecordWriter(f"{folder}/robot-train.tfrecord-00000-of-00001") as writer:
        for number in range(episodes):
            count = int(rng.integers(16, 32))
            steps = {
                "action": rng.random((count, 7), np.float32),
                "language_instruction": [f"pick up block {number}"] * count,
                "observation/image": frames[:count],
                "observation/wrist_image": frames[-count:],
            }
            writer.write({f"steps/{name}": values for name, values in steps.items()})

    def group(**features: Any) -> dict[str, Any]:
        return {"featuresDict": {"features": features}}

    camera = {"image": {"shape": {"dimensions": [size, size, 3]}, "dtype": "uint8"}}
    step = group(
        action={"tensor": {"shape": {"dimensions": [7]}, "dtype": "float32"}},
        language_instruction={"text": {}},
        observation=group(image=camera, wrist_image=camera),
    )
    features = group(steps={"sequence": {"feature": step, "length": -1}})
    info = {"name": "robot", "splits": [{"name": "train", "shardLengths": [episodes]}]}
    Path(folder, "features.json").write_text(json.dumps(features))
    Path(folder, "dataset_info.json").write_text(json.dumps(info))


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        if len(sys.argv) < 2:
            write_folder(folder)
        for batch in tb.Loader(windows(sys.argv[1] if len(sys.argv) > 1 else folder)):
            images = batch["observation"]["image"]
            print(images.shape, batch["action"].shape, batch["instruction"][0])


if __name__ == "__main__":
    main()
