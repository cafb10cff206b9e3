"""The node that reads a source."""

from __future__ import annotations

import copy
import hashlib
import zlib
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from tfbridge.columns.kinds import Columns, Given, for_examples
from tfbridge.columns.memory import Array
from tfbridge.columns.names import is_among, parts_of
from tfbridge.columns.sounds import at_usual_rate
from tfbridge.errors import flag
from tfbridge.features import at_rate
from tfbridge.order.files import Files, FileShuffle
from tfbridge.order.interleave import interleave
from tfbridge.order.refs import Block, Blocks, Computed, Integers, Refs, joined, unread
from tfbridge.order.shares import Part, Reader, Share
from tfbridge.runtime import queries
from tfbridge.runtime.catalog import OpenCatalog
from tfbridge.runtime.context import Context
from tfbridge.runtime.facts import concatenated
from tfbridge.runtime.node import IDENTITY, CursorAfter, Fact, Node, Place, Policy, Traits
from tfbridge.runtime.plan import Plan
from tfbridge.runtime.task import Loaded, Task
from tfbridge.source import Source
from tfbridge.stages.cutting import cut_from_whole, in_windows
from tfbridge.stages.positional import with_own_draws
from tfbridge.stages.read.rates import first_rate
from tfbridge.stages.read.scanning import StoredLengths, facts_by_file
from tfbridge.stages.read.selection import Listed, Selection
from tfbridge.storage.files import DataFile

_SIZED = (np.ndarray, list)


class _CannotSeekSteps(Exception):
    """The source must load whole records."""


class Added(NamedTuple):
    """The names of the fields that say which record an example is."""

    key: str | None = None
    position: str | None = None

    @staticmethod
    def checked(source: Source, with_key: Any, with_index: Any) -> Added:
        names: list[str | None] = []
        for default, given in (("key", with_key), ("index", with_index)):
            name = given if isinstance(given, str) else default * flag(f"with_{default}", given)
            if name == default == "index" and source.has_index:
                name = ""
            if name and name in [*names, *(parts_of(one)[0] for one in source.features)]:
                raise ValueError(
                    f"with_{default}={given!r} would hide the field that is also named {name!r}; "
                    f'give it another name, as in with_{default}="record_{default}"'
                )
            names.append(name or None)
        if names[1] and not source.countable:
            raise ValueError(
                "with_index needs each file's count, and counting these would fetch them all. "
                "Store them with `tfbridge index --to` and give that as index=, or use with_key"
            )
        return Added(*names)


_NONE_ADDED = Added()


