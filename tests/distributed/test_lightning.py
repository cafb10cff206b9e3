import pytest
from helpers import chained

RUNS = ["alone", "ddp", "gzip", "limited", "unsized"]


@pytest.fixture(scope="module")
def results(ranks):
    return ranks("lit.py")


def by_epoch(shares, stage):
    rows = chained(share[stage] for share in shares)
    return [chained(records for at, records in rows if at == epoch) for epoch in range(3)]


@pytest.mark.parametrize("run", RUNS)
def test_epochs_are_complete_and_differ(results, run):
    epochs = by_epoch(results(run), "training")
    assert [sorted(records) for records in epochs] == [list(range(40))] * 3
    assert len(set(map(tuple, epochs))) == 3


@pytest.mark.parametrize("run", RUNS)
def test_validation_runs_in_full_after_each_epoch(results, run):
    epochs = by_epoch(results(run), "validation")
    assert [sorted(records) for records in epochs] == [list(range(12))] * 3


@pytest.mark.parametrize(
    ("point", "done"),
    [("step=2", 2), ("step=7", 7), ("step=10", 10), ("epoch=0", 5), ("epoch=1", 10)],
)
@pytest.mark.parametrize("run", RUNS)
def test_resuming_skips_and_repeats_nothing(results, run, point, done):
    for whole, resumed in zip(results(run), results(f"{run}-{point}"), strict=True):
        assert resumed["training"] == whole["training"][done:]
        assert resumed["validation"][-3:] == whole["validation"][-3:]


def test_an_epoch_that_is_longer_than_the_first_loses_no_step(results):
    shares = results("varying")
    steps = [sum(at == epoch for at, _ in shares[0]["training"]) for epoch in range(3)]
    assert steps[0] < max(steps)
    assert [*map(sorted, by_epoch(shares, "training"))] == [list(range(80))] * 3
    assert [*map(sorted, by_epoch(shares, "validation"))] == [list(range(12))] * 3
