"""Scores a click log on two ranks, and writes each prediction exactly once.

    python examples/predict.py

It starts the ranks itself. Under torchrun, `score` is all that you would write.
"""

import os
import tempfile

import numpy as np
import torch
import torch.distributed as dist

import tfbridge as tb

CLICKS, RANKS = 1001, 2
FEATURES = {
    "site": tb.Hashed(1000),
    "device": tb.Lookup(["phone", "tablet", "desktop"]),
    "words": tb.Hashed(5000, (None,)),
}


class Model(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(0)  # in place of loading trained weights
        self.sites = torch.nn.Embedding(FEATURES["site"].size, 8)
        self.devices = torch.nn.Embedding(FEATURES["device"].size, 8)
        self.words = torch.nn.EmbeddingBag(FEATURES["words"].size, 8, include_last_offset=True)

    def forward(self, batch: dict) -> torch.Tensor:
        query = self.words(batch["words"].values, batch["words"].offsets)
        context = self.sites(batch["site"]) + self.devices(batch["device"])
        return (query * context).mean(dim=1).sigmoid()


def write_log(folder: str) -> None:
    rng = np.random.default_rng(0)
    log = {
        "site": [f"site-{number}.example" for number in rng.integers(200, size=CLICKS)],
        "device": rng.choice(["phone", "tablet", "desktop", "watch"], CLICKS),
        "words": [[f"word{n}" for n in rng.integers(999, size=row % 5)] for row in range(CLICKS)],
    }
    with tb.TFRecordWriter(f"{folder}/log@3") as writer:
        writer.write_batch(log)


@torch.inference_mode()
def score(folder: str) -> None:
    model = Model()
    log = tb.TFRecordDataset(f"{folder}/log@3", FEATURES, with_index=True)
    with tb.TFRecordWriter(folder + "/pred-{rank}.tfrecord") as writer:
        for batch in tb.Loader(log.batch(64).shard(even=False)):
            writer.write_batch({"index": batch["index"], "score": model(batch)})


def run_rank(rank: int, folder: str) -> None:
    dist.init_process_group("gloo", f"file://{folder}/.group", rank=rank, world_size=RANKS)
    score(folder)
    dist.destroy_process_group()


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        write_log(folder)
        torch.multiprocessing.spawn(run_rank, (folder,), RANKS)

        predictions = tb.TFRecordDataset(os.path.join(folder, "pred-*.tfrecord"))
        index, order = predictions.column("index").sort()
        scores = predictions.column("score")[order]
        assert index.tolist() == [*range(CLICKS)]
        everything = next(iter(tb.TFRecordDataset(f"{folder}/log@3", FEATURES).batch(CLICKS)))
        torch.testing.assert_close(scores, Model()(everything).detach())
        print(f"{len(scores):,} predictions from {len(predictions.files)} files, each exactly once")


if __name__ == "__main__":
    main()
