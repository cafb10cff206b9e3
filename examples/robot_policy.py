"""Trains a small policy on two robots' episodes: one's in HDF5, and the other's in RLDS.

The policy sees a frame and the one before it, and predicts the next four actions. Both robots
push a bright square towards the middle, and record that in units of their own.
"""

import io
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import PIL.Image
import torch

import tfbridge as tb
from tfbridge.vision import Resize, ToFloat

HISTORY, CHUNK, SIZE = [-1, 0], range(4), 16


def demonstrations(size: int, scale: float) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    rng = np.random.default_rng(size)
    for _ in range(150):
        places = rng.uniform(-1, 1, 2) * 0.85 ** np.arange(rng.integers(6, 12))[:, None]
        across = np.exp(-20 * (np.linspace(-1, 1, size) - places[..., None]) ** 2)
        frames = 255 * across[:, 0, :, None] * across[:, 1, None, :]
        yield frames[..., None].repeat(3, -1).astype(np.uint8), (-scale * places).astype(np.float32)


def write_hdf5(path: Path) -> None:
    with h5py.File(path, "w") as root:
        for number, (frames, actions) in enumerate(demonstrations(24, scale=0.1)):
            root[f"data/demo_{number}/obs/camera"] = frames
            root[f"data/demo_{number}/actions"] = actions


def write_rlds(folder: Path) -> None:
    def jpeg(frame: np.ndarray) -> bytes:
        PIL.Image.fromarray(frame).save(stream := io.BytesIO(), "JPEG")
        return stream.getvalue()

    episodes = [*demonstrations(32, scale=50)]
    with tb.TFRecordWriter(folder / "pusher-train.tfrecord-00000-of-00001") as writer:
        for frames, actions in episodes:
            writer.write({"steps/image": [*map(jpeg, frames)], "steps/action": actions})
    step = {
        "image": {"image": {"shape": {"dimensions": [32, 32, 3]}, "dtype": "uint8"}},
        "action": {"tensor": {"shape": {"dimensions": [2]}, "dtype": "float32"}},
    }
    steps = {"sequence": {"feature": {"featuresDict": {"features": step}}, "length": -1}}
    info = {"name": "pusher", "splits": [{"name": "train", "shardLengths": [len(episodes)]}]}
    (folder / "features.json").write_text(
        json.dumps({"featuresDict": {"features": {"steps": steps}}})
    )
    (folder / "dataset_info.json").write_text(json.dumps(info))


def robot(episodes: tb.Dataset, prefix: str = "") -> list[tb.Dataset]:
    """Training and validation windows, with the same fields and units for any robot."""
    image, action = f"{prefix}image", f"{prefix}action"

    def fields(item: dict[str, Any]) -> dict[str, Any]:
        return item.get("steps", item)

    parts = episodes.split([0.9, 0.1])
    # Only the named field is read, so this decodes no image. Every rank needs all the actions.
    steps = parts[0].windows({action: 0}).batch(4096).shard(world_size=1)
    std, mean = torch.std_mean(torch.cat([fields(batch)["action"] for batch in steps]), dim=0)

    def shared(window: dict[str, Any]) -> dict[str, Any]:
        own = fields(window)
        return {
            "image": own["image"],
            "action": (own["action"] - mean) / std,
            "is_pad": own["action_is_pad"],
        }

    ops = {image: [Resize((SIZE, SIZE)), ToFloat()]}
    return [
        part.windows({image: HISTORY, action: CHUNK}).transform(ops).map(shared) for part in parts
    ]


def main(folder: Path) -> None:
    write_hdf5(folder / "demos.hdf5")
    write_rlds(folder)
    keys = {"image": "obs/camera", "action": "actions"}
    first = robot(tb.HDF5Dataset(folder / "demos.hdf5", keys, episodes="data/demo_*"))
    second = robot(tb.TFDSDataset(folder), "steps/")
    train = tb.Loader(tb.mix([first[0].shuffle(), second[0].shuffle()]).batch(64))
    valid = tb.Loader((first[1] + second[1]).batch(256))

    torch.manual_seed(0)
    layers = (
        torch.nn.Linear(len(HISTORY) * SIZE * SIZE * 3, 64),
        torch.nn.ReLU(),
        torch.nn.Linear(64, len(CHUNK) * 2),
    )
    policy = torch.nn.Sequential(
        torch.nn.Flatten(), *layers, torch.nn.Unflatten(1, (len(CHUNK), 2))
    )
    optimizer = torch.optim.Adam(policy.parameters(), 2e-3)

    def errors(batch: dict[str, torch.Tensor]) -> torch.Tensor:
        return (policy(batch["image"]) - batch["action"])[~batch["is_pad"]].square()

    for epoch in range(3):
        for batch in train:
            optimizer.zero_grad()
            errors(batch).mean().backward()
            optimizer.step()
        with torch.no_grad():
            error = torch.cat([*map(errors, valid)]).mean()
        print(f"epoch {epoch}: {len(train)} steps, error {error:.3f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
