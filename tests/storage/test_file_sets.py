"""Whole sets: one writer at a time, and a stop at any step."""

import itertools
import multiprocessing
import os
import re
import resource
import shlex
import signal
from pathlib import Path

import psutil
import pytest
from helpers import encoded, payloads_of, photo, write_payloads
from typer.testing import CliRunner

import tfbridge as tb
from tfbridge.cli import app
from tfbridge.cli.converting import convert
from tfbridge.cli.verifying import verify
from tfbridge.storage import staging

FORK = multiprocessing.get_context("fork")
OLD, NEW = [b"old0", b"old1", b"old2"], [b"new0", b"new1", b"new2"]


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(path, payloads):
    with tb.TFRecordWriter(path) as writer:
        for payload in payloads:
            writer.write(payload)


def command(*arguments):
    return CliRunner().invoke(app, arguments, catch_exceptions=False)


def follow(error):
    program, *arguments = shlex.split(re.search(r"`(.*?)`", str(error))[1])
    assert (program, command(*arguments).exit_code) == ("tfbridge", 0)


def hidden():
    return list(Path().rglob(".tfbridge*"))


def stopped(
    work, step, stop=signal.SIGKILL, calls=("mkdir", "rename", "replace", "unlink", "rmdir")
):
    """Signals a child before its `step`-th change to a folder. False if it ends sooner."""

    def child():
        steps = itertools.count()

        def counted(call):
            def change(*arguments, **options):
                if next(steps) == step:
                    signal.raise_signal(stop)
                return call(*arguments, **options)

            return change

        signal.signal(signal.SIGINT, signal.default_int_handler)
        for name in calls:
            setattr(os, name, counted(getattr(os, name)))
        try:
            work()
        except KeyboardInterrupt:
            os._exit(130)

    (process := FORK.Process(target=child)).start()
    process.join()
    assert process.exitcode in (0, 130, -signal.SIGKILL)
    return process.exitcode != 0


def outcome(files):
    try:
        return sorted(payloads_of(files))
    except (tb.Error, FileNotFoundError) as error:
        return error


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT])
def test_a_writer_stopped_at_any_step_leaves_one_set_by_every_spelling(stop):
    shards, links = [f"it's here/t-0000{n}-of-00003" for n in range(3)], ["l0", "l1", "l2"]
    for shard, link in zip(shards, links, strict=True):
        os.symlink(shard, link)
    seen = set()
    for step in itertools.count():
        write("it's here/t@3", OLD)
        assert not hidden()
        earlier = tb.TFRecordDataset(shards, parse=False)
        if not stopped(lambda: write("it's here/t@3", NEW), step, stop):
            break
        found = [outcome(one) for one in ("it's here/t@3", "it*/t-*", "it's here", shards, links)]
        if isinstance(found[0], tb.Error):
            assert all("tfbridge finish" in str(one) for one in [*found, outcome(shards[2])])
            for read in (lambda: list(earlier), lambda: verify(["it's here"], None)):  # noqa: B023
                with pytest.raises(tb.Error, match="tfbridge finish"):
                    read()
            follow(found[0])
            assert outcome(shards) == NEW
            seen.add("error")
        else:
            assert found in ([OLD] * 5, [NEW] * 5)
            seen.add(found[0][0])
    assert seen >= {OLD[0], NEW[0]} | ({"error"} if stop == signal.SIGKILL else set())


def test_ctrl_c_among_the_renames_completes_them():
    write("t@3", OLD)
    assert stopped(lambda: write("t@3", NEW), 1, signal.SIGINT, ["replace"])
    assert (outcome("t@3"), hidden()) == (NEW, [])


def test_a_rename_that_fails_keeps_the_new_records():
    write("t@3", OLD)
    with pytest.raises(OSError, match="nothing is lost") as caught, tb.TFRecordWriter("t@3") as new:
        for payload in NEW:
            new.write(payload)
        os.remove(new.files[1])
        os.mkdir(new.files[1])
    os.rmdir(new.files[1])
    follow(caught.value)
    assert (outcome("t@3"), hidden()) == (NEW, [])


def test_the_next_writer_completes_a_killed_ones_renames_even_if_it_fails_itself():
    write("t@3", OLD)
    stopped(lambda: write("t@3", NEW), 1, calls=["replace"])
    with pytest.raises(tb.Error, match="leave out --discard"):
        command("finish", "t@3", "--discard")
    with pytest.raises(TypeError):
        write("t-00002-of-00003", [None])
    assert (outcome("t@3"), hidden()) == (NEW, [])


