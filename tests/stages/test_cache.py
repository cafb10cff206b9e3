import json
import multiprocessing
import os
import shutil
import signal
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from formats import FORMATS, IDS
from helpers import (
    ID,
    encoded,
    example,
    flat,
    floats,
    ints,
    loader,
    numbered,
    photo,
    write_ids,
    write_payloads,
)
from typer.testing import CliRunner

import tfbridge as tb
from tfbridge import cli
from tfbridge.ragged import is_variable, mark_variable
from tfbridge.stages import cache
from tfbridge.vision import Normalize, RandomFlip, Resize

FORK = multiprocessing.get_context("fork")


def varied(n):
    return {
        "numbers": {"int": n - 2**62, "float": n / 3, "nan": float("nan"), "bool": n > 3},
        "a/b": np.float16(n / 7),
        "array": np.arange(n * 2, dtype=">u2").reshape(n, 2),
        "no axes": np.array(n, np.uint64),
        "tensor": torch.full((2, 3), n / 3, dtype=torch.float64).T,
        "half": torch.tensor([n / 3], dtype=torch.bfloat16),
        "complex": torch.tensor(n * 1j).conj(),
        "tokens": mark_variable(torch.arange(n % 3)),
        "ragged": tb.Ragged(torch.arange(n + 1), torch.tensor([0, 1, n + 1])),
        "strings": {"text": "é\udc80" * n, "bytes": b"\0" * n, "lists": [["a"] * n, [b"b"]]},
        "changes": n if n % 2 else str(n),
    }


def described(value):
    if isinstance(value, dict):
        return {key: described(one) for key, one in value.items()}
    plain = value.tolist() if hasattr(value, "tolist") else value
    kind = type(value), getattr(value, "dtype", None), getattr(value, "shape", None)
    return kind, is_variable(value), repr(plain)


def test_values_are_stored_exactly(tmp_path):
    data = tb.from_generator(lambda shard: map(varied, range(9))).cache(tmp_path, version=1)
    assert [*map(described, data)] == [described(varied(n)) for n in range(9)]
    assert described(data.indexed()[4]) == described(varied(4))
    assert data.column("numbers/float").tolist() == [n / 3 for n in range(9)]


def test_a_models_output_is_stored_without_its_graph(tmp_path):
    model = torch.nn.Linear(1, 2)
    data = numbered(tmp_path, [3]).map(lambda one: {"id": model(one["id"].float()[None])})
    assert flat(data.cache(version=1)) == flat(data)


def test_a_batch_of_a_cache_is_the_chains_batch(tmp_path):
    def simple(one):
        return {**one, "n": int(one["id"]), "x": 0.5, "v": np.ones(int(one["id"]) + 1)}

    with tb.TFRecordWriter(tmp_path / "a.gz") as writer:
        for n in range(9):
            image = encoded(photo(4, 5, seed=n), "PNG")
            writer.write({"id": n, "tokens": [n] * 2, "image": image, "names": ["a"] * n})
    numeric = {"id": tb.Int(), "tokens": tb.Int((None,)), "image": tb.Image()}
    for features in (numeric, numeric | {"names": tb.Text((None,))}):
        source = tb.TFRecordDataset(writer.files, features)
        for data in (source, source.map(simple)):
            stored = data.cache(version="v1")
            assert [*map(described, stored.batch(4))] == [*map(described, data.batch(4))]


@pytest.mark.parametrize("name", [name for name in FORMATS if name != "video"])
def test_every_source_gets_every_promise_back(tmp_path, name):
    data = FORMATS[name](tmp_path).filter(lambda one: one["id"] != 3).cache(version="v1")
    assert data.column("id").tolist() == flat(data) == [n for n in IDS if n != 3]
    assert data.explain().count(": yes") == 3
    assert all(len(tb.TFRecordDataset(file, parse=False)) < 12 for file in data.files)


def counting(calls, change=lambda n: n):
    return lambda one: calls.append(int(one["id"])) or {"id": torch.tensor(change(int(one["id"])))}


def test_it_is_built_once_on_first_use_and_then_only_guarded(tmp_path):
    source, calls = numbered(tmp_path, [300]), []
    data = source.map(counting(calls)).cache(version="v1")
    assert not calls
    assert flat(data) == flat(data) == calls == [*range(300)]
    calls.clear()
    assert flat(source.map(counting(calls)).cache(version="v1")) == [*range(300)]
    assert 4 <= len(calls) < 60


