"""Known counts. Every dataset is built before any process group exists."""

import multiprocessing

import torch.distributed as dist
from forking import dataset, report, run, trained
from helpers import flat, items, loader

import tfbridge as tb


def uneven(datasets):
    for name, data in datasets.items():
        report(name, {"length": len(data), "steps": trained(tb.Loader(data))})
        report(f"{name}-DataLoader", {"length": len(data), "steps": trained(loader(data, 2))})


def start_methods(data):
    multiprocessing.set_forkserver_preload(["tfbridge.loader", "tfbridge.sources.tfrecord"])
    for method in ("fork", "spawn", "forkserver"):
        data.set_epoch(0)
        report(method, flat(loader(data, 2, multiprocessing_context=method)))
    data.set_epoch(0)
    multiprocessing.set_start_method("forkserver", force=True)
    report("Loader", flat(tb.Loader(data, num_workers=2)))

    pair, _ = dist.new_subgroups(2)
    within = tb.Loader(data, group=pair)
    report("pairs", {"length": len(within), "steps": items(within)})
    dist.barrier()


if __name__ == "__main__":
    import torch._dynamo  # noqa: F401  (DDP needs it, and here it is imported once)

    run(
        2,
        uneven,
        {
            "five": dataset([5]).batch(2),
            "odd": dataset([21]).shuffle().batch(2),
            "shards": dataset([12, 8]).batch(2),
            "gzip": dataset([12, 8], "gzip").batch(2),
        },
    )
    run(4, start_methods, dataset([40, 35, 25]).shuffle().batch(5))
