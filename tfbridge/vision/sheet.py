"""Many images as one picture."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont

from tfbridge.errors import whole_number
from tfbridge.ragged import Ragged
from tfbridge.vision.targets import Boxes, Keypoints, Masks, Target

_CAPTION, _MARGIN = 30, 8
_COLOURS = np.array(
    [(230, 40, 70), (50, 190, 80), (250, 220, 30), (20, 130, 230), (250, 130, 40), (170, 60, 220)]
)


class Tile(NamedTuple):
    picture: Image.Image
    caption: str = ""


def is_picture(value: Any) -> bool:
    """Whether it is a channels-last image or clip."""
    if not isinstance(value, torch.Tensor) or value.ndim not in (3, 4) or not value.numel():
        return False
    return value.shape[-1] in (1, 3, 4) and (
        value.dtype == torch.uint8 or min(value.shape[-3:-1]) > 4
    )


def thumbnail(pixels: torch.Tensor, side: int) -> Image.Image:
    """Values that are not bytes, nor from 0 to 1, are stretched from black to white."""
    if pixels.dtype != torch.uint8:
        values = pixels.float().nan_to_num()
        if values.min() < 0 or values.max() > 1:
            values = (values - values.min()) / (values.max() - values.min() + 1e-12)
        pixels = (255 * values).round().byte()
    image = Image.fromarray(pixels[..., :3].expand(-1, -1, 3).contiguous().numpy())
    method = Image.Resampling.NEAREST if max(image.size) < side else Image.Resampling.LANCZOS
    scale = side / max(image.size)
    return image.resize([max(round(one * scale), 1) for one in image.size], method)


def spread(frames: int, most: int) -> list[int]:
    return [*np.linspace(0, frames - 1, min(frames, most)).round().astype(int).tolist()]


def laid_out(rows: Sequence[Sequence[Tile]]) -> Image.Image:
    tiles = [tile for row in rows for tile in row]
    widest, tallest = np.max([tile.picture.size for tile in tiles], axis=0).tolist()
    captioned = any(tile.caption for tile in tiles)
    across = max(widest, tallest if captioned else 0) + _MARGIN
    down = tallest + _CAPTION * captioned + _MARGIN
    sheet = Image.new(
        "RGB", (across * max(map(len, rows)) + _MARGIN, down * len(rows) + _MARGIN), "#e4e4e4"
    )
    pen, font, half = ImageDraw.Draw(sheet), ImageFont.load_default(11), max(across // 13, 2)
    for y, row in enumerate(rows):
        for x, (image, caption) in enumerate(row):
            left, top = _MARGIN + x * across, _MARGIN + y * down
            sheet.paste(image, (left, top + tallest - image.height))
            lines = [
                line if len(line) <= 2 * half + 3 else f"{line[:half]}...{line[-half:]}"
                for line in caption.split("\n")
            ]
            pen.multiline_text(
                (left, top + tallest + 2), "\n".join(lines[:2]), "black", font, spacing=2
            )
    return sheet


def contact_sheet(
    batch: Any,
    path: str | os.PathLike[str],
    fields: str | Sequence[str | Target] | None = None,
    *,
    captions: Iterable[Any] | None = None,
    columns: int = 8,
    side: int = 160,
) -> None:
    """Save a batch as one picture: a grid of images, or a row for each clip or set of views.

    Args:
        batch: a dict of fields, or the images themselves. Channels may be first or last.
        path: its suffix gives the format.
        fields: a name, or a tuple as `transform` takes, whose boxes, masks and keypoints are drawn.
            By default, every field of images or clips.
        captions: something to write under each example.
        columns: the most pictures in a row.
        side: the longer side of each.
    """
    columns, side = whole_number("columns", columns, 1), whole_number("side", side, 1, 4096)
    values = _flat(batch) if isinstance(batch, Mapping) else {"": batch}
    if fields is None:
        fields = [name for name, one in values.items() if is_picture(_first(one))]
    named = [fields] if isinstance(fields, str) else fields
    images = [one for one in named if isinstance(one, str)]
    targets = [one for one in named if not isinstance(one, str)]
    for name in images + [name for one in targets for name in one.fields]:
        if name not in values:
            raise ValueError(
                f"contact_sheet names the field {name!r}, but the batch has {[*values]}"
            )
    if not images or not all(is_picture(_first(values[name])) for name in images):
        looked = images or [*values]
        raise ValueError(f"contact_sheet needs a batch of images or clips, which {looked} are not")
    count = len(values[images[0]])
    texts = [""] * count if captions is None else [str(np.asarray(one)) for one in captions]
    if len(texts) != count:
        raise ValueError(f"there are {len(texts)} captions for {count} examples")
    examples: list[list[Tile]] = [[] for _ in texts]
    for row, text in enumerate(texts):
        for name in images:
            clip = _channels_last(values[name][row])
            clip = clip if clip.ndim == 4 else clip[None]
            for frame in spread(len(clip), columns):
                picture = thumbnail(clip[frame], side)
                for target in targets:
                    marks = [torch.as_tensor(values[one][row]).cpu() for one in target.fields]
                    _mark(picture, target, marks, clip, frame)
                caption = f"{text}\n{name}".strip() if len(images) > 1 else text
                examples[row].append(Tile(picture, caption))
    if all(len(tiles) == 1 for tiles in examples):
        examples = [[tiles[0] for tiles in examples]]
    rows = [tiles[at : at + columns] for tiles in examples for at in range(0, len(tiles), columns)]
    laid_out(rows).save(path)


def _flat(batch: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in batch.items():
        name = f"{prefix}{key}"
        flat |= _flat(value, f"{name}/") if isinstance(value, Mapping) else {name: value}
    return flat


def _first(field: Any) -> torch.Tensor | None:
    has_rows = isinstance(field, torch.Tensor | np.ndarray | Ragged | list) and np.any(
        getattr(field, "ndim", 1)
    )
    first = field[0] if has_rows and len(field) else None
    return _channels_last(first) if isinstance(first, torch.Tensor | np.ndarray) else None


def _channels_last(given: Any) -> torch.Tensor:
    pixels = torch.as_tensor(given).detach().cpu()
    if pixels.ndim == 2 and min(pixels.shape) > 4:
        return pixels[..., None]
    is_first = pixels.ndim > 2 and pixels.shape[-1] > 4 and pixels.shape[-3] in (1, 3, 4)
    return pixels.movedim(-3, -1) if is_first else pixels


def _mark(
    picture: Image.Image, target: Target, marks: list[torch.Tensor], clip: torch.Tensor, frame: int
) -> None:
    if isinstance(target, Masks):
        layers = _channels_last(marks[0].long())[..., 0]
        layers = layers.reshape(-1, *layers.shape[-2:])
        _tint(picture, layers[frame, None] if len(layers) == len(clip) else layers)
        return
    whole = (1, 1) if target.normalized else (clip.shape[2], clip.shape[1])
    pen, scale = ImageDraw.Draw(picture), np.divide(picture.size, whole)
    values = torch.stack(marks, dim=-1).double().numpy()
    if isinstance(target, Boxes):
        for number, edges in enumerate(target.edges(values.reshape(-1, 4)) * np.tile(scale, 2)):
            left, top, right, bottom = edges.tolist()
            if left < right and top < bottom:
                pen.rectangle((left, top, right, bottom), None, _colour(number), 2)
    elif isinstance(target, Keypoints) and values.size:
        for number, point in enumerate(values.reshape(-1, values.shape[-2])):
            if point[2:].all() and np.isfinite(point).all():
                pen.circle((point[:2] * scale).tolist(), 2, _colour(number))


def _colour(number: int) -> tuple[int, ...]:
    return tuple(_COLOURS[number % len(_COLOURS)].tolist())


def _tint(picture: Image.Image, layers: torch.Tensor) -> None:
    """Id 0 stays clear. Several layers are instances, and differ in colour."""
    for number, ids in enumerate(layers.numpy()):
        tint = np.dstack([_COLOURS[(ids + number) % len(_COLOURS)], (ids != 0) * 128])
        layer = Image.fromarray(tint.astype(np.uint8)).resize(
            picture.size, Image.Resampling.NEAREST
        )
        picture.paste(layer, mask=layer)
