"""`tfbridge convert`: writes even TFRecord shards."""

from __future__ import annotations

import os
from collections.abc import Callable
from itertools import islice
from typing import Any

import tfbridge as tb
from tfbridge.cli import formats
from tfbridge.cli.indexing import record_count
from tfbridge.cli.inspecting import declaration, inspect, media_options
from tfbridge.cli.output import progress
from tfbridge.encoding.example import encode_example, require_storable
from tfbridge.errors import extra, redacted
from tfbridge.order.shares import even_part
from tfbridge.sources.example.survey import INFERENCE_RECORDS
from tfbridge.storage.file_set import FileSet
from tfbridge.storage.files import DataFile
from tfbridge.storage.patterns import local_path, require_outside, shard_names
from tfbridge.storage.record_file import RecordFile, choose_compression, framed

# What to read, how to make each example a record, and the arguments that read the records.
Conversion = tuple[tb.Dataset, Callable[[Any], bytes], dict[str, Any]]


def convert(
    patterns: list[str], to: str, seed: int | None, compression: str | None, keys: list[str] | None
) -> dict[str, Any]:
    name = local_path(to)
    names, compression = shard_names(name), choose_compression(compression, name)
    require_outside(patterns, names)
    with FileSet(names, if_exists="convert overwrites nothing") as files:
        data, as_record, options = _conversion(patterns, keys)
        total, copied = record_count(data), 0
        examples = progress(
            iter(data if seed is None else data.shuffle(seed=seed)), "Converting", total
        )
        for number in range(len(names)):
            shard = RecordFile(files, number, compression)
            for example in islice(examples, even_part(total, len(names), number)[1]):
                shard.append(framed(as_record(example)))
                copied += 1
            shard.finish()
        # This also ends the bar, and meets any error after the last record.
        if next(examples, None) is not None or copied != total:
            raise tb.Error.at(
                ", ".join(map(redacted, patterns)),
                "the files changed after their records were counted; convert them again",
            )
    return {
        "records": total,
        "shards": len(names),
        "bytes": sum(map(os.path.getsize, names)),
        "classes": getattr(data, "classes", None),
        "declaration": declaration("TFRecordDataset", to, options),
    }


def _unpacking(file: str, keys: list[str] | None) -> list[Any] | None:
    """The keys, with netCDF's packed variables asked for as their values."""
    with extra("h5py", "hdf5"):
        from tfbridge.sources.hdf5.overview import overview

    entries = overview(DataFile.named(file))
    if not (packed := {entry.path: entry.field for entry in entries if entry.field}):
        return keys or None
    return [packed.get(key, key) for key in keys or (one.path for one in entries if one.shape)]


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
        try:
            data = tb.HDF5Dataset(found.files, _unpacking(found.files[0], keys))
        except tb.Error as error:
            error.args = (str(error).replace("with keys=", "with --key"),)
            raise
        stored = dict(data.features)
        for name, feature in stored.items():
            require_storable(name, feature)
        return data, lambda one: encode_example(one, None, stored), {"features": stored}
    if found.format != formats.IMAGES:
        raise tb.Error(f"convert reads HDF5, images and TFRecords, not {found.format}")
    # Each image is decoded, so that a bad one is found now, and stored as its file's own bytes.
    options = media_options(found)
    images = tb.ImageDataset(found.argument, **options)
    files, labelled = images.files, "label" in images.features

    def as_record(example: dict[str, Any]) -> bytes:
        file = DataFile.named(files[example["index"]])
        name = os.fsencode(os.path.basename(file.name)).decode(errors="backslashreplace")
        with file.open() as stream:
            record = {"image": stream.read(), "name": name}
        label = {"label": example["label"]} if labelled else {}
        return encode_example(record | label, None, features)

    image = tb.Image(options.get("channels", 3), dtype=options.get("dtype"))
    features: dict[str, Any] = {"image": image, "name": tb.Text()}
    features |= {"label": tb.Int()} if labelled else {}
    return images, as_record, {"features": features}
