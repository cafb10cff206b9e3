"""Looks at what records hold, to infer a schema or to question a declared one."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from tfbridge import native
from tfbridge.features import (
    BYTES_LIST,
    FLOAT_LIST,
    INT_LIST,
    Bytes,
    Feature,
    FeatureList,
    Float,
    Int,
    ListFeature,
)

INFERENCE_RECORDS = 1000
NOT_AN_EXAMPLE = (
    "the payload is not a tf.train.Example or SequenceExample; pass parse=False to get its bytes"
)
_NUMBER = re.compile("[0-9]+")
_MOST_COMPARISONS = 50_000
DECLARATIONS: dict[int, type[ListFeature]] = {BYTES_LIST: Bytes, FLOAT_LIST: Float, INT_LIST: Int}


@dataclass
class Seen:
    """What one key held, over some records. A count of 0 includes features with no kind."""

    sequence: bool
    records: int = 0
    without_kind: int = 0
    kinds: set[int] = field(default_factory=set)
    counts: set[int] = field(default_factory=set)

    def declaration(self, records: int) -> Feature:
        """A constant length is fixed, one is a scalar, and anything else is variable."""
        declare = DECLARATIONS[min(self.kinds, default=BYTES_LIST)]
        always = self.records == records
        count = min(self.counts, default=0)
        if count == 0 or len(self.counts) > 1 or not (always or self.sequence):
            feature = declare((None,))
        else:
            feature = declare(() if count == 1 else (count,), default=None if always else ())
        return FeatureList(feature) if self.sequence else feature


class Survey:
    """The keys of some records."""

    def __init__(self) -> None:
        self.records = self.keys_in_last = 0
        self.keys: dict[str, Seen] = {}
        self.last_file: str | None = None  # for an error about all of the records

    def add(self, payload: bytes) -> str | None:
        """Take in one record; or say why no single schema can cover it."""
        entries = native.describe_record(payload)
        if entries is None:
            return NOT_AN_EXAMPLE
        try:
            held = {(sequence, key.decode()): cells for sequence, key, cells in entries}
        except UnicodeDecodeError:
            return NOT_AN_EXAMPLE
        self.keys_in_last, problem = len(held), None
        self.records += 1
        for (sequence, name), cells in held.items():
            seen = self.keys.setdefault(name, Seen(sequence))
            kinds = seen.kinds.union(kind for kind, _ in cells if kind)
            if seen.sequence != sequence:
                problem = f"{name!r} is both a feature and a feature list; declare the one you want"
                seen.records += (seen.sequence, name) not in held
            elif len(kinds) > 1:
                problem = f"{name!r} holds values of several types; declare the other features"
                seen.records += 1
            else:
                seen.records += 1
                seen.without_kind += not sequence and not cells[0][0]
                seen.kinds = kinds
                seen.counts.update(count for _, count in cells)
        return problem

    def schema(self) -> dict[str, Feature]:
        return {name: self.keys[name].declaration(self.records) for name in sorted(self.keys)}


class Misspellings:
    """Finds the key that a name may have been meant for. Keys that differ from it only in their
    numbers are a series, and no misspelling."""

    def __init__(self, keys: Iterable[str]) -> None:
        self._by_pattern = {_NUMBER.sub("0", key): key for key in sorted(keys, reverse=True)}
        self._found: dict[str, str | None] = {}
        self._comparisons = 0

    def near(self, name: str) -> str | None:
        pattern = _NUMBER.sub("0", name)
        if pattern not in self._found and self._comparisons < _MOST_COMPARISONS:
            self._comparisons += len(self._by_pattern)
            near = [] if pattern in self._by_pattern else near_keys(pattern, self._by_pattern, 0.8)
            self._found[pattern] = self._by_pattern[near[0]] if near else None
        return self._found.get(pattern)


def near_keys(name: str, keys: Iterable[str], likeness: float = 0.6) -> list[str]:
    """The keys that `name` may be a misspelling or a part of."""
    by_folded = {key.casefold(): key for key in keys if key != name}
    close = difflib.get_close_matches(name.casefold(), by_folded, cutoff=likeness)
    partial = [key for key in by_folded if name.casefold() in key.split("/")]
    return [by_folded[key] for key in dict.fromkeys(close + partial)][:5]
