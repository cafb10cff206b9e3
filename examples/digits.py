"""Write scikit-learn's handwritten digits as TFRecord, HDF5 and video, and train from each."""

import tempfile
import time
from pathlib import Path

import av
import h5py
import numpy as np
import torch
from rich.progress import Progress
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn

import tfbridge as tb

FEATURES = {"image": tb.Raw(torch.uint8, (8, 8)), "label": tb.Int()}
BRIGHTEST_PIXEL = 240
BATCH_SIZE = 64
EPOCHS = 10


def as_tfrecord(folder: Path, images: np.ndarray, labels: np.ndarray) -> tb.Dataset:
    with tb.TFRecordWriter(folder / "digits@4.tfrecord", features=FEATURES) as writer:
        for image, label in zip(images, labels, strict=True):
            writer.write({"image": image, "label": label})
    return tb.TFRecordDataset(writer.files, FEATURES)


def as_hdf5(folder: Path, images: np.ndarray, labels: np.ndarray) -> tb.Dataset:
    with h5py.File(folder / "digits.h5", "w") as root:
        root.update(image=images, label=labels)
    return tb.HDF5Dataset(folder)


def as_video(folder: Path, images: np.ndarray, labels: np.ndarray) -> tb.Dataset:
    """One lossless video for each digit, with an example in each frame."""
    for digit in range(10):
        with av.open(str(folder / f"{digit}.mkv"), "w") as container:
            stream = container.add_stream("ffv1", rate=25, width=8, height=8, pix_fmt="gray")
            for image in images[labels == digit]:
                container.mux(stream.encode(av.VideoFrame.from_ndarray(image, "gray")))
            container.mux(stream.encode())
    frames = tb.VideoDataset(folder, frames=1, clips="all", labels=range(10))
    return frames.map(lambda clip: {"image": clip["video"][0, :, :, 0], "label": clip["label"]})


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
    pixels = (digits.images * 15).astype(np.uint8)
    train_images, test_images, train_labels, test_labels = train_test_split(
        pixels, digits.target, test_size=0.2, random_state=0
    )
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.set_num_threads(1)  # A network this small is slower on several.

    for name, store in (("TFRecord", as_tfrecord), ("HDF5", as_hdf5), ("Video", as_video)):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Flatten(), nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
        model.to(device)
        with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second:
            print(f"{name}: training on {len(train_labels):,} digits")
            train_data = store(Path(first), train_images, train_labels).shuffle(seed=0)
            test_data = store(Path(second), test_images, test_labels)
            speed = train(model, train_data.batch(BATCH_SIZE), device)
            score = accuracy(model, test_data.batch(BATCH_SIZE), device)
        print(f"Held-out accuracy: {score:.1%} of {len(test_labels)} digits")
        print(f"Throughput: {speed:,.0f} examples/s, loading and training on {device}\n")


if __name__ == "__main__":
    main()
