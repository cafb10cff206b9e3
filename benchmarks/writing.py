"""`write_batch` against building Examples for TensorFlow's writer."""

import statistics
import tempfile
import time
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

import numpy as np
import tensorflow as tf
import torch

import tfbridge as tb

ROWS, BATCHES, ROUNDS = 1024, 100, 3


def predictions() -> dict:
    rng = np.random.default_rng(0)
    offsets = torch.from_numpy(np.cumsum([0, *rng.integers(20, size=ROWS)]))
    return {
        "index": torch.arange(ROWS),
        "scores": torch.rand(ROWS, 10),
        "name": [f"user-{number}" for number in range(ROWS)],
        "items": tb.Ragged(torch.randint(1_000_000, (int(offsets[-1]),)), offsets),
    }


def rows_of(batch: dict) -> Iterator[tuple]:
    for _ in range(BATCHES):
        ids, offsets = batch["items"].values.tolist(), batch["items"].offsets.tolist()
        items = (ids[start:stop] for start, stop in pairwise(offsets))
        columns = batch["index"].tolist(), batch["scores"].tolist(), batch["name"], items
        yield from zip(*columns, strict=True)


def with_tfbridge(path: Path, batch: dict) -> None:
    with tb.TFRecordWriter(path) as writer:
        for _ in range(BATCHES):
            writer.write_batch(batch)


def building_each(path: Path, batch: dict) -> None:
    """As TensorFlow's guide does it."""
    train = tf.train
    with tf.io.TFRecordWriter(str(path)) as writer:
        for number, own, text, ids in rows_of(batch):
            feature = {
                "index": train.Feature(int64_list=train.Int64List(value=[number])),
                "scores": train.Feature(float_list=train.FloatList(value=own)),
                "name": train.Feature(bytes_list=train.BytesList(value=[text.encode()])),
                "items": train.Feature(int64_list=train.Int64List(value=ids)),
            }
            writer.write(
                train.Example(features=train.Features(feature=feature)).SerializeToString()
            )


def refilling_one(path: Path, batch: dict) -> None:
    example = tf.train.Example()
    index, scores, name, items = map(example.features.feature.get_or_create, batch)
    lists = index.int64_list, scores.float_list, name.bytes_list, items.int64_list
    index, scores, name, items = (one.value for one in lists)
    with tf.io.TFRecordWriter(str(path)) as writer:
        for number, own, text, ids in rows_of(batch):
            index[:], scores[:], name[:], items[:] = [number], own, [text.encode()], ids
            writer.write(example.SerializeToString())


def main() -> None:
    batch, rates = predictions(), {with_tfbridge: [], building_each: [], refilling_one: []}
    with tempfile.TemporaryDirectory() as folder:
        for _ in range(ROUNDS):
            for write, own in rates.items():
                start = time.perf_counter()
                write(Path(folder, write.__name__), batch)
                own.append(ROWS * BATCHES / (time.perf_counter() - start))
        ours, *theirs = (
            [*map(tf.train.Example.FromString, records.take(ROWS).as_numpy_iterator())]
            for records in (tf.data.TFRecordDataset(f"{folder}/{one.__name__}") for one in rates)
        )
    if any(records != ours for records in theirs):
        raise SystemExit("they wrote different records")
    medians = {write.__name__: statistics.median(own) for write, own in rates.items()}
    for name, rate in medians.items():
        print(f"{name}: {rate:,.0f} records a second, {medians['with_tfbridge'] / rate:.1f}x")


if __name__ == "__main__":
    main()
