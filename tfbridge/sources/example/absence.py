"""Refuses an optional feature that no record has, which would read as its default for ever."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from tfbridge.errors import CorruptDataError, SchemaError, UnsupportedError
from tfbridge.features import Feature, FeatureList, Image, ListFeature, cell_of
from tfbridge.runtime.columns import Columns, Grouped, Rows
from tfbridge.sources.example.inference import Payloads, surveyed, widen
from tfbridge.sources.example.sampling import Sample
from tfbridge.sources.example.survey import Misspellings, Survey

_FIRST_RECORDS = 32
_NAMES_SHOWN = 8


class AbsentError(SchemaError):
    skippable = False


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
                raise AbsentError.at(
                    file,
                    f"{where} has this feature; did you mean {near!r}? If the data may lack it, "
                    f"pass absent={[*allowed, name]!r}",
                    field=name,
                )
        self._allowed = allowed

    def watcher(self, readers: int, sample: Sample) -> Callable[[Columns, int], None]:
        """For one reader of a pass, to call with each batch and its stored bytes.

        If the features are still unseen halfway through its share, it looks through all the data.
        """
        loaded, verdicts = [0], itertools.count()

        def watch(columns: Columns, size: int) -> None:
            self.names = {
                name for name in self.names if not _holds_any(columns[name], self._features[name])
            }
            loaded[0] += size
            is_due = self._is_certain or 2 * readers * loaded[0] >= self._stored_bytes
            if self.names and is_due and not (self._is_certain or next(verdicts)):
                widen(self._survey, sample.everything(), self.names, most_read=2**63)
                self.names, self._is_certain = self.names - self._survey.keys.keys(), True
            if self.names and self._is_certain:
                raise self._refusal()

        return watch

    def _refusal(self) -> SchemaError:
        names, stored = sorted(self.names), sorted(self._survey.keys)
        absent = [*self._allowed, *names]
        more = f" and {len(stored) - _NAMES_SHOWN} more" if len(stored) > _NAMES_SHOWN else ""
        return AbsentError.at(
            self._file,
            f"no record has this feature; the stored ones are {stored[:_NAMES_SHOWN]}{more}. "
            f"Correct its name or, if the data may lack it, pass absent={absent!r}",
            field=names[0],
        )


def _is_optional(feature: Feature) -> bool:
    cell = cell_of(feature)
    has_default = isinstance(cell, ListFeature) and cell.default is not None
    return has_default or (cell.variable and isinstance(cell, ListFeature | Image))


def _holds_any(column: Any, feature: Feature) -> bool:
    """Whether some row surely did not come from a missing feature."""
    default = getattr(feature, "default", None)
    if isinstance(feature, FeatureList) or (feature.variable and not default):
        if isinstance(column, Rows | Grouped):
            return bool(column.offsets[-1])
        return any(map(len, column))
    # Rows that differ cannot all be the default.
    if isinstance(column, np.ndarray):
        return column[1:].tobytes() != column[:-1].tobytes()
    return isinstance(column, list) and any(row != column[0] for row in column)