def test_a_changed_function_needs_a_new_version(tmp_path):
    def stored(change, version):
        return flat(source.map(counting([], change)).cache(version=version))

    source = numbered(tmp_path, [4])
    assert stored(lambda n: n / 4, "v1") == stored(lambda n: n / 4 * (1 + 1e-6), "v1")
    for change in (lambda n: n / 4 + 0.01, int):
        with pytest.raises(tb.Error, match=r"record 0.*since version 'v1'.*new version"):
            stored(change, "v1")
    assert stored(int, "v2") == [0, 1, 2, 3]


GUARDED = {
    "a filter": lambda data, n: data.filter(lambda one: one["id"] < (80, 20)[n]).cache(version=1),
    "an empty one": lambda data, n: data.filter(lambda one: n).cache(version=1),
    "a generator": lambda data, n: tb.from_generator(lambda shard: [{"id": 0}] * (2 + n)).cache(
        version=data.files[0]
    ),
    "a cache's input": lambda data, n: data.map(lambda one: {"id": n}).cache(version=1).cache(),
    "a small number": lambda data, n: data.map(lambda one: {"id": np.array([1.7e9, 1 + n])}).cache(
        version=1
    ),
}


@pytest.mark.parametrize("name", GUARDED)
def test_the_guard_sees_a_change_in(tmp_path, name):
    data = numbered(tmp_path, [100])
    assert len(GUARDED[name](data, 0)) == len(GUARDED[name](data, 0))
    with pytest.raises(tb.Error, match="new version"):
        len(GUARDED[name](data, 1))


def test_facts_do_not_outlive_the_cache_that_they_came_from(tmp_path):
    data = numbered(tmp_path, [3])
    for factor in (1, 2):
        stored = data.map(counting([], factor.__mul__)).cache(tmp_path / "own", version=1)
        assert stored.column("id").tolist() == [0, factor, 2 * factor]
        shutil.rmtree(tmp_path / "own")


def test_state_tells_two_caches_of_one_size_apart(tmp_path):
    first, second = (tb.Loader(part.cache()) for part in numbered(tmp_path, [32]).split([16, 16]))
    with pytest.raises(tb.Error, match="cannot resume"):
        second.load_state_dict(first.state_dict())


def test_max_errors_counts_over_the_whole_build(tmp_path):
    payloads = [example(id=ints(n) if n % 4 else floats(0)) for n in range(64)]
    data = tb.TFRecordDataset(
        write_payloads(tmp_path / "a", payloads), ID, on_error="skip", max_errors=5
    )
    with pytest.raises(tb.SchemaError, match="max_errors=5"):
        len(data.cache())


def test_other_files_or_arguments_are_another_cache(tmp_path):
    before = numbered(tmp_path, [3, 2], "gzip").cache()
    unread = tb.TFRecordDataset(write_ids(tmp_path, [3, 2], "gzip"), ID).cache()
    files = write_ids(tmp_path, [3, 4], "gzip")
    data = tb.TFRecordDataset(files, ID)
    assert flat(data.cache()) == [*range(7)]
    for stale in (before, unread):
        with pytest.raises(tb.CorruptDataError, match="make the dataset again"):
            flat(stale)
    narrow = tb.TFRecordDataset(files, {"id": tb.Int(dtype="int8")})
    chains = [data, data.take(3), data.split([4, 3])[0], data.split([4, 3], seed=1)[0], narrow]
    chains += [data.transform({"id": [Resize((side, 2))]}) for side in (2, 3)]
    means = torch.tensor([[100.48501], [100.48504]])
    chains += [data.transform({"id": [Normalize(mean, 50)]}) for mean in means]
    assert len({chain.cache().files[0] for chain in chains}) == len(chains)
    assert tb.TFRecordDataset(files, ID).cache().files == data.cache().files


