"""Write scikit-learn's handwritten digits as TFRecord shards, then train a network from them."""

import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from rich.progress import Progress
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn

import tfbridge as tb

FEATURES = {"image": tb.Raw(torch.uint8, (8, 8)), "label": tb.Int()}
BRIGHTEST_PIXEL = 16
BATCH_SIZE = 64
EPOCHS = 30


def write_shards(path: Path, images: np.ndarray, labels: np.ndarray) -> tuple[str, ...]:
    with tb.TFRecordWriter(path, features=FEATURES) as writer:
        for image, label in zip(images, labels, strict=True):
            writer.write({"image": image, "label": label})
    return writer.files


def train(model: nn.Module, data: tb.Dataset, device: str) -> float:
    """Train the model, and return the examples seen per second."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    loader = tb.Loader(data, device=device)
    examples, start = 0, time.perf_counter()
    with Progress() as progress:
        task = progress.add_task("Training", total=EPOCHS * len(data))
        for epoch in range(1, EPOCHS + 1):
            for batch in loader:  # Each pass is shuffled anew.
                scores = model(batch["image"] / BRIGHTEST_PIXEL)
                loss = nn.functional.cross_entropy(scores, batch["label"])
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                examples += len(scores)
                progress.advance(task)
            progress.update(task, description=f"Epoch {epoch}/{EPOCHS}, loss {loss.item():.3f}")
    return examples / (time.perf_counter() - start)


@torch.no_grad()
def accuracy(model: nn.Module, data: tb.Dataset, device: str) -> float:
    correct = [
        model(batch["image"] / BRIGHTEST_PIXEL).argmax(dim=1) == batch["label"]
        for batch in tb.Loader(data, device=device)
    ]
    return torch.cat(correct).float().mean().item()


def main() -> None:
    digits = load_digits()
    train_images, test_images, train_labels, test_labels = train_test_split(
        digits.images.astype(np.uint8), digits.target, test_size=0.2, random_state=0
    )
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    torch.set_num_threads(1)  # A network this small is slower on several.
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
    model.to(device)

    with tempfile.TemporaryDirectory() as folder:
        train_files = write_shards(Path(folder, "train@4.tfrecord"), train_images, train_labels)
        test_files = write_shards(Path(folder, "test.tfrecord"), test_images, test_labels)
        print(f"Wrote {len(train_labels):,} training digits to {len(train_files)} shards.")

        train_data = tb.TFRecordDataset(train_files, FEATURES).shuffle(seed=0).batch(BATCH_SIZE)
        test_data = tb.TFRecordDataset(test_files, FEATURES).batch(BATCH_SIZE)
        speed = train(model, train_data, device)
        score = accuracy(model, test_data, device)

    print(f"Held-out accuracy: {score:.1%} of {len(test_labels)} digits")
    print(f"Throughput: {speed:,.0f} examples/s, loading and training on {device}")


if __name__ == "__main__":
    main()
