import sys
from pathlib import Path

import lightning
import torch
import torch._dynamo
import torch.distributed as dist
from documents import drawn, stored
from forking import announce_to_frameworks, dataset, report, run
from lightning.pytorch.callbacks import ModelCheckpoint

import tfbridge as tb


class Recorder(lightning.LightningModule):
    def __init__(self, data):
        super().__init__()
        self.data = data
        self.line = torch.nn.Linear(1, 1)
        self.seen = {"training": [], "validation": []}

    def train_dataloader(self):
        return tb.Loader(self.data)

    def training_step(self, batch):
        self.seen["training"].append([self.current_epoch, batch["id"].tolist()])
        return self.line(batch["id"][:, None].float()).mean()

    def validation_step(self, batch):
        if not self.trainer.sanity_checking:
            self.seen["validation"].append([self.current_epoch, batch["id"].tolist()])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def fit(training, validation, callbacks=(), checkpoint=None, limit=None):
    size, model = dist.get_world_size(), Recorder(training)
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=size,
        strategy="ddp" if size > 1 else "auto",
        max_epochs=3,
        limit_train_batches=limit,
        callbacks=list(callbacks),
        enable_checkpointing=bool(callbacks),
        enable_model_summary=False,
        enable_progress_bar=False,
        logger=False,
    )
    trainer.fit(model, val_dataloaders=tb.Loader(validation), ckpt_path=checkpoint)
    return model.seen


def work(name, records, validation, options):
    announce_to_frameworks()
    training = records.batch(8 // dist.get_world_size())
    folder = Path(sys.argv[1], name)
    savers = [
        ModelCheckpoint(folder, "{step}", save_top_k=-1, every_n_train_steps=1),
        ModelCheckpoint(folder, "{epoch}", save_top_k=-1, every_n_epochs=1),
    ]
    report(name, fit(training, validation, savers, **options))
    for point in ("step=2", "step=7", "step=10", "epoch=0", "epoch=1"):
        report(
            f"{name}-{point}",
            fit(training, validation, checkpoint=folder / f"{point}.ckpt", **options),
        )


def with_varying_length(records, validation):
    announce_to_frameworks()
    data = records.shuffle(seed=5).bucket("ids", max_tokens=24, buffer_size=7, pad=0)
    data = data.map(lambda batch: {"id": batch["number"]})
    report("varying", fit(data, validation))


if __name__ == "__main__":
    records, validation = dataset([25, 15]).shuffle(), dataset([12]).batch(2)
    run(2, with_varying_length, stored(sys.argv[1], drawn(80, 12)), validation)
    run(1, work, "alone", records, validation, {})
    run(2, work, "ddp", records, validation, {})
    run(2, work, "gzip", dataset([25, 15], "gzip").shuffle(), validation, {})
    # With neither a length nor a limit, Lightning reads one batch ahead.
    run(1, work, "limited", records.filter(bool), validation, {"limit": 5})
    run(1, work, "unsized", records.filter(bool), validation, {})
