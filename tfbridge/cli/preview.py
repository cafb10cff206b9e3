"""A labelled contact sheet: a grid of images, or a row of frames for each clip."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Any

import torch
from PIL import Image, ImageDraw, ImageFont

import tfbridge as tb
from tfbridge.cli.inspecting import brief
from tfbridge.columns.names import leaves
from tfbridge.errors import redacted
from tfbridge.storage.file_set import FileSet, naming_errors
from tfbridge.storage.patterns import local_path, require_outside

_COLUMNS, _ROWS = 6, 5
_SIDE, _CAPTION, _MARGIN = 160, 30, 8


def _is_picture(value: Any) -> bool:
    if not isinstance(value, torch.Tensor) or value.ndim not in (3, 4) or not value.numel():
        return False
    return value.shape[-1] in (1, 3, 4) and (
        value.dtype == torch.uint8 or min(value.shape[-3:-1]) > 4
    )


def _thumbnail(pixels: torch.Tensor) -> Image.Image:
    if pixels.dtype != torch.uint8:
        values = pixels.float().nan_to_num()
        pixels = (255 * (values - values.min()) / (values.max() - values.min() + 1e-12)).byte()
    image = Image.fromarray(pixels[..., :3].expand(-1, -1, 3).contiguous().numpy())
    method = Image.Resampling.NEAREST if max(image.size) < _SIDE else Image.Resampling.LANCZOS
    scale = _SIDE / max(image.size)
    return image.resize([max(round(side * scale), 1) for side in image.size], method)


def _tiles(data: tb.Dataset) -> Iterator[tuple[Image.Image, str] | None]:
    """None ends a row."""
    classes = getattr(data, "classes", None)
    for number, example in enumerate(data.take(_COLUMNS * _ROWS)):
        fields = dict(leaves(example))
        labels = [brief(value) for name, value in fields.items() if "label" in name.lower()]
        label = classes[int(fields["label"])] if classes else f"label {labels[0]}" if labels else ""
        by_file = isinstance(data, tb.ImageDataset | tb.VideoDataset)
        for name, value in fields.items():
            if not _is_picture(value):
                continue
            title = f"#{number} {name}"
            if by_file:
                title = os.path.basename(redacted(data.files[fields["index"]]))
            if value.ndim == 3:
                yield _thumbnail(value), f"{title}\n{label}"
                continue
            yield None
            for frame in torch.linspace(0, len(value) - 1, min(len(value), _COLUMNS)).round().int():
                index = fields["frame_indices"][frame] if "frame_indices" in fields else frame
                yield _thumbnail(value[frame]), f"{title}\nframe {int(index)}  {label}"
            yield None


def draw(data: tb.Dataset, patterns: list[str], to: str) -> None:
    path = local_path(to)
    local = filter(os.path.exists, data.files if os.path.exists(path) else ())
    if any(os.path.samefile(path, name) for name in local):
        raise tb.Error(f"the preview would overwrite {path!r}, which is one of the files")
    require_outside(patterns, [path])
    sheet = _sheet(data)
    with FileSet([path]) as files, naming_errors(path), open(files.staged[0], "xb") as file:
        sheet.save(file, "PNG")
        file.flush()
        os.fsync(file.fileno())


def _sheet(data: tb.Dataset) -> Image.Image:
    rows: list[list[tuple[Image.Image, str]]] = [[]]
    for tile in _tiles(data):
        if rows[-1] and (tile is None or len(rows[-1]) == _COLUMNS):
            if len(rows) == _ROWS:
                break
            rows.append([])
        rows[-1] += [tile] if tile else []
    rows = [row for row in rows if row]
    if not rows:
        raise tb.Error("there is nothing to preview: no field holds images or clips")
    tallest = max(image.height for row in rows for image, _ in row)
    across, down = _SIDE + _MARGIN, tallest + _CAPTION + _MARGIN
    sheet = Image.new(
        "RGB", (across * max(map(len, rows)) + _MARGIN, down * len(rows) + _MARGIN), "#e4e4e4"
    )
    pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(11)
    for y, row in enumerate(rows):
        for x, (image, caption) in enumerate(row):
            left, top = _MARGIN + x * across, _MARGIN + y * down
            sheet.paste(image, (left, top + tallest - image.height))
            lines = [
                line if len(line) <= 27 else f"{line[:12]}...{line[-12:]}"
                for line in caption.split("\n")
            ]
            pen.multiline_text(
                (left, top + tallest + 2), "\n".join(lines[:2]), "black", font, spacing=2
            )
    return sheet
