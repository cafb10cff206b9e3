"""Streams a dataset into Hugging Face's Trainer."""

from __future__ import annotations

from typing import Any

from tfbridge.compat.transformers import Following
from tfbridge.dataset import Dataset, plan_of
from tfbridge.loader import Loader
from tfbridge.runtime import queries


class TrainerMixin(Following):
    """Put it before any Trainer class: `class Trainer(tb.TrainerMixin, transformers.Trainer)`.

    A tfbridge `train_dataset` is then read by a `tb.Loader`, whose state goes into each checkpoint.
    One with no `batch` or `bucket` gets the Trainer's batch size and collator. A dataset to
    evaluate is given to the Trainer `indexed()`.
    """

    def _own_loader(self, dataset: Any, batch_size: int, collate: Any) -> Loader | None:
        if isinstance(dataset, Loader):
            raise TypeError("give the Trainer the dataset itself, and it makes the tb.Loader")
        if not isinstance(dataset, Dataset):
            return None
        args = self.args
        if not plan_of(dataset).traits.batch:
            dataset = dataset.batch(
                batch_size, drop_last=args.dataloader_drop_last, collate=collate
            )
        device = args.device if args.device.type == "cuda" else None
        return _TrainersLoader(dataset, device=device, num_workers=args.dataloader_num_workers)

    def _looked_up(self, dataset: Any) -> Any:
        if not isinstance(dataset, Dataset):
            return dataset
        if plan_of(dataset).traits.batch:
            raise ValueError(
                "the Trainer batches what it evaluates, so give it the dataset before its batch or "
                "bucket, and a data_collator if that must be padded"
            )
        return dataset.indexed()


class _TrainersLoader(Loader):
    """Its Trainer asks for each epoch's length."""

    def __len__(self) -> int:
        return self._measured()

    def set_epoch(self, epoch: int) -> None:
        super().set_epoch(epoch)
        if self.length_varies:  # the Trainer stops at the length, without asking for the end
            self._length = queries.length(self._plan, self._rank(), epoch)

    @property
    def length_varies(self) -> bool:
        return self._plan.length_varies

    def length(self, epoch: int) -> int | None:
        has_one = self._plan.traits.counted and not self._plan.traits.endless
        return queries.length(self._plan, self._rank(), epoch).items if has_one else None

    def examples(self) -> int:
        return queries.examples(self._plan, self._rank(), 0)
