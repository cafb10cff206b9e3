"""CIFAR-10's binary files: one label byte, then the red, green and blue planes of 32x32 pixels.

This replaces a FixedLengthRecordReader. The loop simply ends where TF1 raised OutOfRangeError.
"""

import tempfile
from pathlib import Path

import numpy as np

import tfbridge as tb

FIELDS = {"label": tb.Raw("uint8", ()), "image": tb.Raw("uint8", (3, 32, 32))}


def cifar(files: list[str], batch_size: int) -> tb.Dataset:
    data = tb.FixedLengthDataset(files, FIELDS, with_key=True).batch(batch_size)
    return data.map(lambda batch: {**batch, "image": batch["image"].permute(0, 2, 3, 1)})


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "data_batch_1.bin")
        path.write_bytes(np.random.default_rng(0).bytes(5 * 3073))
        for batch in tb.Loader(cifar([str(path)], 2)):
            print(batch["key"], batch["label"], batch["image"].shape)


if __name__ == "__main__":
    main()
