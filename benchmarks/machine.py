"""The hardware and software that a result was measured on."""

import os
import platform
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path

import psutil


def cores() -> int:
    return len(os.sched_getaffinity(0))


def describe(packages: Iterable[str]) -> dict[str, str]:
    facts = {
        "CPU": f"{_processor()}, {cores()} usable cores",
        "Memory": f"{psutil.virtual_memory().total / 1e9:.0f} GB",
        "System": platform.platform(),
        "Load before the run": f"{os.getloadavg()[0]:.2f}",
        "Python": platform.python_version(),
    }
    for package in sorted({"numpy", *packages}):
        try:
            facts[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            continue
    return facts


def _processor() -> str:
    for line in Path("/proc/cpuinfo").read_text().splitlines():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.machine()
