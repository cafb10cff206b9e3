"""A labelled contact sheet: a grid of images, or a row of frames for each clip."""

from __future__ import annotations

import os
from collections.abc import Iterator

from PIL import Image

import tfbridge as tb
from tfbridge.cli.inspecting import brief
from tfbridge.columns.names import leaves
from tfbridge.errors import redacted
from tfbridge.storage.file_set import FileSet, naming_errors
from tfbridge.storage.patterns import local_path, require_outside
from tfbridge.vision.sheet import Tile, is_picture, laid_out, spread, thumbnail

_COLUMNS, _ROWS = 6, 5
_SIDE = 160


def _tiles(data: tb.Dataset) -> Iterator[Tile | None]:
    """None ends a row."""
    classes = getattr(data, "classes", None)
    for number, example in enumerate(data.take(_COLUMNS * _ROWS)):
        fields = dict(leaves(example))
        labels = [brief(value) for name, value in fields.items() if "label" in name.lower()]
        label = classes[int(fields["label"])] if classes else f"label {labels[0]}" if labels else ""
        by_file = isinstance(data, tb.ImageDataset | tb.VideoDataset)
        for name, value in fields.items():
            if not is_picture(value):
                continue
            title = f"#{number} {name}"
            if by_file:
                title = os.path.basename(redacted(data.files[fields["index"]]))
            if value.ndim == 3:
                yield Tile(thumbnail(value, _SIDE), f"{title}\n{label}")
                continue
            yield None
            for frame in spread(len(value), _COLUMNS):
                index = fields["frame_indices"][frame] if "frame_indices" in fields else frame
                yield Tile(thumbnail(value[frame], _SIDE), f"{title}\nframe {int(index)}  {label}")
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
    rows: list[list[Tile]] = [[]]
    for tile in _tiles(data):
        if rows[-1] and (tile is None or len(rows[-1]) == _COLUMNS):
            if len(rows) == _ROWS:
                break
            rows.append([])
        rows[-1] += [tile] if tile else []
    rows = [row for row in rows if row]
    if not rows:
        raise tb.Error("there is nothing to preview: no field holds images or clips")
    return laid_out(rows)
