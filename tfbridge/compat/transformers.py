"""Has Hugging Face's Trainer follow a loader that knows its own place and each epoch's length.

Left alone, it reads the length once, and resumes by dividing its step by that and reading past
so many batches.
"""

from __future__ import annotations

import json
import math
from pathlib import Path
from typing import Any

from tfbridge.errors import Error

_VERSION = 1
_AFRESH = ". To start its epoch afresh, set ignore_data_skip=True"
_HOOKS = ("_get_dataloader", "_init_training_state", "_run_epoch", "_save_rng_state")


class Following:
    """Goes before a Trainer class. A subclass says what its loaders are."""

    args: Any
    _followed: Any = None

    def _own_loader(self, dataset: Any, batch_size: int, collate: Any) -> Any:
        """For training; None if the dataset is another library's."""
        raise NotImplementedError

    def _looked_up(self, dataset: Any) -> Any:
        """For evaluation."""
        raise NotImplementedError

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        for place, base in enumerate(cls.__mro__):
            if (base.__module__, base.__name__) != ("transformers.trainer", "Trainer"):
                continue
            if place < cls.__mro__.index(Following):
                raise TypeError("tb.TrainerMixin goes first: class T(tb.TrainerMixin, Trainer)")
            if not all(hasattr(base, name) for name in (*_HOOKS, "get_resumed_dataloader")):
                raise ImportError(
                    "tb.TrainerMixin does not fit this version of transformers: run "
                    "`pip install 'transformers>=5.27,<6'`, or give the Trainer data.indexed()"
                )

    @property
    def _base(self) -> Any:
        return super()

    def _get_dataloader(self, dataset: Any, description: str, batch_size: int, **rest: Any) -> Any:
        if not rest.get("is_training"):
            return self._base._get_dataloader(
                self._looked_up(dataset), description, batch_size, **rest
            )
        trainer: Any = self
        collate = trainer._get_collator_with_removed_columns(trainer.data_collator, description)
        self._followed = self._own_loader(dataset, batch_size, collate)
        return self._followed or self._base._get_dataloader(
            dataset, description, batch_size, **rest
        )

    def num_examples(self, dataloader: Any) -> int:
        own = dataloader is self._followed
        return int(dataloader.examples() if own else self._base.num_examples(dataloader))

    def set_initial_training_values(self, args: Any, dataloader: Any) -> tuple[Any, ...]:
        epochs, *rest, steps = self._base.set_initial_training_values(args, dataloader)
        if dataloader is self._followed and dataloader.length_varies:
            if args.max_steps > 0:
                epochs = args.max_steps  # it stops at that step
            else:
                shares = (min(args.num_train_epochs - epoch, 1) for epoch in range(epochs))
                each = (share * self._updates(epoch) for epoch, share in enumerate(shares))
                steps = math.ceil(sum(each))
        return epochs, *rest, steps

    def _init_training_state(self, *arguments: Any, **options: Any) -> tuple[int, int]:
        counted: tuple[int, int] = self._base._init_training_state(*arguments, **options)
        folder = options.get("resume_from_checkpoint", arguments[3] if len(arguments) > 3 else None)
        if not self._followed or folder is None:
            return counted
        if (saved := self._saved_in(Path(folder))) is None:
            if self.args.ignore_data_skip:
                return counted
            raise Error(f"{folder} holds no place in the data{_AFRESH}")
        epoch, steps = saved["loader"]["epoch"], saved["loader"]["steps"]
        if steps == saved["length"]:
            return epoch + 1, 0
        if self.args.ignore_data_skip:
            return epoch, 0
        try:
            self._followed.load_state_dict(saved["loader"])
        except Error as error:
            raise Error(str(error).partition(". To start an epoch afresh")[0] + _AFRESH) from None
        if (length := self._followed.length(epoch)) != saved["length"]:
            raise Error(
                f"epoch {epoch} had {saved['length']} batches for each rank and now has {length}, "
                f"but the Trainer counts steps. Resume with the same ranks and batches{_AFRESH}"
            )
        return epoch, steps

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        is_placed = dataloader is self._followed
        return (
            dataloader if is_placed else self._base.get_resumed_dataloader(dataloader, num_batches)
        )

    def _run_epoch(self, **options: Any) -> None:
        if self._followed and self._followed.length_varies:
            options["steps_in_epoch"] = self._followed.length(options["epoch"])
            options["num_update_steps_per_epoch"] = self._updates(options["epoch"])
        self._base._run_epoch(**options)

    def _save_rng_state(self, output_dir: str) -> None:
        """Every rank calls this, for each checkpoint that can be resumed."""
        self._base._save_rng_state(output_dir)
        if self._followed:
            state = self._followed.state_dict()
            length = self._followed.length(state["epoch"])
            content = json.dumps({"version": _VERSION, "loader": state, "length": length})
            path = _state_file(Path(output_dir), self.args.process_index)
            path.with_suffix(".partial").write_text(content)
            path.with_suffix(".partial").replace(path)

    def _updates(self, epoch: int) -> int:
        return max(
            math.ceil(self._followed.length(epoch) / self.args.gradient_accumulation_steps), 1
        )

    def _saved_in(self, folder: Path) -> dict[str, Any] | None:
        """A new rank takes the first one's state, which the loader refuses where that is wrong."""
        paths = (_state_file(folder, rank) for rank in (self.args.process_index, 0))
        if (path := next(filter(Path.exists, paths), None)) is None:
            return None
        saved: dict[str, Any] = json.loads(path.read_text())
        if saved["version"] != _VERSION:
            raise Error(f"{path} has version {saved['version']!r}; upgrade tfbridge to load it")
        return saved


def _state_file(folder: Path, rank: int) -> Path:
    return folder / f"tfbridge_state_{rank}.json"
