"""Tells when a trainer is calling that would lose data, and what its user should do."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from types import FrameType

from tfbridge.errors import Error

_FRAMES_SEARCHED = 12
_MIX_IN = "`class Trainer(tb.TrainerMixin, transformers.Trainer): pass`"

REFUSAL = (
    "this dataset already shares its records among ranks, and Hugging Face's Trainer would share "
    f"them again and lose most. Give the Trainer data.indexed(), or stream with {_MIX_IN}"
)
CANNOT_SKIP = (
    "a tb.Loader resumes from its own state, and not by skipping batches. With Hugging Face's "
    f"Trainer, give the dataset to {_MIX_IN}; with Accelerate, use "
    "accelerator.register_for_checkpointing(loader) and leave skip_first_batches out"
)


def _callers() -> Iterator[tuple[str, str]]:
    """The package and function of each, nearest first."""
    frame: FrameType | None = sys._getframe(2)
    for _ in range(_FRAMES_SEARCHED):
        if frame is None:
            return
        yield frame.f_globals.get("__name__", "").partition(".")[0], frame.f_code.co_name
        frame = frame.f_back


def is_in_transformers() -> bool:
    return any(package == "transformers" for package, _ in _callers())


def refuse_one_length() -> None:
    """For a length that varies: these trainers read it once, and would cut longer epochs short."""
    for package, function in _callers():
        if function == "sized_len" and "lightning" in package:
            raise TypeError("this length differs between epochs")  # so it reads each to its end
        if (package, function) == ("transformers", "set_initial_training_values"):
            raise Error(
                "this dataset's length differs between epochs, and Hugging Face's Trainer would "
                f"cut the longer ones short. Give it to {_MIX_IN}"
            )
