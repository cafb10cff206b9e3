"""Tells a Text that is optional from one that the records hold under another key."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tfbridge.columns.kinds import Columns
from tfbridge.errors import ArgumentError, CorruptDataError, UnsupportedError
from tfbridge.sources.example.inference import Payloads, surveyed
from tfbridge.sources.example.survey import Misspellings
from tfbridge.sources.tfds.schema import FEATURES, Field

_RECORDS_LOOKED_AT = 16  # few, since one may be a whole episode


class AbsentTexts:
    """Looks at the first records once, and only when a text has come out empty."""

    def __init__(self, kept: Sequence[Field], described: Sequence[Field]) -> None:
        self._unchecked = [one.path for one in kept if one.kind == "text" and not one.lengths]
        self._described = tuple(f"{one.path}/" for one in described)

    def check(self, parsed: Columns, first_payloads: Callable[[], Payloads]) -> None:
        paths = self._unchecked
        if all(isinstance(texts := parsed.get(path, []), list) and all(texts) for path in paths):
            return
        try:
            survey = surveyed(first_payloads(), lambda _: True, _RECORDS_LOOKED_AT)
        except (CorruptDataError, UnsupportedError):
            self._unchecked = []  # reading reports it
            return
        strays = Misspellings(k for k in survey.keys if not f"{k}/".startswith(self._described))
        for path in paths:
            if path not in survey.keys and (near := strays.near(path)):
                raise ArgumentError.at(
                    str(survey.last_file),
                    f"the first records lack this text. Did you mean {near!r}? Rename it in "
                    f"{FEATURES}, or choose the other fields with fields=",
                    field=path,
                )
        self._unchecked = []
