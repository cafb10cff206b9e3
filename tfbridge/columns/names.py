"""Fields of nested dicts, named `a/b`."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any


class Nested(str):
    """A column's name, `a/b`, with the keys that lead to it. A key may itself hold a slash."""

    parts: tuple[str, ...]

    @staticmethod
    def of(keys: tuple[str, ...]) -> Nested:
        name = Nested("/".join(keys))
        name.parts = keys
        return name


ROOT = "\ud800"  # which no stored name can be
"""The column of whole values, as a user's code gave them. Others replace their fields."""


def parts_of(name: str) -> tuple[str, ...]:
    """What tells a nested `a/b` from a field of that name."""
    return name.parts if isinstance(name, Nested) else (name,)


def nested(flat: dict[str, Any]) -> Any:
    """The value that these fields make."""
    if ROOT in flat:
        root = flat.pop(ROOT)
        return updated(root, flat) if flat else root
    tree: dict[str, Any] = {}
    for name, value in flat.items():
        *parents, last = parts_of(name)
        branch = tree
        for key in parents:
            branch = branch.setdefault(key, {})
        branch[last] = value
    return tree


def leaves(item: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The fields inside nested dicts, with their names."""
    for key, value in item.items():
        path = f"{prefix}{key}"
        yield from leaves(value, f"{path}/") if isinstance(value, Mapping) else [(path, value)]


def is_among(name: str, wanted: Collection[str] | None) -> bool:
    """Whether a field is wanted, or lies in a dict that is. None wants all."""
    return wanted is None or name in wanted or any(name.startswith(f"{one}/") for one in wanted)


def keys_to(item: Any, name: str) -> tuple[str, ...]:
    """The keys that lead to a field or a dict of them; none if it is not there."""
    if not isinstance(item, Mapping):
        return ()
    if name in item:
        return (name,)
    for key, inner in item.items():
        leads_there = isinstance(name, str) and name.startswith(f"{key}/")
        if leads_there and (rest := keys_to(inner, name.removeprefix(f"{key}/"))):
            return (key, *rest)
    return ()


def field_of(item: Any, name: str, asker: str) -> Any:
    keys = keys_to(item, name)
    if not keys:
        raise no_such_field(item, name, asker)
    for key in keys:
        item = item[key]
    return item


def no_such_field(item: Any, name: str, asker: str) -> ValueError:
    has = [*dict(leaves(item))] if isinstance(item, Mapping) else type(item).__name__
    return ValueError(f"{asker} names the field {name!r}, but its input is {has}")


def picked(item: Any, names: Collection[str], asker: str) -> Any:
    """Nested dicts with only these fields."""
    return nested({Nested.of(keys_to(item, name)): field_of(item, name, asker) for name in names})


def updated(item: Any, fields: Mapping[str, Any]) -> Any:
    """A copy with these fields replaced. The dicts on the way may be shared, so they are copied."""
    copy = dict(item)
    for name, value in fields.items():
        *parents, last = keys_to(item, name)
        branch = copy
        for key in parents:
            branch[key] = dict(branch[key])
            branch = branch[key]
        branch[last] = value
    return copy


def parted(item: Any, name: str, parts: Iterable[str]) -> Any:
    """A copy with room for `name/part` for each part, in place of a field."""
    first, *rest = keys_to(item, name)
    if rest:
        return {**item, first: parted(item[first], "/".join(rest), parts)}
    others = {key: value for key, value in item.items() if key != first}
    return others | {f"{first}/{part}": None for part in parts}
