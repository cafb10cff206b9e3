"""Words for a record that does not hold what was declared."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping

from tfbridge.errors import RowError, SchemaError
from tfbridge.features import (
    KIND_NAMES,
    Audio,
    Feature,
    FeatureList,
    Image,
    ListFeature,
    StringIds,
    cell_of,
    split_schema,
)
from tfbridge.sources.example.survey import (
    DECLARATIONS,
    NOT_AN_EXAMPLE,
    Survey,
    near_keys,
)

_KEYS_SHOWN = 12
_DECLARING = re.compile(r", and tb\..*? has no default=|: try parse=False")


def explain(
    payload: bytes,
    row: int,
    problem: str,
    name: str | None,
    found: int,
    step: int,
    features: Mapping[str, Feature],
    inferred: bool,
    declarable: bool,
) -> RowError:
    """The error for one of the native parser's faults."""
    survey = Survey()
    unreadable = survey.add(payload)
    if name is None and (problem == "malformed" or unreadable):
        text = unreadable or NOT_AN_EXAMPLE
        return RowError(SchemaError, row, text if declarable else text.partition(";")[0])
    fix: Feature | None
    if name is None:
        name = next(
            key
            for key, seen in survey.keys.items()
            if key not in features or seen.sequence != isinstance(features[key], FeatureList)
        )
        text, fix = "this key is new", survey.keys[name].declaration(records=2)
    else:
        text, fix = _mismatch(problem, name, features[name], found, step, survey)
    if not declarable:
        text = _DECLARING.sub("", text) + "; the data does not match its own metadata"
    if inferred:
        text += ". The schema was inferred from other records"
        text += f"; write it out: {declaration({**features, name: fix or features[name]})}"
    elif fix and declarable:
        text += f"; declare {declaration({name: fix})}"
    return RowError(SchemaError, row, text if step < 0 else f"at step {step}, {text}", name)


def declaration(features: Mapping[str, Feature]) -> str:
    """The arguments that declare these features, as Python."""
    plain, lists = split_schema(features)
    arguments = {"features": plain, "sequence_features": lists}
    return ", ".join(f"{name}={value!r}" for name, value in arguments.items() if value)


def _mismatch(
    problem: str, name: str, declared: Feature, found: int, step: int, survey: Survey
) -> tuple[str, Feature | None]:
    """What is wrong, and a declaration that would read it."""
    cell = cell_of(declared)
    seen = survey.keys.get(name)
    fix: Feature = DECLARATIONS[cell.kind]((None,))
    if isinstance(cell, StringIds) and problem != "malformed":
        return _ids_mismatch(problem, name, found, step, survey), None
    if problem == "malformed":
        return "the feature is malformed; its writer did not follow the Example format", None
    if problem == "kind":
        held, read = KIND_NAMES[found], KIND_NAMES[cell.kind]
        text = f"the record holds {held} values, but {cell!r} reads {read}"
        fix = DECLARATIONS[found](cell.shape if isinstance(cell, ListFeature) else ())
    elif problem == "count":
        takes = math.prod(cell.fixed_shape) if isinstance(cell, ListFeature | Image | Audio) else 1
        some = "a multiple of " if cell.variable and takes > 1 else ""
        text = f"the record holds {found} values, but {cell!r} takes {some}{takes}"
    elif seen and seen.sequence != isinstance(declared, FeatureList):
        stored = "a feature list" if seen.sequence else "a plain feature"
        return f"the record has this key as {stored}", seen.declaration(records=1)
    elif seen or step >= 0:
        text = f"the feature holds no values, and {cell!r} has no default="
    else:
        text = f"the record has no such key, and {cell!r} has no default=. {_keys(name, survey)}"
        return text, _like(declared, fix) if not near_keys(name, survey.keys) else None
    return text, _like(declared, fix)


def _ids_mismatch(problem: str, name: str, found: int, step: int, survey: Survey) -> str:
    if problem == "kind":
        return (
            f"the record holds {KIND_NAMES[found]} values, and ids are made of strings; declare it "
            f"as {DECLARATIONS[found](())!r}, and make any ids in a map"
        )
    if problem == "count":
        return f"the record holds {found} strings, which is not its shape; give shape=(None,)"
    where = "" if name in survey.keys or step >= 0 else f". {_keys(name, survey)}"
    return f'the record lacks this feature; give default="", or another string to stand in{where}'


def _like(declared: Feature, cell: Feature) -> Feature:
    return FeatureList(cell) if isinstance(declared, FeatureList) else cell


def _keys(name: str, survey: Survey) -> str:
    keys, near = sorted(survey.keys), near_keys(name, survey.keys)
    if not keys:
        return "It has no keys at all, so it may be another kind of message: try parse=False"
    more = f" and {len(keys) - _KEYS_SHOWN} more" if len(keys) > _KEYS_SHOWN else ""
    guess = f"Did you mean {' or '.join(map(repr, near))}? " if near else ""
    return f"{guess}Its keys are {keys[:_KEYS_SHOWN]}{more}"
