"""Shows results as Markdown tables and as JSON."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from benchmarks.results import OURS, Comparison, Result

HEADER = (
    "Contender",
    "Examples/s",
    "Spread",
    "Ratio",
    "Required",
    "Met",
    "First batch",
    "Peak memory",
    "Over imports",
)

LEGEND = """\
Examples/s   median of the rounds; Spread is their range over that median
First batch  from building the pipeline, after imports, with no index cached
Peak memory  the process's resident peak, plus its workers' private memory at the end"""


def table(comparison: Comparison) -> str:
    header = [name.replace("Examples", comparison.unit) for name in HEADER]
    rows = [header, *(_row(comparison, result) for result in comparison.results)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])])
    lines = [f"## {comparison.title}", ""]
    for label, *cells in rows:
        padded = [label.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]
        lines.append(f"| {' | '.join(padded)} |")
    lines.append("")
    if baseline := comparison.baseline:
        role = "" if comparison.against else "the fastest peer here, "
        lines.append(f"Ratios are to {role}{baseline.label}.")
    if comparison.note:
        lines.append(comparison.note)
    for result in comparison.results:
        if result.error:
            lines.append(f"{result.label} failed: {result.error.splitlines()[-1]}")
    return "\n".join(lines) + "\n"


def facts(values: dict[str, str]) -> str:
    width = max(map(len, values))
    return "\n".join(f"{name:{width}}  {value}" for name, value in values.items())


def write_json(path: Path, context: dict[str, Any], comparisons: list[Comparison]) -> None:
    entries = [
        asdict(comparison) | {"results": [_entry(comparison, each) for each in comparison.results]}
        for comparison in comparisons
    ]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(context | {"comparisons": entries}, indent=2) + "\n")


def _entry(comparison: Comparison, result: Result) -> dict[str, Any]:
    return asdict(result) | {
        "rate": result.rate if result.valid else None,
        "ratio": comparison.ratio(result),
        "met": comparison.met(result),
    }


def _row(comparison: Comparison, result: Result) -> list[str]:
    if not result.valid:
        return [result.label, "absent" if result.absent else "FAILED"] + [""] * (len(HEADER) - 2)
    ratio = comparison.ratio(result)
    return [
        result.label,
        f"{result.rate:,.0f}",
        f"{result.spread:.0%}" if len(result.rates) > 1 else "",
        "" if ratio is None else f"{ratio:.2f}x",
        f"{comparison.required:g}x" if comparison.required and result.name == OURS else "",
        {True: "yes", False: "NO", None: ""}[comparison.met(result)],
        f"{result.first_batch * 1e3:,.0f} ms",
        f"{result.peak / 1e6:,.0f} MB",
        f"{(result.peak - result.import_memory) / 1e6:,.0f} MB",
    ]
