"""The class of every dataset, and the methods that derive one from another."""

from __future__ import annotations

import copy
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NoReturn, Self

import numpy as np
import torch
from torch.utils.data import IterableDataset

from tfbridge.columns.memory import Memory
from tfbridge.compat import accelerate, trainers
from tfbridge.errors import Error, flag, one_of, whole_number
from tfbridge.indexed import IndexedDataset
from tfbridge.ipc.shared import is_spawning
from tfbridge.order.shares import Reader
from tfbridge.runtime import queries
from tfbridge.runtime.epochs import Epochs
from tfbridge.runtime.explaining import explained
from tfbridge.runtime.facts import checked_facts
from tfbridge.runtime.iterator import DatasetIterator
from tfbridge.runtime.lineage import Lineage
from tfbridge.runtime.node import Fact, Node, Policy
from tfbridge.runtime.peers import Peers, peers_for
from tfbridge.runtime.placement import MAX_THREADS, Rank, plan_rank, this_reader
from tfbridge.runtime.plan import Plan
from tfbridge.source import Source
from tfbridge.stages.batch import Batch
from tfbridge.stages.bucket import Bucket
from tfbridge.stages.cache import cached
from tfbridge.stages.concatenate import Concatenate
from tfbridge.stages.filter import Filter
from tfbridge.stages.flat_map import FlatMap
from tfbridge.stages.map import Map
from tfbridge.stages.pack import Pack
from tfbridge.stages.pad import Collate, Pad
from tfbridge.stages.read import Added, Read
from tfbridge.stages.repeat import Repeat
from tfbridge.stages.sample import Sample
from tfbridge.stages.select import selected
from tfbridge.stages.shuffle import Shuffle
from tfbridge.stages.slice import Slice
from tfbridge.stages.split import parts_of
from tfbridge.stages.transform import transformed
from tfbridge.stages.windows import Windows
from tfbridge.storage.disk_cache import DiskCache
from tfbridge.storage.patterns import local_path
from tfbridge.vision.policies import Ops

MAX_READ_AHEAD = MAX_LANES = 65_536


