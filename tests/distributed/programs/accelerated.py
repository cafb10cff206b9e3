import sys

import torch
from accelerate import Accelerator, DataLoaderConfiguration
from forking import announce_to_frameworks, dataset, failure, report, run
from helpers import flat, items, loader
from torch.utils.data import DataLoader

import tfbridge as tb


def work(records):
    announce_to_frameworks()
    accelerator, data = Accelerator(cpu=True), records.shuffle().batch(4)
    assert accelerator.num_processes == 2

    own = tb.Loader(data, device=accelerator.device)
    model, prepared = accelerator.prepare(torch.nn.Linear(1, 1), own)
    epochs = [[], []]
    for seen in epochs:
        for batch in prepared:
            accelerator.backward(model(batch["id"][:, None].float()).sum())
            seen += batch["id"].tolist()
    report("Loader", {"untouched": prepared is own, "epochs": epochs})
    report("unprepared", flat(loader(data)))

    accelerator.register_for_checkpointing(own)
    batches = iter(own)
    next(batches)
    accelerator.save_state(f"{sys.argv[1]}/saved")
    accelerator.wait_for_everyone()
    rest = items(batches)
    accelerator.load_state(f"{sys.argv[1]}/saved")
    report("checkpoint", {"rest": rest, "resumed": items(own)})

    whole = DataLoader(records.shard(world_size=1), batch_size=4)
    report("unsharded", flat(accelerator.prepare(whole)))

    valid = DataLoader(records.repeat(2).take(45).indexed(), batch_size=4, collate_fn=tb.collate)
    gathered = [accelerator.gather_for_metrics(batch["id"]) for batch in accelerator.prepare(valid)]
    report("evaluated", [n + 40 * (at >= 40) for at, n in enumerate(torch.cat(gathered).tolist())])
    report("sum", flat(tb.Loader((records + records).batch(4))))
    report(
        "prepared sum", failure(lambda: flat(accelerator.prepare(DataLoader(records + records, 4))))
    )

    report("dispatched", failure(lambda: flat(accelerator.prepare(loader(data)))))
    report("collated", failure(lambda: flat(accelerator.prepare(DataLoader(records, 4)))))
    split = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(dispatch_batches=False))
    report("resharded", failure(lambda: flat(split.prepare(DataLoader(records, 4)))))
    accelerator.wait_for_everyone()


if __name__ == "__main__":
    run(2, work, dataset([25, 15]))
