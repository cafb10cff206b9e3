"""`tfbridge convert`: writes even TFRecord shards."""

from __future__ import annotations

import os
from collections.abc import Callable
from itertools import islice
from typing import Any

import tfbridge as tb
from tfbridge.cli import formats
from tfbridge.cli.indexing import record_count
from tfbridge.cli.inspecting import declaration, inspect
from tfbridge.cli.output import progress
from tfbridge.order.deal import even_part
from tfbridge.sources.example.survey import INFERENCE_RECORDS
from tfbridge.storage.files import DataFile
from tfbridge.storage.patterns import local_path, shard_names

# What to read, how to make each example a record, and the arguments that read the records.
Conversion = tuple[tb.Dataset, Callable[[Any], Any], dict[str, Any]]


def convert(
    patterns: list[str], to: str, seed: int | None, compression: str | None, keys: list[str] | None
) -> dict[str, Any]:
    names = shard_names(local_path(to))
    for name in names:
        if os.path.lexists(name):
            raise tb.Error(f"{name!r} exists, and convert overwrites nothing")
    data, as_record, options = _conversion(patterns, keys)
    total = record_count(data)
    examples = progress(
        iter(data if seed is None else data.shuffle(seed=seed)), "Converting", total
    )
    written: list[str] = []
    copied = 0
    try:
        for number, name in enumerate(names):
            with tb.TFRecordWriter(
                name, compression=compression, features=options.get("features")
            ) as writer:
                for example in islice(examples, even_part(total, len(names), number)[1]):
                    writer.write(as_record(example))
                    copied += 1
            written.append(name)
        # This also ends the bar, and meets any error after the last record.
        if next(examples, None) is not None or copied != total:
            raise tb.Error(f"{patterns} changed after its records were counted; convert it again")
    except BaseException:
        for name in written:  # a part of the set would pass for the whole under a glob
            os.remove(name)
        raise
    return {
        "records": total,
        "shards": len(names),
        "bytes": sum(map(os.path.getsize, names)),
        "classes": getattr(data, "classes", None),
        "declaration": declaration("TFRecordDataset", to, options),
    }


def _conversion(patterns: list[str], keys: list[str] | None) -> Conversion:
    if any(map(formats.tfds_folders, patterns)):
        raise tb.Error(
            "converting a TFDS folder would merge its splits; give one's shards as a glob"
        )
    found = formats.find(patterns)
    if keys and found.format != formats.HDF5:
        raise tb.Error(f"--key chooses HDF5 datasets, and these files are {found.format}")
    if found.format == formats.TFRECORD:
        options = inspect(patterns, INFERENCE_RECORDS, tfds=False).options
        return tb.TFRecordDataset(found.files, parse=False), lambda one: one["record"], options
    if found.format == formats.HDF5:
        data = tb.HDF5Dataset(found.files, keys or None)
        return data, dict, {"features": data.features}
    if found.format != formats.IMAGES:
        raise tb.Error(f"convert reads HDF5, images and TFRecords, not {found.format}")
    # Each image is decoded, so that a bad one is found now, and stored as its file's own bytes.
    images = inspect(patterns, 1).dataset
    files, labelled = images.files, "label" in images.features

    def as_record(example: dict[str, Any]) -> dict[str, Any]:
        name = files[example["index"]]
        with DataFile.named(name).open() as stream:
            record = {"image": stream.read(), "name": os.path.basename(name)}
        return record | ({"label": example["label"]} if labelled else {})

    features = {"image": tb.Image(3), "name": tb.Text()} | ({"label": tb.Int()} if labelled else {})
    return images, as_record, {"features": features}
