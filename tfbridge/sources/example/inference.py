"""What a dataset's first records say of its schema."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Generator, Mapping
from contextlib import closing
from itertools import islice
from typing import TypeAlias

from tfbridge.errors import CorruptDataError, SchemaError
from tfbridge.features import Feature, ListFeature, cell_of
from tfbridge.sources.example.survey import INFERENCE_RECORDS, NOT_AN_EXAMPLE, Survey, near_keys

Payloads: TypeAlias = Generator[tuple[str, int, bytes], None, None]  # with their file and record

_SPELLING_RECORDS = 32
_NO_SCHEMA = "no schema can be inferred"


def surveyed(
    payloads: Payloads, tolerates: Callable[[str], bool], records: int = INFERENCE_RECORDS
) -> Survey:
    """The keys of the first records. A record's problem is raised, unless it is tolerated."""
    survey = Survey()
    with closing(payloads):
        for file, record, payload in islice(payloads, records):
            survey.last_file = file
            if (problem := survey.add(payload)) and not tolerates(problem):
                raise SchemaError.at(file, f"{_NO_SCHEMA}: {problem}", record=record)
    return survey


def inferred_schema(payloads: Payloads, skip_errors: bool) -> dict[str, Feature]:
    # One stray payload among Examples is a record that on_error="skip" will pass over.
    survey = surveyed(payloads, lambda problem: skip_errors and problem == NOT_AN_EXAMPLE)
    if survey.last_file is not None and not survey.keys:
        raise SchemaError.at(survey.last_file, f"{_NO_SCHEMA}: {NOT_AN_EXAMPLE}")
    return survey.schema()


def warn_of_misspellings(payloads: Payloads, features: Mapping[str, Feature]) -> None:
    """An optional feature under a wrong key would read as empty, or as its default, for ever."""
    optional = []
    for name, feature in features.items():
        cell = cell_of(feature)
        if isinstance(cell, ListFeature) and (cell.variable or cell.default is not None):
            optional.append(name)
    try:
        survey = surveyed(payloads, lambda _: True, _SPELLING_RECORDS if optional else 0)
    except CorruptDataError:
        return  # reading reports it
    undeclared = survey.keys.keys() - features.keys()
    for name in optional:
        if name not in survey.keys and (near := near_keys(name, undeclared)):
            message = f"the first records have no feature {name!r}; did you mean {near[0]!r}?"
            warnings.warn(message, stacklevel=3)
