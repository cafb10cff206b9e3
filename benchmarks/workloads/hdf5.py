"""Clips of 20 frames of 64x64x3 with a label for each frame, in contiguous HDF5 datasets."""

from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.contenders import h5py_package
from benchmarks.spec import SHARDS, Columns, Job, Workload
from benchmarks.workloads._pictures import pan, texture

FRAMES, HEIGHT, WIDTH = 20, 64, 64


def draw(rng: np.random.Generator, count: int) -> Columns:
    # Few colours, as in rendered scenes. Noise would not compress, and gzip would only store it.
    scene = texture(rng, 512, 512, finest=8) & 0xE0
    corners = rng.integers(512 - 128, size=(count, 2))
    clips = [pan(rng, scene[y : y + 128, x : x + 128], FRAMES, HEIGHT, WIDTH) for y, x in corners]
    labels = rng.integers(256, size=(count, FRAMES), dtype=np.uint8)
    return {"frames": np.stack(clips), "labels": labels}


def write(folder: Path, count: int, *, gzip_rows: int | None = None) -> None:
    import h5py

    for shard in range(SHARDS):
        columns = draw(np.random.default_rng(shard), len(range(shard, count, SHARDS)))
        with h5py.File(folder / f"{shard:05}-of-{SHARDS:05}.h5", "w") as file:
            for name, column in columns.items():
                chunks = (gzip_rows, *column.shape[1:])
                layout = {"chunks": chunks, "compression": "gzip"} if gzip_rows else {}
                file.create_dataset(name, data=column, **layout)


def expected(files: list[str]) -> Columns:
    parts = [h5py_package.read_file(file) for file in files]
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def dataset(job: Job) -> Any:
    import tfbridge as tb

    return tb.HDF5Dataset(job.files)


WORKLOAD = Workload(
    name="hdf5",
    records=1024,
    batch=32,
    buffer=320,
    required=5,
    write=write,
    pattern="*.h5",
    expected=expected,
    dataset=dataset,
    peers=h5py_package.contenders(),
    unbatched_peer=h5py_package.NAME,
    cold_peer=h5py_package.NAME,
)
