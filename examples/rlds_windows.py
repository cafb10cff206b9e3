"""RLDS episodes to shuffled windows of steps, with no TensorFlow and flat memory.

Only a window's own frames of the chosen camera are read and decoded.
Give a prepared folder with these fields, or nothing to have a small one written.
"""

import io
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image

import tfbridge as tb
from tfbridge.vision import RandomResizedCrop


def windows(directory: str, length: int = 4, batch: int = 32) -> tb.Dataset:
    steps = range(length)
    offsets = {"steps/action": steps, "steps/observation/image": steps}
    return (
        tb.TFDSDataset(directory, "train")
        .windows({**offsets, "steps/language_instruction": 0}, pad=None)
        .shuffle(seed=1)  # all steps of all episodes, which costs no memory
        .transform({"steps/observation/image": [RandomResizedCrop((64, 64))]})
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
            steps = batch["steps"]
            images = steps["observation"]["image"]
            print(images.shape, steps["action"].shape, steps["language_instruction"][0])


if __name__ == "__main__":
    main()
