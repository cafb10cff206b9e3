"""Tells which bytes features hold images, sounds, serialised tensors or text."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import tfbridge as tb
from tfbridge import native
from tfbridge.audio.decoding import header_of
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
    if sound := header_of(value):
        return "sound", sound.rate, sound.channels
    header = native.tensor_header(value) if value[:1] == b"\x08" and value[2:3] == b"\x12" else None
    if header and header[0] in _DTYPES:
        return "tensor", header[0], *header[1]
    try:
        return ("text" if "".join(value.decode().split()).isprintable() else "bytes",)
    except UnicodeDecodeError:
        return ("bytes",)


def sound_options(found: Iterable[tuple[int, ...]]) -> dict[str, int]:
    """For sounds of these rates and channels. A rate is given only where they differ."""
    rates, channels = map(set, zip(*found, strict=True))
    options = {"rate": max(rates)} if len(rates) > 1 else {}
    return options | ({"channels": max(channels)} if len(channels) == 1 != max(channels) else {})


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
    if kinds == {"sound"} and required:
        return tb.Audio(shape=stored.shape, **sound_options({one[1:] for one in contents}))
    forms = {(content[1:2], len(content)) for content in contents}
    if kinds == {"tensor"} and required and not stored.shape and len(forms) == 1:
        _, (code, *_), *axes = zip(*contents, strict=True)
        shape = [(sizes[0] or None) if len({*sizes}) == 1 else None for sizes in axes]
        if _DTYPES[code] is not bytes or None not in shape[1:]:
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
