"""Ranks that do, and do not, read the same passes."""

import json
import sys
import time
from datetime import timedelta
from itertools import islice
from pathlib import Path

import torch
import torch._dynamo  # DDP needs it, and here it is imported once
import torch.distributed as dist
from forking import announce_to_frameworks, dataset, failure, report, run, trained
from helpers import chained, drain, flat, loader

import tfbridge as tb
from tfbridge.runtime import handshake, peers

handshake.GRACE_SECONDS, peers._WATCH_SECONDS = 0.4, 0.1
SLOW_SECONDS = 1.5  # long enough for every sign that is waited for

LOADERS = {
    "Loader": tb.Loader,
    "DataLoader": loader,
    "workers": lambda data: loader(data, 2, multiprocessing_context="fork"),
}


def then_barrier(check, function):
    result = failure(function)
    dist.barrier()
    report(check, result)


def on_rank_0(function):
    return lambda: dist.get_rank() or function()


def in_step(batches):
    for _ in batches:
        dist.barrier()


def training_loop(stored):
    """A new Loader for each epoch, with a peek on one rank and a restart in the second epoch."""

    def make():
        return stored.filter(lambda one: one["id"] % 2 or one["id"] < 20).shuffle(8).batch(4)

    data, epochs = make(), []
    for epoch in range(3):
        batches, seen = tb.Loader(data), []
        if epoch == 1:
            seen, state = trained(islice(batches, 3)), batches.state_dict()
            data = make()
            batches = tb.Loader(data)
            batches.load_state_dict(state)
        if dist.get_rank() == 0:
            next(iter(batches))
        epochs.append(chained(seen + trained(batches)))
    return epochs


def agreeing(stored):
    rank = dist.get_rank()
    report("loop", training_loop(stored))
    for name, wrap in LOADERS.items():
        batches = wrap(stored.shuffle(seed=1).batch(5))
        if rank == 0 and name != "workers":
            next(iter(batches))
        report(f"peek-{name}", [flat(batches), flat(batches)])
        time.sleep(SLOW_SECONDS * rank)
        report(f"slow-{name}", flat(batches))

    # Sends and receives count as collectives in gloo, and the slow rank has made more of them.
    if rank:
        dist.irecv(torch.zeros(1), 0, tag=1), dist.irecv(torch.zeros(1), 0, tag=2)
        time.sleep(SLOW_SECONDS)
    report("slow-after-receives", flat(tb.Loader(stored.batch(5))))

    batches, signal = iter(tb.Loader(stored.batch(6))), Path(sys.argv[1], "signal")
    while rank and not signal.exists():
        time.sleep(0.01)
    first = flat(islice(batches, 5))
    signal.touch()
    report("no-stall", first + flat(batches))

    sample = tb.Loader(stored.batch(7))
    if rank == 0:
        flat(islice(sample, 3))
    report("after-a-sample", [flat(sample), flat(sample)][1])
    pair = [tb.Loader(stored.batch(5)), tb.Loader(stored.shuffle().batch(5))][:: 1 - 2 * rank]
    report("side-by-side", [flat(one) for one in zip(*zip(*pair, strict=True), strict=True)])
    for check, other in {
        "kept": lambda one: one,
        "kept-apart": lambda one: tb.Loader(one.dataset),
    }.items():
        batches = tb.Loader(stored.filter(bool).batch(3))
        kept = iter(other(batches))
        if rank == 0:
            next(kept)
        report(check, chained(trained(batches)))
        kept.close()
    whole = tb.Loader(stored.shard(world_size=1).batch(5))
    report("advised", [] if rank else flat(whole))


def evaluating(stored):
    flat(stored.batch(10))  # training
    for size, (name, wrap) in enumerate(LOADERS.items(), 2):
        then_barrier(f"alone-{name}", on_rank_0(lambda: drain(wrap(stored.batch(size)))))  # noqa: B023
    spawned = loader(stored.batch(5), 1, multiprocessing_context="spawn")
    sized = tb.Loader(stored.batch(6))
    then_barrier("alone-sized", on_rank_0(lambda: flat(islice(sized, len(sized)))))
    counted = loader(stored.batch(7))
    then_barrier("alone-counted", on_rank_0(lambda: flat(islice(counted, len(counted)))))
    dry = tb.Loader(stored.filter(lambda one: one["id"] % 2).batch(2))
    then_barrier("alone-filtered", on_rank_0(lambda: flat(dry)))
    # The other rank has left by now.
    report("alone-spawned", failure(on_rank_0(lambda: drain(spawned))))


def never_heard_of(stored):
    """The other rank makes no call to tfbridge, so only the group's timeout can tell."""
    if dist.get_rank() == 0:
        peers.peers_of().timeout = timedelta(seconds=0.5)
    then_barrier("unheard", on_rank_0(lambda: flat(stored)))


def differing(stored, other):
    rank = dist.get_rank()
    later = tb.Loader(stored.shuffle(seed=9).batch(5))
    later.set_epoch(rank)
    resumed = tb.Loader(stored.batch(3))
    flat(islice(resumed, 2))
    state = resumed.state_dict()
    if rank:
        resumed.load_state_dict(state)
    for check, batches in {
        "epoch": later,
        "files": tb.Loader((other if rank else stored).batch(5)),
        "seed": loader(stored.shuffle(seed=rank).batch(5)),
        "position": resumed,
    }.items():
        then_barrier(check, lambda: flat(batches))  # noqa: B023

    def short_epochs(batches):
        for _ in range(3):
            flat(islice(batches, 3))
            time.sleep(0.05)

    report("short-seeds", failure(short_epochs, tb.Loader(stored.shuffle(seed=rank).batch(4))))
    shifted = tb.Loader(stored.shuffle(seed=8).batch(6))
    shifted.set_epoch(rank)
    dist.barrier()
    then_barrier("short-epochs", lambda: short_epochs(shifted))

    endless = tb.Loader(stored.shuffle(seed=7).repeat().batch(5))
    if rank == 0:
        flat(islice(endless, 3))
    report("ahead", failure(in_step, islice(endless, 20)))


def after_the_group(stored):
    announce_to_frameworks()
    flat(stored)
    rank = dist.get_rank()
    dist.destroy_process_group()
    found = [failure(flat, stored), len(flat(stored.shard(world_size=1)))]
    Path(sys.argv[1], f"destroyed.{rank}.json").write_text(json.dumps(found))


if __name__ == "__main__":
    stored = dataset([35, 25])
    run(2, agreeing, stored)
    run(2, evaluating, stored, over_tcp=True)
    run(2, never_heard_of, stored)
    run(2, after_the_group, stored)
    run(2, differing, stored, dataset([35, 26]))
