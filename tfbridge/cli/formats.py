"""Tells which format some files are, from their content."""

from __future__ import annotations

import os
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

from tfbridge.errors import Error, redacted
from tfbridge.sources.images import is_image_file
from tfbridge.sources.labelled import labelled_files
from tfbridge.sources.media_files import SOUND_FILES
from tfbridge.sources.splits import SplitClassesError
from tfbridge.sources.video import is_video_file
from tfbridge.storage import framing
from tfbridge.storage.files import DataFile
from tfbridge.storage.patterns import local_path, resolve
from tfbridge.storage.remote import is_remote
from tfbridge.storage.signatures import HEAD_BYTES, seems_to_be

TFRECORD, HDF5, VIDEO, IMAGES, TFDS = "TFRecord", "HDF5", "video", "images", "TFDS"
SOUND = "sound"

_FILES_SNIFFED = 32
_BY_DESCRIPTION = {"HDF5": HDF5, "video": VIDEO, "image": IMAGES, "sound": SOUND}
_WANTED = {IMAGES: is_image_file, VIDEO: is_video_file, SOUND: SOUND_FILES}


class Found(NamedTuple):
    """`argument` is what to give a dataset for just these files."""

    format: str
    files: tuple[str, ...]
    argument: str | list[str]


def _format_of(name: str) -> str | None:
    head, name = DataFile.named(name).head(HEAD_BYTES), redacted(name)
    if framing.declared_length(head) is not None:
        return TFRECORD
    kind = seems_to_be(head) or ""
    if "image" in kind and is_video_file(name):  # Motion JPEG starts as one
        return VIDEO
    for word, format in _BY_DESCRIPTION.items():
        if word in kind:
            return format
    if SOUND_FILES(name) and (not kind or head.startswith(b"NIST")):
        return SOUND
    if not kind and (is_image_file(name) or is_video_file(name)):
        return IMAGES if is_image_file(name) else VIDEO
    named = "tfr" in os.path.basename(name).lower()  # which finds one with a damaged start
    return (
        TFRECORD if not kind and (not head or named or framing.detect_compression(head)) else None
    )


def tfds_folders(pattern: str) -> list[str]:
    """The prepared TFDS folders in a directory: itself, or its configurations and versions."""
    if is_remote(pattern):
        return []
    root = Path(local_path(pattern))
    found = (root.glob(f"{'*/' * depth}dataset_info.json") for depth in range(3))
    return sorted(str(path.parent) for paths in found for path in paths)


def find(patterns: list[str], *, tfds: bool = False) -> Found:
    """With `tfds`, a prepared TFDS folder counts as that, and not as its shards."""
    argument = patterns[0] if len(patterns) == 1 else patterns
    prepared = tfds_folders(argument) if tfds and isinstance(argument, str) else []
    if len(prepared) == 1:
        return Found(TFDS, resolve(prepared[0]), prepared[0])
    if prepared:
        raise Error(f"there are several TFDS folders here, such as {prepared[0]!r}; choose one")
    files = resolve(patterns)
    videos = {os.path.splitext(name)[0] for name in files if is_video_file(name)}
    thumbnails = {n for n in files if is_image_file(n) and os.path.splitext(n)[0] in videos}
    sample = [name for name in files if name not in thumbnails]
    sample = sample[:: len(sample) // _FILES_SNIFFED + 1] or [*files[:1]]
    formats = Counter(filter(None, map(_format_of, sample)))
    if not formats:
        kind = seems_to_be(DataFile.named(files[0]).head(HEAD_BYTES))
        hint = (
            f"it seems to be {kind}"
            if kind
            else "for fixed-length records, use tb.FixedLengthDataset"
        )
        raise Error.at(
            files[0], f"this is not a TFRecord, HDF5, video, sound or image file; {hint}"
        )
    if len(formats) > 1:
        raise Error(
            f"these files are of several formats ({', '.join(formats)}); choose with a glob"
        )
    (format,) = formats
    if wanted := _WANTED.get(format):
        files, _ = labelled_files(patterns, None, wanted=wanted, labels=None, classes=None)
    return Found(format, files, argument)


def class_options(found: Found) -> dict[str, Any]:
    """The arguments that label files by folder, with the same numbers in every split."""
    wanted = _WANTED[found.format]
    try:
        _, labels = labelled_files(
            found.argument, None, wanted=wanted, labels="folder", classes=None
        )
    except SplitClassesError as error:
        return {"labels": "folder", "classes": error.classes}
    except ValueError:  # some file is in no class folder
        return {}
    return {"labels": "folder"} if len(labels.classes or ()) > 1 else {}
