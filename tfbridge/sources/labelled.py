"""Sources with one item in each file: their labels, and lists that name them."""

from __future__ import annotations

import hashlib
import os
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, Self, TypeAlias

import numpy as np

from tfbridge.columns.kinds import Columns
from tfbridge.columns.memory import Array
from tfbridge.dataset import Dataset
from tfbridge.encoding.values import fits_float32
from tfbridge.errors import redacted
from tfbridge.features import Feature, Float, Int
from tfbridge.order.refs import Integers, Refs
from tfbridge.sources.class_folders import all_classes, folder_names
from tfbridge.sources.file_list import FileList
from tfbridge.sources.media_files import MediaKind
from tfbridge.storage.files import StorageOptions
from tfbridge.storage.patterns import Files

LabelsLike: TypeAlias = Sequence[Any] | Array | str | None


def labelled_files(
    files: Files,
    options: StorageOptions,
    *,
    wanted: MediaKind,
    labels: LabelsLike,
    classes: Sequence[str] | None,
    choose: Callable[[Sequence[str]], Integers] | None = None,
) -> tuple[tuple[str, ...], Labels]:
    """The files that `files` names, or the ones that `choose` picks, and their labels."""
    if isinstance(labels, str) and labels != "folder":
        raise ValueError(f'labels must be a sequence or "folder", not {labels!r}')
    names = None if classes is None else _checked_classes(classes)
    if labels is None and names is not None:
        raise ValueError('classes= numbers the labels, and there are none: give labels="folder"')
    listings = wanted.listings(files, options)
    paths = tuple(path for listing in listings for path in listing.paths)
    places = choose(paths).tolist() if choose else range(len(paths))
    if isinstance(labels, str):
        folders = folder_names(listings)
        names = names or all_classes(listings, set(folders), wanted, options)
        labels = [folders[place] for place in places]
    if choose and labels is not None and len(labels) != len(places):
        raise ValueError(f"there are {len(labels)} labels for {len(places)} segments")
    paths = tuple(paths[place] for place in places)
    return paths, Labels(labels, paths, names)


def _checked_classes(classes: object) -> list[str]:
    if isinstance(classes, str) or not isinstance(classes, Sequence | np.ndarray):
        raise TypeError(f"classes must be a list of names, not {type(classes).__name__}")
    if not len(classes) or not all(isinstance(name, str) for name in classes):
        raise ValueError("classes must hold one or more names, each a str")
    ((name, times),) = Counter(classes).most_common(1)
    if times > 1:
        raise ValueError(f"classes holds {str(name)!r} {times} times; give each name once")
    return list(map(str, classes))


class Labels:
    """The `index` and `label` fields."""

    def __init__(
        self, labels: Sequence[Any] | Array | None, files: Sequence[str], classes: list[str] | None
    ) -> None:
        self.classes = classes
        self.values: Array | None = None
        if labels is None:
            return
        values = np.asarray(labels)
        if values.shape[:1] != (len(files),):
            raise ValueError(
                f"there are {len(np.atleast_1d(values))} labels for {len(files)} files"
            )
        if values.dtype.kind == "O" and not all(isinstance(one, str) for one in values.flat):
            raise ValueError("labels must be all numbers or all names, with none missing")
        if values.dtype.kind in "OSU":
            found, places = np.unique(values.astype(str), return_inverse=True)
            self.classes = classes or found.tolist()
            numbers = {name: number for number, name in enumerate(self.classes)}
            given, values = values, np.array([numbers.get(n, -1) for n in found.tolist()])[places]
            _require_known(values >= 0, given, files)
        elif classes and values.ndim == 1:
            _require_known(np.isin(values, range(len(classes))), values, files)
        python_floats = values.dtype.kind == "f" and not hasattr(labels, "dtype")
        narrow = python_floats and fits_float32(values)
        self.values = values.astype(np.float32 if narrow else values.dtype.newbyteorder("="))

    @property
    def features(self) -> dict[str, Feature]:
        if self.values is None:
            return {"index": Int()}
        declare = Float if self.values.dtype.kind == "f" else Int
        return {"index": Int(), "label": declare(self.values.shape[1:], dtype=self.values.dtype)}

    @property
    def class_names(self) -> dict[str, list[str]]:
        return {"label": self.classes} if self.classes else {}

    def signature(self) -> object:
        return self.values is not None and hashlib.sha256(self.values.tobytes()).hexdigest()

    def columns(self, refs: Refs) -> Columns:
        columns: Columns = {"index": refs.file.copy()}
        if self.values is not None:
            columns["label"] = self.values[refs.file]
        return columns


def _require_known(known: Array, labels: Array, files: Sequence[str]) -> None:
    if not known.all():
        file, label = files[np.argwhere(~known)[0, 0]], labels[~known].tolist()[0]
        raise ValueError(
            f"{redacted(file)!r} has the label {label!r}, which is not in classes=; "
            "add that class, or leave its files out"
        )


class LabelledDataset(Dataset):
    """What the datasets of images, sounds and videos share."""

    _labels: Labels

    @property
    def classes(self) -> list[str] | None:
        """The name of each label, where labels came from folders or names, or as given."""
        return self._labels.classes

    @classmethod
    def from_list(
        cls,
        path: str | os.PathLike[str],
        root: str | os.PathLike[str] | None = None,
        **options: Any,
    ) -> Self:
        """Read the files that `path [label]` lines name, under `root` or else beside the list."""
        listed = FileList(path, root, options.get("storage_options"))
        if "labels" not in options:
            classes = options.get("classes")
            options["labels"] = listed.labels(
                None if classes is None else _checked_classes(classes)
            )
        build: Callable[..., Self] = cls
        data = build(listed.files, **options)
        if isinstance(options["labels"], str) and options.get("classes") is None:
            listed.require_same_folders(data.classes or ())
        return data
