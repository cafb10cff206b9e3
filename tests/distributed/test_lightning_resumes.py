"""Every kind of checkpoint, in one process, with each way of ending a run and several loaders."""

import lightning
import pytest
import torch
from helpers import numbered
from lightning.pytorch.callbacks import ModelCheckpoint

import tfbridge as tb

pytestmark = pytest.mark.filterwarnings("ignore")


class Recorder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.line, self.seen = torch.nn.Linear(1, 1), []

    def training_step(self, batches):
        self.seen.append([batch["id"].tolist() for batch in batches])
        return self.line(torch.ones(1)).sum()

    def validation_step(self, batch):
        pass

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


LOADERS = {
    "one": lambda data: [data],
    "filtered": lambda data: [data.filter(bool)],
    "shorter": lambda data: [data, data.take(8)],
    "shorter and filtered": lambda data: [data.take(8), data.filter(bool)],
}
LIMITS = {
    "steps": {"max_steps": 8},
    "steps, no validation": {"max_steps": 8, "limit_val_batches": 0},
    "short epochs": {"max_steps": 8, "limit_train_batches": 2},
    "epochs": {"max_epochs": 3},
}


@pytest.mark.parametrize("limit", LIMITS)
@pytest.mark.parametrize("name", LOADERS)
def test_resuming_once_or_twice_gives_an_unbroken_runs_batches(tmp_path, name, limit):
    datasets = LOADERS[name](numbered(tmp_path, [12]))

    def fit(folder=None, checkpoint=None, **changes):
        model, kept = Recorder(), {"save_top_k": -1, "enable_version_counter": False}
        savers = folder and [
            ModelCheckpoint(tmp_path / folder, "batch-{step}", every_n_train_steps=1, **kept),
            ModelCheckpoint(tmp_path / folder, "end-{step}", every_n_epochs=1, **kept),
        ]
        lightning.Trainer(
            accelerator="cpu",
            callbacks=savers,
            enable_checkpointing=bool(savers),
            enable_model_summary=False,
            enable_progress_bar=False,
            logger=False,
            **LIMITS[limit] | changes,
        ).fit(
            model,
            [tb.Loader(data.shuffle().batch(4)) for data in datasets],
            torch.utils.data.DataLoader([0]),
            ckpt_path=checkpoint,
        )
        return model.seen

    def check(checkpoint, folder=None):
        done = int(checkpoint.stem.rpartition("=")[2])
        assert fit(folder, checkpoint) == whole[done:], checkpoint

    whole = fit("whole")
    assert len(whole) >= 8
    for checkpoint in tmp_path.glob("whole/batch-step=[234].ckpt"):
        check(checkpoint)
    check(min(tmp_path.glob("whole/end-*")), "again")
    for checkpoint in sorted(tmp_path.glob("again/end-*"))[:2]:
        check(checkpoint)
    if "max_steps" in LIMITS[limit]:  # a run that is stopped in an epoch, and then extended
        fit("stopped", max_steps=5)
        check(tmp_path / "stopped/end-step=5.ckpt")
