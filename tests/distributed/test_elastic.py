import json
import random

from helpers import chained, items, numbered
from servers import S3

from tfbridge.cli.indexing import index


def test_killed_at_four_ranks_and_resumed_at_two(torchrun, tmp_path):
    local = numbered(tmp_path / "data", [40, 3, 77, 50, 0, 61, 25, 48, 33, 63], "gzip")
    index([str(tmp_path / "data")], str(tmp_path / "data/counts.json"))
    expected = [*map(sorted, items(local.shuffle().shard(lanes=8).batch(16)))]
    with S3() as s3:
        arguments = tmp_path, s3.publish(tmp_path / "data"), json.dumps(s3.options)
        draw, refused = random.Random(0), []
        s3.latency = 0.02
        s3.refuse = lambda sent: draw.random() < 0.1 and not refused.append(sent) and 503
        status, output = torchrun(4, "elastic.py", *arguments, 9)
        assert status and (tmp_path / "checkpoint.json").exists(), output
        assert len(json.loads((tmp_path / "checkpoint.json").read_text())[0]) in (8, 9)
        status, output = torchrun(2, "elastic.py", *arguments, 0)
    assert not status and refused, output
    steps, _ = json.loads((tmp_path / "checkpoint.json").read_text())
    assert steps == expected
    assert sorted(chained(steps)) == [*range(400)]
