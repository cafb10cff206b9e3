"""Unknown counts and failures, on three ranks."""

import json
import os
import random
import signal
import sys
import threading
import time
from contextlib import nullcontext
from itertools import islice
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import torch._dynamo  # DDP needs it, and here it is imported once
import torch.distributed as dist
from forking import dataset, failure, report, run, trained
from helpers import ID, flat, items, write_ids
from servers import Web

import tfbridge as tb


def counted(counts):
    """Reader i has counts[i] examples."""
    return tb.from_generator(
        lambda shard: ({"id": np.int64(100 * shard.index + n)} for n in range(counts[shard.index]))
    )


def breaking(shard):
    for number in range(40):
        if (shard.index, number) == (shard.count - 1, 25):
            raise OSError("the disk went away")
        yield {"id": number}


def dying(shard):
    for number in range(40):
        if (shard.index, number) == (shard.count - 1, 25):
            os.kill(os.getpid(), signal.SIGKILL)
        yield {"id": number}


def observed(data, read=trained, **options):
    loader = tb.Loader(data, **options)
    return {"steps": read(loader), "stopped_early": loader.stats()["stopped_early"]}


def negated(batch):
    """In place, and into something that cannot be cut into rows."""
    return {"id": batch["id"].neg_()[None], "size": len(batch["id"])}


def as_saved(loader, draw):
    """Each rank's own state, or one rank's, or all of them gathered."""
    way = draw.choice(["own", "one", "one", "gathered"])
    states = [json.loads(json.dumps(loader.state_dict(gather=way == "gathered")))]
    if way != "own":
        dist.broadcast_object_list(states, draw.randrange(3))
    return states[0]


def random_case(seed):
    """A pass, and what resuming gives after each of its steps."""
    draw = random.Random(seed)
    workers, size = 2 * (seed % 8 == 0), draw.choice([2, 3, 5])
    counts = [draw.choice([0, 0, 1, 2, draw.randrange(22)]) for _ in range(3 * (workers or 1))]
    counts[draw.randrange(len(counts))] += 3
    data = counted(counts).shuffle(3).batch(size).map(negated)
    loader, steps, states = tb.Loader(data, num_workers=workers), [], []
    for batch in loader:
        assert batch["size"] == batch["id"].numel()
        steps.append(batch["id"][0].neg().tolist())
        states.append(as_saved(loader, draw))
    rests = []
    for done, state in enumerate(states):
        loader.load_state_dict(state)
        if done + 3 < len(states) and draw.random() < 0.3:  # and is stopped again
            early = [batch["id"][0].neg().tolist() for batch in islice(loader, 2)]
            loader.load_state_dict(as_saved(loader, draw))
            rests.append(early + [batch["id"][0].neg().tolist() for batch in loader])
            continue
        peekers = draw.choice([[], [0], [1, 2], [0, 1, 2]])
        if dist.get_rank() in peekers and state is not states[-1]:
            next(iter(loader))
        rests.append([batch["id"][0].neg().tolist() for batch in loader])
    return {"counts": counts, "size": size, "steps": steps, "rests": rests}


def sequences_case(seed):
    """As `random_case`, for batches that are bucketed, padded or collated."""
    draw = random.Random(seed)
    counts = [draw.choice([0, 1, draw.randrange(22)]) for _ in range(3)]
    counts[draw.randrange(3)] += 9
    data = counted(counts).shuffle(3).map(lambda one: {**one, "x": [7] * (one["id"] % 4)})
    data = [
        data.bucket("x", max_tokens=12, pad=0, multiple=2),
        data.batch(3, pad=0),
        data.batch(3, collate=lambda rows: {"id": np.array([one["id"] for one in rows])}),
    ][seed % 3]
    loader, steps, states = tb.Loader(data), [], []
    for batch in loader:
        if "x" in batch:
            assert batch["x"].numel() <= 12 and batch["x"].shape[1] <= batch["x_lengths"].max() + 1
            assert batch["x_lengths"].tolist() == (batch["id"] % 4).tolist()
            assert batch["x"].sum(1).tolist() == (7 * batch["x_lengths"]).tolist()
        steps.append(batch["id"].tolist())
        states.append(loader.state_dict())
    rests = [loader.load_state_dict(state) or items(iter(loader)) for state in states]
    return {"counts": counts, "size": 6, "steps": steps, "rests": rests}


def peeked_before_a_collective():
    loader = tb.Loader(counted([30, 0, 0]).batch(2))
    time.sleep(0.3 * dist.get_rank())
    return {"first": items([next(iter(loader))]), "steps": trained(loader)}


