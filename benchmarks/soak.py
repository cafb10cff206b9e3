"""Reads every source and stage, and fails unless memory, threads and descriptors stay flat.

python -m benchmarks.soak [--minutes 15]
"""

import argparse
import ctypes
import gc
import gzip
import json
import os
import re
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import av
import h5py
import numpy as np
import PIL.Image
import psutil
import soundfile

import tfbridge as tb

RECORDS = 48
SIDE = 96  # so that a batch is large enough for reused blocks and shared memory
BATCH = 8
LEAST_ROUNDS = 8
PIXELS = tb.Raw("uint8", (SIDE, SIDE, 3))
FEATURES = {"id": tb.Int(), "pixels": PIXELS}
PARTS = np.split(np.arange(RECORDS), 3)

_LIBC = ctypes.CDLL(None)
_M_ARENA_MAX = -8


class Sample(NamedTuple):
    megabytes: float
    threads: int
    descriptors: int
    processes: int
    worker_megabytes: float
    worker_descriptors: int


# The allocators move a little. Open passes hold a few descriptors more or less as they read ahead.
ALLOWED_GROWTH = Sample(8, 0, 4, 0, 8, 4)


def picture(number: int) -> np.ndarray:
    return np.full((SIDE, SIDE, 3), 5 * number, np.uint8)


def example(number: int) -> dict[str, Any]:
    return {"id": number, "pixels": picture(number)}


def own_fields(one: dict[str, Any]) -> dict[str, Any]:
    return {name: one[name] for name in FEATURES}


def write_records(path: Path, ids: Iterable[int], compression: str | None = None) -> None:
    with tb.TFRecordWriter(path, compression=compression, features=FEATURES) as writer:
        for number in ids:
            writer.write(example(number))


def tfrecord(folder: Path, compression: str | None = None) -> tb.Dataset:
    for part, ids in enumerate(PARTS):
        write_records(folder / f"{part}.tfrecord", ids, compression)
    return tb.TFRecordDataset(folder, FEATURES)


def fixed_length(folder: Path, pack: Callable[[bytes], bytes] = bytes) -> tb.Dataset:
    for part, ids in enumerate(PARTS):
        content = b"".join(number.tobytes() + picture(number).tobytes() for number in ids)
        (folder / f"{part}.bin").write_bytes(pack(content))
    return tb.FixedLengthDataset(folder, {"id": tb.Raw("int64", ()), "pixels": PIXELS})


def images(folder: Path) -> tb.Dataset:
    for number in range(RECORDS):
        PIL.Image.fromarray(picture(number)).save(
            folder / f"{number:02}.{('png', 'jpg')[number % 2]}"
        )
    data = tb.ImageDataset(folder).transform({"image": [tb.vision.RandomFlip()]})
    return data.map(lambda one: {"id": one["index"], "pixels": one["image"]})


def hdf5(folder: Path, compression: str | None = None) -> tb.Dataset:
    for part, ids in enumerate(PARTS):
        with h5py.File(folder / f"{part}.h5", "w") as root:
            root["id"] = ids
            chunks = compression and (4, SIDE, SIDE, 3)
            pixels = [*map(picture, ids)]
            root.create_dataset("pixels", data=pixels, chunks=chunks, compression=compression)
    return tb.HDF5Dataset(folder)


def video(folder: Path) -> tb.Dataset:
    for part, ids in enumerate(PARTS):
        with av.open(str(folder / f"{part}.{('mp4', 'mkv', 'avi')[part]}"), "w") as container:
            stream = container.add_stream("libx264", rate=25, options={"g": "6", "qp": "1"})
            stream.height = stream.width = SIDE
            for number in ids:
                container.mux(stream.encode(av.VideoFrame.from_ndarray(picture(number), "rgb24")))
            container.mux(stream.encode())
    return tb.VideoDataset(folder, frames=1, clips="all").map(
        lambda one: {
            "id": one["index"] * len(PARTS[0]) + one["frame_indices"][0],
            "pixels": one["video"][0],
        }
    )


def tfds(folder: Path) -> tb.Dataset:
    for part, ids in enumerate(PARTS):
        write_records(folder / f"soak-train.tfrecord-{part:05}-of-{len(PARTS):05}", ids)
    pixels = {"dtype": "uint8", "shape": {"dimensions": PIXELS.shape}, "encoding": "bytes"}
    fields = {"id": {"tensor": {"dtype": "int64", "shape": {}}}, "pixels": {"tensor": pixels}}
    split = {"name": "train", "shardLengths": [*map(len, PARTS)]}
    (folder / "features.json").write_text(json.dumps({"featuresDict": {"features": fields}}))
    (folder / "dataset_info.json").write_text(json.dumps({"name": "soak", "splits": [split]}))
    return tb.TFDSDataset(folder)


def generated(shard: Any) -> Iterator[dict[str, Any]]:
    for number in range(shard.index, RECORDS, shard.count):
        yield example(number)


