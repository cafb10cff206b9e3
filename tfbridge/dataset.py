"""The class of every dataset, and the methods that derive one from another."""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np
from torch.utils.data import IterableDataset

from tfbridge.errors import Error, flag, one_of, whole_number
from tfbridge.order.deal import Reader
from tfbridge.order.records import Window
from tfbridge.runtime import passes
from tfbridge.runtime.copying import copied
from tfbridge.runtime.cuts import cut_of
from tfbridge.runtime.epochs import Epochs
from tfbridge.runtime.iterator import Pass
from tfbridge.runtime.ledger import is_spawning
from tfbridge.runtime.lineage import Lineage
from tfbridge.runtime.peers import Peers, peers_for
from tfbridge.runtime.placement import Rank, plan_rank, this_reader
from tfbridge.runtime.plan import Batch, Flattened, Map, Plan, Repeat, Shuffle, Stage, Transform
from tfbridge.runtime.source import Source
from tfbridge.vision.program import Op

MAX_BATCH_SIZE = 100_000_000
MAX_ENDLESS_BUFFER = 250_000_000  # a finite dataset never fills a larger one
MAX_THREADS, MAX_READ_AHEAD = 1024, 65_536


class Dataset(IterableDataset[Any]):
    """A picklable `IterableDataset` of dicts. Its methods return new datasets.

    Each record is delivered once per epoch over all ranks and workers, and every rank takes the
    same number of steps.

    Args:
        source: what to read.
        on_error: `"skip"` logs a damaged or mismatched record and reads on.
        max_errors: how many different faults one reader may skip in a pass.
        with_key: add the field `key`, which names each record's file and place.
    """

    def __init__(
        self,
        source: Source,
        *,
        on_error: str = "raise",
        max_errors: int = 100,
        with_key: bool = False,
    ) -> None:
        if not isinstance(source, Source):
            raise TypeError(f"Dataset takes a Source, not {source!r}; try tb.TFRecordDataset")
        if not source.files:
            raise ValueError("a Source must name at least one file, if only as a label")
        one_of("on_error", on_error, ("raise", "skip"))
        with_key = flag("with_key", with_key)
        if with_key and "key" in source.features:
            raise ValueError("with_key=True would hide the stored field that is also named 'key'")
        skip, limit = on_error == "skip", whole_number("max_errors", max_errors)
        plan = Plan(source, with_key=with_key, skip_errors=skip, max_errors=limit)
        self._adopt(plan, Lineage().then_random() if source.random else Lineage())

    @staticmethod
    def _of(plan: Plan, inputs: Sequence[Dataset] = ()) -> Dataset:
        """For a generator or a mix, which are random stages."""
        dataset = object.__new__(Dataset)
        dataset._adopt(plan, Lineage.of([one._epochs.lineage for one in inputs]).then_random())
        return dataset

    def _adopt(self, plan: Plan, lineage: Lineage) -> None:
        self._plan, self._epochs = plan, Epochs(lineage)
        self._parent_rank: Rank | None = None
        self._parent_peers: Peers | None = None
        self._length: int | None = None  # once it has been asked for
        peers_for(plan)  # so that this rank can be seen not to read what another does

    @property
    def files(self) -> list[str]:
        """The files that the patterns matched, in order."""
        return self._plan.files

    @property
    def features(self) -> dict[str, Any]:
        """What each stored field holds, before any `map` or `transform`."""
        return {name: one for source in self._plan.sources for name, one in source.features.items()}

    def shuffle(
        self, buffer_size: int | None = None, *, seed: int = 0, shuffle_files: bool = True
    ) -> Self:
        """Shuffle, differently in each epoch.

        With no size, this is a uniform permutation where the source can seek; otherwise shuffled
        files are interleaved through a buffer of 256 MiB. With a size, it is tf.data's buffer,
        after shuffling the file order; with `shuffle_files=False` the order is exactly tf.data's.
        """
        if buffer_size is not None:
            limit = MAX_ENDLESS_BUFFER if self._plan.endless else None
            buffer_size = whole_number("buffer_size", buffer_size, 1, limit)
        elif self._plan.endless and self._plan.seekable:
            raise ValueError(
                "shuffle() needs a buffer_size after an endless repeat(); swap the two"
            )
        stage = Shuffle(
            buffer_size, whole_number("seed", seed, None), flag("shuffle_files", shuffle_files)
        )
        return self._before_batch("shuffle", stage)

    def repeat(self, count: int | None = None) -> Self:
        """Run `count` epochs in one pass; with None or -1, for ever."""
        endless = count is None or count == -1
        return self._then(Repeat(None if endless else whole_number("count", count)))

    def take(self, n: int) -> Self:
        """Keep the first `n` records over all readers, or after `batch` the first `n` steps."""
        return self._then(Window() if n == -1 else cut_of(self._plan, "take", whole_number("n", n)))

    def skip(self, n: int) -> Self:
        """Leave out the first `n` records over all readers, or after `batch`, `n` steps.

        To split a dataset, call this and `take` before `shuffle` and `filter`.
        """
        return self._then(
            Window(stop=0) if n == -1 else cut_of(self._plan, "skip", whole_number("n", n))
        )

    def batch(self, batch_size: int, *, drop_last: bool = False) -> Self:
        """Give each rank `batch_size` records a step.

        The last step or two are smaller unless `drop_last`. Give the result to a DataLoader with
        `batch_size=None`.
        """
        stage = Batch(
            whole_number("batch_size", batch_size, 1, MAX_BATCH_SIZE), flag("drop_last", drop_last)
        )
        return self._before_batch("batch", stage)

    def transform(
        self, ops: Mapping[Any, Sequence[Op]], *, seed: int = 0, layout: str | None = None
    ) -> Self:
        """Apply `tb.vision` ops to fields, fused with loading: `{"image": [Resize((64, 64))]}`.

        Fields given as a tuple share their random draws, as do a clip's frames. Arrays that look
        channels-first are refused until `layout` is `"channels_first"` or `"channels_last"`; the
        result keeps that layout.
        """
        one_of("layout", layout, (None, "channels_first", "channels_last"))
        if not isinstance(ops, Mapping):
            raise TypeError(f"transform takes {{field: [ops]}}, not {ops!r}")
        groups = []
        for fields, listed in ops.items():
            own = tuple(listed) if isinstance(listed, Sequence) else (listed,)
            for op in own:
                if not isinstance(op, Op):
                    raise TypeError(f"{op!r} is not a tb.vision op; give functions to map()")
            groups.append((fields if isinstance(fields, tuple) else (fields,), own))
        return self._then(Transform(tuple(groups), whole_number("seed", seed, None), layout))

    def map(self, fn: Callable[[Any], Any], *, threads: int = 1) -> Self:
        """Apply `fn` to each example, or after `batch` to each batch.

        A reader calls its functions one at a time, in order. With more `threads`, that many calls
        of this one may run at once; its results stay in order.
        """
        return self._then(_map(fn, None, threads))

    def random_map(
        self, fn: Callable[[Any, np.random.Generator], Any], *, seed: int = 0, threads: int = 1
    ) -> Self:
        """As `map`, and `fn` also gets a NumPy generator.

        Its draws depend on the seed, the epoch and the record (a batch's first), not the reader.
        """
        return self._then(_map(fn, whole_number("seed", seed, None), threads))

    def filter(self, fn: Callable[[Any], Any], *, threads: int = 1) -> Self:
        """Keep the examples for which `fn` is true. `threads` is as for `map`.

        From here on each reader works alone on loaded values, and the length is unknown.
        """
        return self._flattened("filter", partial(_kept, checked_function(fn)), threads)

    def flat_map(self, fn: Callable[[Any], Iterable[Any]], *, threads: int = 1) -> Self:
        """Replace each example by those that `fn` returns or yields. Otherwise as `filter`."""
        return self._flattened("flat_map", partial(_listed, checked_function(fn)), threads)

    def shard(
        self,
        *,
        by: str = "auto",
        rank: int | None = None,
        world_size: int | None = None,
        even: bool = True,
    ) -> Self:
        """Override how records are shared, which is otherwise automatic.

        Args:
            by: with `"records"` all readers share one global order; with `"files"` each reads its
                own run of the files. `"auto"` is `"records"` where the source can seek.
            rank: this rank, if not the one from `torch.distributed`.
            world_size: the number of ranks; 1 gives every rank all the data.
            even: False lets ranks differ by a step rather than leave out any record.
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
        by = self._plan.by if by == "auto" else by
        even = flag("even", even) and self._plan.even
        return self._with(replace(self._plan, by=by, rank=rank, world_size=world_size, even=even))

    def options(self, threads: int | None = None, read_ahead: int | None = None) -> Self:
        """Set each reader's loading threads, and how many batches it loads ahead.

        By default the usable cores are divided among this machine's readers, and `read_ahead` is
        two more than `threads`. Neither changes what is delivered.
        """
        plan = self._plan
        if threads is not None:
            plan = replace(plan, threads=whole_number("threads", threads, 1, MAX_THREADS))
        if read_ahead is not None:
            plan = replace(
                plan, read_ahead=whole_number("read_ahead", read_ahead, 1, MAX_READ_AHEAD)
            )
        return self._with(plan)

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's epoch. Without this, each pass is the one after the last."""
        self._refuse_second_sharding(sys._getframe(1).f_locals.get("self"))
        self._epochs.set(whole_number("epoch", epoch))

    def __iter__(self) -> Iterator[Any]:
        return Pass(self._plan, self._reader, self._epochs, self._parent_peers, self._length)

    def __len__(self) -> int:
        """This rank's item count. It may index every file once."""
        self._length = passes.length(self._plan, plan_rank(self._plan, self._parent_rank))
        return self._length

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

    def _reader(self) -> Reader:
        return this_reader(plan_rank(self._plan, self._parent_rank))

    def _refuse_second_sharding(self, caller: object) -> None:
        """Accelerate's wrappers would silently drop data. Calling `set_epoch` gives them away."""
        wrapper = type(caller).__name__ in ("DataLoaderDispatcher", "IterableDatasetShard")
        if wrapper and self._reader().world_size > 1:
            raise Error(
                "this dataset already shares its records among ranks, and accelerator.prepare() "
                "would share them again and lose most. Leave the loader out of prepare(), or use "
                "tb.Loader(data, device=accelerator.device)"
            )

    def _flattened(self, name: str, function: Callable[[Any], list[Any]], threads: int) -> Self:
        inner = self._before_batch(name, _map(function, None, threads))._plan
        return self._with(inner.over(Flattened(inner, name)))

    def _with(self, plan: Plan, lineage: Lineage | None = None) -> Self:
        derived = object.__new__(type(self))
        epochs = Epochs(lineage or self._epochs.lineage)
        peers_for(plan)
        vars(derived).update(vars(self), _plan=plan, _epochs=epochs, _length=None)
        return derived

    def _then(self, stage: Stage) -> Self:
        return self._with(self._plan.then(stage), self._epochs.lineage.then(stage))

    def _before_batch(self, name: str, stage: Stage) -> Self:
        if self._plan.batch:
            raise ValueError(
                f"{name} cannot follow batch: only map, random_map, transform, take, skip and "
                "repeat can"
            )
        return self._then(stage)


def checked_function(function: Any) -> Any:
    if not callable(function):
        raise TypeError(f"expected a function, not {function!r}")
    return function


def _map(function: Any, seed: int | None, threads: int) -> Map:
    return Map(checked_function(function), seed, whole_number("threads", threads, 1, MAX_THREADS))


def _kept(test: Callable[[Any], Any], example: Any) -> list[Any]:
    return [example] if test(example) else []


def _listed(function: Callable[[Any], Iterable[Any]], example: Any) -> list[Any]:
    result = function(example)
    # A generator may write again to what it has yielded.
    each = map(copied, result) if isinstance(result, Iterator) else result
    examples = [None] if isinstance(result, Mapping) else list(each)
    if any(one is None for one in examples):
        raise TypeError("a flat_map function returns or yields examples, not one dict or None")
    return examples
