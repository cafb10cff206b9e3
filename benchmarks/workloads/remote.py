"""raw128 from a local web server that adds 50 ms to each request, against one that adds none."""

import subprocess
import sys
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.contenders import bridge
from benchmarks.spec import Batch, Contender, Job
from benchmarks.workloads import raw128

DELAY_SECONDS = 0.05


def _served(delay: float, job: Job) -> Any:
    folder = Path(job.files[0]).parent
    command = [sys.executable, Path(__file__).parents[1] / "server.py", folder, str(delay)]
    server = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    _servers.append(server)  # it ends when its input closes, with this process
    address = server.stdout.readline().strip()
    data = raw128.dataset(replace(job, files=[f"{address}/{Path(one).name}" for one in job.files]))
    return data.shuffle(job.buffer, seed=job.seed).repeat().batch(job.batch)


def _undelayed(job: Job) -> Iterator[Batch]:
    from torch.utils.data import DataLoader

    return iter(DataLoader(_served(0, job), batch_size=None))


_servers: list[subprocess.Popen] = []

WORKLOAD = replace(
    raw128.WORKLOAD,
    name="remote",
    required=0.8,
    dataset=partial(_served, DELAY_SECONDS),
    is_recipe=True,
    peers=(Contender("no delay", _undelayed, (*bridge.IMPORTS, "aiohttp"), ("aiohttp",)),),
)