def mixed(folder: Path) -> tb.Dataset:
    paths = [folder / f"{part}.tfrecord" for part in range(len(PARTS))]
    for path, ids, compression in zip(paths, PARTS, (None, "gzip", "zlib"), strict=True):
        write_records(path, ids, compression)
    return tb.mix([tb.TFRecordDataset(path, FEATURES) for path in paths])


SOURCES: dict[str, Callable[[Path], tb.Dataset]] = {
    "tfrecord": tfrecord,
    "tfrecord gzip": lambda folder: tfrecord(folder, "gzip"),
    "fixed length": fixed_length,
    "fixed length gzip": lambda folder: fixed_length(folder, gzip.compress),
    "images": images,
    "hdf5": hdf5,
    "hdf5 gzip": lambda folder: hdf5(folder, "gzip"),
    "hdf5 lzf": lambda folder: hdf5(folder, "lzf"),
    "video": video,
    "tfds": tfds,
    "generator": lambda folder: tb.from_generator(generated),
    "mix": mixed,
}


def rejoined(data: tb.Dataset) -> tb.Dataset:
    first, second = data.split([0.5, 0.5])
    return first + second.select(np.arange(second.count())[::-1])


def zipped(folder: Path) -> tb.Dataset:
    files = tfrecord(folder).files
    return tb.zip([tb.TFRecordDataset(files, {name: FEATURES[name]}) for name in FEATURES])


def windows(folder: Path) -> tb.Dataset:
    episodes = tb.HDF5Dataset(hdf5(folder, "gzip").files, ["id", "pixels"], episodes="/")
    return episodes.windows({"id": 0, "pixels": 0}).map(own_fields)


