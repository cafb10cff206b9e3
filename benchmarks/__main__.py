"""Measures tfbridge against its peers, on the same files and cores. Linux only.

Exits with 1 if a contender fails or delivers wrong values.
"""

import argparse
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks import data, extras, machine, report, runner, workloads
from benchmarks.contenders import bridge
from benchmarks.results import OURS, Comparison
from benchmarks.spec import Contender, Workload


def main() -> int:
    known = workloads.discover()
    arguments = _parse_arguments(known)
    chosen = [known[name] for name in arguments.workloads or known]
    facts = machine.describe(
        package for workload in chosen for each in _everyone(workload) for package in each.packages
    )
    context = {"machine": facts, "rounds": arguments.rounds, "seconds": arguments.seconds}
    comparisons = []
    for workload in chosen:
        for comparison in _measure(workload, arguments):
            print(report.table(comparison), flush=True)
            comparisons.append(comparison)
            if arguments.json:
                report.write_json(arguments.json, context, comparisons)
    timing = {"Rounds": f"{arguments.rounds} of {arguments.seconds:g} s, interleaved"}
    print(report.LEGEND, report.facts(timing | facts), sep="\n\n")
    return int(any(result.error for each in comparisons for result in each.results))


def _measure(workload: Workload, arguments: argparse.Namespace) -> Iterator[Comparison]:
    contenders = [
        each
        for each in _everyone(workload)
        if not arguments.contenders or _key(each.name) in arguments.contenders
    ]
    if not contenders:
        return
    files = data.prepare(workload, arguments.data)
    if arguments.extras:
        peers = [each for each in contenders if each.name != OURS]
        yield from extras.measure(
            arguments.extras, files, peers, arguments.rounds, arguments.seconds
        )
        return
    megabytes = sum(map(os.path.getsize, files.files())) / 1e6
    own = {each.name: each.tolerance for each in contenders if each.tolerance is not None}
    exceptions = "".join(f"; {name} {tolerance:g}" for name, tolerance in own.items())
    yield Comparison(
        workload.name,
        runner.steady_state(files, contenders, arguments.rounds, arguments.seconds),
        required=workload.required,
        unit=workload.unit,
        note=f"{workload.records:,} records, {megabytes:,.0f} MB, batch {workload.batch}, "
        f"buffer {workload.buffer:,}. Every rate shown passed the value check "
        f"(tolerance {workload.tolerance:g}{exceptions}).",
    )


def _everyone(workload: Workload) -> list[Contender]:
    return [bridge.contender(workload), *workload.peers]


def _key(name: str) -> str:
    """Lets "TF queues" be typed as tf-queues."""
    return re.sub(r"[\W_]", "", name).lower()


def _parse_arguments(known: dict[str, Workload]) -> argparse.Namespace:
    names = sorted({each.name for workload in known.values() for each in _everyone(workload)})
    choices = ", ".join(name.lower().replace(" ", "-") for name in names)
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("workloads", nargs="*", metavar="workload", help=f"{', '.join(known)} (default: all)")
    add("--contenders", metavar="A,B", default="", help=f"{choices} (default: all)")
    add("--rounds", type=int, default=3, help="interleaved rounds (default: %(default)s)")
    add("--seconds", type=float, default=2.0, help="timed in each round (default: %(default)s)")
    add(
        "--data",
        type=Path,
        metavar="DIR",
        default=data.DEFAULT_ROOT,
        help="where generated data is kept (default: build/bench-data)",
    )
    add("--json", type=Path, metavar="FILE", help="also write every round's figures here")
    add(
        "--extras",
        metavar="A,B",
        type=lambda names: names.split(","),
        help=f"measure these instead: {', '.join(extras.NAMES)}",
    )
    arguments = parser.parse_intermixed_args()
    for name in arguments.workloads:
        if name not in known:
            parser.error(f"no workload {name!r}; choose from {', '.join(known)}")
    wanted = [name for name in arguments.contenders.split(",") if name]
    for name in wanted:
        if _key(name) not in map(_key, names):
            parser.error(f"no contender {name!r}; choose from {choices}")
    arguments.contenders = set(map(_key, wanted))
    if set(arguments.extras or ()) - set(extras.NAMES):
        parser.error(f"--extras chooses from {', '.join(extras.NAMES)}")
    if arguments.rounds < 1 or not arguments.seconds > 0:
        parser.error("--rounds and --seconds must be positive")
    return arguments


if __name__ == "__main__":
    sys.exit(main())
