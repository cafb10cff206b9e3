"""What a format must supply. Order, sharding, threads and errors are the runtime's.

Every name that a source needs can be imported from here.
"""

from __future__ import annotations

import copy
import os
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, Self

from tfbridge.columns.kinds import Columns
from tfbridge.columns.memory import Memory
from tfbridge.errors import redacted
from tfbridge.features import Audio, Feature, FeatureList, cell_of
from tfbridge.order.refs import Integers, Refs
from tfbridge.order.shares import Reader
from tfbridge.storage.disk_cache import DiskCache
from tfbridge.storage.files import DataFile
from tfbridge.storage.remote import is_remote
from tfbridge.storage.sizes import sizes_of

__all__ = ["Columns", "Integers", "Memory", "Reader", "Refs", "Source"]


class Source(ABC):
    """Says how to list a format's records and how to load a batch of them.

    A source must be picklable. Each pass works on its own shallow copy, between `open` and
    `close`, and calls the other methods from several threads at once.
    """

    files: tuple[str, ...]
    features: Mapping[str, Any]
    seekable: bool = True
    """Whether `load` can fetch any record by number. If not, the source also implements `scan`."""

    countable: bool = True
    """Whether counting every file is affordable. If not, readers share whole files and vote."""

    random: bool = False
    """Whether what `load` gives for a record depends on `refs.epoch`."""

    overlaps: bool = False
    """Whether neighbouring records share values, so that a split must not part them."""

    whole: str | None = None
    """If they overlap, the field that says which video or volume each is cut from."""

    has_index: bool = False
    """Whether its field `index` is each record's position already."""

    class_names: Mapping[str, list[str]] = MappingProxyType({})
    """What the numbers of each label field stand for, where that is known."""

    rowwise: bool = False
    """Whether `load` gives a record the same beside any others. It may then get several batches."""

    cycle_length: int = 1
    """How many files are interleaved, as in tf.data."""

    block_length: int = 1
    """How many records are taken from each in turn."""

    by: str = "auto"
    """How readers share it, as in `Dataset.shard`."""

    reader = Reader()
    """Whose copy this is, from just before `open`."""

    scan_bytes = 0
    """About how many bytes `scan` should give at a time, from just before it is called."""

    _shared_names: set[str] | None = None

    def open(self) -> None:  # noqa: B027
        """Set up what one pass needs, such as open files."""

    def close(self) -> None:  # noqa: B027
        """Release what `open` set up."""

    def after_pass(self) -> None:  # noqa: B027
        """Raise what only the end of a pass can show. The first reader calls it on the original."""

    @abstractmethod
    def count(self, file: int) -> int:
        """The number of records in `files[file]`.

        For a damaged file, raise `CorruptDataError.at(...)` with `record` set to the number of
        intact records before the damage.
        """

    def known_counts(self) -> Integers | None:
        """Every file's count, if that takes no reading. `count` is then never called."""
        return None

    def piece_length(self, file: int) -> int:
        """For a source that cannot seek: `scan` starts cheaply at any multiple of this.

        `shuffle()` then shuffles pieces of this many records, not only whole files.
        """
        raise NotImplementedError

    def scan(self, file: int, start: int, stop: int | None) -> Iterator[Refs]:
        """Read records `start` to `stop` in sequence, as references that hold what `load` needs."""
        raise NotImplementedError(f"{type(self).__name__} cannot seek, so it must implement scan")

    @abstractmethod
    def load(self, refs: Refs, memory: Memory) -> Columns:
        """Load a column for each field, allocating arrays with `memory.empty`.

        For a bad record, raise `CorruptDataError.at(...)`.
        """

    def load_fields(self, refs: Refs, fields: Collection[str], memory: Memory) -> Columns:
        """As `load`, when only these of the `features` will be read. Others may be left out."""
        return self.load(refs, memory)

    def stepwise(self, named: Collection[str], repeated: Collection[str]) -> Source:
        """A source of the same records, for `windows` to take steps of the `named` fields from."""
        return self

    def load_steps(
        self, refs: Refs, steps: Mapping[str, Integers], repeated: Collection[str], memory: Memory
    ) -> Columns | None:
        """Some steps of each record, without the others; None to have them cut from `load`'s.

        `steps` has a line of positions for each reference, and that field's column a row for each
        position. The `repeated` fields are as in `load`.
        """
        return None

    def lengths(self, file: int, field: str) -> Integers | None:
        """A field's length in each record of a counted file, if that takes no loading."""
        return None

    def has_steps(self, field: str, lead: str) -> bool | None:
        """Whether a field's first axis is time, given that `lead`'s is. None if not declared."""
        own, leading = (self.features.get(name) for name in (field, lead))
        if not (isinstance(own, Feature) and isinstance(leading, Feature)):
            return None
        if isinstance(leading, FeatureList):
            return isinstance(own, FeatureList)
        return own.shape[:1] == leading.shape[:1] != ()

    def record_name(self, file: int, record: int) -> str:
        """What the file calls a record, if anything. It may be asked of a source that is closed."""
        return ""

    def bytes_read(self, refs: Refs) -> int:
        """About how much memory loading these takes beside its result, to bound a task.

        It may be asked before they are loaded.
        """
        return int(refs.size.sum()) if refs.carried else 0

    def sizes(self, file: int) -> Integers:
        """For a source that cannot seek: the `size` that `scan` gives each record.

        With this, resuming does not scan the files that were finished.
        """
        raise NotImplementedError

    def describe(self) -> str:
        """The format and the options that decide what a record is; saved state must match it."""
        return type(self).__name__

    def fingerprint(self, file: int) -> object:
        """Plain values that tell a file from another of its name; saved state must match them."""
        name = self.files[file]
        return DataFile.named(name).fingerprint() if os.path.isfile(name) else None

    def signature(self) -> object:
        """Plain values that, with each file's `stamp`, decide all that `load` gives.

        With None, facts are not cached, and `cache()` asks for a version.
        """
        return None

    def stamp(self, file: int) -> tuple[str, object] | None:
        """Where a file is, and plain values that change whenever it does."""
        if not os.path.isfile(name := self.files[file]):
            return None
        data = DataFile.named(name)
        return data.location, tuple(data.stamp())

    def records_name(self, file: int) -> object:
        """The same for two files, of any sources, whose records are the same. None if unknown."""
        return None

    def sounds(self) -> dict[str, Any]:
        """The declarations of the fields that are decoded by `tb.Audio`."""
        return {name: one for name, one in self.features.items() if isinstance(cell_of(one), Audio)}

    def is_drawn(self, field: str) -> bool:
        """Whether this field depends on the epoch."""
        return self.random

    def may_vary(self, field: str) -> bool:
        """Whether this field's shape may differ between records, as far as padding goes."""
        if field in (sounds := self.sounds()):
            return bool(sounds[field].variable or getattr(sounds[field], "length", None) is None)
        return bool(getattr(self.features.get(field), "variable", field not in self.features))

    @property
    def caches_facts(self) -> bool:
        """Whether a field's values are worth keeping for each file."""
        return self.signature() is not None

    def file_sizes(self, files: Sequence[int]) -> list[int | None]:
        """Saved state must match these too."""
        return sizes_of([name for file in files if not is_remote(name := self.files[file])])

    def stored_number(self, file: int, record: int) -> int:
        """What errors call a record, if the source numbers only some of its file's."""
        return record

    def offers(self, method: str) -> bool:
        """Whether an optional method is implemented."""
        return getattr(type(self), method) is not getattr(Source, method)

    def through(self, disk: DiskCache) -> Source:
        """The same source, which keeps what it fetches from remote files in that cache."""
        return self

    def changed(self, **attributes: Any) -> Self:
        """A shallow copy with other attributes."""
        other = copy.copy(self)
        vars(other).update(attributes)
        return other

    def version(self, file: int) -> tuple[int, int] | None:
        """A file's size and time, if they are cheap to get. A change during a pass is an error."""
        return None

    def offsets(self, refs: Refs) -> list[int] | None:
        """Each record's byte offset, if the format has such a thing."""
        return None

    def keys(self, refs: Refs) -> list[str]:
        """The `key` field of each record."""
        pairs = zip(refs.file.tolist(), refs.record.tolist(), strict=True)
        return [f"{self._key_name(file)}:{record}" for file, record in pairs]

    def _key_name(self, file: int) -> str:
        """What keys call a file. URLs that differ only in their secrets gain `#` and its number."""
        given = self.files[file]
        if (shown := redacted(given)) == given:
            return given
        if self._shared_names is None:
            counts = Counter(map(redacted, set(self.files)))
            self._shared_names = {name for name, count in counts.items() if count > 1}
        return f"{shown}#{file}" if shown in self._shared_names else shown
