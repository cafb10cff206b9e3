"""A tf.data pipeline for image-to-image training, ported with its order unchanged.

The original shuffled `list_files`, interleaved 8 files, ran `shuffle_and_repeat(10000)`, and made
one dataset for each of the 8 turns and flips, applied alike to input and target.
"""

import tempfile

import numpy as np
import torch

import tfbridge as tb

SHAPE = (16, 16, 3)
FEATURES = {"input": tb.Raw("float32", SHAPE), "target": tb.Raw("float32", SHAPE)}


def training(pattern: str, batch_size: int, turns: int, flip: bool, seed: int = 0) -> tb.Dataset:
    ops = [tb.vision.Rot90(turns), *([tb.vision.Flip()] if flip else [])]
    data = tb.TFRecordDataset(pattern, FEATURES, cycle_length=8).shuffle(10_000, seed=seed).repeat()
    return data.transform({("input", "target"): ops}).batch(batch_size).options(read_ahead=50)


def validation_batch(files: list[str], size: int) -> dict[str, torch.Tensor]:
    """One large batch, the same every time, for early stopping."""
    return next(iter(tb.TFRecordDataset(files, FEATURES).shard(world_size=1).batch(size)))


def main() -> None:
    rng = np.random.default_rng(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    with tempfile.TemporaryDirectory() as folder:
        with tb.TFRecordWriter(f"{folder}/pairs@10", features=FEATURES) as writer:
            for _ in range(100):
                clean = rng.random(SHAPE, np.float32)
                writer.write({"input": clean + rng.normal(0, 0.1, SHAPE), "target": clean})
        print("validation", validation_batch(list(writer.files[:2]), 20)["input"].shape)
        for turns in range(4):
            for flip in (False, True):
                data = training(f"{folder}/pairs-*", 8, turns, flip).take(1)
                for batch in tb.Loader(data, device=device):
                    error = (batch["input"] - batch["target"]).std()
                    print(f"{turns} turns, flip={flip}: noise {error:.2f}")


if __name__ == "__main__":
    main()
