"""Accelerate: use `tb.Loader` where a prepared DataLoader would go.

    accelerate launch --num_processes 2 examples/with_accelerate.py

The dataset already shares its records among the processes. Preparing a DataLoader around it would
share them a second time, so that raises an error.
"""

import tempfile

import numpy as np
import torch
from accelerate import Accelerator

import tfbridge as tb

FEATURES = {"x": tb.Float((8,)), "y": tb.Float((1,))}


def train(files: str) -> None:
    accelerator = Accelerator()
    data = tb.TFRecordDataset(files, FEATURES).shuffle(seed=1).batch(32)
    loader = tb.Loader(data, device=accelerator.device)
    # Now save_state and load_state include the place in the data.
    accelerator.register_for_checkpointing(loader)

    model = torch.nn.Linear(8, 1)
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.05))
    for epoch in range(3):
        for batch in loader:
            loss = torch.nn.functional.mse_loss(model(batch["x"]), batch["y"])
            optimizer.zero_grad()
            accelerator.backward(loss)
            optimizer.step()
        accelerator.print(f"epoch {epoch}: {len(loader)} steps, loss {loss.item():.5f}")
    accelerator.end_training()


def main() -> None:
    # Each process writes its own copy of the same records.
    with tempfile.TemporaryDirectory() as folder:
        with tb.TFRecordWriter(f"{folder}/train@4", features=FEATURES) as writer:
            for x in np.random.default_rng(0).standard_normal((1000, 8), np.float32):
                writer.write({"x": x, "y": x.sum(keepdims=True)})
        train(f"{folder}/train@4")


if __name__ == "__main__":
    main()
