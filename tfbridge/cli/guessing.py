"""Tells which bytes features hold images, serialised tensors or text."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import tfbridge as tb
from tfbridge import native
from tfbridge.features import TENSOR_CODES, Feature, FeatureList, cell_of
from tfbridge.vision.decoding import is_wide_grey, open_image
from tfbridge.vision.raster import check_pixels

_DTYPES = {code: dtype for dtype, code in TENSOR_CODES.items()}


def _strings(value: Any) -> Iterator[bytes]:
    if isinstance(value, bytes):
        yield value
    else:
        for item in value:
            yield from _strings(item)


def _content(value: bytes) -> tuple[Any, ...]:
    try:
        image = open_image(value)
        check_pixels(image.height, image.width)
        return "image", image.channels, is_wide_grey(image), image.height, image.width
    except Exception:  # each decoder has its own
        pass
    header = native.tensor_header(value) if value[:1] == b"\x08" and value[2:3] == b"\x12" else None
    if header and header[0] in _DTYPES:
        return "tensor", header[0], *header[1]
    try:
        return ("text" if "".join(value.decode().split()).isprintable() else "bytes",)
    except UnicodeDecodeError:
        return ("bytes",)


def _declared(stored: Any, contents: set[tuple[Any, ...]], sequence: bool) -> Feature:
    kinds = {content[0] for content in contents}
    required = stored.default is None
    if kinds == {"text"}:
        return tb.Text(stored.shape, default=stored.default)
    # Images that share a record must share a size.
    alike = len(contents) == 1 or not (stored.shape or sequence)
    if kinds == {"image"} and required and alike:
        channels = {content[1] for content in contents}
        count = 1 if channels == {1} else 4 if channels == {4} else 3
        dtype = "uint16" if any(content[2] for content in contents) else None
        return tb.Image(count, shape=stored.shape, dtype=dtype)
    forms = {(content[1:2], len(content), content[3:]) for content in contents}
    if kinds == {"tensor"} and required and not stored.shape and len(forms) == 1:
        _, code, *shape = next(iter(contents))
        shape[:1] = [None] if len(contents) > 1 or shape[:1] == [0] else shape[:1]
        if 0 not in shape:
            return tb.SerializedTensor(_DTYPES[code], shape)
    return stored  # type: ignore[no-any-return]


def guessed_schema(
    files: Sequence[str], schema: Mapping[str, Feature], records: int
) -> dict[str, Feature]:
    """The schema, with each bytes feature declared as what all its sampled values are."""
    strings = {n: f for n, f in schema.items() if isinstance(cell_of(f), tb.Bytes)}
    contents: defaultdict[str, set[tuple[Any, ...]]] = defaultdict(set)
    for example in tb.TFRecordDataset(files, strings).take(records if strings else 0):
        for name, value in example.items():
            contents[name].update(map(_content, _strings(value)))
    guessed = dict(schema)
    for name, feature in strings.items():
        sequence = isinstance(feature, FeatureList)
        cell = _declared(cell_of(feature), contents[name], sequence)
        guessed[name] = FeatureList(cell) if sequence else cell
    return guessed
