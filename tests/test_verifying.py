"""`tfbridge verify` on sets of shards that are not whole."""

import json
import os

import pytest

import tfbridge as tb
from tfbridge.cli.verifying import verify


@pytest.mark.parametrize("prepared", [False, True])
def test_a_missing_shard_is_one_fault_and_the_others_are_checked(tmp_path, monkeypatch, prepared):
    monkeypatch.chdir(tmp_path)
    names = [f"./data/ids-train.tfrecord-0000{number}-of-00003" for number in range(3)]
    os.mkdir("data")
    for name in names[::2]:
        with tb.TFRecordWriter(name) as out:
            out.write({"id": 1})
            out.write({"id": 2})
    if prepared:
        info = {"name": "ids", "splits": [{"name": "train", "shardLengths": [2, 2, 2]}]}
        (tmp_path / "data" / "dataset_info.json").write_text(json.dumps(info))
    os.truncate(names[2], os.path.getsize(names[2]) - 1)
    found = verify(["./data"], "out")
    assert [fault["file"] for fault in found["faults"]] == names[1:]
    assert "missing" in found["faults"][0]["message"]
    assert (found["files"], found["intact_records"], len(os.listdir("out"))) == (2, 3, 2)
