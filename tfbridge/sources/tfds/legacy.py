"""The fields of a folder with no features.json: from its schema, side files and first records."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache

from tfbridge.errors import SchemaError
from tfbridge.features import BYTES_LIST, FLOAT_LIST, INT_LIST, Shape
from tfbridge.sources.example.survey import Seen, Survey
from tfbridge.sources.tfds.folder import INFO, Folder
from tfbridge.sources.tfds.schema import RAGGED_LENGTHS, RAGGED_VALUES, Field, shape_of, side_file

_SCHEMA_TYPES = {"INT": "int64", "FLOAT": "float32", "BYTES": "bytes"}
_LIST_TYPES = {INT_LIST: "int64", FLOAT_LIST: "float32", BYTES_LIST: "bytes"}


def recovered_fields(folder: Folder, survey: Callable[[], Survey]) -> list[Field]:
    """Records are looked at only for what the schema leaves out."""
    survey = cache(survey)
    with folder.reading(INFO):
        listed = [
            (
                str(entry["name"]),
                _SCHEMA_TYPES.get(entry.get("type")),
                shape_of([size["size"] for size in entry.get("shape", {}).get("dim", ())]),
            )
            for entry in folder.info.get("schema", {}).get("feature", ())
        ]
    fields, typed = [], {name for name, dtype, _ in listed if dtype}
    for name, dtype, shape in listed:
        if dtype and (shape.count(None) < 2 or _image_shape(folder, (name,))):
            fields.append(_with_side_files(folder, Field((name,), "tensor", dtype, shape)))
        else:
            typed.discard(name)
            below = {k: v for k, v in survey().keys.items() if f"{k}/".startswith(f"{name}/")}
            fields += _seen(folder, {k: v for k, v in below.items() if k not in typed}, name)
    if not listed:
        for key, seen in sorted(survey().keys.items()):
            shape = seen.declaration(survey().records).shape
            fields.append(_with_side_files(folder, Field((key,), "tensor", _dtype(seen), shape)))
    if not fields:
        raise SchemaError.at(folder.shown(INFO), "neither this nor the records name any field")
    return fields


def _seen(folder: Folder, found: dict[str, Seen], parent: str) -> Iterator[Field]:
    """Nothing says whether these are sequences, and only a variable length is safe for both."""
    for key, seen in sorted(found.items()):
        keys, depth = (parent, *key.removeprefix(parent).split("/")[1:]), 1
        if keys[-1].startswith(RAGGED_LENGTHS):
            continue
        if keys[-1] == RAGGED_VALUES:
            keys = keys[:-1]
            depth += sum(one.startswith("/".join((*keys, RAGGED_LENGTHS))) for one in found)
        yield _with_side_files(folder, Field(keys, "tensor", _dtype(seen), (), (None,) * depth))


def _dtype(seen: Seen) -> str:
    return _LIST_TYPES[min(seen.kinds, default=BYTES_LIST)]


def _image_shape(folder: Folder, keys: tuple[str, ...]) -> Shape:
    name = side_file(keys, ".image.json")
    settings = folder.json(name)
    with folder.reading(name):
        return () if settings is None else shape_of(settings["shape"])


def _with_side_files(folder: Folder, field: Field) -> Field:
    if shape := _image_shape(folder, field.keys):
        # The schema gives the decoded shape; records give the number of images.
        outer = field.shape if field.dtype == "bytes" else field.shape[:-3]
        return Field(field.keys, "image", "uint8", shape, field.lengths + outer, guessed=True)
    return replace(field, labelled=field.dtype == "int64")
