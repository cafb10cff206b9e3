"""`tfbridge parity` and `tfbridge bench`: run the user's own files."""

from __future__ import annotations

import os
import time
from contextlib import closing
from itertools import islice
from typing import Any

import tfbridge as tb
from tfbridge.cli import formats
from tfbridge.cli.inspecting import inspect
from tfbridge.cli.output import progress
from tfbridge.errors import redacted
from tfbridge.features import cell_of
from tfbridge.runtime.placement import usable_cores
from tfbridge.sources.example.survey import INFERENCE_RECORDS
from tfbridge.sources.tensorflow import cpu_tensorflow

_PARITY_BATCH = 50
_BENCH_SIZE = (224, 224)
_CLOSE_ENOUGH = 0.9  # a simpler setting within this of the best is as good


def parity(patterns: list[str], records: int) -> dict[str, Any]:
    inspection = inspect(patterns, INFERENCE_RECORDS, tfds=False)
    if inspection.found.format != formats.TFRECORD or "features" not in inspection.options:
        raise tb.Error("TensorFlow's queue reference reads TFRecord files of Examples only")
    if any(redacted(name) != name for name in inspection.found.files):
        raise tb.Error("TensorFlow would print this URL's secrets; copy the files to a local disk")
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    cpu_tensorflow().get_logger().setLevel("ERROR")  # every queue function is deprecated
    data, size = inspection.dataset, min(records, _PARITY_BATCH)
    steps = -(-records // size)
    batches: Any = tb.parity.queue_reference(data.files, data.features, batch_size=size)
    with closing(batches):
        # Ours are single examples, since images of several sizes cannot share a batch.
        report = tb.parity.compare(
            data.take(steps * size), progress(islice(batches, steps), "Comparing", steps)
        )
    return {
        "agree": report.ok,
        "our_records": report.records[0],
        "reference_records": report.records[1],
        "fields": len(data.features),
        "problems": report.problems,
    }


def bench(patterns: list[str], batch_size: int, seconds: float) -> dict[str, Any]:
    inspection = inspect(patterns, INFERENCE_RECORDS)
    if inspection.found.format == formats.VIDEO:
        inspection.options["size"] = _BENCH_SIZE
    data = inspection.dataset
    cells = {name: cell_of(one) for name, one in data.features.items()}
    images = [
        name for name, one in cells.items() if isinstance(one, tb.Image) and one.dtype != "uint16"
    ]
    if images:
        data = data.transform({name: [tb.vision.Resize(_BENCH_SIZE)] for name in images})
    data = data.shuffle().repeat().batch(batch_size)
    cores = usable_cores()
    counts = sorted({min(4**power, cores) for power in range(4)} | {min(2, cores)})
    settings = [(threads, 0) for threads in counts] + [(max(cores // n, 1), n) for n in counts[1:]]
    rows = [
        {
            "threads": threads,
            "workers": workers,
            **_measured(
                tb.Loader(data.options(threads), num_workers=workers),
                threads * max(workers, 1),
                seconds,
            ),
        }
        for threads, workers in progress(settings, "Measuring", len(settings))
    ]
    best = max(row["examples_per_second"] for row in rows)
    chosen = next(row for row in rows if row["examples_per_second"] >= _CLOSE_ENOUGH * best)
    resize = "resize to 224x224, " if images or "size" in inspection.options else ""
    threads, workers = chosen["threads"], chosen["workers"]
    advice = chosen["advice"]
    if "num_workers=" in advice or any(f"threads={count})" in advice for count in counts):
        advice = "no other number of threads or workers was clearly faster"
    for row in rows:
        del row["advice"]
    return {
        "cores": cores,
        "work": f"shuffle, {resize}batch of {batch_size}",
        "settings": rows,
        "use": f"tb.Loader(data.options(threads={threads}), num_workers={workers})",
        "bottleneck": chosen["bottleneck"],
        "advice": advice,
    }


def _measured(loader: tb.Loader, threads: int, seconds: float) -> dict[str, Any]:
    with loader:
        batches = iter(loader)
        # Batches that were loaded ahead during start-up must not count.
        if not sum(1 for _ in islice(batches, 2 * threads + 4)):
            raise tb.Error("there are no records to measure")
        before, start = loader.stats()["examples"], time.perf_counter()
        while (elapsed := time.perf_counter() - start) < seconds:
            next(batches)
        stats = loader.stats()
    rate = round((stats["examples"] - before) / elapsed)
    return {
        "examples_per_second": rate,
        "bottleneck": stats["bottleneck"],
        "advice": stats["advice"],
    }
