"""DDP jobs under torchrun: FOLDER, then any of `whole`, `resume-N` (saved by N ranks), `killed`."""

import json
import os
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as dist

import tfbridge as tb

EPOCHS, GLOBAL_BATCH, SAVE_EVERY, KILL_AT = 3, 12, 4, 14


def with_noise(example, rng):
    return {**example, "x": torch.from_numpy(rng.standard_normal(4)).float()}


def train(folder, job):
    rank, size = dist.get_rank(), dist.get_world_size()
    data = tb.TFRecordDataset(folder / "*.tfrecord", {"id": tb.Int()})
    data = data.shuffle(seed=3).random_map(with_noise).batch(GLOBAL_BATCH // size)
    # The killed job has read ahead of its checkpoint, and resumes with another worker count.
    loader = tb.Loader(data, num_workers=2 if job == "killed" else 0)
    torch.manual_seed(0)
    # One parameter: DDP reorders several after its first step, which changes the rounding.
    model = torch.nn.Linear(4, 1, bias=False)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    first_epoch = step = 0
    if job.startswith("resume-"):
        saved = torch.load(folder / f"{job}.pt", weights_only=True)
        for name, part in parts.items():
            part.load_state_dict(saved[name])
        first_epoch, step = saved["epoch"], saved["step"]

    network = torch.nn.parallel.DistributedDataParallel(model)
    with open(folder / f"{job}-on-{size}.{rank}.log", "w", buffering=1) as log:
        for epoch in range(first_epoch, EPOCHS):
            for batch in loader:
                optimizer.zero_grad()
                (network(batch["x"])[:, 0] - batch["id"] / 100).square().mean().backward()
                optimizer.step()
                step += 1
                print(json.dumps([epoch, step, batch["id"].tolist()]), file=log)
                if job == "killed" and rank == 0 and step % SAVE_EVERY == 0:
                    states = {name: part.state_dict() for name, part in parts.items()}
                    path = folder / f"resume-{size}.pt"
                    torch.save({**states, "epoch": epoch, "step": step}, path)
                if job == "killed" and rank == size - 1 and step == KILL_AT:
                    os.kill(os.getpid(), signal.SIGKILL)
    torch.save(model.weight.detach(), folder / f"{job}-on-{size}.{rank}.weights")


if __name__ == "__main__":
    dist.init_process_group("gloo")
    for job in sys.argv[2:]:
        train(Path(sys.argv[1]), job)
    dist.barrier()
    dist.destroy_process_group()
