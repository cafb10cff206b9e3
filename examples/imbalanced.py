"""A rare class: a stratified split by patient, balanced training, and an exact evaluation.

    torchrun --nproc-per-node 2 examples/imbalanced.py runs/imbalanced

With no folder it runs alone in a temporary one.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import tfbridge as tb

FEATURES = {"x": tb.Float((8,)), "label": tb.Int(), "patient": tb.Text()}
PATIENTS, CLASSES, EPOCHS = 400, 2, 3


def write_data(folder: Path) -> None:
    rng = np.random.default_rng(0)
    with tb.TFRecordWriter(f"{folder}/scans@4", features=FEATURES) as writer:
        for patient in range(PATIENTS):
            label = int(rng.random() < 0.08)
            for _ in range(rng.integers(1, 9)):
                x = rng.normal(label, 1, 8).astype(np.float32)
                writer.write({"x": x, "label": label, "patient": f"p{patient}"})


def train(data: tb.Dataset) -> torch.nn.Module:
    labels = data.column("label")
    balanced = data.sample(1 / labels.bincount()[labels]).batch(32)
    model = torch.nn.Linear(8, CLASSES)
    network = DistributedDataParallel(model) if dist.is_initialized() else model
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    loader = tb.Loader(balanced)
    for _ in range(EPOCHS):
        for batch in loader:
            loss = torch.nn.functional.cross_entropy(network(batch["x"]), batch["label"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    return model


@torch.no_grad()
def confusion(model: torch.nn.Module, data: tb.Dataset) -> torch.Tensor:
    """No record is repeated to fill a step, so the ranks' counts add up to the true ones."""
    counts = torch.zeros(CLASSES * CLASSES, dtype=torch.int64)
    for batch in tb.Loader(data.batch(32)):
        pairs = batch["label"] * CLASSES + model(batch["x"]).argmax(dim=1)
        counts += pairs.bincount(minlength=len(counts))
    if dist.is_initialized():
        dist.all_reduce(counts)
    return counts.reshape(CLASSES, CLASSES)


def run(folder: Path) -> None:
    is_first = not dist.is_initialized() or dist.get_rank() == 0
    if is_first:
        folder.mkdir(parents=True, exist_ok=True)
        write_data(folder)
    if dist.is_initialized():
        dist.barrier()

    scans = tb.TFRecordDataset(f"{folder}/scans@4", FEATURES)
    training, validation = scans.split([0.8, 0.2], stratify="label", group="patient")
    counts = confusion(train(training), validation)
    if is_first:
        print(f"scored {counts.sum()} of {validation.count()} scans")
        for label, row in enumerate(counts):
            print(f"class {label}: {row.sum()} scans, recall {row[label] / row.sum():.0%}")


def main() -> None:
    if not dist.is_torchelastic_launched():
        with tempfile.TemporaryDirectory() as scratch:
            run(Path(sys.argv[1] if sys.argv[1:] else scratch))
        return
    if not sys.argv[1:]:
        sys.exit("name a folder that every rank can reach")
    dist.init_process_group("gloo")
    run(Path(sys.argv[1]))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
