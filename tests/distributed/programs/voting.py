"""Unknown counts and failures, on three ranks."""

import logging.handlers
import os
import signal
from contextlib import nullcontext
from unittest import mock

import torch._dynamo  # noqa: F401  (DDP needs it, and here it is imported once)
import torch.distributed as dist
from forking import dataset, failure, report, run, trained
from helpers import flat, items

import tfbridge as tb


def uneven(shard):
    """Reader i has 2i + 4 examples."""
    return ({"id": 100 * shard.index + n} for n in range(2 * shard.index + 4))


def breaking(shard):
    for number in range(40):
        if (shard.index, number) == (shard.count - 1, 5):
            raise OSError("the disk went away")
        yield {"id": number}


def dying(shard):
    for number in range(40):
        if (shard.index, number) == (shard.count - 1, 5):
            os.kill(os.getpid(), signal.SIGKILL)
        yield {"id": number}


def observed(data, read=trained, passes=1, **options):
    logged = logging.handlers.BufferingHandler(100)
    logging.getLogger("tfbridge").addHandler(logged)
    loader = tb.Loader(data, **options)
    steps = [step for _ in range(passes) for step in read(loader)]
    logging.getLogger("tfbridge").removeHandler(logged)
    warnings = [record.getMessage() for record in logged.buffer]
    return {"steps": steps, "stopped_early": loader.stats()["stopped_early"], "warnings": warnings}


def resumed(data):
    whole, first, second = (tb.Loader(data, num_workers=2) for _ in range(3))
    with first:
        batches = iter(first)
        before = items([next(batches) for _ in range(3)])
        second.load_state_dict(first.state_dict())
    return {"whole": items(whole), "parts": before + items(second)}


def work(records):
    rank = dist.get_rank()
    # Only the last rank's records all pass.
    kept = records.filter(lambda example: rank == 2 or example["id"] % 2 == 0)
    report("filter", observed(kept.batch(2), passes=2))
    report("filter-workers", observed(kept.batch(2), num_workers=2))
    report("equal", observed(records.flat_map(lambda example: [example] * 2).batch(4)))
    report("empty", observed(records.filter(lambda example: rank != 1).batch(2)))
    report("resumed", resumed(kept.shuffle(4).batch(2)))

    generated = tb.from_generator(uneven).batch(2)
    report("uneven", observed(generated.shard(even=False), items))
    pair, single = dist.new_group([0, 1]), dist.new_group([2])
    report("group", observed(generated, items, group=single if rank == 2 else pair))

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
        report("no-start", failure(flat, tb.Loader(generated, num_workers=1)))
    report("afterwards", observed(generated))

    def until_killed(loader):
        for step, _ in enumerate(loader):
            if (rank, step) == (2, 1):
                os.kill(os.getpid(), signal.SIGKILL)

    # With a worker, which inherits the dead rank's connections.
    report("dead-rank", failure(until_killed, tb.Loader(kept.batch(2), num_workers=1)))


if __name__ == "__main__":
    run(3, work, dataset([48]))
