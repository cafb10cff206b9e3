"""What a dataset's records say of its schema."""

from __future__ import annotations

from collections.abc import Callable, Collection, Generator
from contextlib import closing
from itertools import islice
from typing import TypeAlias

from tfbridge import native
from tfbridge.errors import SchemaError
from tfbridge.features import Feature
from tfbridge.sources.example.parser import ExampleParser
from tfbridge.sources.example.sampling import Sample
from tfbridge.sources.example.survey import INFERENCE_RECORDS, NOT_AN_EXAMPLE, Survey

Payloads: TypeAlias = Generator[tuple[str, int, bytes], None, None]  # with their file and record

_MOST_KEYS_READ = 1_000_000  # in Python, of records that hold something new
_KEYS_FOR_ONE_DECLARED = 8  # that can be read in Python while a parser takes it in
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


def inferred_schema(payloads: Payloads, sample: Sample, skip_errors: bool) -> dict[str, Feature]:
    # One stray payload among Examples is a record that on_error="skip" will pass over.
    survey = surveyed(payloads, lambda problem: skip_errors and problem == NOT_AN_EXAMPLE)
    if survey.last_file is not None and not survey.keys:
        raise SchemaError.at(survey.last_file, f"{_NO_SCHEMA}: {NOT_AN_EXAMPLE}")
    if survey.records >= INFERENCE_RECORDS or skip_errors:
        widen(survey, sample.stretches())
    return survey.schema()


def widen(
    survey: Survey,
    stretches: Generator[native.Spans, None, None],
    wanted: Collection[str] | None = None,
    most_read: int = _MOST_KEYS_READ,
) -> bool:
    """Take in more records, until any `wanted` keys are all found. Returns whether it saw them all.

    The native parser passes over those that the schema so far would read. A record that no schema
    could share with the others is left for reading to report.
    """
    parser, read = None, 0
    with closing(stretches):
        while wanted is None or not all(name in survey.keys for name in wanted):
            if (payloads := next(stretches, None)) is None:
                return True
            rest = payloads
            while len(rest):
                parser = parser or ExampleParser(survey.schema(), inferred=True)
                if (first := parser.first_misfit(rest)) is None:
                    break
                # Read on here for as long as it will take to make the parser again.
                row, due, parser = first, read + _KEYS_FOR_ONE_DECLARED * len(survey.keys), None
                while row < len(rest) and read <= due:
                    survey.add(rest[row])
                    row, read = row + 1, read + max(survey.keys_in_last, 1)
                if read > most_read:
                    return False
                rest = rest.starting_at(row)
    return False