def packed(folder: Path) -> tb.Dataset:
    with tb.TFRecordWriter(folder / "documents") as writer:
        for number in range(3 * RECORDS):
            writer.write({"tokens": [number // 3] * (1 + number % 3)})
    rows = tb.TFRecordDataset(folder, {"tokens": tb.Int((None,))}).cache().pack(6, "tokens")
    return rows.map(lambda row: example(int(row["tokens"][5])))


def sounds(folder: Path) -> tb.Dataset:
    for number in range(RECORDS):
        samples = np.full(2000 + 9 * number, number / 64)
        soundfile.write(folder / f"{number:02}.{('wav', 'flac')[number % 2]}", samples, 8000)
    data = tb.AudioDataset(folder, rate=16000)
    return data.map(lambda one: example(round(64 * float(one["audio"].median()))))


def words(folder: Path) -> tb.Dataset:
    names = [f"word {number}" for number in range(RECORDS)]
    with tb.TFRecordWriter(folder / "words", features={"pixels": PIXELS}) as writer:
        writer.write_batch({"id": names, "pixels": np.stack([*map(picture, range(RECORDS))])})
    return tb.TFRecordDataset(folder, {"id": tb.Lookup(names, oov=0), "pixels": PIXELS})


def augmented(folder: Path) -> tb.Dataset:
    ops = [tb.vision.RandomResizedCrop(SIDE, method="pillow_bicubic"), tb.vision.GaussianBlur(3)]
    return tfrecord(folder).transform({"pixels": ops})


# Each gives every record once, as a source does. Passes end in `batch` and `bucket` by turns.
RECIPES: dict[str, Callable[[Path], tb.Dataset]] = {
    "split, select and concatenate": lambda folder: rejoined(tfrecord(folder)),
    "sample": lambda folder: tfrecord(folder).sample(np.ones(RECORDS), replacement=False),
    "filter": lambda folder: tfrecord(folder).filter(lambda some: some["id"] >= 0, batched=True),
    "lanes": lambda folder: tfrecord(folder, "gzip").shard(lanes=2),
    "zip": zipped,
    "windows": windows,
    "pack and cache": packed,
    "sounds": sounds,
    "words": words,
    "augmented": augmented,
}


def checked_ids(name: str, batches: Iterable[Any]) -> list[int]:
    ids = []
    for batch in batches:
        pixels = batch["pixels"].numpy().reshape(len(batch["id"]), -1)
        ends = np.stack([pixels.min(axis=1), pixels.max(axis=1)])
        if np.abs(ends - 5 * batch["id"].numpy()).max() > 2:  # JPEG and video are lossy
            raise SystemExit(f"{name}: wrong pixels for some of records {batch['id'].tolist()}")
        ids += batch["id"].tolist()
    return ids


def exercise(name: str, data: tb.Dataset, turn: int, workers: int) -> int:
    """Abandon a pass and resume it in a new loader. Returns the number of records read."""
    chain = data.shuffle(2 * BATCH if turn % 2 else None, seed=turn)
    if name == "lanes":
        chain, workers = chain.batch(BATCH), min(workers, 1)
    else:
        chain = chain.batch(BATCH) if turn % 5 else chain.bucket("pixels", batch_size=BATCH, pad=0)
    chain = chain.options(threads=turn % 3 + 1)
    first, second = (tb.Loader(chain, num_workers=workers) for _ in range(2))
    batches = iter(first)
    ids = checked_ids(name, islice(batches, turn % 4 + 1))
    second.load_state_dict(first.state_dict())
    del batches  # only now, since a pass that is dropped after one batch is a peek
    ids += checked_ids(name, second)
    if sorted(ids) != list(range(RECORDS)):
        raise SystemExit(f"{name}: a resumed pass gave records {sorted(ids)}")
    return len(ids)


def trimmed(batch: Any = None) -> Any:
    """Have glibc give back freed memory, so that what stays resident is what is still held.

    It can only do so fully in its first arena. Each of the others keeps the most that it ever
    needed, and takes many minutes to reach that.
    """
    if hasattr(_LIBC, "malloc_trim"):
        _LIBC.malloc_trim(0)
    return batch


def megabytes(process: psutil.Process) -> float:
    """Resident memory, less pages of libraries, which the kernel may take back at any time."""
    status = Path(f"/proc/{process.pid}/status").read_text()
    return sum(map(int, re.findall(r"Rss(?:Anon|Shmem):\s*(\d+)", status))) * 1024 / 1e6


def sample() -> Sample:
    process = psutil.Process()
    workers = process.children()
    return Sample(
        megabytes(process),
        process.num_threads(),
        process.num_fds(),
        len(workers),
        sum(map(megabytes, workers)),
        sum(worker.num_fds() for worker in workers),
    )


def soak(folder: Path, seconds: float, trim: bool = True) -> list[Sample]:
    """One sample for each round, in which every source is read."""
    datasets = {}
    for name, make in (SOURCES | RECIPES).items():
        (folder / name).mkdir()
        datasets[name] = make(folder / name)
    # Some leaks end with their pass, so two passes over everything stay open throughout.
    everything = tb.mix(
        [data.shuffle(BATCH).repeat() for name, data in datasets.items() if name != "lanes"]
    )
    everything = everything.batch(BATCH)
    if trim:
        everything = everything.map(trimmed)  # which reaches the worker too
    samples: list[Sample] = []
    records, start, printed = 0, time.monotonic(), -1
    with ExitStack() as stack:
        endless = [iter(stack.enter_context(tb.Loader(everything, num_workers=n))) for n in (1, 0)]
        while (elapsed := time.monotonic() - start) < seconds or len(samples) < LEAST_ROUNDS:
            turn = len(samples)
            for batches in endless:
                records += len(checked_ids("endless mix", islice(batches, 2 * len(datasets))))
            for place, (name, data) in enumerate(datasets.items()):
                # Workers are slow to start, so the sources take turns to have them.
                records += exercise(name, data, turn, 2 * (place == turn % (len(datasets) + 1)))
            if trim:
                gc.collect()  # or a late collection of early garbage could hide a leak
                trimmed()
            samples.append(sample())
            if elapsed // 60 > printed:
                printed = int(elapsed // 60)
                figures = (f"{name} {value:.0f}" for name, value in samples[-1]._asdict().items())
                print(f"minute {printed}: {', '.join(figures)}", flush=True)
    passes = 2 * len(samples) * len(datasets)
    print(f"{elapsed / 60:.1f} minutes, {passes:,} passes, {records:,} records checked")
    return samples


def judge(samples: list[Sample]) -> None:
    """Compare the last quarter with the lower of the middle two, so that one fall hides no rise.

    The first quarter fills caches and pools.
    """
    quarter, grown = len(samples) // 4, []
    for name, values, allowed in zip(
        Sample._fields, zip(*samples, strict=True), ALLOWED_GROWTH, strict=True
    ):
        # A count is only ever too high, while something that has been told to end is ending.
        level = statistics.median if "megabytes" in name else min
        early = min(level(values[start : start + quarter]) for start in (quarter, 2 * quarter))
        late = level(values[-quarter:])
        print(f"{name:>20} {early:7.1f} -> {late:7.1f}  (may grow by {allowed})")
        if late - early > allowed:
            grown.append(name)
    if grown:
        raise SystemExit(f"not flat: {', '.join(grown)}")
    print("flat")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--minutes", type=float, default=15)
    parser.add_argument(
        "--default-malloc", action="store_true", help="also count freed memory that glibc keeps"
    )
    arguments = parser.parse_args()
    seconds, trim = 60 * arguments.minutes, not arguments.default_malloc
    if trim and hasattr(_LIBC, "mallopt"):
        _LIBC.mallopt(_M_ARENA_MAX, 1)  # see `trimmed`
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TFBRIDGE_CACHE"] = os.path.join(folder, "cache")
        judge(soak(Path(folder), seconds, trim))


if __name__ == "__main__":
    main()
