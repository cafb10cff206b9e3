import pytest
from helpers import chained

EVERYTHING = list(range(40))


@pytest.fixture(scope="module")
def results(ranks):
    return ranks("accelerated.py")


def test_a_loader_passes_through_prepare_and_covers_everything(results):
    first, second = results("Loader")
    assert first["untouched"]
    for ours, theirs in zip(first["epochs"], second["epochs"], strict=True):
        assert sorted(ours + theirs) == EVERYTHING
    assert first["epochs"][0] != first["epochs"][1]


@pytest.mark.parametrize("check", ["unprepared", "unsharded"])
def test_a_data_loader_that_is_shared_once_covers_everything(results, check):
    assert sorted(chained(results(check))) == EVERYTHING


@pytest.mark.parametrize("check", ["dispatched", "collated", "resharded"])
def test_sharing_twice_is_an_error_on_every_rank(results, check):
    errors = results(check)
    assert ["accelerator.prepare()" in error for error in errors] == [True, True], errors


def test_save_state_holds_the_place_in_the_data(results):
    shares = results("checkpoint")
    assert [len(share["rest"]) for share in shares] == [4, 4]
    assert [share["resumed"] for share in shares] == [share["rest"] for share in shares]


def test_gather_for_metrics_scores_each_of_45_records_once(results):
    assert results("evaluated") == [list(range(45))] * 2


def test_a_sum_of_datasets_is_shared_once(results):
    assert sorted(chained(results("sum"))) == sorted(EVERYTHING * 2)
    assert all("accelerator.prepare()" in error for error in results("prepared sum"))
