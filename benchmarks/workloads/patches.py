"""Patches of 64³ from contiguous float32 volumes of 256³."""

import functools
import itertools
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.contenders import h5py_package, indexed
from benchmarks.spec import SHARDS, Batch, Columns, Contender, Job, Workload

SIDE, PATCH = 256, 64
CHECK_RECORDS = 8


def write(folder: Path, count: int, **storage: Any) -> None:
    """Smooth, and with few bits, as scans are. Noise would not compress."""
    import h5py

    shape = (2 * PATCH,) * 3 if count == CHECK_RECORDS else (SIDE,) * 3
    for number in range(1 if count == CHECK_RECORDS else SHARDS):
        rng = np.random.default_rng(number)
        waves = sum(
            np.sin(axis * rng.uniform(0.02, 0.2)) for axis in np.indices(shape, sparse=True)
        )
        values = (300 * waves + rng.normal(0, 8, shape)).round().astype(np.float32)
        with h5py.File(folder / f"{number}.h5", "w") as root:
            root.create_dataset("volume", data=values, **storage)


def _loading(files: list[str], **options: Any) -> tuple[Any, int]:
    import h5py

    boxes = []
    for path in files:
        with h5py.File(path) as root:
            origins = itertools.product(*(range(0, n, PATCH) for n in root["volume"].shape))
            boxes += [(path, origin) for origin in origins]

    # Opened after the fork, and kept.
    volume = functools.cache(lambda path: h5py.File(path, **options)["volume"])

    def load(index: int) -> dict[str, Any]:
        path, origin = boxes[index]
        box = tuple(slice(start, start + PATCH) for start in origin)
        return {"volume": volume(path)[box], "origin": np.array(origin)}

    return load, len(boxes)


def expected(files: list[str]) -> Columns:
    load, count = _loading(files)
    patches = [*map(load, range(count))]
    return {name: np.stack([one[name] for one in patches]) for name in patches[0]}


def _h5py(options: dict[str, Any], job: Job) -> Iterable[Batch]:
    return indexed.batches(*_loading(job.files, **options), job)


def peer(variant: str = "", **options: Any) -> Contender:
    imports = h5py_package.IMPORTS
    return Contender(
        h5py_package.NAME, functools.partial(_h5py, options), imports, imports, variant
    )


def dataset(job: Job) -> Any:
    import tfbridge as tb

    patches = tb.HDF5Dataset(job.files, "volume", patch=(PATCH,) * 3)
    return patches.shuffle(seed=job.seed).repeat().batch(job.batch)


WORKLOAD = Workload(
    name="patches",
    records=SHARDS * (SIDE // PATCH) ** 3,
    batch=8,
    buffer=512,
    required=2,
    write=write,
    pattern="*.h5",
    expected=expected,
    dataset=dataset,
    peers=(peer(),),
    check_records=CHECK_RECORDS,
    is_recipe=True,
)
