"""Describes, writes and reads back the Example records of the TFRecord workloads."""

import os
import struct
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

from benchmarks.spec import SHARDS, Columns

PATTERN = "*.tfrecord"


@dataclass(frozen=True)
class Field:
    kind: Literal["float", "int", "byte"]
    shape: tuple[int, ...] = ()


@dataclass(frozen=True)
class Records:
    fields: Mapping[str, Field]
    gzip: bool = False

    @property
    def compression(self) -> str:
        return "GZIP" if self.gzip else ""


# Gives the values of this many records.
Draw = Callable[[np.random.Generator, int], Columns]
# Work that follows parsing, written for one library.
Finish = Callable[[dict[str, Any]], dict[str, Any]]


def parse(records: Records, finish: Finish | None, serialized: Any) -> dict[str, Any]:
    """Parses a batch, or a single record, with TensorFlow."""
    import tensorflow as tf

    dtypes = {"float": tf.float32, "int": tf.int64, "byte": tf.string}
    features = {
        name: tf.io.FixedLenFeature(field.shape, dtypes[field.kind])
        for name, field in records.fields.items()
    }
    parsed = tf.io.parse_example(serialized, features)
    return finish(parsed) if finish else parsed


def read_all(records: Records, finish: Finish | None, files: list[str]) -> Columns:
    import tensorflow as tf

    serialized = tf.stack(list(tf.data.TFRecordDataset(files, records.compression)))
    return {name: np.asarray(value) for name, value in parse(records, finish, serialized).items()}


def write(records: Records, draw: Draw, folder: Path, count: int) -> None:
    """Writes `count` records with TensorFlow.

    A byte field is an array of pixels, or an object array of `bytes`.
    """
    import tensorflow as tf

    # Refilling one message is several times faster than building each anew.
    example = tf.train.Example()
    lists = {"float": "float_list", "int": "int64_list", "byte": "bytes_list"}
    slots = [
        (name, field.kind, getattr(example.features.feature[name], lists[field.kind]).value)
        for name, field in records.fields.items()
    ]
    for shard in range(SHARDS):
        size = len(range(shard, count, SHARDS))
        drawn = draw(np.random.default_rng(shard), size)
        columns = {name: column.reshape(size, -1) for name, column in drawn.items()}
        path = str(folder / f"{shard:05}-of-{SHARDS:05}.tfrecord")
        with tf.io.TFRecordWriter(path, records.compression) as writer:
            for row in range(size):
                for name, kind, values in slots:
                    value = columns[name][row]
                    raw = kind == "byte" and value.dtype != object
                    values[:] = [value.tobytes()] if raw else value.tolist()
                writer.write(example.SerializeToString())
        if not records.gzip:
            _write_index(path)


def index_path(file: str) -> str:
    return file + ".idx"


def _write_index(file: str) -> None:
    """DALI cannot read without the offset and size of each record."""
    with open(file, "rb") as stream, open(index_path(file), "w") as index:
        while header := stream.read(8):
            size = struct.unpack("<Q", header)[0] + 16
            index.write(f"{stream.tell() - 8} {size}\n")
            stream.seek(size - 8, os.SEEK_CUR)