class Dataset(IterableDataset[Any]):
    """A picklable `IterableDataset` of dicts. Its methods return new datasets.

    Each record is delivered once per epoch over all ranks and workers, and every rank takes the
    same number of steps.

    ```python
    data = tb.TFRecordDataset("train-*.tfrecord")
    batches = data.shuffle().batch(8)
    ```

    Args:
        source: what to read.
        on_error: `"skip"` logs a damaged or mismatched record and reads on.
        max_errors: how many different faults one reader may skip in a pass.
        with_key: add the field `key`, each record's file and place; or one of this name.
        with_index: add the field `index`, the record's position in the stored order; or one of
            this name. It counts every file first.
    """

    def __init__(
        self,
        source: Source,
        *,
        on_error: str = "raise",
        max_errors: int = 100,
        with_key: bool | str = False,
        with_index: bool | str = False,
    ) -> None:
        if not isinstance(source, Source):
            raise TypeError(f"Dataset takes a Source, not {source!r}; try tb.TFRecordDataset")
        if not source.files:
            raise ValueError("a Source must name at least one file, if only as a label")
        one_of("on_error", on_error, ("raise", "skip"))
        policy = Policy(on_error == "skip", whole_number("max_errors", max_errors))
        root = Read(source, policy, Added.checked(source, with_key, with_index)).with_rates()
        self._adopt(Plan(root), Lineage().then(root))

    def _adopt(self, plan: Plan, lineage: Lineage) -> None:
        plan.check_lanes()
        self._plan, self._epochs = plan, Epochs(lineage)
        self._parent_rank: Rank | None = None
        self._parent_peers: Peers | None = None
        self._length: queries.Length | None = None  # once it has been asked for
        peers_for(plan)  # so that this rank can be seen not to read what another does

    @property
    def files(self) -> list[str]:
        """The files that the patterns matched, in order."""
        return self._plan.files

    @property
    def features(self) -> dict[str, Any]:
        """What each stored field holds, before any `map` or `transform`."""
        return self._plan.root.features()

    def count(self) -> int:
        """The examples in an epoch over all ranks, where `len()` is this rank's items.

        It raises `TypeError` if the dataset is endless, or its count is unknown.
        """
        rank = plan_rank(self._plan, self._parent_rank)
        return queries.examples(self._plan, rank, self._counted_epoch(rank))

    def column(self, field: str) -> Any:
        """A stored field of every example, in order: a tensor, or a list of strings.

        Only that field is read, once; later calls find it in the index cache.

        ```python
        labels = data.column("label")
        ```
        """
        values = checked_facts(self._plan.root, Fact(field, False, "column"))
        return values.tolist() if values.dtype == object else Memory().tensor(values)

    def lengths(self, field: str) -> torch.Tensor:
        """The length of a stored field's first axis in every example. Otherwise as `column`."""
        return torch.from_numpy(checked_facts(self._plan.root, Fact(field, True, "lengths")))

    def select(self, rows: Any) -> Self:
        """Those examples: a boolean mask, a slice, or positions in any order and with repeats.

        Positions need data that can seek. The length stays known, as it does not after `filter`.

        ```python
        flowers = data.select(data.column("label") == 0)
        ```
        """
        return self._over(selected(self._plan.root, rows))

    def split(
        self,
        fractions: Sequence[float],
        *,
        seed: int = 0,
        stratify: str | None = None,
        group: str | None = None,
    ) -> list[Self]:
        """Random parts that cover the data, and never change with the epoch or the readers.

        ```python
        train, valid = data.split([0.9, 0.1], stratify="label")
        ```

        Args:
            fractions: one for each part, adding up to 1; or counts that add up to `count()`.
            stratify: a field whose proportions each part keeps.
            group: a field whose equal values stay together. Sizes are then approximate.
        """
        return [*map(self._over, parts_of(self._plan.root, fractions, seed, stratify, group))]

    def sample(
        self, weights: Any, count: int | None = None, *, seed: int = 0, replacement: bool = True
    ) -> Self:
        """Draw `count` examples in each epoch, by a weight for each. The data must seek.

        By default as many are drawn as there are; without replacement, as have a weight.

        ```python
        labels = data.column("label")
        balanced = data.sample(1 / labels.bincount()[labels])
        ```
        """
        return self._then(Sample(self._plan.root, weights, count, seed, replacement))

    def indexed(self) -> IndexedDataset:
        """A map-style dataset of epoch 0's rows, unsharded. The data must seek.

        `[i]` gives an example and `[rows]` a batch. Random stages take their seed from torch's
        generator at each fetch.

        ```python
        example = data.indexed()[17]
        ```
        """
        draws = self._plan.traits.draws or any(one.random for one in self._plan.sources)
        return IndexedDataset(self._plan, is_random=bool(draws))

    def cache(
        self, directory: str | os.PathLike[str] | None = None, *, version: str | int | None = None
    ) -> Self:
        """Store what the chain gives at this point, on first use, and read that from then on.

        The result can seek, whatever the data was.

        ```python
        short = data.filter(lambda one: len(one["tokens"]) < 3).cache(version="short-1")
        ```

        Args:
            directory: where, if not in the cache directory. Processes that see one share the work.
            version: needed if the chain has a function. Give a new one whenever that changes.
        """
        plan = replace(self._plan, root=cached(self._plan.root, directory, version), by="auto")
        return self._with(plan, Lineage())

    def shuffle(
        self, buffer_size: int | None = None, *, seed: int = 0, shuffle_files: bool = True
    ) -> Self:
        """Shuffle, differently in each epoch.

        With no size, this is a uniform permutation where the source can seek; otherwise shuffled
        files are interleaved through a buffer of 256 MiB. With a size, it is tf.data's buffer,
        after shuffling the file order; with `shuffle_files=False` the order is exactly tf.data's.

        ```python
        shuffled = data.shuffle(seed=1)
        ```
        """
        return self._then(Shuffle(self._records("shuffle"), buffer_size, seed, shuffle_files))

    def repeat(self, count: int | None = None) -> Self:
        """Run `count` epochs in one pass; with None or -1, for ever."""
        return self._then(Repeat(self._plan.root, count))

    def take(self, n: int) -> Self:
        """Keep the first `n` records over all readers, or after `batch` the first `n` steps."""
        return self._then(Slice(self._plan.root, "take", n))

    def skip(self, n: int) -> Self:
        """Leave out the first `n` records over all readers, or after `batch`, `n` steps.

        To hold out a validation set, see `split`.
        """
        return self._then(Slice(self._plan.root, "skip", n))

    def batch(
        self,
        batch_size: int,
        *,
        drop_last: bool = False,
        pad: float | Mapping[str, float] | None = None,
        axis: Mapping[str, int | Sequence[int]] | None = None,
        collate: Callable[[list[Any]], Any] | None = None,
    ) -> Self:
        """Give each rank `batch_size` records a step.

        The last step or two are smaller unless `drop_last`. Give the result to a DataLoader with
        `batch_size=None`.

        ```python
        batches = data.batch(8, pad=0)
        ```

        Args:
            pad: a value, or one for each field. Those variable-length fields become dense, with
                `{field}_lengths` beside them.
            axis: which axes vary, for an array that your function makes: `{"mel": -1}`. By default
                they are those that are seen to vary, or else the first.
            collate: makes each batch of the list of its examples.
        """
        if pad is not None and collate is not None:
            raise ValueError("collate makes the whole batch, so it cannot be given with pad")
        root: Node = Batch(self._records("batch"), batch_size, drop_last)
        if collate is not None:
            root = Collate(root, collate)
        return self._over(root if pad is None and axis is None else Pad(root, pad, axis))

    def bucket(
        self,
        field: str,
        *,
        max_tokens: int | None = None,
        batch_size: int | None = None,
        pad: float | Mapping[str, float] | None = None,
        axis: Mapping[str, int | Sequence[int]] | None = None,
        multiple: int = 1,
        buffer_size: int = 8192,
        seed: int = 0,
    ) -> Self:
        """In place of `batch`: batches in which `field` has similar lengths.

        Each `buffer_size` examples are sorted and cut into batches, which are then shuffled.

        ```python
        batches = data.shuffle().bucket("tokens", max_tokens=32, pad=0)
        ```

        Args:
            max_tokens: the most that a batch's rows times its padded length may be.
            batch_size: the most rows in a batch.
            pad: as for `batch`.
            axis: as for `batch`.
            multiple: padded lengths are rounded up to a multiple of this.
        """
        limits = max_tokens, batch_size, multiple, buffer_size
        stage = Bucket(self._records("bucket"), field, *limits, seed)
        return self._then(stage)._over(Pad(stage, pad, axis, field, multiple))

    def pack(
        self,
        length: int,
        fields: str | Iterable[str],
        *,
        method: str = "concat",
        pad: float | Mapping[str, float] = 0,
        overlong: str = "raise",
    ) -> Self:
        """Fill rows of exactly `length` with documents. Other fields are left out.

        Rows gain `segment_ids`, from 1 with 0 for padding, and `positions`, from 0 in each segment.

        ```python
        batches = data.shuffle().pack(16, "tokens").batch(2)
        ```

        Args:
            fields: a name, or several whose lengths are equal.
            method: `"concat"` joins documents and cuts anywhere, so only the last row is padded.
                `"best_fit"` keeps them whole.
            pad: a value, or one for each field; 0 for any that is not named.
            overlong: `"split"` or `"truncate"` lets `"best_fit"` take documents longer than a row.
        """
        return self._then(Pack(self._records("pack"), length, fields, method, pad, overlong))

    def windows(
        self,
        offsets: Mapping[str, int | Iterable[int] | None],
        *,
        pad: str | None = "edge",
        stride: int = 1,
    ) -> Self:
        """One example for each step of each episode: `{"state": [-1, 0], "action": range(16)}`.

        Each named field holds the steps at those offsets, with `{field}_is_pad` beside it; a single
        number gives no window axis. `episode_index` and `step_index` are added. Fields with no time
        axis are repeated, as is one named with None, and the others are left out.

        ```python
        pairs = data.windows({"tokens": [0, 1]})
        ```

        Args:
            pad: beyond an episode's ends, `"edge"` repeats the nearest step and `"zero"` gives
                zeros. None leaves such windows out.
            stride: the steps from one window to the next.
        """
        return self._then(Windows(self._records("windows"), offsets, pad, stride))

    def transform(
        self,
        ops: Mapping[Any, Ops | Mapping[str, Ops]],
        *,
        seed: int = 0,
        layout: str | None = None,
    ) -> Self:
        """Apply `tb.vision` ops to fields, fused with loading: `{"image": [Resize((64, 64))]}`.

        Fields given as a tuple share their random draws, as do a clip's frames; `Boxes`, `Masks`
        and `Keypoints` there follow the image. `{"image": {"a": ops, "b": ops}}` decodes once and
        gives the views `image/a` and `image/b`. Arrays that look channels-first are refused until
        `layout` is `"channels_first"` or `"channels_last"`; the result keeps that layout.

        ```python
        crops = data.transform({"image": [tb.vision.RandomResizedCrop(224)]})
        ```
        """
        return self._then(transformed(self._plan.root, ops, seed, layout))

    def map(self, fn: Callable[[Any], Any], *, threads: int = 1) -> Self:
        """Apply `fn` to each example, or after `batch` to each batch.

        A reader calls its functions one at a time, in order. With more `threads`, that many calls
        of this one may run at once; its results stay in order.

        ```python
        counted = data.map(lambda one: {"length": len(one["tokens"])})
        ```
        """
        return self._then(Map(self._plan.root, fn, threads))

    def random_map(
        self, fn: Callable[[Any, np.random.Generator], Any], *, seed: int = 0, threads: int = 1
    ) -> Self:
        """As `map`, and `fn` also gets a NumPy generator.

        Its draws depend on the seed, the epoch and the record (a batch's first), not the reader.

        ```python
        noisy = data.random_map(lambda one, rng: {**one, "noise": rng.normal()})
        ```
        """
        return self._then(Map(self._plan.root, fn, threads, whole_number("seed", seed, None)))

    def filter(
        self,
        fn: Callable[[Any], Any],
        *,
        batched: bool = False,
        fields: str | Iterable[str] | None = None,
        threads: int = 1,
    ) -> Self:
        """Keep the examples for which `fn` is true.

        From here on each reader works alone on loaded values, and the length is unknown.

        ```python
        temples = data.filter(lambda some: some["label"] == 1, batched=True, fields="label")
        ```

        Args:
            batched: `fn` takes a batch of any size and returns a mask, which is much faster. Each
                row's verdict must depend on that row alone.
            fields: `fn` sees only these, and the others are decoded for the kept rows alone.
            threads: as for `map`.
        """
        return self._then(Filter(self._records("filter"), fn, batched, fields, threads))

    def flat_map(self, fn: Callable[[Any], Iterable[Any]], *, threads: int = 1) -> Self:
        """Replace each example by those that `fn` returns or yields. Otherwise as `filter`.

        ```python
        tokens = data.flat_map(lambda one: ({"token": token} for token in one["tokens"]))
        ```
        """
        return self._then(FlatMap(self._records("flat_map"), fn, threads))

    def shard(
        self,
        *,
        by: str = "auto",
        rank: int | None = None,
        world_size: int | None = None,
        even: bool = True,
        lanes: int | None = None,
    ) -> Self:
        """Override how records are shared, which is otherwise automatic.

        ```python
        everything = data.shard(world_size=1)
        ```

        Args:
            by: with `"records"` all readers share one global order; with `"files"` each reads its
                own run of the files. `"auto"` is `"records"` where the source can seek.
            rank: this rank, if not the one from `torch.distributed`.
            world_size: the number of ranks; 1 gives every rank all the data.
            even: False lets ranks differ by a step rather than leave out any record.
            lanes: for counted data that is shared by files. The order is that of so many virtual
                readers, so steps are the same, and resume, at each world size that divides this.
                It must divide the global batch.
        """
        one_of("by", by, ("auto", "records", "files"))
        if world_size == 1 and rank is None:
            rank = 0
        if (rank is None) != (world_size is None):
            raise ValueError("give rank and world_size together")
        if rank is None:
            rank, world_size = self._plan.rank, self._plan.world_size
        else:
            rank, world_size = whole_number("rank", rank), whole_number("world_size", world_size, 1)
            if rank >= world_size:
                raise ValueError(f"rank must be below world_size={world_size}, not {rank}")
        even = flag("even", even) and self._plan.even
        plan = replace(self._plan, rank=rank, world_size=world_size, even=even)
        if lanes is not None:
            plan = replace(plan, given_lanes=whole_number("lanes", lanes, 1, MAX_LANES))
        if by != "auto":
            plan = replace(plan, by=by, root=plan.root.with_sources(lambda one: one.changed(by=by)))
        return self._with(plan)

    def options(
        self,
        threads: int | None = None,
        read_ahead: int | None = None,
        *,
        disk_cache: str | os.PathLike[str] | None = None,
        disk_cache_bytes: int | None = None,
    ) -> Self:
        """Settings that change the speed, and never what is delivered.

        Args:
            threads: each reader's. By default the cores are divided among this machine's readers.
            read_ahead: how many batches it loads ahead. By default it loads `threads` + 2 groups of
                them, each of up to about 36 MiB.
            disk_cache: a local folder in which this machine's readers keep what they fetch.
            disk_cache_bytes: its size, beyond which the least recently used is removed. By default
                it takes nine tenths of the room that it finds.
        """
        plan = self._plan
        if disk_cache_bytes is not None:
            disk_cache_bytes = whole_number("disk_cache_bytes", disk_cache_bytes)
            if disk_cache is None:
                raise ValueError("disk_cache_bytes is the size of a folder, so give disk_cache too")
        if disk_cache is not None:
            disk = DiskCache(os.path.abspath(local_path(disk_cache)), disk_cache_bytes)
            plan = replace(plan, root=plan.root.with_sources(lambda one: one.through(disk)))
        if threads is not None:
            plan = replace(plan, threads=whole_number("threads", threads, 1, MAX_THREADS))
        if read_ahead is not None:
            plan = replace(
                plan, read_ahead=whole_number("read_ahead", read_ahead, 1, MAX_READ_AHEAD)
            )
        return self._with(plan)

    def explain(self) -> str:
        """The stages, the level that each runs at, and which promises hold or how to get them.

        ```python
        print(data.shuffle().batch(8).explain())
        ```
        """
        return explained(self._plan)

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's epoch. Without this, each pass is the one after the last."""
        if accelerate.shards_again(sys._getframe(1).f_code) and self._reader().world_size > 1:
            raise Error(trainers.REFUSAL if trainers.is_in_transformers() else accelerate.REFUSAL)
        self._epochs.set(whole_number("epoch", epoch))

    def __add__(self, other: Any) -> Any:
        """`concatenate`, if both are tfbridge datasets with no `batch`; otherwise torch's chain."""
        if not isinstance(other, Dataset) or self._plan.traits.batch or other._plan.traits.batch:
            return super().__add__(other)
        return dataset_of(Concatenate([self._plan.root, other._plan.root]), [self, other])

    def __getitem__(self, row: Any) -> NoReturn:
        raise TypeError(
            "this dataset is iterated, and its len() is one rank's. To look rows up use "
            "data.indexed()[row]; to choose some, select or split; and for a field, column"
        )

    def __iter__(self) -> Iterator[Any]:
        return DatasetIterator(
            self._plan, self._reader, self._epochs, self._parent_peers, self._length
        )

    def __len__(self) -> int:
        """This rank's items in the pass in progress, or else the next. It may index every file."""
        if self._plan.length_varies:
            trainers.refuse_one_length()
        rank = plan_rank(self._plan, self._parent_rank)
        self._length = queries.length(self._plan, rank, self._counted_epoch(rank))
        return self._length.items

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return (
            f"<{type(self).__name__} of {len(self.files)} files, with fields {list(self.features)}>"
        )

    def __getstate__(self) -> dict[str, Any]:
        # A spawned worker has no process group to ask.
        spawning = is_spawning()
        return {
            **vars(self),
            "_parent_rank": plan_rank(self._plan) if spawning else None,
            "_parent_peers": peers_for(self._plan) if spawning else None,
        }

    def __copy__(self) -> Self:
        twin = self._with(self._plan)
        twin._epochs = copy.copy(self._epochs)
        return twin

    def _counted_epoch(self, rank: Rank) -> int:
        return self._epochs.current(rank) if self._plan.length_varies else 0

    def _reader(self) -> Reader:
        return this_reader(plan_rank(self._plan, self._parent_rank))

    def _with(self, plan: Plan, lineage: Lineage | None = None) -> Self:
        derived = object.__new__(type(self))
        vars(derived).update(vars(self))
        derived._adopt(plan, lineage or self._epochs.lineage)
        return derived

    def _over(self, root: Node) -> Self:
        return self._with(replace(self._plan, root=root))

    def _then(self, stage: Node) -> Self:
        return self._with(replace(self._plan, root=stage), self._epochs.lineage.then(stage))

    def _records(self, stage: str) -> Node:
        """The input of a stage that cannot follow `batch`."""
        if self._plan.traits.batch:
            raise ValueError(
                f"{stage} cannot follow batch or bucket: only map, random_map, transform, take, "
                "skip and repeat can"
            )
        return self._plan.root


# The rest of the package reaches a dataset's parts through these.


def plan_of(dataset: Dataset) -> Plan:
    return dataset._plan


def epochs_of(dataset: Dataset) -> Epochs:
    return dataset._epochs


def dataset_of(root: Node, inputs: Sequence[Dataset] = ()) -> Dataset:
    """For a node that no method makes. It has its inputs' settings."""
    plans = [one._plan for one in inputs]
    if len({(plan.rank, plan.world_size) for plan in plans}) > 1:
        raise ValueError(f"the datasets have different ranks; call shard on the {root.name}")
    even = all(plan.even for plan in plans)
    lanes = max((plan.given_lanes for plan in plans), default=0)
    plan = replace(
        plans[0] if plans else Plan(root), root=root, by="auto", even=even, given_lanes=lanes
    )
    dataset = object.__new__(Dataset)
    dataset._adopt(plan, Lineage.of([one._epochs.lineage for one in inputs]).then(root))
    return dataset


def rewritten(dataset: Dataset, change: Callable[[Node], Node]) -> Dataset:
    """The same dataset, with a changed tree."""
    return dataset._with(replace(dataset._plan, root=change(dataset._plan.root)))
