"""What `labels="folder"` means: each file's class, and the classes that have no file."""

from __future__ import annotations

import fnmatch
import os
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

from tfbridge.errors import redacted
from tfbridge.sources.media_files import CLUTTER, SYSTEM_FOLDERS, MediaKind
from tfbridge.sources.splits import other_splits, require_same_numbers
from tfbridge.storage.files import StorageOptions
from tfbridge.storage.patterns import children, local_path
from tfbridge.storage.remote import is_remote
from tfbridge.storage.shard_sets import Listing

_DEEPEST = 8  # links may form a loop


def folder_names(listings: Sequence[Listing]) -> list[str]:
    """Each file's class: the first folder below a given directory, or else the one it is in."""
    roots = {redacted(_root(listing)) for listing in listings if listing.directory}
    names: dict[str, str] = {}
    found = []
    for file in (redacted(path) for listing in listings for path in listing.paths):
        folder = file[: file.rfind("/") + 1]
        if folder not in names:
            names[folder] = _class_of(file, roots)
        found.append(names[folder])
    return found


def all_classes(
    listings: Sequence[Listing], names: Collection[str], kind: MediaKind, options: StorageOptions
) -> list[str]:
    """`names` and the empty classes of a pattern, sorted, unless another split disagrees."""
    roots = dict.fromkeys(root for listing in listings for root in _searched(listing))
    # A list of files has the classes that it names, and so would the other splits' lists.
    folders = _Folders(kind, options, count_empty=bool(roots))
    classes = set(names)
    for root, glob in roots:
        classes |= folders.classes_in(root, glob, names, related_only=False)
    if not roots and (whole := folders.listed_whole(listings, names)):
        roots = {(whole, "*"): None}
    ordered = sorted(classes)
    for root, glob in roots:
        others = {
            other: folders.classes_in(other.path + "/", glob, classes, related_only=True)
            for other in other_splits(root, options)
        }
        require_same_numbers(root.rstrip("/"), ordered, others)
    return ordered


def _root(listing: Listing) -> str:
    pattern = listing.pattern
    return (pattern if is_remote(pattern) else local_path(pattern)).rstrip("/") + "/"


def _class_of(file: str, roots: Collection[str]) -> str:
    end = len(file)
    while roots and (end := file.rfind("/", 0, end)) >= 0:
        if file[: end + 1] in roots:
            folder, slash, _ = file[end:].lstrip("/").partition("/")
            if not slash:
                raise ValueError(
                    f'labels="folder" needs a folder for each class; {file!r} is in none'
                )
            return folder
    return os.path.basename(os.path.dirname(os.path.abspath(file)))


def _above_classes(paths: Sequence[str]) -> list[str]:
    folders = {path.rpartition("/")[0] for path in paths}
    whole = (folder if is_remote(folder) else os.path.abspath(folder) for folder in folders)
    return sorted({folder.rpartition("/")[0] + "/" for folder in whole})


def _searched(listing: Listing) -> Iterator[tuple[str, str]]:
    """The folders in which a pattern looks for classes, each with the glob that those match."""
    if listing.directory:
        yield _root(listing), "*"
    elif listing.names is not None:
        *above, last = _root(listing).split("/")[:-1]
        glob = "**" if last == "**" else above.pop() if above else ""
        if glob == "**":  # files at other depths have no one folder of classes
            start = "/".join([*above, ""])
            roots = _above_classes(listing.paths)
            if roots == _above_classes([start + "class/file"]):
                yield roots[0], "*"
        elif re.search(r"[*?[]", glob):
            yield from ((root, glob) for root in _above_classes(listing.paths))


@dataclass(frozen=True)
class _Folders:
    """Tells which folders are classes."""

    kind: MediaKind
    options: StorageOptions
    count_empty: bool

    def listed_whole(self, listings: Sequence[Listing], names: Collection[str]) -> str | None:
        """The local folder of classes that a list covers. One that omits some chose its own."""
        root, *more = _above_classes([path for listing in listings for path in listing.paths])
        if more or is_remote(root) or len(names) < 2:
            return None
        with suppress(PermissionError):
            rest = (name for name in self._subfolders(root, "*") if name not in names)
            if not any(self._is_class(root + name) for name in rest):
                return root
        return None

    def classes_in(
        self, root: str, glob: str, known: Collection[str], *, related_only: bool
    ) -> set[str]:
        with suppress(FileNotFoundError, PermissionError):
            found = self._subfolders(root, glob)
            if not related_only or any(name in known for name in found):
                return {name for name in found if name in known or self._is_class(root + name)}
        return set()

    def _subfolders(self, root: str, glob: str) -> list[str]:
        found = children(root, self.options).items()
        return fnmatch.filter(
            [n for n, folder in found if folder and n not in SYSTEM_FOLDERS], glob
        )

    def _is_class(self, folder: str) -> bool:
        """One with only other things than media, such as annotations, is no class."""
        empty = True
        try:
            for name in self._names_in(folder):
                if self.kind.includes(name):
                    return True
                empty = empty and bool(CLUTTER.fullmatch(name))
        except PermissionError:
            return False
        return empty and self.count_empty

    def _names_in(self, folder: str, depth: int = _DEEPEST) -> Iterator[str]:
        with suppress(FileNotFoundError):  # as some stores call an empty folder
            for name, is_folder in children(folder, self.options).items():
                if not is_folder:
                    yield name
                elif depth and name not in SYSTEM_FOLDERS:
                    yield from self._names_in(f"{folder}/{name}", depth - 1)
