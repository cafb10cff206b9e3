"""A prepared folder: its metadata files, and the names of its shards."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tfbridge.errors import CorruptDataError, UnsupportedError
from tfbridge.storage import record_index
from tfbridge.storage.files import DataFile, StorageOptions
from tfbridge.storage.patterns import local_path
from tfbridge.storage.remote import forget_listings, is_remote, is_web, redacted
from tfbridge.storage.text import read_text

INFO = "dataset_info.json"
_NO_SUCH_FILE = "tfbridge-asks-for-no-file"
_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"
_MOST_SHARDS = 1_000_000
_MOST_RECORDS_IN_A_SHARD = 10**10
_SIGNS_OF_ANOTHER_FORM = (
    AttributeError,
    LookupError,
    OverflowError,
    RecursionError,
    TypeError,
    ValueError,
)


@dataclass(frozen=True)
class _Split:
    template: str
    shards: int
    lengths: list[int] | None  # the oldest folders have none


class Folder:
    def __init__(self, directory: str | os.PathLike[str], options: StorageOptions) -> None:
        text = os.fsdecode(directory)
        root = text if is_remote(text) else local_path(text)
        # A signature for the whole folder goes after each file's name.
        root, mark, query = root.partition("?") if is_web(root) else (root, "", "")
        self._root, self._query = root.removesuffix("/"), mark + query
        self.options = options
        self._may_hide = False  # a store that allows no listing gives 403 for what is not there
        forget_listings()
        self.info = self.json(INFO)
        self._may_hide = is_remote(root)
        if self.info is None:
            raise FileNotFoundError(self._not_prepared())
        with self.reading(INFO):
            stored = self.info.get("fileFormat", "tfrecord")
            formats = [stored, *self.info.get("alternativeFileFormats", ())]
            self._name = str(self.info["name"])
            self.splits = {str(one["name"]): _split(one) for one in self.info.get("splits", ())}
        for name, split in self.splits.items():
            if split.shards > _MOST_SHARDS or max(split.lengths or [0]) > _MOST_RECORDS_IN_A_SHARD:
                raise UnsupportedError.at(
                    self.shown(INFO),
                    f"split {name!r} is above the limit of {_MOST_SHARDS:,} shards of "
                    f"{_MOST_RECORDS_IN_A_SHARD:,} records; correct its counts",
                )
        if "tfrecord" not in formats:
            problem = f"the shards are {stored!r} files; prepare them with file_format='tfrecord'"
            raise UnsupportedError.at(self.shown(INFO), problem)

    def path(self, name: str) -> str:
        return f"{self._root}/{name}{self._query}"

    def shown(self, name: str) -> str:
        return redacted(self.path(name))

    def text(self, name: str) -> str | None:
        """A metadata file, or None if there is none."""
        try:
            return read_text(DataFile.named(self.path(name), self.options))
        except (FileNotFoundError, NotADirectoryError):
            return None
        except PermissionError:
            if self._may_hide and self._hides_what_is_missing():
                return None
            raise

    def _hides_what_is_missing(self) -> bool:
        try:
            DataFile.named(self.path(_NO_SUCH_FILE), self.options).stamp()
        except OSError as error:
            return isinstance(error, PermissionError)
        return False

    def json(self, name: str) -> Any:
        text = self.text(name)
        with self.reading(name):
            return None if text is None else json.loads(text)

    @contextmanager
    def reading(self, name: str) -> Iterator[None]:
        """Blame a metadata file for not having the form that TFDS writes."""
        try:
            yield
        except _SIGNS_OF_ANOTHER_FORM as error:
            problem = f"this is not as TFDS writes it ({type(error).__name__}: {error})"
            raise CorruptDataError.at(self.shown(name), problem) from None

    def shard(self, split: str, number: int) -> str:
        """A shard's path. A local one must exist; a remote one is asked for when it is read."""
        path, total = self.place_of(split, number), self.splits[split].shards
        if not is_remote(self._root) and not os.path.isfile(path):
            raise FileNotFoundError(
                f"shard {number} of the {total} in split {split!r} is missing: {path!r}. Finish "
                "copying the folder, or slice the split to the shards that you have"
            )
        return path

    def place_of(self, split: str, number: int) -> str:
        total = self.splits[split].shards
        digits = max(5, len(str(total)))
        index, count = f"{number:0{digits}}", f"{total:0{digits}}"
        values = {
            "DATASET": self._name,
            "SPLIT": split,
            "FILEFORMAT": "tfrecord",
            "SHARD_INDEX": index,
            "NUM_SHARDS": count,
            "SHARD_X_OF_Y": f"{index}-of-{count}",
        }
        with self.reading(INFO):
            name = re.sub(r"\{(\w+)\}", lambda found: values[found[1]], self.splits[split].template)
            if ".." in name.split("/") or "::" in name:
                raise ValueError(f"the shard {name!r} is outside the folder")
        return self.path(name)

    def lengths(self, split: str) -> list[int]:
        """The records in each shard, counted only if the metadata does not say."""
        if (known := self.splits[split].lengths) is not None:
            return known
        counted = []
        for number in range(self.splits[split].shards):
            index = record_index.scanned(
                DataFile.named(self.shard(split, number), self.options), None
            )
            if index.damage:
                raise index.damage
            counted.append(len(index.offsets) - 1)
        return counted

    def _not_prepared(self) -> str:
        message = f"{self.shown(INFO)!r} does not exist; give a folder that TFDS prepared"
        below = [] if is_remote(self._root) else ["*", "*/*", "*/*/*"]
        found = [str(one.parent) for at in below for one in Path(self._root).glob(f"{at}/{INFO}")]
        return message + (f", such as {sorted(found)[:5]}" if found else ", down to its version")


def _split(entry: Any) -> _Split:
    lengths = [int(length) for length in entry.get("shardLengths", ())]
    # Where a folder has both, numShards is often left over from an older version.
    shards = len(lengths) or int(entry.get("numShards", 0))
    if min([shards, *lengths]) < 0:
        raise ValueError(f"the counts of split {entry['name']!r} are impossible")
    return _Split(entry.get("filepathTemplate") or _TEMPLATE, shards, lengths or None)
