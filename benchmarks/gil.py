"""Measures the share of tfbridge's CPU time that holds the GIL, by sampling with py-spy.

Only one thread holds it at a time, so one process can use at most 1 / share cores.
"""

import argparse
import os
import re
import statistics
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import psutil

from benchmarks import data, machine, page_cache, workloads
from benchmarks.contenders import bridge
from benchmarks.process import Process

SAMPLES_A_SECOND = 500
SECONDS = 2
ROUNDS = 3
WARM_UP_SECONDS = 1


def sampled(pid: int, core: int) -> tuple[float, float]:
    """Seconds for which a process held the GIL: in all, and inside tfbridge."""
    with tempfile.NamedTemporaryFile("r") as output:
        options = f"--gil --nonblocking -r {SAMPLES_A_SECOND} -d {SECONDS} -f raw -p {pid}"
        spy = Path(sys.executable).with_name("py-spy")
        command = [spy, "record", *options.split(), "-o", output.name]
        pin = partial(os.sched_setaffinity, 0, [core])
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL, preexec_fn=pin)
        # A name that is read while it changes may hold a line break.
        stacks = re.findall(r"(?s)(.*?) (\d+)\n", output.read())
    everything = sum(int(count) for _, count in stacks)
    ours = sum(int(count) for stack, count in stacks if "tfbridge/" in stack)
    return everything / SAMPLES_A_SECOND, ours / SAMPLES_A_SECOND


def shares(files: data.Data) -> tuple[float, float]:
    workload = files.workload
    page_cache.warm(files.files())
    with Process(files.cache) as process:
        # The sampler has a core of its own, or it would hold up the thread that it finds at work.
        sampler_core, *others = os.sched_getaffinity(0)
        os.sched_setaffinity(process.pid, others)
        process.call("load", bridge.contender(workload, threads=1))
        process.call("open", workload.job(files.files(), machine.cores()))
        process.call("rate", WARM_UP_SECONDS, 0)
        process.send("rate", 0, SECONDS + 1)
        clock = psutil.Process(process.pid)
        before = sum(clock.cpu_times()[:2])
        everything, ours = sampled(process.pid, sampler_core)
        busy = sum(clock.cpu_times()[:2]) - before
        process.receive()
    return everything / busy, ours / busy


def main() -> None:
    known = workloads.discover()
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gil", description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(known), help=", ".join(known))
    print("| Workload | In tfbridge | With the DataLoader and the loop |\n|---|--:|--:|")
    for name in parser.parse_args().workloads:
        files = data.prepare(known[name], data.DEFAULT_ROOT)
        everything, ours = zip(*(shares(files) for _ in range(ROUNDS)), strict=True)
        median, whole = statistics.median(ours), statistics.median(everything)
        spread = f"{min(ours):.1%} to {max(ours):.1%}"
        print(f"| {name} | {median:.1%} ({spread}) | {whole:.1%} |", flush=True)


if __name__ == "__main__":
    main()
