"""Refuses an optional feature that no record has, which would read as its default for ever."""

from __future__ import annotations

import copy
import logging
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from tfbridge.columns.kinds import Columns, Grouped
from tfbridge.errors import ArgumentError, CorruptDataError, SchemaError, UnsupportedError
from tfbridge.features import Audio, Feature, FeatureList, Image, ListFeature, cell_of
from tfbridge.ragged import Ragged
from tfbridge.sources.example.inference import Payloads, surveyed, widen
from tfbridge.sources.example.sampling import Sample
from tfbridge.sources.example.survey import Misspellings, Survey
from tfbridge.storage import cache

_FIRST_RECORDS = 32
_NAMES_SHOWN = 8
_SEARCHING = "no record so far has %s, so the files are being searched; absent=%s spares that"


_log = logging.getLogger("tfbridge")


class Unseen:
    """The optional features that a sample of the data does not have."""

    def __init__(
        self,
        file: str,
        features: Mapping[str, Feature],
        allowed: Collection[str],
        first: Callable[[], Payloads],
        sample: Sample,
    ) -> None:
        self._file, self._features = file, features
        wanted = {name for name, one in features.items() if _is_optional(one)} - {*allowed}
        try:
            survey = surveyed(first(), lambda _: True, _FIRST_RECORDS if wanted else 0)
        except (CorruptDataError, UnsupportedError):
            survey = Survey()  # reading reports it
        looked = bool(survey.keys) and widen(survey, sample.stretches(), wanted)
        self.names = wanted - survey.keys.keys() if survey.keys else set()
        self._survey, self._stored_bytes = survey, sample.stored_bytes
        self._is_certain = looked and sample.is_whole
        undeclared = Misspellings(survey.keys.keys() - features.keys())
        for name in sorted(self.names):
            if near := undeclared.near(name):
                where = "no record" if self._is_certain else "no record that was looked at"
                raise ArgumentError.at(
                    file,
                    f"{where} has this feature; did you mean {near!r}? If the data may lack it, "
                    f"give tb.TFRecordDataset absent={[*allowed, name]!r}",
                    field=name,
                )
        self._allowed = allowed

    def watch(self, columns: Columns, loaded_bytes: int, sample: Sample) -> None:
        """Take in a batch. A pass may never end, so half of the data's bytes also settle it."""
        # The set only shrinks, and in place, since several threads do this.
        self.names -= {n for n in [*self.names] if _holds_any(columns[n], self._features[n])}
        if self._is_certain or 2 * loaded_bytes >= self._stored_bytes:
            self.settle(sample)

    def settle(self, sample: Sample) -> None:
        """Refuse the features that are still unseen, unless a search of all the data finds them."""
        if self.names and not self._is_certain:
            self._search(sample)
        if self.names:
            raise self._refusal()

    def _search(self, sample: Sample) -> None:
        """What each file holds is cached, since a worker forgets it after its pass."""
        names, is_announced = sorted(self.names), False
        for file, stretches in sample.whole_files():
            entry = cache.Entry(f"tfrecord holds {names}", file.location, tuple(file.stamp()))
            if (holds := entry.load()) is None:
                if not is_announced:
                    _log.warning(_SEARCHING, names, [*self._allowed, *names])
                survey, is_announced = copy.deepcopy(self._survey), True
                widen(survey, stretches, names, most_read=2**63)
                holds = entry.save(np.array([name in survey.keys for name in names], np.int64))
            names = [name for name, held in zip(names, holds, strict=True) if not held]
            if not (names and self.names):
                break
        self.names &= {*names}
        self._is_certain = True

    def _refusal(self) -> SchemaError:
        names, stored = sorted(self.names), sorted(self._survey.keys)
        absent = [*self._allowed, *names]
        more = f" and {len(stored) - _NAMES_SHOWN} more" if len(stored) > _NAMES_SHOWN else ""
        return ArgumentError.at(
            self._file,
            f"no record has this feature; the stored ones are {stored[:_NAMES_SHOWN]}{more}. "
            "Correct its name or, if the data may lack it, "
            f"give tb.TFRecordDataset absent={absent!r}",
            field=names[0],
        )


def _is_optional(feature: Feature) -> bool:
    cell = cell_of(feature)
    has_default = isinstance(cell, ListFeature) and cell.default is not None
    return has_default or (cell.variable and isinstance(cell, ListFeature | Image | Audio))


def _holds_any(column: Any, feature: Feature) -> bool:
    """Whether some row surely did not come from a missing feature."""
    default = getattr(feature, "default", None)
    if isinstance(feature, FeatureList) or (feature.variable and not default):
        if isinstance(column, Ragged | Grouped):
            return bool(column.offsets[-1])
        return any(row.numel() if hasattr(row, "numel") else len(row) for row in column)
    # Rows that differ cannot all be the default.
    if isinstance(column, np.ndarray):
        return column[1:].tobytes() != column[:-1].tobytes()
    return isinstance(column, list) and any(_differs(row, column[0]) for row in column)


def _differs(row: Any, other: Any) -> bool:
    return not row.equal(other) if hasattr(row, "equal") else bool(row != other)
