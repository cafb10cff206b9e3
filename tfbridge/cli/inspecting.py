"""`tfbridge inspect`: what files hold, and how to read them."""

from __future__ import annotations

import reprlib
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sized
from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import partial
from itertools import islice
from typing import Any

import torch

import tfbridge as tb
from tfbridge.audio.decoding import header_of
from tfbridge.cli import formats
from tfbridge.cli.guessing import guessed_schema, sound_options
from tfbridge.columns.names import leaves
from tfbridge.dataset import plan_of
from tfbridge.errors import extra, redacted
from tfbridge.features import cell_of, split_schema
from tfbridge.sources.example.inference import widen
from tfbridge.sources.example.survey import NOT_AN_EXAMPLE, Survey
from tfbridge.sources.tfds.folder import Folder
from tfbridge.sources.tfds.schema import described_fields
from tfbridge.sources.tfrecord import TFRecordSource
from tfbridge.storage.files import DataFile
from tfbridge.storage.framing import HEADER_BYTES, detect_compression
from tfbridge.vision.decoding import is_wide_grey, open_image

_VALUES_SHOWN = 3
_MEDIA_SAMPLED = 16


@dataclass
class Inspection:
    """The declaration is a call, so the dataset that is shown is the one that gets pasted."""

    found: formats.Found
    kind: str
    options: dict[str, Any] = field(default_factory=dict)
    facts: dict[str, Any] = field(default_factory=dict)
    fields: list[dict[str, Any]] = field(default_factory=list)

    @property
    def dataset(self) -> tb.Dataset:
        build: Callable[..., tb.Dataset] = getattr(tb, self.kind)
        return build(self.found.argument, **self.options)

    def summary(self) -> dict[str, Any]:
        data = self.dataset
        sounds = ((name, cell_of(one)) for name, one in data.features.items())
        rates = [f"{one.rate} Hz ({name})" for name, one in sounds if isinstance(one, tb.Audio)]
        return {
            "format": self.found.format,
            "files": len(data.files),
            "bytes": sum(DataFile.named(name).stamp().size for name in data.files),
            "records": len(data) if plan_of(data).traits.counted else None,
            **self.facts,
            **({"rate": ", ".join(rates)} if rates else {}),
            "fields": self.fields,
            "declaration": declaration(self.kind, self.found.argument, self.options),
        }


def declaration(kind: str, files: str | list[str], options: Mapping[str, Any]) -> str:
    shown = redacted(files) if isinstance(files, str) else [*map(redacted, files)]
    lines = [f"    {shown!r}," + "  # add the credentials or query again" * (shown != files)]
    for name, value in options.items():
        if isinstance(value, dict):
            entries = [f"        {key!r}: {one!r}," for key, one in value.items()]
            lines += [f"    {name}={{", *entries, "    },"]
        else:
            lines.append(f"    {name}={value!r},")
    return "\n".join([f"data = tb.{kind}(", *lines, ")"])


def feature_options(schema: Mapping[str, Any]) -> dict[str, Any]:
    plain, lists = split_schema(schema)
    return {"features": plain} | ({"sequence_features": lists} if lists else {})


def inspect(patterns: list[str], records: int, *, tfds: bool = True) -> Inspection:
    found = formats.find(patterns, tfds=tfds)
    if found.format == formats.TFRECORD:
        return _tfrecord(found, records)
    if found.format == formats.HDF5:
        return _hdf5(found)
    inspection = _tfds(found) if found.format == formats.TFDS else _media(found)
    inspection.fields[:0] = _observed(inspection.dataset, min(records, _MEDIA_SAMPLED))
    return inspection


def _tfrecord(found: formats.Found, records: int) -> Inspection:
    heads = (DataFile.named(name).head(HEADER_BYTES) for name in found.files)
    compressions = sorted({detect_compression(head) or "none" for head in heads})
    inspection = Inspection(
        found, "TFRecordDataset", facts={"compression": ", ".join(compressions)}
    )
    survey, problem, sizes = Survey(), None, []
    for item in islice(iter(tb.TFRecordDataset(found.files, parse=False)), records):
        problem = problem or survey.add(item["record"])
        sizes.append(len(item["record"]))
    inspection.facts["records_looked_into"] = len(sizes)
    if problem or (sizes and not survey.keys):
        inspection.options = {"parse": False}
        inspection.facts["note"] = problem or NOT_AN_EXAMPLE
        inspection.fields = _observed(inspection.dataset, records)
        return inspection
    present = {name: seen.records - seen.without_kind for name, seen in survey.keys.items()}
    if len(sizes) == records:
        widen(survey, TFRecordSource(found.files, None, None, False).sample().stretches())
    schema = guessed_schema(found.files, survey.schema(), records)
    inspection.options = feature_options(schema)
    observed = {row["name"]: row for row in _observed(inspection.dataset, _VALUES_SHOWN)}
    for name, feature in schema.items():
        seen, cell = survey.keys[name], cell_of(feature)
        inspection.fields.append(
            {
                "name": name,
                "type": ("steps of " if seen.sequence else "") + type(cell).__name__,
                "length": _span(seen.counts),
                "absent": len(sizes) - present.get(name, 0),
                "values": observed[name]["values"],
            }
        )
    return inspection