def left_early(data):
    loader = tb.Loader(data)
    taken = [trained(islice(loader, steps)) for steps in (2, 1, 3)]
    dist.barrier()
    deadline = time.monotonic() + 60
    while any(
        one.name.startswith(("tfbridge-vote", "tfbridge-load")) for one in threading.enumerate()
    ):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return taken


def ragged(shard):
    for number in range(7 * (shard.index == 0)):
        yield {"id": number, "tokens": torch.arange(number + 1), "more": (str(number), [0.5])}


def work(records, url, options):
    rank, world = dist.get_rank(), dist.group.WORLD
    # Only the last rank's records all pass.
    kept = records.filter(lambda example: example["id"] % 3 == 2 or example["id"] < 10)
    report("filter", observed(kept.batch(2)))
    report("filter-workers", observed(kept.batch(2), num_workers=2, device="cpu"))
    report("remote", observed(tb.TFRecordDataset(url, ID, storage_options=options).batch(4)))
    before = world._get_sequence_number_for_group()
    report("endless", items(islice(tb.Loader(counted([5, 0, 5]).repeat().batch(2)), 9)))
    report("collectives", world._get_sequence_number_for_group() - before)
    report("random", [random_case(seed) for seed in range(60)])
    report("sequences", [sequences_case(seed) for seed in range(30)])
    single = counted([4, 1, 2]).map(lambda one: {**one, "x": [1, 1]})
    report("unsplit", failure(flat, tb.Loader(single.bucket("x", max_tokens=2))))
    report("left-out", observed(single.shuffle().bucket("x", max_tokens=2), items))
    report("peeked", peeked_before_a_collective())
    report("left", left_early(kept.batch(2)))
    batches = tb.Loader(tb.from_generator(ragged).batch(3))
    report("ragged", [[b["id"].tolist(), b["tokens"].tolist(), b["more"]] for b in batches])

    uneven = counted([4, 6, 9])
    report("drop_last", observed(uneven.batch(2, drop_last=True).repeat(1), items))
    report("shuffled", observed(uneven.shuffle(), items))
    report("unshuffled", failure(flat, tb.Loader(uneven)))
    report("few", failure(flat, tb.Loader(counted([2, 0, 0]).batch(2))))
    report("nothing", observed(counted([0, 0, 0]).batch(2), items))
    report("short", failure(flat, tb.Loader(uneven.take(18).batch(2))))
    report("all-short", observed(uneven.take(99).batch(2), items))
    report("uneven", observed(uneven.batch(2).shard(even=False), items))
    pair, single = dist.new_group([0, 1]), dist.new_group([2])
    report("group", observed(uneven.batch(2), items, group=single if rank == 2 else pair))
    report("misfit", failure(flat, tb.Loader(uneven.batch(2).shard(rank=rank % 2, world_size=2))))
    unpicklable = counted([9, 0, 0]).batch(2).map(lambda batch: {**batch, "f": lambda: 0})
    report("unpicklable", failure(flat, tb.Loader(unpicklable)))
    loader = tb.Loader(counted([40] * 3).batch(2))
    report("alone", failure(flat, islice(loader, 2 if rank == 2 else None)))

    for name, function, workers in [
        ("error", breaking, 0),
        ("worker-error", breaking, 1),
        ("dead-worker", dying, 1),
    ]:
        loader = tb.Loader(tb.from_generator(function).batch(2), num_workers=workers)
        report(name, failure(flat, loader))
    with (
        mock.patch("os.fork", side_effect=OSError("no more processes"))
        if rank == 2
        else nullcontext()
    ):
        report("no-start", failure(flat, tb.Loader(counted([4, 6, 9]).batch(2), num_workers=1)))
    report("afterwards", observed(counted([4, 6, 9]).batch(2)))

    def until_killed(loader):
        for step, _ in enumerate(loader):
            if (rank, step) == (2, 1):
                os.kill(os.getpid(), signal.SIGKILL)

    # With a worker, which inherits the dead rank's connections.
    report("dead-rank", failure(until_killed, tb.Loader(counted([40] * 3).batch(2), num_workers=1)))


def replicas():
    """Two ranks of data, each with two of the model."""
    data = counted([2, 9]).batch(2).shard(rank=dist.get_rank() // 2, world_size=2)
    report("replicas", observed(data))


if __name__ == "__main__":
    (folder := Path(sys.argv[1], "published")).mkdir()
    write_ids(folder, [50])
    with Web() as web:
        url = web.publish(folder) + "part-000.tfrecord"
        run(3, work, dataset([48]), url, web.options, over_tcp=True)
    run(4, replicas)
