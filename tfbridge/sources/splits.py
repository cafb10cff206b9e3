"""Finds the other splits of a folder or list, and refuses to number their classes differently."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from tfbridge.errors import Error, redacted
from tfbridge.storage.files import StorageOptions
from tfbridge.storage.patterns import children
from tfbridge.storage.remote import is_remote

_SPLIT = re.compile(
    r"(?:(?<![A-Za-z])|(?<=[a-z])(?=[A-Z]))"
    r"(?i:trainval|train(?:ing)?|val(?:id(?:ation)?)?|test(?:ing)?|eval(?:uation)?|dev|holdout)"
    r"(?=(?i:set|list|data)|[^a-z]|$)"
)
_LEVELS = 2  # as in train/images
_NAMES_SHOWN = 20


class SplitClassesError(Error, ValueError):
    """Two splits would give a class different numbers. `classes` would serve them all."""

    classes: Sequence[str] = ()


class OtherSplit(NamedTuple):
    path: str  # which may not exist
    alike: bool  # the names differ in the split alone, as `seg_val` and `seg_train` do


def other_splits(path: str, options: StorageOptions = None) -> Iterator[OtherSplit]:
    """The paths beside this one whose names say that they are another split of the same data."""
    parts = (path if is_remote(path) else os.path.abspath(path)).rstrip("/").split("/")
    top = 3 if is_remote(path) else 1  # a host or bucket has no siblings
    for level in reversed(range(max(len(parts) - _LEVELS, top), len(parts))):
        if not (own := _SPLIT.search(parts[level])):
            continue
        parent, shape = "/".join(parts[:level]) + "/", _shape(parts[level])
        with suppress(FileNotFoundError, PermissionError):  # reading may be all that is allowed
            for name in children(parent, options):
                if name == parts[level] or not (other := _SPLIT.search(name)):
                    continue
                alike = _shape(name) == shape
                if alike or (other[0].lower() != own[0].lower() and _adds_to(_shape(name), shape)):
                    below = (part.replace(own[0], other[0]) for part in parts[level + 1 :])
                    yield OtherSplit(parent + "/".join([name, *below]), alike)


def _shape(name: str) -> str:
    return _SPLIT.sub("/", name).lower()


def _adds_to(*shapes: str) -> bool:
    """Whether one name ends with its split and the other goes on: `train` and `val_blurred`."""
    short, long = sorted(shapes, key=len)
    start, _, suffix = short.rpartition("/")
    return suffix[:1] in ("", ".") and long.startswith(start + "/") and long.endswith(suffix)


def require_same_numbers(
    path: str, classes: Sequence[str], others: Mapping[OtherSplit, Collection[str]]
) -> None:
    """Pass a split whose numbers are those that all the splits together would give.

    One that shares no class, such as `test/unlabelled` or a few-shot split, is another task.
    One whose name is not quite alike must have every class of this one.
    """
    own = set(classes)
    related = {
        other.path: names
        for other, names in others.items()
        if (not own.isdisjoint(names) if other.alike else own.issubset(names))
    }
    together = sorted(own.union(*related.values()))
    for name, expected in zip(classes, together, strict=False):
        if name != expected:
            other = next(other for other, names in related.items() if expected in names)
            advice = (
                f"classes={together!r}"
                if len(together) <= _NAMES_SHOWN
                else "the same classes=, such as the `classes` of the dataset that has them all"
            )
            error = SplitClassesError.at(
                path,
                f"this lacks the class {expected!r}, which {redacted(other)!r} has, so the two "
                f"would number their classes differently. Give each split {advice}",
            )
            error.classes = together
            raise error