def test_a_half_renamed_folder_can_be_moved_and_its_other_files_read():
    write("a/other", OLD)
    stopped(lambda: write("a/t@3", NEW), 1, calls=["replace"])
    os.rename("a", "b")
    assert outcome("b/other") == OLD
    assert isinstance(outcome("b/missing"), FileNotFoundError)
    follow(outcome("b/t@3"))
    assert outcome("b/t@3") == NEW


@pytest.mark.parametrize("name", ["convert", "salvage"])
def test_a_command_killed_at_any_step_gives_all_or_nothing(name):
    for folder, payload in zip("aab", OLD, strict=True):
        write(f"data/{folder}/{payload.decode()}", [payload])
    os.mkdir("out")

    def work(to):
        convert(["data"], f"{to}/t@3", None, None, None) if name == "convert" else verify(
            ["data"], to
        )

    work("warm")  # fills the index cache, whose steps would only lengthen the test
    refusals = 0
    for step in itertools.count():
        to = f"out/{step}"
        if not stopped(lambda: work(to), step, calls=["rename", "replace", "rmdir"]):  # noqa: B023
            break
        found = outcome(to)
        if isinstance(found, FileNotFoundError):
            try:
                work(to)
            except tb.Error as error:
                assert "overwrites nothing" in str(error)  # since it completed the killed one
            assert not list(Path(to).rglob(".tfbridge*"))
        elif isinstance(found, tb.Error):
            refusals += 1
            follow(found)
        assert outcome(to) == OLD
    assert refusals >= 3


def test_a_killed_writer_is_cleaned_up_by_any_next_one_and_cannot_be_finished():
    def killed():
        with tb.TFRecordWriter("t@3") as writer:
            writer.write(bytes(2 << 20))
            signal.raise_signal(signal.SIGKILL)

    stopped(killed, -1)
    with pytest.raises(tb.Error, match="killed before the end"):
        command("finish", "t@3")
    write("unrelated", NEW)
    assert os.listdir() == ["unrelated"]


@pytest.fixture
def held():
    """Another process, with a writer open on data/t@3 until this is called."""
    opened, go = FORK.Event(), FORK.Event()

    def hold():
        with tb.TFRecordWriter("data/t@3") as writer:
            for payload in OLD:
                writer.write(payload)
            opened.set()
            go.wait()

    def release():
        go.set()
        process.join()
        assert process.exitcode == 0

    (process := FORK.Process(target=hold)).start()
    assert opened.wait(200)
    yield release
    release()


def test_overlapping_sets_conflict_under_any_spelling(held, tmp_path):
    os.symlink("data", "folder")
    os.symlink("data/t-00002-of-00003", "file")
    write("input", NEW)
    for path in ("data/t@3", tmp_path / "data/../folder/t@3", "data/t-00001-of-00003", "file"):
        with pytest.raises(tb.Error, match="another process is writing it"):
            write(path, NEW)
    with pytest.raises(tb.Error, match="another process is writing it"):
        convert(["input"], "data/t@3", None, None, None)
    with pytest.raises(tb.Error, match="still running"):
        command("finish", "data/t@3")
    write("data/u@3", NEW)
    held()
    assert (outcome("data/t@3"), outcome("data/u@3"), hidden()) == (OLD, NEW, [])


def test_a_process_cannot_open_a_path_twice():
    with tb.TFRecordWriter("t-00001-of-00003"), pytest.raises(tb.Error, match="close that first"):
        tb.TFRecordWriter("t@3")


def test_of_many_converts_at_once_one_writes_and_other_names_do_not_interfere():
    together = FORK.Barrier(4)

    def race(number):
        write(f"in{number}", [b"%d" % number] * 3)
        together.wait(200)
        for attempt in range(20):
            write(f"out/own{number}-{attempt}", NEW)
        together.wait(200)
        try:
            convert([f"in{number}"], "out/t@3", None, None, None)
        except tb.Error:
            os._exit(2)

    processes = [FORK.Process(target=race, args=(number,)) for number in range(4)]
    for process in processes:
        process.start()
    codes = [process.join() or process.exitcode for process in processes]
    assert sorted(codes) == [0, 2, 2, 2]
    assert (outcome("out/t@3"), len(os.listdir("out"))) == ([b"%d" % codes.index(0)] * 3, 83)


