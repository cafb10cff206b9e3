"""Fine-tunes distilgpt2 for a few steps on a packed mixture, with Hugging Face's Trainer.

    pip install transformers accelerate
    python examples/language_model.py
    torchrun --nproc-per-node 2 examples/language_model.py

The two corpora are Python's own: the docstrings and the source code of some of its modules.
"""

import argparse
import importlib
import inspect
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
import transformers

import tfbridge as tb

MODULES = "argparse ast calendar difflib inspect ipaddress logging statistics tarfile"


class Trainer(tb.TrainerMixin, transformers.Trainer):
    pass


def for_model(batch: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Positions that start again keep the documents apart, if there is no mask and no cache."""
    ids, positions = batch["ids"], batch["positions"]
    labels = ids.masked_fill(positions == 0, -100)  # a first token, or padding
    return {"input_ids": ids, "position_ids": positions, "labels": labels}


def corpus(path: Path, texts: Iterable[str | None], tokenizer: Any) -> tb.Dataset:
    with tb.TFRecordWriter(path) as writer:
        for text in filter(None, texts):
            writer.write(
                {"ids": [*tokenizer(text, verbose=False).input_ids, tokenizer.eos_token_id]}
            )
    return tb.TFRecordDataset(path, {"ids": tb.Int((None,))})


def main(name: str, steps: int, folder: Path) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, use_cache=False)
    functions = [
        function
        for module in map(importlib.import_module, MODULES.split())
        for _, function in inspect.getmembers(module, inspect.isfunction)
        if function.__module__ == module.__name__
    ]
    prose = corpus(folder / "prose.tfrecord", map(inspect.getdoc, functions), tokenizer)
    code = corpus(folder / "code.tfrecord", map(inspect.getsource, functions), tokenizer)
    prose, valid = prose.split([0.9, 0.1])

    mixture = tb.mix([prose.shuffle().repeat(), code.shuffle().repeat()], [0.8, 0.2])
    train = mixture.pack(128, "ids").batch(4).map(for_model)
    valid = valid.pack(128, "ids", method="best_fit", overlong="split").map(for_model)

    arguments = transformers.TrainingArguments(
        str(folder),
        max_steps=steps,
        save_strategy="no",
        use_cpu=not torch.cuda.is_available(),
        prediction_loss_only=True,
    )
    trainer = Trainer(model, arguments, train_dataset=train, eval_dataset=valid)
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    after = trainer.evaluate()["eval_loss"]
    if trainer.is_world_process_zero():
        print(f"validation loss: {before:.3f} before, {after:.3f} after {steps} steps")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Fine-tune a language model on packed rows.")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--steps", type=int, default=8)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        main(options.model, options.steps, Path(scratch))