class Read(Node):
    """Its origin is the counts that it learnt by reading: see `OpenCatalog.learnt`."""

    name = "source"
    source: Source
    _catalog: OpenCatalog | None = None
    _files: Files
    _first_indexes: Integers
    _lengths: dict[str, StoredLengths]

    def __init__(self, source: Source, policy: Policy, added: Added = _NONE_ADDED) -> None:
        self.source, self._policy, self._added = source, policy, added
        self._rates: dict[str, int] = {}  # of the sounds that declare none
        self.is_random, self.runs_users_code = source.random, source.signature() is None
        self.overlaps, self.whole = source.overlaps, source.whole
        super().__init__()

    def with_rates(self) -> Read:
        lenient = Read(self.source, Policy(skips=True, max_errors=2**62))
        sounds = self.source.sounds().items()
        unknown = [name for name, one in sounds if not getattr(one, "step", one).rate]
        self._rates = {name: rate for name in unknown if (rate := first_rate(lenient, name))}
        return self

    def own_traits(self) -> Traits:
        source = self.source
        return Traits(
            seeks=source.seekable,
            counted=source.countable,
            by_files=source.by == "files" or (source.by == "auto" and not source.seekable),
            skips=self._policy.skips,
            sliced=isinstance(source, Selection) and source.is_listed,
            rowwise=source.rowwise,
        )

    def describe(self) -> list[str]:
        source = self.source
        return [source.describe(), f"interleave({source.cycle_length}, {source.block_length})"]

    def title(self) -> str:
        files = len(self.source.files)
        name = self.source.describe().partition(" chosen as")[0]
        return f"{name}: {files:,} file{'s' * (files > 1)}"

    def why_uncounted(self) -> str:
        return "counting these files would fetch them all. Give index=, or use cache()"

    def why_by_files(self) -> str:
        if self.source.seekable:
            return 'each reader takes its own files. Use shard(by="records")'
        return "these files cannot seek, so each reader takes its own. Use cache() or lanes="

    def with_sources(self, change: Callable[[Source], Source]) -> Node:
        node = copy.copy(self)
        node.source = change(self.source)
        return node.over()

    def as_stored(self) -> Node:
        return self.with_sources(lambda source: source.changed(cycle_length=1))

    def signature(self) -> object:
        source = self.source
        stamps = [source.stamp(file) or source.version(file) for file in range(len(source.files))]
        named = source.files if self._added.key or self.runs_users_code else ()
        return (
            self.describe(),
            source.signature(),
            stamps,
            self._policy.skips,
            self._added,
            named,
        )

    def features(self) -> dict[str, Any]:
        sounds = self.source.sounds()
        rated = {name: at_rate(sounds[name], rate) for name, rate in self._rates.items()}
        return {**self.source.features, **sounds, **rated}

    def class_names(self) -> dict[str, list[str]]:
        return dict(self.source.class_names)

    def field_names(self) -> list[str] | None:
        names = [*self.source.features]
        return [*names, *filter(None, self._added)] if names else None

    def changer(self, field: str) -> str | None:
        return "the source's random draws" if self.source.is_drawn(field) else None

    def has_steps(self, field: str, lead: str) -> bool | None:
        return False if field in self._added else self.source.has_steps(field, lead)

    def stored_counts(self, files: int, readers: int) -> Integers:
        source = self.source
        if isinstance(source, Selection) and source.is_listed:
            return source.unlisted(unread(np.arange(0)))[0][:files]
        return self._counts(files) if source.countable else super().stored_counts(files, readers)

    def stored_records(self, refs: Refs, readers: int) -> Integers:
        source = self.source
        if isinstance(source, Selection) and source.is_listed:
            refs = source.unlisted(refs)[1]
        return refs.record

    def may_vary(self, field: str) -> bool:
        return field not in self._added and self.source.may_vary(field)

    def lengths_of(self, field: str, refs: Refs) -> Integers:
        if field not in self._lengths:
            # A bad record is left for the reader that loads it, in its place and under its policy.
            lenient = copy.copy(self)
            lenient._policy = self._policy._replace(skips=True)
            self._lengths[field] = StoredLengths(lenient, _catalog_of(self), field)
        return self._lengths[field].of(refs)

    def facts(self, fact: Fact) -> Array | None:
        by_file = None if fact.field in self._added else self._facts_by_file(fact)
        if by_file is None:
            return None
        values = concatenated(by_file, fact)
        places = self._stored_places(np.array([*map(len, by_file)]))
        return values if places is None else values[places]

    def selected(self, positions: Integers) -> Node | None:
        if self.source.cycle_length > 1 and self.traits.seeks:
            return None  # which keeps their order
        counts = self._counts()
        places = self._stored_places(counts)
        chosen = Listed(positions if places is None else np.sort(places[positions]), counts)
        return self.with_sources(lambda source: Selection(source, chosen)).with_own_cuts()

    @property
    def keeps_order_in_runs(self) -> bool:
        return self.source.cycle_length == 1

    def _facts_by_file(self, fact: Fact) -> list[Array] | None:
        source = self.source
        if isinstance(source, Selection):
            inner = copy.copy(self)
            inner.source = source.source
            whole = inner.over()._facts_by_file(fact)
            return whole and [source.chosen_of(file, values) for file, values in enumerate(whole)]
        if fact.field == IDENTITY:
            return self._identities()
        if not (source.caches_facts or (fact.is_length and fact.field in source.sounds())):
            return None
        with queries.opened(Plan(self), Reader()) as stream:
            by_file = facts_by_file(stream.root, _catalog_of(stream.root), fact)
        source.after_pass()
        return by_file

    def _counts(self, files: int | None = None) -> Integers:
        with queries.opened(Plan(self), Reader()) as stream:
            return _catalog_of(stream.root).counts(np.arange(len(self.source.files))[:files])

    def _identities(self) -> list[Array]:
        numbers = []
        for file, count in enumerate(self._counts().tolist()):
            name = self.source.records_name(file) or (id(self.source), file)
            first = int.from_bytes(hashlib.sha256(ascii(name).encode()).digest()[:8]) >> 2
            numbers.append(first + np.arange(count))
        return numbers

    def _stored_places(self, counts: Integers) -> Integers | None:
        """If files are interleaved: where each row lies, were they laid end to end."""
        if self.source.cycle_length == 1:
            return None
        bounds = pairwise([0, *np.cumsum(counts).tolist()])
        files = ([Computed(unread, stop, start)] for start, stop in bounds)
        order = interleave(
            files, min(self.source.cycle_length, len(counts)), self.source.block_length
        )
        return np.concatenate([counts[:0], *(block.resolve().record for block in order)])

    def file_count(self, readers: int) -> int:
        return len(self.source.files)

    def locate(self, ref: Refs, readers: int, field: str | None = None) -> Place:
        file, record = int(ref.file[0]), int(ref.record[0])
        return Place(
            DataFile.named(self.source.files[file]).name,  # without a URL's secrets
            self.source.stored_number(file, record),
            self._policy,
            partial(self._catalog.source.offsets, ref) if self._catalog else list,
            partial(self.source.record_name, file, record),
        )

    def opened(self, context: Context) -> Node:
        node, source = copy.copy(self), self.source
        node.context, node._catalog = context, OpenCatalog(source, self._policy, context)
        context.resources.callback(node._catalog.close)
        node._lengths = {}
        context.resources.callback(node._lengths.clear)
        node._catalog.recall(context.origin)
        if self._added.position:
            files = np.arange(len(source.files))
            is_listed = isinstance(source, Selection) and source.is_listed
            counts = self.stored_counts(len(files), 1) if is_listed else node._catalog.counts(files)
            node._first_indexes = np.cumsum(counts) - counts
        own = context.reader if context.is_independent else None
        node._files = Files(
            node._catalog, source.cycle_length, source.block_length, whole_files_for=own
        )
        return node

    def count(self, epoch: int) -> int:
        return self._files.length()

    def order(self, epoch: int, share: Share | None, skipped: int) -> Blocks:
        return self._files.blocks(epoch, share)

    def block(self, epoch: int, share: Share | None) -> Block:
        files = self._files
        if self.source.seekable and files.cycle_length == 1 and files.shuffle is None:
            files = replace(files, shuffle=FileShuffle(None, at_once=True))
        return joined(files.blocks(epoch, share))

    def sliced(self, part: Part) -> Node:
        return self._over_files(replace(self._files, part=self._files.part.then(part)))

    def with_files_shuffled(self, shuffle: FileShuffle) -> Node | None:
        is_taken = self._files.shuffle is not None
        return None if is_taken else self._over_files(replace(self._files, shuffle=shuffle))

    def record_bytes(self) -> int:
        assert self._catalog
        return self._catalog.record_bytes()

    def dry_run(self, skipped: Callable[[], Blocks]) -> None:
        assert self._catalog
        self._catalog.dry_run(skipped)

    def origin_after(self, blocks: Sequence[Block]) -> CursorAfter:
        assert self._catalog
        learnt = self._catalog.learnt
        return lambda rows: learnt

    def bytes_read(self, refs: Refs) -> int:
        assert self._catalog
        return self._catalog.source.bytes_read(refs)

    def load(self, refs: Refs, task: Task) -> Loaded:
        if task.window:
            with suppress(_CannotSeekSteps):
                return task.sound(self, Loaded(refs, {}), lambda rows: self._steps(rows.refs, task))
            return cut_from_whole(self, refs, task)
        return task.sound(self, Loaded(refs, {}), lambda rows: self._columns(rows.refs, task)).only(
            task.fields
        )

    def _steps(self, refs: Refs, task: Task) -> Columns:
        assert self._catalog and task.window
        source, window = self._catalog.source, task.window
        steps = {name: window.steps(name, refs, task.scratch) for name in window.offsets}
        repeated = [name for name in source.features if name in window.repeated]
        if (columns := source.load_steps(refs, steps, repeated, task.memory)) is None:
            raise _CannotSeekSteps
        for name, offsets in window.offsets.items():
            columns[name] = in_windows(columns[name], len(refs), offsets)
        return self._completed(columns, refs, window.repeated)

    def _columns(self, refs: Refs, task: Task) -> Columns:
        assert self._catalog
        source, count, fields = self._catalog.source, len(refs), task.fields
        if source.random and self.context.twin:
            salt = np.full(count, zlib.crc32(repr(self.context.twin).encode()))
            refs = with_own_draws(refs.moved(0), salt)
        wanted = [name for name in source.features if is_among(name, fields)] if fields else []
        if not wanted:
            columns = source.load(refs, task.memory)
        else:
            columns = source.load_fields(refs, wanted, task.memory)
        if Given in map(type, columns.values()):
            columns = for_examples(columns, for_batch=task.for_batch)
        task.sizes.append(source.bytes_read(refs))
        for name, column in columns.items():
            if isinstance(column, _SIZED) and len(column) != count:
                rows = f"{len(column)} rows of {name!r} for {count} records"
                raise ValueError(f"{type(source).__name__}.load gave {rows}")
        return self._completed(columns, refs, fields)

    def _completed(self, columns: Columns, refs: Refs, fields: Collection[str] | None) -> Columns:
        assert self._catalog
        for name in self._rates.keys() & columns.keys():
            columns[name] = at_usual_rate(columns[name], self._rates[name])
        key, index = self._added
        if key and is_among(key, fields):
            columns[key] = self._catalog.source.keys(refs)
        if index and is_among(index, fields):
            columns[index] = self._first_indexes[refs.file] + self.stored_records(refs, 1)
        return columns

    def _over_files(self, files: Files) -> Node:
        node = copy.copy(self)
        node._files = files
        return node


def _catalog_of(opened: Node) -> OpenCatalog:
    assert isinstance(opened, Read) and opened._catalog
    return opened._catalog