def _hdf5(found: formats.Found) -> Inspection:
    with extra("h5py", "hdf5"):
        from tfbridge.cli.suggesting import suggested
        from tfbridge.sources.hdf5.overview import overview

    entries = overview(file := DataFile.named(found.files[0]))
    fields = [
        {
            "name": entry.path,
            "type": entry.type,
            "shape": str(list(entry.shape)),
            "compression": entry.compression,
            "values": _unreadable(entry.fault) if entry.fault else "",
        }
        for entry in entries
    ]
    if not (options := suggested(file, entries))["keys"]:
        nothing = tb.Error.at(
            found.files[0], "no dataset has rows that can become tensors or strings"
        )
        raise next((entry.fault for entry in entries if entry.fault), nothing)
    inspection = Inspection(found, "HDF5Dataset", options, fields=fields)
    observed = {row["name"]: row["values"] for row in _observed(inspection.dataset, _VALUES_SHOWN)}
    for row in fields:
        row["values"] = observed.get(row["name"], row["values"])
    if "episodes" in options:
        first = next(
            row["name"] for row in fields if fnmatchcase(row["name"], f"{options['episodes']}/*")
        )
        group = "/".join(first.split("/")[: options["episodes"].count("/") + 1])
        own = partial(fnmatchcase, pat=f"{options['episodes']}/*")
        fields[:] = [
            row for row in fields if row["name"].startswith(f"{group}/") or not own(row["name"])
        ]
        inspection.facts["note"] = f"each example is an episode, and only {group!r} is listed"
    elif len(options["keys"]) < len(fields):
        inspection.facts["note"] = (
            "the declaration takes the largest group of readable datasets of one length"
        )
    return inspection


def _media(found: formats.Found) -> Inspection:
    kinds = {formats.VIDEO: "VideoDataset", formats.SOUND: "AudioDataset"}
    inspection = Inspection(found, kinds.get(found.format, "ImageDataset"), media_options(found))
    if classes := getattr(inspection.dataset, "classes", None):
        inspection.facts["classes"] = f"{len(classes)}: {reprlib.repr(classes)}"
    return inspection


def media_options(found: formats.Found) -> dict[str, Any]:
    options = formats.class_options(found)
    sample = {
        *found.files[:_MEDIA_SAMPLED],
        *found.files[:: len(found.files) // _MEDIA_SAMPLED + 1],
    }
    if found.format == formats.SOUND:
        headers = {header[1:] for name in sample if (header := header_of(_content(name)))}
        options |= sound_options(headers) if headers else {}
    if found.format == formats.IMAGES:
        wide = [*map(_is_wide_grey, sample)]
        if all(wide):
            options["channels"] = 1
        if any(wide):
            options["dtype"] = "uint16"
    return options


def _content(name: str) -> bytes:
    with DataFile.named(name).open() as stream:
        return stream.read()


def _is_wide_grey(name: str) -> bool:
    content = _content(name)
    with suppress(Exception):  # reading names a bad image
        return is_wide_grey(open_image(content))
    return False


def _tfds(found: formats.Found) -> Inspection:
    folder = Folder(str(found.argument), None)
    splits = list(folder.splits)
    split = "train" if "train" in splits or not splits else splits[0]
    inspection = Inspection(found, "TFDSDataset", {"split": split}, {"splits": ", ".join(splits)})
    described = described_fields(folder) or ()
    paths = [one.path for one in described]
    if any(one.is_sound for one in described):
        inspection.options["audio"] = tb.Audio()
    while True:
        try:
            _ = inspection.dataset
            return inspection
        except tb.UnsupportedError as error:
            if error.field not in paths or len(paths) == 1:
                raise
            inspection.options["fields"] = paths = [one for one in paths if one != error.field]
            row = {"name": error.field, "type": "", "length": "", "values": _unreadable(error)}
            inspection.fields.append(row)


def _unreadable(error: tb.Error) -> str:
    return f"cannot be read: {str(error).partition(f'field {error.field!r}: ')[2]}"


def _observed(data: tb.Dataset, count: int) -> list[dict[str, Any]]:
    """A row for each field of the first examples."""
    types: defaultdict[str, Counter[str]] = defaultdict(Counter)
    lengths: defaultdict[str, set[int]] = defaultdict(set)
    values: defaultdict[str, list[str]] = defaultdict(list)
    for example in data.take(count):
        for name, value in leaves(example):
            types[name][
                str(getattr(value, "dtype", type(value).__name__)).removeprefix("torch.")
            ] += 1
            lengths[name].add(
                len(value) if isinstance(value, Sized) and getattr(value, "ndim", True) else 1
            )
            if len(values[name]) < _VALUES_SHOWN:
                values[name].append(brief(value))
    return [
        {
            "name": name,
            "type": ", ".join(kinds),
            "length": _span(lengths[name]),
            "values": ", ".join(dict.fromkeys(values[name])),
        }
        for name, kinds in types.items()
    ]


def brief(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        if value.numel() > 4:
            return f"<{'x'.join(map(str, value.shape))}>"
        shown = [
            f"{one:.4g}" if isinstance(one, float) else str(one)
            for one in value.reshape(-1).tolist()
        ]
        return f"[{', '.join(shown)}]" if value.ndim else shown[0]
    if isinstance(value, bytes) and len(value) > 24:
        return f"{len(value):,} bytes"
    return f"{len(value)} rows" if isinstance(value, tb.Ragged) else reprlib.repr(value)


def _span(numbers: set[int]) -> str:
    low, high = min(numbers, default=0), max(numbers, default=0)
    return str(low) if low == high else f"{low} to {high}"
