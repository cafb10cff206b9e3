"""Trains with the real Trainer. A run that is stopped is killed as soon as it has saved."""

import os
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from documents import drawn, stored
from forking import announce_to_frameworks, failure, report, run
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

import tfbridge as tb
from tfbridge.runtime import passes

FOLDER = Path(sys.argv[1])


class Streaming(tb.TrainerMixin, Trainer):
    pass


class WithLoader(Trainer):
    def get_train_dataloader(self):
        return tb.Loader(self.train_dataset)


class Recording(GPT2LMHeadModel):
    def forward(self, input_ids, labels, position_ids=None, **rest):
        if self.training:
            self.seen.append(input_ids[input_ids > 0].tolist())
        return super().forward(input_ids, labels=labels, position_ids=position_ids, **rest)


class Killing(transformers.TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_save(self, args, state, control, **rest):
        if state.global_step == self.step:
            dist.barrier()
            os.kill(os.getpid(), signal.SIGKILL)


def for_model(item):
    ids = item["ids"]
    return {"input_ids": ids, "labels": ids.masked_fill(ids == 0, -100)}


def trainer_of(kind, name, data, callbacks=(), **options):
    announce_to_frameworks()
    torch.manual_seed(0)
    config = GPT2Config(vocab_size=400, n_positions=16, n_embd=8, n_layer=1, n_head=1)
    model = Recording(config)
    model.seen = []
    defaults = {"per_device_train_batch_size": 2, "per_device_eval_batch_size": 4}
    defaults |= {"num_train_epochs": 3, "gradient_accumulation_steps": 2, "save_steps": 1}
    arguments = TrainingArguments(
        FOLDER / name, use_cpu=True, ddp_backend="gloo", disable_tqdm=True, **defaults | options
    )

    def scored(predictions):
        return {"tokens": predictions.label_ids[predictions.label_ids > 0].tolist()}

    return kind(
        model, arguments, train_dataset=data, callbacks=[*callbacks], compute_metrics=scored
    )


def train(kind, name, data, options, killed_at=None, resumes=False):
    trainer = trainer_of(kind, name, data, [Killing(killed_at)], **options)
    loaded, batches = [], passes._batches
    passes._batches = lambda *given: loaded.append(given[1].count) or batches(*given)
    trainer.train(resume_from_checkpoint=resumes)
    weights = torch.cat([one.flatten() for one in trainer.model.parameters()]).tolist()
    ending = {"steps": trainer.state.global_step, "planned": trainer.state.max_steps}
    report(name, {"seen": trainer.model.seen, "weights": weights, "loaded": sum(loaded), **ending})


def whole_and_resumed(name, kind, data, stops, **options):
    run(2, train, kind, name, data, options)
    for stop in stops:
        run(2, train, kind, f"{name} {stop}", data, options, stop)
        run(2, train, kind, f"{name} {stop}", data, options, None, True)


def evaluate(rows, varying):
    report("evaluated", trainer_of(Trainer, "e", None).evaluate(rows.indexed())["eval_tokens"])
    report("evaluated by the mixin", trainer_of(Streaming, "e", None).evaluate(rows)["eval_tokens"])
    report("no place", failure(trainer_of(Streaming, "loader 3", rows).train, True))
    report("shared twice", failure(trainer_of(Trainer, "e", rows).train))
    report("one length", failure(trainer_of(WithLoader, "e", varying).train))
    report("skipping", failure(trainer_of(WithLoader, "loader 3", rows.batch(2)).train, True))
    resized = trainer_of(Streaming, "rows", rows.shuffle(), per_device_train_batch_size=3)
    report("other batch size", failure(resized.train, str(FOLDER / "rows" / "checkpoint-8")))


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    documents = drawn(60, 12)
    data, packed = stored(FOLDER, documents), stored(FOLDER, documents, "gzip")
    rows = data.pack(8, "ids").map(for_model)
    buckets = data.select(data.lengths("ids") > 0).shuffle()
    buckets = buckets.bucket("ids", max_tokens=24, pad=0, buffer_size=9).map(for_model)
    whole_and_resumed("indexed", Trainer, rows.take(44).indexed(), [8])
    whole_and_resumed("rows", Streaming, rows.shuffle(), [6, 8])
    whole_and_resumed("buckets", Streaming, buckets, [7], dataloader_num_workers=0)
    uncounted = packed.shuffle(9).pack(8, "ids").batch(2).map(for_model)
    whole_and_resumed("uncounted", Streaming, uncounted, [8], max_steps=18)
    run(2, train, WithLoader, "loader 3", rows.batch(2), {}, 3)
    run(2, evaluate, rows, buckets)
    run(2, train, Streaming, "afresh 6", rows.shuffle(), {}, 6)
    run(2, train, Streaming, "afresh 6", rows.shuffle(), {"ignore_data_skip": True}, None, True)
