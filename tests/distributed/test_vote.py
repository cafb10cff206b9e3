import pytest
from helpers import chained


@pytest.fixture(scope="module")
def results(ranks):
    return ranks("voting.py")


def steps(shares):
    return [len(share["steps"]) for share in shares]


def stops(shares):
    return [share["stopped_early"] for share in shares]


def test_ranks_stop_with_the_first_and_those_with_data_left_say_so(results):
    shares = results("filter")
    assert steps(shares) == [8, 8, 8]
    assert stops(shares) == [0, 0, 2]
    assert [len(share["warnings"]) for share in shares] == [0, 0, 2]
    assert "rank 2 ends this epoch with some unread" in shares[2]["warnings"][0]


def test_ranks_with_workers_stop_together(results):
    shares = results("filter-workers")
    assert steps(shares) == [4, 4, 4]
    delivered = chained(chained(share["steps"] for share in shares))
    assert len(set(delivered)) == len(delivered) == 24


def test_equal_shares_lose_nothing(results):
    shares = results("equal")
    assert sorted(chained(chained(share["steps"] for share in shares))) == sorted([*range(48)] * 2)
    assert stops(shares) == [0, 0, 0]
    assert not any(share["warnings"] for share in shares)


def test_a_rank_with_nothing_ends_the_epoch_at_once(results):
    assert steps(results("empty")) == [0, 0, 0]
    assert stops(results("empty")) == [1, 0, 1]


def test_each_rank_resumes_from_its_own_state(results):
    shares = results("resumed")
    assert [len(share["whole"]) for share in shares] == [4, 4, 4]
    assert [share["parts"] for share in shares] == [share["whole"] for share in shares]


def test_without_evenness_every_rank_reads_to_its_end(results):
    assert steps(results("uneven")) == [2, 3, 4]
    assert stops(results("uneven")) == [0, 0, 0]


def test_only_the_given_group_shares_and_votes(results):
    shares = results("group")
    assert [chained(share["steps"]) for share in shares] == [
        [0, 1, 2, 3],
        [100, 101, 102, 103],
        [0, 1, 2, 3],
    ]
    assert stops(shares) == [0, 1, 0]


@pytest.mark.parametrize(
    ("check", "message"),
    [
        ("error", "OSError: the disk went away"),
        ("worker-error", "OSError: the disk went away"),
        ("dead-worker", "was killed by SIGKILL"),
        ("no-start", "OSError: no more processes"),
    ],
)
def test_one_ranks_failure_is_an_error_on_all(results, check, message):
    *others, failed = results(check)
    assert message in failed
    assert [error.startswith("Error: another rank failed") for error in others] == [True, True]


def test_ranks_are_still_in_step_after_failures(results):
    assert steps(results("afterwards")) == [2, 2, 2]


def test_a_dead_rank_is_an_error_on_the_others(results):
    errors = results("dead-rank")
    assert ["Error: the ranks could not agree" in error for error in errors] == [True, True], errors