def test_a_forked_child_neither_releases_the_lock_nor_keeps_it():
    def refused():
        with pytest.raises(tb.Error, match="another process"):
            write("t", NEW)

    with tb.TFRecordWriter("t"):
        for _ in range(2):
            assert not stopped(refused, -1)
    waiting, done = os.pipe()

    def orphaning():
        with tb.TFRecordWriter("t"):
            started, tell = os.pipe()
            if not os.fork():
                os.close(done)
                os.write(tell, b"!")
                os.read(waiting, 1)
                os._exit(0)
            os.read(started, 1)
            signal.raise_signal(signal.SIGKILL)

    try:
        assert stopped(orphaning, -1)
        write("t", NEW)
    finally:
        os.close(done)
        os.close(waiting)
    assert (outcome("t"), hidden()) == (NEW, [])


def test_salvage_needs_no_descriptor_for_each_folder():
    for number in range(150):
        os.makedirs(f"data/{number}")
        write_payloads(Path(f"data/{number}/a"), [b"x"])

    def work():
        most = psutil.Process().num_fds() + 100
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        verify(["data"], "out")

    assert not stopped(work, -1)
    assert outcome("out") == [b"x"] * 150


def test_a_pattern_that_matches_two_shard_counts_of_one_name_is_refused():
    write("my data/t@3.rec", OLD)
    write("my data/t@3.other", OLD)
    write("my data/t@2.rec", NEW)
    for pattern in ("my data/*.rec", "my data"):
        with pytest.raises(tb.Error, match="two sets of shards") as caught:
            tb.TFRecordDataset(pattern, parse=False)
    advised = re.findall(r"'(my data/t@.*?)'", str(caught.value))
    assert [*map(outcome, advised), outcome("my data/*.other")] == [NEW, OLD, OLD]


def test_the_first_stored_form_is_read_and_a_later_one_refused():
    (stage := Path(staging.AREA, "set-0a-0b")).mkdir(parents=True)
    write_payloads(Path("a"), NEW[:1])
    write_payloads(stage / "1", NEW[1:])
    listing = '{"version": %d, "names": ["a", "b"], "folders": ["."]}'
    (stage / "committed.json").write_text(listing % 2)
    assert "upgrade" in str(outcome("a"))
    (stage / "committed.json").write_text(listing % 1)
    follow(outcome("a"))
    assert (outcome("."), hidden()) == (NEW, [])


@pytest.mark.parametrize("files", ["data", "data/", "~/data/**", "d*/**/*", "link", "data/*/*"])
@pytest.mark.parametrize("to", ["data/new", "~/data/new", "link/new", "elsewhere"])
def test_output_that_the_input_would_match_is_refused(files, to, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    write("data/old/a", OLD)
    os.symlink("data", "link")
    os.mkdir("elsewhere")
    os.symlink("../elsewhere", "data/linked")
    for arguments in (("convert", files, f"--to={to}/t@2"), ("verify", files, f"--salvage={to}")):
        with pytest.raises(tb.Error, match="part of the input"):
            command(*arguments)
    assert outcome("data") == OLD


def test_commands_check_and_write_one_spelling(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    os.mkdir("data")
    for name in ("a@2", "plain.gz"):
        write_payloads(Path("data", name), OLD)
    for to in ("~/data", f"file://{tmp_path}/data"):
        with pytest.raises(tb.Error, match="overwrites nothing"):
            command("verify", "data/a@2", f"--salvage={to}")
    command("verify", "data", "./data/a@2", "--salvage=~/out")
    assert {file.name: file.read_bytes() for file in Path("out").iterdir()} == {
        file.name: file.read_bytes() for file in Path("data").iterdir()
    }
    command("convert", "data/*.gz", "--to=~/data/t@2")  # which the glob does not match
    assert outcome("data/t@2") == OLD


def test_a_preview_replaces_no_image_and_joins_no_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    os.mkdir("photos")
    Path("photos/a.png").write_bytes(content := encoded(photo(8, 8), "PNG"))
    for to, words in (("~/photos/a.png", "would overwrite"), ("photos/b.png", "part of the input")):
        with pytest.raises(tb.Error, match=words):
            command("inspect", "photos", f"--preview={to}")
    command("inspect", "photos", "--preview=~/sheet.png")
    assert (sorted(os.listdir()), os.listdir("photos")) == (["photos", "sheet.png"], ["a.png"])
    assert Path("photos/a.png").read_bytes() == content
