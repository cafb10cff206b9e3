"""Sources with one item in each file: their labels, and lists that name them."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Sequence
from typing import Any, Self, TypeAlias

import numpy as np

from tfbridge.dataset import Dataset
from tfbridge.encoding import fits_float32
from tfbridge.errors import Error, redacted
from tfbridge.features import Feature, Float, Int
from tfbridge.order.refs import Refs
from tfbridge.runtime.columns import Columns
from tfbridge.runtime.memory import Array
from tfbridge.storage.files import StorageOptions
from tfbridge.storage.patterns import Files, local_path, resolve
from tfbridge.storage.remote import is_remote
from tfbridge.storage.text import read_lines

LabelsLike: TypeAlias = Sequence[Any] | Array | str | None

_GAP = re.compile(r"[\s,;]+")
_INTEGER = re.compile(r"[-+]?[0-9]{1,18}")
_DECIMAL = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")


def with_suffixes(*suffixes: str) -> Callable[[str], bool]:
    return lambda name: name.lower().endswith(suffixes)


def labelled_files(
    files: Files,
    options: StorageOptions,
    *,
    wanted: Callable[[str], bool],
    labels: LabelsLike,
    classes: Sequence[str] | None,
) -> tuple[tuple[str, ...], Labels]:
    """The files that `files` names, and their labels."""
    paths = resolve(files, options, wanted=wanted)
    return paths, Labels(labels, paths, files)


class Labels:
    """The `index` and `label` fields."""

    def __init__(self, labels: LabelsLike, files: Sequence[str], pattern: Files) -> None:
        self.classes: list[str] | None = None
        self.values: Array | None = None
        if isinstance(labels, str) and labels != "folder":
            raise ValueError(f'labels must be a sequence or "folder", not {labels!r}')
        if labels is None:
            return
        values = np.asarray(_folders(files, pattern) if isinstance(labels, str) else labels)
        if values.shape[:1] != (len(files),):
            raise ValueError(
                f"there are {len(np.atleast_1d(values))} labels for {len(files)} files"
            )
        if values.dtype.kind == "O" and not all(isinstance(one, str) for one in values.flat):
            raise ValueError("labels must be all numbers or all names, with none missing")
        if values.dtype.kind in "OSU":
            names, values = np.unique(values.astype(str), return_inverse=True)
            self.classes = names.tolist()
        python_floats = values.dtype.kind == "f" and not hasattr(labels, "dtype")
        narrow = python_floats and fits_float32(values)
        self.values = values.astype(np.float32 if narrow else values.dtype.newbyteorder("="))

    @property
    def features(self) -> dict[str, Feature]:
        if self.values is None:
            return {"index": Int()}
        declare = Float if self.values.dtype.kind == "f" else Int
        return {"index": Int(), "label": declare(self.values.shape[1:], dtype=self.values.dtype)}

    def columns(self, refs: Refs) -> Columns:
        columns: Columns = {"index": refs.file.copy()}
        if self.values is not None:
            columns["label"] = self.values[refs.file]
        return columns


def _folders(files: Sequence[str], patterns: Files) -> list[str]:
    """Each file's class: the first folder below a given directory, or else the one it is in."""
    listed = patterns if isinstance(patterns, list | tuple) else [patterns]
    named = {os.fspath(one) for one in listed if isinstance(one, str | os.PathLike)} - set(files)
    roots = [(root if is_remote(root) else local_path(root)).rstrip("/") + "/" for root in named]
    roots.sort(key=len, reverse=True)
    folders = []
    for file in files:
        root = next((root for root in roots if file.startswith(root)), None)
        if root is None:
            folders.append(os.path.basename(os.path.dirname(os.path.abspath(redacted(file)))))
            continue
        folder, slash, _ = redacted(file).removeprefix(redacted(root)).lstrip("/").partition("/")
        if not slash:
            raise ValueError(
                f'labels="folder" needs a folder for each class; {redacted(file)!r} is in none'
            )
        folders.append(folder)
    return folders


def read_list(
    path: str | os.PathLike[str], root: str | os.PathLike[str] | None
) -> tuple[list[str], list[Any] | None]:
    """The files and any labels of `path [label]` lines."""
    name = local_path(path)
    folder = os.path.dirname(name) if root is None else local_path(root)
    entries = []
    for number, line in read_lines(name):
        entry = _entry(folder, line)
        if entry:
            entries.append((number, *entry))
        elif line.strip(",;") and not line.startswith(("#", "sep=")):
            raise FileNotFoundError(
                f"{name!r}, line {number}: {line[:200]!r} names no file under "
                f"{os.path.abspath(folder)!r}. Lines are `path` or `path label`, with no header; "
                "give root= if the files are elsewhere"
            )
    if not entries:
        raise FileNotFoundError(f"{name!r} lists no files")
    kinds = [(_kind(label), number, label) for number, _, label in entries]
    for kind, number, label in kinds:
        if kind != kinds[0][0] and {kind, kinds[0][0]} != {int, float}:
            found, first = (
                f"the label {one!r}" if one else "no label" for one in (label, kinds[0][2])
            )
            raise Error.at(name, f"line {number} has {found}, but line {kinds[0][1]} has {first}")
    labels = [kind(label) for kind, _, label in kinds if kind]
    return [file for _, file, _ in entries], labels or None


def _kind(label: str) -> type | None:
    if _INTEGER.fullmatch(label):
        return int
    return float if _DECIMAL.fullmatch(label) else str if label else None


def _entry(folder: str, line: str) -> tuple[str, str] | None:
    """Paths may hold spaces, so a line is split where that gives a file that exists."""
    line = line.rstrip(",; \t")
    gaps = reversed(list(_GAP.finditer(line)))
    for path, label in [*((line[: gap.start()], line[gap.end() :]) for gap in gaps), (line, "")]:
        for spelling in dict.fromkeys((path, path.strip('"').replace("\\", "/"))):
            if os.path.isfile(file := os.path.join(folder, spelling)):
                return file, label.strip('"')
    return None


class LabelledDataset(Dataset):
    """What `ImageDataset` and `VideoDataset` share."""

    _labels: Labels

    @property
    def classes(self) -> list[str] | None:
        """The name of each label, where labels came from folders or names."""
        return self._labels.classes

    @classmethod
    def from_list(
        cls,
        path: str | os.PathLike[str],
        root: str | os.PathLike[str] | None = None,
        **options: Any,
    ) -> Self:
        """Read the files that `path [label]` lines name, under `root` or else beside the list."""
        files, labels = read_list(path, root)
        build: Callable[..., Self] = cls
        return build(files, **{"labels": labels, **options})
