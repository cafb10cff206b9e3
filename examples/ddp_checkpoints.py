"""Data-parallel training that survives being killed.

    torchrun --nproc-per-node 2 examples/ddp_checkpoints.py runs/first

Run it again, with any number of processes, and it continues after the last checkpoint, in the
middle of the epoch. With no folder it runs alone in a temporary one.
"""

import os
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import tfbridge as tb

FEATURES = {"x": tb.Float((8,)), "y": tb.Float((1,))}
EPOCHS, GLOBAL_BATCH, SAVE_EVERY = 3, 48, 10


def write_data(folder: Path) -> None:
    with tb.TFRecordWriter(f"{folder}/train@4", features=FEATURES) as writer:
        for x in np.random.default_rng(0).standard_normal((1000, 8), np.float32):
            writer.write({"x": x, "y": x.sum(keepdims=True)})


def save(checkpoint: dict[str, Any], path: Path) -> None:
    """Write, then rename, so that a kill leaves either the old checkpoint or the new one."""
    with open(path.with_suffix(".partial"), "wb") as file:
        torch.save(checkpoint, file)
        file.flush()
        os.fsync(file.fileno())
    os.replace(file.name, path)


def train(folder: Path, device: torch.device) -> None:
    shared = dist.is_initialized()
    rank, world_size = (dist.get_rank(), dist.get_world_size()) if shared else (0, 1)
    path = folder / "checkpoint.pt"
    if rank == 0 and not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        write_data(folder)
    if shared:
        dist.barrier()

    # No sampler: each rank gets its own records, and all take the same number of steps.
    data = tb.TFRecordDataset(f"{folder}/train@4", FEATURES).shuffle(seed=1)
    loader = tb.Loader(data.batch(GLOBAL_BATCH // world_size), device=device)
    model = torch.nn.Linear(8, 1).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.5)
    parts = {"model": model, "optimizer": optimizer, "loader": loader}

    first_epoch = step = 0
    if path.exists():
        saved = torch.load(path, map_location="cpu", weights_only=True)
        for name, part in parts.items():
            part.load_state_dict(saved[name])
        first_epoch, step = saved["epoch"], saved["step"]
        if rank == 0:
            print(f"resuming epoch {first_epoch} after step {step}")

    network = DistributedDataParallel(model) if shared else model
    for epoch in range(first_epoch, EPOCHS):
        for batch in loader:
            loss = torch.nn.functional.mse_loss(network(batch["x"]), batch["y"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            step += 1
            # The order is global, so one rank's loader state serves them all.
            if rank == 0 and step % SAVE_EVERY == 0:
                states = {name: part.state_dict() for name, part in parts.items()}
                save({**states, "epoch": epoch, "step": step}, path)
                print(f"epoch {epoch}, step {step}: loss {loss.item():.4f}")


def main() -> None:
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
    if not dist.is_torchelastic_launched():
        with tempfile.TemporaryDirectory() as scratch:
            train(Path(sys.argv[1] if sys.argv[1:] else scratch), device)
        return
    if not sys.argv[1:]:
        sys.exit("name a folder that every rank can reach")
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    train(Path(sys.argv[1]), device)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