@pytest.mark.parametrize("kind", ["files", "generator"])
def test_a_killed_build_continues(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(cache, "_SAVING_SECONDS", 1e-9)
    source = numbered(tmp_path, [4000], "gzip")
    if kind == "generator":
        source = tb.from_generator(lambda shard: ({"id": n} for n in range(4000)))

    def dying(n):
        return os.kill(os.getpid(), signal.SIGKILL) if n == 3500 else n

    child = FORK.Process(target=flat, args=[source.map(counting([], dying)).cache(version=1)])
    child.start()
    child.join()
    assert child.exitcode == -signal.SIGKILL
    data = source.map(counting(calls := [])).cache(version=1)
    with open(data.files[0], "ab") as file:
        file.write(b"half a record")
    assert flat(data.batch(999)) == [*range(4000)]
    assert len(calls) < 3500


def test_two_ranks_share_the_work(tmp_path):
    together, results, calls = FORK.Barrier(2), FORK.SimpleQueue(), []

    def meeting(n):
        if len(calls) == 1:
            together.wait(60)
        return n

    data = numbered(tmp_path, [320]).map(counting(calls, meeting)).cache(version=1)

    def work(rank):
        results.put((flat(data.shard(rank=rank, world_size=2).batch(8)), calls))

    for rank in (ranks := [FORK.Process(target=work, args=[rank]) for rank in (0, 1)]):
        rank.start()
    (first, first_calls), (second, second_calls) = results.get(), results.get()
    for rank in ranks:
        rank.join()
    assert sorted(first + second) == [*range(320)]
    assert Counter(first_calls + second_calls) == Counter(range(320))


def test_workers_build_it_and_a_lost_or_damaged_file_is_built_again(tmp_path):
    data = numbered(tmp_path, [64]).cache(tmp_path / "own")
    assert sorted(flat(loader(data.batch(4), 2))) == [*range(64)]
    os.truncate(data.files[1], 20)
    os.remove(data.files[2])
    assert flat(data) == [*range(64)]
    content = Path(data.files[3]).read_bytes()
    Path(data.files[3]).write_bytes(content[:-6] + b"!" + content[-5:])
    with pytest.raises(tb.CorruptDataError, match=r"03.tfrecord, record 3.*delete it"):
        flat(data)
    os.remove(data.files[3])
    assert flat(data) == [*range(64)]


def test_the_command_shows_and_clears_what_is_stored(tmp_path, monkeypatch):
    def command(*arguments):
        return json.loads(CliRunner().invoke(cli.app, ["cache", *arguments, "--json"]).output)

    monkeypatch.setenv("TFBRIDGE_CACHE", str(tmp_path / "default"))
    data, own = numbered(tmp_path, [9]), tmp_path / "own"
    assert flat(data.cache()) == flat(data.cache(own))
    (own / "notes").write_text("mine")
    assert (command()["datasets"], command("--clear")["bytes"]) == (1, 0)
    assert (command(str(own))["datasets"], command(str(own), "--clear")["datasets"]) == (1, 0)
    assert os.listdir(own) == ["notes"]


@pytest.mark.parametrize(
    ("chain", "words"),
    [
        (lambda data: data.map(dict).cache(), "map changes, so it needs a version"),
        (lambda data: data.filter(bool).cache(), "filter changes"),
        (lambda data: data.shuffle().cache(), "put shuffle after it"),
        (lambda data: data.transform({"id": [RandomFlip()]}).cache(), "put transform after it"),
        (lambda data: data.batch(2).cache(), "cannot follow batch"),
        (lambda data: data.cache("s3://bucket/a"), "not a URL"),
        (lambda data: data.map(lambda one: {"a": {"b": {1}}}).cache(version=1), "'a/b'.*this set"),
        (lambda data: data.map(lambda one: {"a": [1]}).cache(version=1), "'a'.*this list"),
        (lambda data: data.map(lambda one: {"a": 2**64}).cache(version=1), "'a'.*64 bits"),
        (lambda data: data.map(lambda one: {"a/b": 1, "a": {"b": 2}}).cache(version=1), "both"),
        (lambda data: data.map(lambda one: (1, 2)).cache(version=1), "stores dicts"),
        (
            lambda data: tb.from_generator(lambda shard: [{"id": shard.seed}]).cache(
                version="seed"
            ),
            "changes with the epoch",
        ),
    ],
)
def test_what_cannot_be_stored_is_refused(tmp_path, chain, words):
    with pytest.raises((TypeError, ValueError, tb.Error), match=words):
        list(chain(numbered(tmp_path, [3])))
