import pytest
from helpers import chained


@pytest.fixture(scope="module")
def results(ranks):
    return ranks("voting.py")


def steps(shares):
    return [len(share["steps"]) for share in shares]


def records(shares):
    return sorted(chained(chained(share["steps"] for share in shares)))


def generated(counts):
    return [100 * reader + number for reader, count in enumerate(counts) for number in range(count)]


KEPT = [number for number in range(48) if number % 3 == 2 or number < 10]


@pytest.mark.parametrize(
    ("check", "expected"),
    [
        ("filter", KEPT),
        ("filter-workers", KEPT),
        ("remote", list(range(50))),
        ("peeked", list(range(30))),
        ("all-short", generated([4, 6, 9])),
        ("afterwards", generated([4, 6, 9])),
        ("nothing", []),
    ],
)
def test_ranks_take_equal_steps_and_each_record_once(results, check, expected):
    shares = results(check)
    assert (len(set(steps(shares))), records(shares)) == (1, expected)
    assert not any(share.get("stopped_early") for share in shares)


@pytest.mark.parametrize("check", ["random", "sequences"])
def test_any_counts_are_shared_out_and_resume_after_any_step_and_any_peek(results, check):
    for shares in zip(*results(check), strict=True):
        counts, size = shares[0]["counts"], shares[0]["size"]
        assert (len(set(steps(shares))), records(shares)) == (1, generated(counts))
        for share in shares:
            whole = share["steps"]
            assert all(0 < len(batch) <= size for batch in whole)
            assert share["rests"] == [whole[done + 1 :] for done in range(len(whole))]


def test_a_rank_with_no_data_can_peek_before_a_collective(results):
    assert all(share["first"] == share["steps"][:1] for share in results("peeked"))


def test_endless_data_feeds_a_rank_with_none_and_uses_none_of_the_models_collectives(results):
    assert [len(share) for share in results("endless")] == [9, 9, 9]
    assert results("collectives") == [0, 0, 0]


def test_passes_that_are_left_early_leave_no_thread(results):
    assert [[*map(len, share)] for share in results("left")] == [[2, 1, 3]] * 3


def test_regrouped_rows_keep_every_kind_of_field(results):
    for ids, tokens, (names, lists) in chained(results("ragged")):
        assert tokens == [list(range(number + 1)) for number in ids]
        assert (names, lists) == ([*map(str, ids)], [[0.5]] * len(ids))


def test_only_what_makes_no_whole_step_is_left_out(results):
    assert (steps(results("drop_last")), len(records(results("drop_last")))) == ([3, 3, 3], 18)
    shares = results("shuffled")
    assert (steps(shares), len(set(records_of(shares)))) == ([6, 6, 6], 18)
    assert [share["stopped_early"] for share in shares] == [0, 0, 1]
    assert (steps(results("left-out")), len(set(records(results("left-out"))))) == ([2, 2, 2], 6)


def records_of(shares):
    return chained(share["steps"] for share in shares)


def test_without_evenness_every_rank_reads_to_its_end(results):
    assert steps(results("uneven")) == [2, 3, 5]


def test_only_the_given_group_shares_and_votes(results):
    *pair, single = results("group")
    assert (steps(pair), records(pair), records([single])) == (
        [3, 3],
        generated([4, 6]),
        [0, 1, 2, 3],
    )


def test_processes_with_one_shard_get_the_same_batches(results):
    shares = results("replicas")
    assert shares[::2] == shares[1::2]
    assert (steps(shares), records(shares[::2])) == ([3] * 4, generated([2, 9]))


@pytest.mark.parametrize(
    ("check", "message"),
    [
        ("unshuffled", "cannot share the last 1 of these records"),
        ("unsplit", "bucket's last batches cannot be split"),
        ("few", "2 records cannot give each of 3 ranks a step"),
        ("short", "one ran out while another had more"),
        ("misfit", "group="),
    ],
)
def test_what_cannot_be_shared_is_an_error_on_all(results, check, message):
    assert [message in error for error in results(check)] == [True] * 3, results(check)


@pytest.mark.parametrize(
    ("check", "rank", "message"),
    [
        ("error", 2, "OSError: the disk went away"),
        ("worker-error", 2, "OSError: the disk went away"),
        ("dead-worker", 2, "was killed by SIGKILL"),
        ("no-start", 2, "OSError: no more processes"),
        ("unpicklable", 0, "pickle"),
    ],
)
def test_one_ranks_failure_is_an_error_on_all(results, check, rank, message):
    errors = results(check)
    assert message in errors.pop(rank)
    assert ["another rank failed" in error for error in errors] == [True, True], errors


def test_a_rank_that_leaves_alone_is_an_error_on_the_others(results):
    assert ["another rank has left" in error for error in results("alone")] == [True, True, False]


def test_a_dead_rank_is_an_error_on_the_others(results):
    errors = results("dead-rank")
    assert ["Error: the ranks could not agree" in error for error in errors] == [True, True], errors
