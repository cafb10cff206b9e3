"""Lightning: give the Trainer a `tb.Loader`, and its checkpoints hold the place in the data.

This stops in the middle of an epoch, then resumes with the very next batch.
"""

import tempfile

import lightning
import numpy as np
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

import tfbridge as tb

FEATURES = {"x": tb.Float((8,)), "y": tb.Float((1,))}


class Regression(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.line = torch.nn.Linear(8, 1)

    def training_step(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        return torch.nn.functional.mse_loss(self.line(batch["x"]), batch["y"])

    def validation_step(self, batch: dict[str, torch.Tensor]) -> None:
        self.log("val_loss", self.training_step(batch), batch_size=len(batch["y"]), sync_dist=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.05)


def fit(folder: str, max_steps: int, checkpoint: str | None = None) -> str:
    data = tb.TFRecordDataset(f"{folder}/data@4", FEATURES)
    training = tb.Loader(data.skip(200).shuffle(seed=1).batch(32))
    validation = tb.Loader(data.take(200).batch(100))
    saver = ModelCheckpoint(f"{folder}/checkpoints", every_n_train_steps=10)
    trainer = lightning.Trainer(
        max_steps=max_steps, devices=1, callbacks=[saver], logger=False, enable_progress_bar=False
    )
    trainer.fit(Regression(), training, validation, ckpt_path=checkpoint)
    print(f"step {trainer.global_step}: validation loss {trainer.callback_metrics['val_loss']:.5f}")
    return saver.best_model_path


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        with tb.TFRecordWriter(f"{folder}/data@4", features=FEATURES) as writer:
            for x in np.random.default_rng(0).standard_normal((1000, 8), np.float32):
                writer.write({"x": x, "y": x.sum(keepdims=True)})
        checkpoint = fit(folder, max_steps=40)
        fit(folder, max_steps=75, checkpoint=checkpoint)


if __name__ == "__main__":
    main()
