"""robomimic's layout: windows of 2 states and 16 actions, from 300 groups of 100 to 300 steps."""

import functools
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.contenders import h5py_package, indexed
from benchmarks.spec import Batch, Columns, Contender, Job, Workload

OFFSETS = {"obs/state": np.array([-1, 0]), "actions": np.arange(16)}
WIDTHS = {"obs/state": 32, "actions": 7}
GROUPS = 300


def write(folder: Path, count: int) -> None:
    """`count` is about the number of steps."""
    import h5py

    rng, groups = np.random.default_rng(0), min(GROUPS, count // 20)
    with h5py.File(folder / "demos.hdf5", "w") as root:
        for number, share in enumerate(rng.uniform(0.5, 1.5, groups)):
            for name, width in WIDTHS.items():
                shape = round(share * count / groups), width
                root[f"data/demo_{number}/{name}"] = rng.random(shape, np.float32)


def _window(arrays: dict[str, Any], length: int, step: int) -> dict[str, Any]:
    """One slice of each dataset, which is several times faster in h5py than a list of rows."""
    window = {}
    for name, offsets in OFFSETS.items():
        steps = np.minimum(np.maximum(step + offsets, 0), length - 1)
        window[name] = arrays[name][steps[0] : steps[-1] + 1][steps - steps[0]]
        window[f"{name}_is_pad"] = steps != step + offsets
    return window


def _steps(path: str) -> list[tuple[str, int, int]]:
    import h5py

    with h5py.File(path) as root:
        lengths = {group.name: len(group["actions"]) for group in root["data"].values()}
    return [(name, length, step) for name, length in lengths.items() for step in range(length)]


def _loading(path: str) -> tuple[Any, int]:
    import h5py

    steps, root = _steps(path), functools.cache(lambda: h5py.File(path))

    # Opened after the fork, and kept.
    @functools.cache
    def datasets(group: str) -> dict[str, Any]:
        return {name: root()[group][name] for name in OFFSETS}

    def load(index: int) -> dict[str, Any]:
        group, length, step = steps[index]
        return _window(datasets(group), length, step)

    return load, len(steps)


def expected(files: list[str]) -> Columns:
    load, count = _loading(files[0])
    windows = [*map(load, range(count))]
    columns = {name: np.stack([one[name] for one in windows]) for name in windows[0]}
    return _as_numbers([columns], columns)


def _as_numbers(batches: list[Columns], expected: Columns) -> Columns:
    """The check subtracts, which booleans cannot."""
    return {name: np.concatenate([one[name] for one in batches]).astype("f4") for name in expected}


def _h5py(job: Job) -> Iterable[Batch]:
    return indexed.batches(*_loading(job.files[0]), job)


def dataset(job: Job) -> Any:
    import tfbridge as tb

    demos = tb.HDF5Dataset(job.files, [*OFFSETS], episodes="data/demo_*")
    return demos.windows(OFFSETS).shuffle(seed=job.seed).repeat().batch(job.batch)


WORKLOAD = Workload(
    name="demos",
    records=60_000,
    batch=256,
    buffer=60_000,
    required=8,
    write=write,
    pattern="*.hdf5",
    expected=expected,
    dataset=dataset,
    peers=(Contender(h5py_package.NAME, _h5py, h5py_package.IMPORTS, h5py_package.IMPORTS),),
    is_recipe=True,
    as_examples=_as_numbers,
)
