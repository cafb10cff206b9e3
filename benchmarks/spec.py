"""What a workload and a contender are.

These objects are pickled to other processes, so their callables must be module-level functions
or partials of them. Each imports its library inside the function: TensorFlow and the tfrecord
package cannot share a process, and no contender should carry another's memory.
"""

import importlib.util
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

SHARDS = 8

Batch = Mapping[str, Any]
Columns = dict[str, np.ndarray]


def rows_in(batch: Batch) -> int:
    return len(next(iter(batch.values())))


def stacked(batches: list[Columns], expected: Columns) -> Columns:
    """A source may add fields that its peers lack, such as a video's timestamps."""
    names = [name for name in batches[0] if name in expected]
    return {name: np.concatenate([batch[name] for batch in batches]) for name in names}


@dataclass(frozen=True)
class Job:
    """What a contender is asked to read, endlessly and shuffled."""

    files: list[str]
    batch: int
    buffer: int
    cores: int
    seed: int = 1
    # Set for the value check, when random crops and flips must be replaced by fixed ones.
    checking: bool = False
    # The workload's.
    size: Callable[[Batch], int] = rows_in
    as_examples: Callable[[list[Columns], Columns], Columns] = stacked


@dataclass(frozen=True)
class Contender:
    """One way to read a workload. Variants of a library share a name; the best counts."""

    name: str
    batches: Callable[[Job], Iterable[Batch]]
    # Imported before any clock starts. If one is missing the contender is absent.
    imports: tuple[str, ...]
    # Distributions whose versions are reported.
    packages: tuple[str, ...] = ()
    variant: str = ""
    to_numpy: Callable[[Any], np.ndarray] = np.asarray
    # Replaces the workload's tolerance, for a library whose decoder or scaler is different.
    tolerance: float | None = None

    @property
    def label(self) -> str:
        return f"{self.name} ({self.variant})" if self.variant else self.name

    @property
    def installed(self) -> bool:
        try:
            return all(importlib.util.find_spec(module) for module in self.imports)
        except ModuleNotFoundError:
            return False


@dataclass(frozen=True)
class Workload:
    """A data set, the work to do on it, and everyone who can do that work."""

    name: str
    # Examples in one pass over the full-size data.
    records: int
    batch: int
    buffer: int
    # The ratio to the fastest peer that tfbridge must reach.
    required: float
    # write(folder, records) fills an empty folder; `pattern` picks the data files out of it.
    write: Callable[[Path, int], None]
    pattern: str
    # Every example in the files, as the format's own reader gives it.
    expected: Callable[[list[str]], Columns]
    # The tfbridge source with its transforms, before shuffle, repeat and batch.
    dataset: Callable[[Job], Any]
    peers: tuple[Contender, ...]
    # The peers that --extras holds tfbridge against: under a plain DataLoader, and from disk.
    unbatched_peer: str = ""
    cold_peer: str = ""
    # Largest absolute difference that the value check accepts. int64 is always held to 0.
    tolerance: float = 0.0
    # Examples in the small set that the value check reads many times.
    check_records: int = 64
    # Raise this when `write` changes, so that data on disk is generated again.
    revision: int = 1

    # A recipe's `dataset` is shuffled, endless and batched already. Its only extra is `settings`.
    is_recipe: bool = False
    # What rates count, and how many of those a batch has.
    unit: str = "Examples"
    size: Callable[[Batch], int] = rows_in
    # Turns some batches into what `expected` gives.
    as_examples: Callable[[list[Columns], Columns], Columns] = stacked

    def job(self, files: list[str], cores: int) -> Job:
        return Job(
            files, self.batch, self.buffer, cores, size=self.size, as_examples=self.as_examples
        )

    def tolerance_for(self, contender: Contender) -> float:
        return self.tolerance if contender.tolerance is None else contender.tolerance
