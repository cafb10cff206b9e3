"""How many examples a second `tb.Loader` brings to a GPU, for several numbers of threads.

It needs no TensorFlow: the TFRecord workloads' files are written by tfbridge.
"""

import argparse
import os
import shutil
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import repeat
from pathlib import Path

import numpy as np
import torch

import tfbridge as tb
from benchmarks import machine, records, workloads
from benchmarks.spec import SHARDS, Job, Workload

NAMES = ("tabular", "tokens", "gzip", "raw128", "jpeg", "hdf5", "hdf5_gzip", "video")
WARM_UP_SECONDS = 0.25


def write(workload: Workload, root: Path) -> list[str]:
    folder = root / workload.name
    folder.mkdir()
    if workload.pattern == records.PATTERN:
        _write_records(*workload.write.args, folder, workload.records)
    else:
        workload.write(folder, workload.records)
    return sorted(map(str, folder.glob(workload.pattern)))


def _write_records(layout: records.Records, draw: records.Draw, folder: Path, count: int) -> None:
    """One shard and copies of it, which cost a reader just as much."""
    first, *others = (folder / f"{shard}.tfrecord" for shard in range(SHARDS))
    size = count // SHARDS
    columns = draw(np.random.default_rng(0), size)
    for name, field in layout.fields.items():
        if field.kind == "byte":
            columns[name] = [bytes(value) for value in columns[name]]
    with tb.TFRecordWriter(first, compression="gzip" if layout.gzip else None) as writer:
        for row in range(size):
            writer.write({name: column[row] for name, column in columns.items()})
    for path in others:
        shutil.copyfile(first, path)


def rate(data: tb.Dataset, device: str | None, workers: int, seconds: float) -> float:
    with tb.Loader(data, device=device, num_workers=workers) as loader:
        batches = iter(loader)
        next(batches)
        for duration in (WARM_UP_SECONDS, seconds):
            examples, start = 0, time.perf_counter()
            while time.perf_counter() - start < duration:
                examples += len(next(iter(next(batches).values())))
            if device:
                torch.cuda.synchronize()
        return examples / (time.perf_counter() - start)


def row(workload: Workload, files: list[str], options: argparse.Namespace) -> list[float]:
    data = workload.dataset(Job(files, workload.batch, workload.buffer, machine.cores()))
    data = data.shuffle(workload.buffer).repeat().batch(workload.batch)
    feeds = [(data.options(threads=count), "cuda", 0) for count in options.threads]
    feeds += [(data, "cuda", 0), (data, "cuda", options.workers), (data, None, 0)]
    rounds = [[rate(*feed, options.seconds) for feed in feeds] for _ in range(options.rounds)]
    return [statistics.median(rates) for rates in zip(*rounds, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.feeding", description=__doc__)
    parser.add_argument("workloads", nargs="*", default=NAMES, help=", ".join(NAMES))
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2, 4, 8])
    parser.add_argument("--workers", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=1)
    options = parser.parse_args()
    if set(options.workloads) - set(NAMES):
        parser.error(f"choose workloads from {', '.join(NAMES)}")
    if not torch.cuda.is_available():
        print("Skipped: the feeding benchmark needs a CUDA device.")
        return

    chosen = [workloads.discover()[name] for name in options.workloads]
    headings = [f"`threads={count}`" for count in options.threads]
    headings += ["Default", f"`num_workers={options.workers}`", "Default, no device"]
    with tempfile.TemporaryDirectory() as root:
        os.environ["TFBRIDGE_CACHE"] = os.path.join(root, "cache")
        with ProcessPoolExecutor() as pool:
            written = list(pool.map(write, chosen, repeat(Path(root))))
        print(torch.cuda.get_device_name(), *machine.describe(["torch"]).items(), sep="\n")
        print(f"| Workload | {' | '.join(headings)} |\n|---|{'--:|' * len(headings)}")
        for workload, files in zip(chosen, written, strict=True):
            rates = (f"{float(f'{rate:.3g}'):,.0f}" for rate in row(workload, files, options))
            print(f"| {workload.name} | {' | '.join(rates)} |", flush=True)


if __name__ == "__main__":
    main()
