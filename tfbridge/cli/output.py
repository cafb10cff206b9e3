"""Terminal output. Text from files is never read as markup or as control codes."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar

from rich import box
from rich.console import Console
from rich.progress import track
from rich.table import Table
from rich.text import Text

from tfbridge.errors import printable
from tfbridge.storage.scrubbing import scrubbed

Item = TypeVar("Item")

_CODE = ("declaration", "use")


def progress(items: Iterable[Item], task: str, total: int | None) -> Iterator[Item]:
    """The items, with a bar if stderr is a terminal."""
    hidden = not sys.stderr.isatty()
    yield from track(
        items, task, total, console=Console(stderr=True), transient=True, disable=hidden
    )


def fail(message: str) -> None:
    print(f"tfbridge: {printable(' '.join(scrubbed(message).split()))}", file=sys.stderr)


def report(summary: Mapping[str, Any], as_json: bool) -> None:
    """Facts first, then lists and tables, then code to paste."""
    if as_json:
        print(json.dumps(summary, indent=2))
        return
    console = Console(highlight=False)
    facts = {
        k: v
        for k, v in summary.items()
        if not isinstance(v, list) and k not in _CODE and v is not None
    }
    width = max(map(len, facts), default=0)
    for name, value in facts.items():
        label = Text(f"{_title(name):{width}}  ", "bold")
        console.print(Text.assemble(label, _shown(value)), soft_wrap=True)
    for name, rows in summary.items():
        if isinstance(rows, list) and rows:
            console.print(Text(f"\n{_title(name)}", "bold"))
            if isinstance(rows[0], dict) and "message" not in rows[0]:
                console.print(_table(rows))
            else:
                for row in rows:
                    print(_shown(row["message"] if isinstance(row, dict) else row))
    for name in _CODE:
        if name in summary:
            console.print(Text(f"\n{_title(name)}", "bold"))
            print(summary[name])  # built from reprs, and never wrapped


def _title(name: str) -> str:
    return name.replace("_", " ").capitalize()


def _shown(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int):
        return f"{value:,}"
    return "" if value is None else printable(str(value))


def _table(rows: list[dict[str, Any]]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for name, value in rows[0].items():
        table.add_column(
            _title(name), justify="right" if isinstance(value, int) else "left", overflow="fold"
        )
    for row in rows:
        table.add_row(*(Text(_shown(value)) for value in row.values()))
    return table
