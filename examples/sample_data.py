"""Writes the files that the manual's code reads: `python examples/sample_data.py FOLDER`.

The digits and the two photographs come with scikit-learn, whose descriptions credit them. All the
rest is random.
"""

import io
import sys
from pathlib import Path

import av
import h5py
import numpy as np
import PIL.Image
import rlds_windows
import soundfile
from sklearn.datasets import load_digits, load_sample_images

import tfbridge as tb

rng = np.random.default_rng(0)


def encoded(picture: PIL.Image.Image, format: str) -> bytes:
    picture.save(stream := io.BytesIO(), format)
    return stream.getvalue()


def new_file(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def write_digits(folder: Path) -> None:
    with tb.TFRecordWriter(folder / "digits@4.tfrecord") as writer:
        for pixels, label in zip(*load_digits(return_X_y=True), strict=True):
            picture = PIL.Image.fromarray((15 * pixels).astype(np.uint8).reshape(8, 8))
            image = encoded(picture.resize((32, 32)), "PNG")
            writer.write(
                {"image/encoded": image, "image/format": "png", "image/class/label": label}
            )


def write_pictures(folder: Path) -> None:
    """Parts of two photographs: as files, as records, and as videos that pan across them."""
    examples, lines = [], []
    scenes = dict(zip(("temple", "flower"), load_sample_images().images, strict=True))
    for label, (name, scene) in enumerate(sorted(scenes.items())):
        for number, (top, left) in enumerate(rng.integers((180, 320), size=(32, 2))):
            image = encoded(PIL.Image.fromarray(scene[top : top + 240, left : left + 320]), "JPEG")
            new_file(folder / f"photos/{name}/{number}.jpg").write_bytes(image)
            examples.append({"image": image, "label": label, "tokens": [1] * (number % 3 + 1)})
            lines.append(f"{name}/{number}.jpg {label}\n")
        for number, split in enumerate(["train"] * 4 + ["test"]):
            frames = [scene[50 * number :, 8 * step :][:144, :192] for step in range(32)]
            write_video(new_file(folder / f"videos/{split}/{name}/{number}.mp4"), frames)
    (folder / "train.txt").write_text("".join(lines))
    for name in ("train@2.tfrecord", "zipped@4.tfrecord.gz"):
        with tb.TFRecordWriter(folder / name) as writer:
            for example in examples:
                writer.write(example)
    (folder / "data_batch_1.bin").write_bytes(rng.bytes(8 * 3073))


def write_video(path: Path, frames: list[np.ndarray]) -> None:
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", rate=16, height=144, width=192)
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame.copy(), "rgb24")))
        container.mux(stream.encode())


def write_sounds(folder: Path) -> None:
    for word, pitch in (("no", 200), ("yes", 300)):
        for number, samples in enumerate(rng.integers(8000, 40000, size=12)):
            tone = np.sin(2 * np.pi * pitch * np.arange(samples) / 22050) / 2
            soundfile.write(new_file(folder / f"sounds/{word}/{number}.flac"), tone, 22050)
    with tb.TFRecordWriter(folder / "speech.tfrecord") as writer:
        for path in sorted(folder.glob("sounds/*/*.flac")):
            writer.write({"audio": path.read_bytes(), "word": path.parent.name})


def write_text_and_clicks(folder: Path) -> None:
    with tb.TFRecordWriter(folder / "documents@2.tfrecord") as writer:
        for length in rng.integers(5, 120, size=200):
            writer.write({"tokens": rng.integers(1, 1000, size=length)})
    texts = (f'{{"text": "{n} squared is {n * n}."}}\n' for n in range(50))
    (folder / "texts.jsonl").write_text("".join(texts))
    with tb.TFRecordWriter(folder / "clicks.tfrecord") as writer:
        for number in range(2000):
            click = {
                "site": f"site-{rng.integers(50)}",
                "device": ("phone", "tablet", "desktop")[number % 3],
                "words": ["red", "shoes", "sale"][: 1 + number % 3],
                "price": rng.random(),
                "clicked": int(rng.random() < 0.1),
            }
            writer.write(click)


def write_episodes(folder: Path) -> None:
    with h5py.File(folder / "lift.hdf5", "w") as root:
        for number, steps in enumerate(rng.integers(40, 80, size=10)):
            root[f"data/demo_{number}/obs/state"] = rng.random((steps, 9), np.float32)
            root[f"data/demo_{number}/actions"] = rng.random((steps, 7), np.float32)
    with h5py.File(folder / "episodes-1.h5", "w") as root:
        root["camera/front"] = rng.integers(256, size=(12, 48, 64, 3), dtype=np.uint8)
        root["action"] = rng.random((12, 2), np.float32)
    (folder / "robot/1.0.0").mkdir(parents=True, exist_ok=True)
    rlds_windows.write_folder(str(folder / "robot/1.0.0"), size=32)


def write_arrays(folder: Path) -> None:
    for number, shape in enumerate([(24, 32, 32), (32, 32, 24)]):
        with h5py.File(folder / f"scan-{number}.h5", "w") as root:
            image = rng.random(shape, np.float32)
            root.update(image=image, mask=(image > 0.9).astype(np.uint8))
    with h5py.File(folder / "cells.h5ad", "w") as root:
        root["X"] = rng.poisson(1, (6, 20)).astype(np.float32)
        root["obs/cell_type/codes"], root["obs/cell_type/categories"] = [1, 0] * 3, ["B", "T"]
        root["obs/cell_type"].attrs["encoding-type"] = "categorical"
    np.save(folder / "points.npy", rng.random((100, 3), np.float32))


def main(folder: Path) -> None:
    write_digits(folder)
    write_pictures(folder)
    write_sounds(folder)
    write_text_and_clicks(folder)
    write_episodes(folder)
    write_arrays(folder)
    print(f"Wrote the samples in {folder}")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit("name a folder to write the samples in")
    main(Path(sys.argv[1]))
