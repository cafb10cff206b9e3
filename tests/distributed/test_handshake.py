import pytest
from helpers import chained

EVERYTHING = list(range(60))
LOADERS = ["Loader", "DataLoader", "workers"]


@pytest.fixture(scope="module")
def results(ranks):
    return ranks("agreeing.py")


def test_the_ordinary_loop_with_a_filter_a_peek_and_a_resume_gives_each_record_once(results):
    epochs = [chained(shares) for shares in zip(*results("loop"), strict=True)]
    assert [*map(sorted, epochs)] == [[n for n in EVERYTHING if n % 2 or n < 20]] * 3
    assert len({*map(tuple, epochs)}) == 3


@pytest.mark.parametrize("name", LOADERS)
def test_a_peek_on_one_rank_changes_nothing(results, name):
    epochs = [chained(shares) for shares in zip(*results(f"peek-{name}"), strict=True)]
    assert [*map(sorted, epochs)] == [EVERYTHING] * 2
    assert results(f"peek-{name}") == results("peek-workers")


@pytest.mark.parametrize(
    "check",
    [
        *(f"slow-{name}" for name in LOADERS),
        "slow-after-receives",
        "no-stall",
        "after-a-sample",
        "kept",
        "kept-apart",
        "advised",
    ],
)
def test_ranks_that_read_the_same_pass_are_left_alone(results, check):
    assert sorted(chained(results(check))) == EVERYTHING


def test_passes_may_begin_in_any_order(results):
    first, second = results("side-by-side")
    assert [sorted(a + b) for a, b in zip(first, second[::-1], strict=True)] == [EVERYTHING] * 2


@pytest.mark.parametrize("name", [*LOADERS, "sized", "counted", "filtered", "spawned"])
def test_reading_on_one_rank_alone_is_an_error(results, name):
    reader, other = results(f"alone-{name}")
    assert "rank 1 has gone on without beginning it" in reader
    assert ("shard(world_size=1)" in reader, other) == (True, "no error")


def test_the_wait_for_a_silent_rank_ends_with_the_groups_timeout(results):
    assert "some have not begun it" in results("unheard")[0]


@pytest.mark.parametrize(
    ("check", "words"),
    [
        ("epoch", "set_epoch on all ranks"),
        ("files", "the same files"),
        ("seed", "the same stages and seeds"),
        ("position", "load a saved state on all ranks"),
    ],
)
def test_ranks_that_differ_all_raise(results, check, words):
    assert [words in error for error in results(check)] == [True, True], results(check)


@pytest.mark.parametrize(
    ("check", "words"), [("short-seeds", "stages and seeds"), ("short-epochs", "set_epoch")]
)
def test_ranks_that_differ_are_noticed_however_short_their_passes(results, check, words):
    assert any(words in error for error in results(check)), results(check)


def test_a_pass_after_the_group_is_gone_is_not_silently_a_part(results):
    for error, advised in results("destroyed"):
        assert ("shard(world_size=1)" in error, advised) == (True, 60)


def test_a_rank_that_has_used_up_an_epoch_is_noticed_in_an_endless_pass(results):
    assert "rank 1 has epoch 0, and rank 0 has epoch 1" in results("ahead")[1]
