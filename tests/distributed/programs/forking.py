"""Forks gloo ranks from one process, so that torch is imported once."""

import json
import multiprocessing
import os
import socket
import sys
import tempfile
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from helpers import numbered


def dataset(sizes, compression=None):
    return numbered(tempfile.mkdtemp(dir=sys.argv[1]), sizes, compression)


def report(check, result):
    Path(sys.argv[1], f"{check}.{dist.get_rank()}.json").write_text(json.dumps(result))


def failure(function, *arguments):
    try:
        function(*arguments)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return "no error"


def trained(batches):
    """The batches, each after a real DDP step, which would hang if ranks were out of step."""
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    steps = []
    for batch in batches:
        model(batch["id"].reshape(-1, 1).float()).sum().backward()
        steps.append(batch["id"].reshape(-1).tolist())
    return steps


def run(size, work, *arguments, over_tcp=False):
    store = Path(tempfile.mkdtemp(dir=sys.argv[1]), "store").as_uri()
    if over_tcp:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            store = f"tcp://127.0.0.1:{probe.getsockname()[1]}"

    def as_rank(rank):
        # Longer than a launch may last, so that a hang cannot pass for an error.
        patience = timedelta(minutes=10)
        dist.init_process_group("gloo", store, patience, world_size=size, rank=rank)
        work(*arguments)

    fork = multiprocessing.get_context("fork")
    processes = [fork.Process(target=as_rank, args=(rank,)) for rank in range(size)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()


def announce_to_frameworks():
    """Set what a launcher would. The group already exists, so the address goes unused."""
    rank, size = str(dist.get_rank()), str(dist.get_world_size())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
