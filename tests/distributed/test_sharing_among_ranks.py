import pytest
from helpers import chained


@pytest.fixture(scope="module")
def results(ranks):
    return ranks("sharing.py")


@pytest.mark.parametrize("loader", ["", "-DataLoader"])
@pytest.mark.parametrize(
    ("name", "count"), [("five", 5), ("odd", 21), ("shards", 20), ("gzip", 20)]
)
def test_uneven_data_gives_ddp_equal_steps_and_each_record_once(results, name, count, loader):
    first, second = results(name + loader)
    assert len(first["steps"]) == len(second["steps"]) == first["length"] == second["length"]
    assert sorted(chained(first["steps"] + second["steps"])) == list(range(count))


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver", "Loader"])
def test_workers_know_their_rank_however_they_start(results, method):
    shares = results(method)
    assert [len(share) for share in shares] == [25] * 4
    assert sorted(chained(shares)) == list(range(100))
    assert shares == results("fork")


def test_each_group_shares_all_the_data(results):
    shares = results("pairs")
    assert shares[:2] == shares[2:]
    assert [share["length"] for share in shares] == [10] * 4
    assert sorted(chained(shares[0]["steps"] + shares[1]["steps"])) == list(range(100))
