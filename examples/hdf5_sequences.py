"""Sequences in HDF5 files: frames [T, H, W, C], targets [T] and a cycle length for each.

The original had threads walk the files and fill a RandomShuffleQueue. An error in any of them still
stops the run, and leaving the loop still stops them.
"""

import tempfile
from typing import Any

import h5py
import numpy as np
import torch

import tfbridge as tb
from tfbridge.vision import Grayscale, RandomBrightness, RandomContrast, RandomFlip, Standardize


def prepared(example: dict[str, Any]) -> dict[str, Any]:
    """Add a missing channel axis, and fill the zero padding by repeating the first cycle."""
    frames, targets = example["frames"], example["targets"]
    steps = torch.arange(len(frames)) % example["cycle_length"]
    frames = frames if frames.ndim == 4 else frames[..., None]
    return {**example, "frames": frames[steps], "targets": targets[steps]}


def sequences(
    files: list[str] | str,
    batch_size: int,
    *,
    training: bool,
    grey: bool = False,
    whiten: bool = False,
    min_after_dequeue: int = 100,
) -> tb.Dataset:
    # One draw of each random op serves a whole sequence.
    augment = [RandomFlip(), RandomBrightness(0.1), RandomContrast(0.8, 1.2)] if training else []
    ops = [*augment, *[Grayscale()] * grey, *[Standardize()] * whiten]
    data = tb.HDF5Dataset(files).map(prepared).transform({"frames": ops})
    if training:
        return data.shuffle(min_after_dequeue + 10 * batch_size).batch(batch_size)
    return data.shard(even=False).batch(batch_size)


def write_files(folder: str, frame_shape: tuple[int, ...], examples: int = 20) -> list[str]:
    rng, files = np.random.default_rng(0), [f"{folder}/{number}.h5" for number in range(3)]
    for number, file in enumerate(files):
        cycles = rng.integers(2, 7, examples)
        frames = rng.random((examples, 6, *frame_shape), np.float32)
        targets = rng.integers(1, 9, (examples, 6), np.uint8)
        padding = np.arange(6) >= cycles[:, None]
        frames[padding], targets[padding] = 0, 0
        with h5py.File(file, "w") as root:
            ids = np.arange(examples) + number * examples
            root.update(frames=frames, targets=targets, cycle_length=cycles, id=ids)
    return files


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        files = write_files(folder, (16, 16, 3))
        for name, part in (("training", files[:2]), ("validation", files[2:])):
            data = sequences(part, 16, training=name == "training", grey=True, whiten=True)
            for batch in tb.Loader(data):
                print(name, batch["frames"].shape, batch["targets"].shape)


if __name__ == "__main__":
    main()
