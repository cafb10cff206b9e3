import json
import re
from collections import defaultdict
from pathlib import Path

import pytest
import torch
from helpers import write_ids

EXAMPLES = Path(__file__).parents[2] / "examples"
# An epoch has 9 steps, so this is in the middle of the second.
RECORDS, SAVED_AT = 103, 12


@pytest.fixture(scope="module")
def folder(torchrun, tmp_path_factory):
    folder = tmp_path_factory.mktemp("training")
    write_ids(folder, [50, 0, 13, 40])
    for size, *jobs in [
        (2, "whole", "killed"),
        (3, "whole", "resume-2", "killed"),
        (2, "resume-2", "resume-3"),
        (3, "resume-3"),
    ]:
        status, output = torchrun(size, "training.py", folder, *jobs)
        if "killed" in jobs:
            assert status != 0, output
            assert "SIGKILL" in output, output
        else:
            assert status == 0, output
    return folder


def logged(folder, job, size):
    """Rows of epoch, step and records, for every rank."""
    logs = [folder / f"{job}-on-{size}.{rank}.log" for rank in range(size)]
    return [json.loads(line) for log in logs for line in log.read_text().splitlines()]


@pytest.mark.parametrize("after", [2, 3])
@pytest.mark.parametrize("before", [2, 3])
def test_a_killed_job_resumes_with_each_record_once(folder, before, after):
    killed = logged(folder, "killed", before)
    kept = [row for row in killed if row[1] <= SAVED_AT]
    assert len(kept) < len(killed)
    epochs = defaultdict(list)
    for epoch, _, records in kept + logged(folder, f"resume-{before}", after):
        epochs[epoch] += records
    assert [sorted(records) for records in epochs.values()] == [list(range(RECORDS))] * 3


@pytest.mark.parametrize("size", [2, 3])
def test_at_the_same_size_the_weights_equal_an_uninterrupted_runs(folder, size):
    rest = [row for row in logged(folder, "whole", size) if row[1] > SAVED_AT]
    assert logged(folder, f"resume-{size}", size) == rest
    for rank in range(size):
        whole, resumed = (
            torch.load(folder / f"{job}-on-{size}.{rank}.weights", weights_only=True)
            for job in ("whole", f"resume-{size}")
        )
        assert torch.equal(whole, resumed)


def test_the_example_checkpoints_on_two_ranks_and_resumes_on_one(torchrun, tmp_path):
    status, output = torchrun(2, EXAMPLES / "ddp_checkpoints.py", tmp_path)
    assert status == 0, output
    assert "epoch 2, step 60" in output
    status, output = torchrun(1, EXAMPLES / "ddp_checkpoints.py", tmp_path)
    assert status == 0, output
    assert "resuming epoch 2 after step 60" in output
    assert "loss" not in output


def test_the_imbalanced_example_scores_each_record_once_on_two_ranks(torchrun, tmp_path):
    status, output = torchrun(2, EXAMPLES / "imbalanced.py", tmp_path / "run")
    assert status == 0, output
    assert re.search(r"scored (\d+) of \1 scans", output), output
    assert min(map(int, re.findall(r"recall (\d+)%", output))) > 70, output
