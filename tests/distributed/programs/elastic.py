"""Trains on gzip shards in S3, saving after each step. Rank 1 dies after `kill_after`."""

import json
import os
import signal
import sys
from pathlib import Path

import torch.distributed as dist

import tfbridge as tb

folder, url, options, kill_after = Path(sys.argv[1]), sys.argv[2], *map(json.loads, sys.argv[3:])
dist.init_process_group("gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()
os.environ["TFBRIDGE_CACHE"] = str(folder / f"cache-{ranks}-{rank}")
data = tb.TFRecordDataset(
    url + "part-*", {"id": tb.Int()}, index=url + "counts.json", storage_options=options
)
loader = tb.Loader(data.shuffle().shard(lanes=8).batch(16 // ranks))
path, steps = folder / "checkpoint.json", []
if path.exists():
    steps, state = json.loads(path.read_text())
    loader.load_state_dict(state)
for batch in loader:
    shares = [None] * ranks
    dist.all_gather_object(shares, batch["id"].tolist())
    steps.append(sorted(id for share in shares for id in share))
    if rank == 0:
        path.with_suffix(".new").write_text(json.dumps([steps, loader.state_dict()]))
        path.with_suffix(".new").replace(path)
    if rank == 1 and len(steps) == kill_after:
        os.kill(os.getpid(), signal.SIGKILL)
dist.destroy_process_group()
