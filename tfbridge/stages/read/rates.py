"""Keeps a dataset's sounds at one rate, where none is declared."""

from __future__ import annotations

from contextlib import suppress
from itertools import islice

from tfbridge.columns.sounds import sounds_in
from tfbridge.errors import Error, RowError
from tfbridge.order.refs import BlockReader, concatenate
from tfbridge.order.shares import Reader
from tfbridge.runtime import queries
from tfbridge.runtime.node import Node
from tfbridge.runtime.plan import Plan
from tfbridge.runtime.task import Task

_RECORDS_TRIED = 1000


def first_rate(node: Node, field: str) -> int:
    """Of the first sound that has a header. `node` passes over bad records."""
    with queries.opened(Plan(node), Reader(), fixed_for="Audio") as stream:
        rows = BlockReader(stream.root.order(0, None, 0))
        for blocks in islice(iter(lambda: rows.read(1), []), _RECORDS_TRIED):
            task = Task.alone(stream.context.equipment.scratch)._replace(fields=[field])
            sounds = sounds_in(stream.root.load(concatenate(blocks), task).columns.get(field))
            with suppress(RowError):
                for _, header in sounds.headers() if sounds else ():
                    return header.rate
        if rows.read(1):
            raise Error(
                f"none of the first {_RECORDS_TRIED:,} records has a sound in {field!r} from "
                "which to learn the rate; give rate="
            )
    return 0
