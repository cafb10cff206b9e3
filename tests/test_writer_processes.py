"""Writers among ranks and workers, and writers that are never closed."""

import multiprocessing
import os
import re
import shlex
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from helpers import payloads_of
from typer.testing import CliRunner

import tfbridge as tb
from tfbridge.cli import app

FORK = multiprocessing.get_context("fork")


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(params=["attributes", "no attributes"])
def _any_disk(request, monkeypatch):
    if request.param == "no attributes":
        monkeypatch.delattr(os, "setxattr", raising=False)


def write(path, *payloads):
    with tb.TFRecordWriter(path) as writer:
        for payload in payloads:
            writer.write(payload)


def advised(message):
    return re.search(r"such as '(.*?)'", message)[1]


def job(work, ranks=(0, 1), *, group=False, **environment):
    """Runs `work(rank)` on ranks that start together and take turns. Gives their refusals."""
    turns, refusals = [FORK.Event() for _ in range(len(ranks) + 1)], FORK.SimpleQueue()
    started = FORK.Barrier(len(ranks))
    store = f"file://{os.getcwd()}/.group{time.monotonic_ns()}"

    def process(turn, rank):
        os.environ.update(environment, GLOO_SOCKET_IFNAME="lo")
        if group:
            dist.init_process_group("gloo", init_method=store, rank=rank, world_size=2)
        else:
            os.environ.update(RANK=str(rank), WORLD_SIZE="2")
        started.wait(200)
        assert turns[turn].wait(200)
        try:
            work(rank)
        except tb.Error as error:
            refusals.put(str(error))
        finally:
            turns[turn + 1].set()

    time.sleep(0.03)  # the system gives a process's start in hundredths of a second
    processes = [FORK.Process(target=process, args=one) for one in enumerate(ranks)]
    for one in processes:
        one.start()
    turns[0].set()
    assert [one.join() or one.exitcode for one in processes] == [0] * len(ranks)
    return [refusals.get() for _ in iter(refusals.empty, True)]


LAUNCHES = [{"group": True}, {"TORCHELASTIC_RUN_ID": "none"}, {}]


@pytest.mark.usefixtures("_any_disk")
@pytest.mark.parametrize("launch", LAUNCHES, ids=["group", "torchrun", "by hand"])
def test_a_rank_does_not_replace_what_another_has_closed(launch):
    (refusal,) = job(lambda rank: write("out/{p}@2.rec", b"%d" % rank), **launch)
    assert "rank 0 wrote it" in refusal
    assert payloads_of("out") == [b"0"]
    assert not job(lambda rank: write(advised(refusal), b"%d" % rank), **launch)
    assert payloads_of(["out/{p}-0@2.rec", "out/{p}-1@2.rec"]) == [b"0", b"1"]
    assert job(lambda rank: write(("t@2", "t-00001-of-00002")[rank]), **launch)


@pytest.mark.usefixtures("_any_disk")
@pytest.mark.parametrize("launch", LAUNCHES, ids=["group", "torchrun", "by hand"])
def test_ranks_that_lose_nothing_may_write(launch):
    def work(rank):
        write(f"shards/t-0000{rank}-of-00002", b"%d" % rank)
        for payload in (b"first", b"second") if rank == 0 else ():
            write("alone", payload)
        os.makedirs(f"machine{rank}", exist_ok=True)
        os.chdir(f"machine{rank}")
        write("local", b"%d" % rank)

    assert job(work, **launch) == job(work, **launch) == []
    assert payloads_of(["shards/t@2", "alone", "*/local"]) == [b"0", b"1", b"second", b"0", b"1"]


@pytest.mark.skipif(sys.platform != "linux", reason="needs the time at which a process began")
@pytest.mark.parametrize("launch", LAUNCHES[:2], ids=["group", "torchrun"])
def test_a_restarted_job_may_give_a_path_to_another_rank(launch):
    assert not job(lambda rank: write(f"t{rank}", b"old"), **launch)
    assert not job(lambda rank: write(f"t{1 - rank}", b"new"), **launch)
    assert payloads_of("t?") == [b"new", b"new"]


@pytest.mark.usefixtures("_any_disk")
def test_a_file_that_was_removed_or_rewritten_is_no_ranks():
    assert not job(lambda rank: write("t", b"0"), [0])
    os.remove("t")
    assert not job(lambda rank: write("t", b"1"), [1])
    write("t", b"alone")
    assert not job(lambda rank: write("t", b"0"), [0])


@pytest.mark.parametrize("kind", ["DataLoader", "Loader"])
def test_a_worker_does_not_replace_what_its_sibling_has_closed(kind):
    write("in", b"0", b"1")

    def refusals(name, epoch):
        first = FORK.Event()

        def work(example):
            worker = torch.utils.data.get_worker_info().id
            assert not worker or first.wait(200)
            try:
                write(name(worker), example["record"])
            except tb.Error as error:
                return {"refusal": str(error)}
            finally:
                first.set()
            return {"refusal": ""}

        data = tb.TFRecordDataset("in", parse=False).map(work)
        data.set_epoch(epoch)
        if kind == "Loader":
            with tb.Loader(data, num_workers=2) as loader:
                return [one["refusal"] for one in loader]
        return [one["refusal"] for one in torch.utils.data.DataLoader(data, None, num_workers=2)]

    none, refusal = refusals(lambda worker: "t", 0)
    assert (none, "worker 0 wrote it" in refusal, payloads_of("t")) == ("", True, [b"0"])
    assert refusals(lambda worker: advised(refusal), 1) == ["", ""]
    assert refusals(lambda worker: f"t-{1 - worker}", 2) == ["", ""]
    assert payloads_of("t-*") == [b"1", b"0"]


START = """
import atexit, multiprocessing, sys, threading
import tfbridge as tb

def unclosed(name):
    writer = tb.TFRecordWriter(name)
    writer.write(b"new")
    return writer
"""


def program(code):
    Path("program.py").write_text(START + textwrap.dedent(code))
    return subprocess.run([sys.executable, "program.py"], capture_output=True, text=True)


def follow(advice):
    assert CliRunner().invoke(app, shlex.split(advice)[1:], catch_exceptions=False).exit_code == 0


@pytest.mark.parametrize("ending", ["at_exit = unclosed('t@2')", "unclosed('t@2')"])
def test_an_unclosed_writer_fails_the_program_and_can_be_finished(ending):
    write("t@2", b"old")
    done = program(f"atexit.register(print, 'the last words'); {ending}")
    assert (done.returncode, done.stdout) == (1, "the last words\n")
    write("unrelated")
    assert payloads_of("t@2") == [b"old"]
    follow(re.search(r"never closed.*`(.*)`", done.stderr)[1])
    assert (payloads_of("t@2"), len(os.listdir())) == ([b"new"], 4)


def test_a_close_that_is_passed_over_publishes_no_part():
    done = program("""
        def work(name, stop):
            writer = unclosed(name)
            stop()
            writer.close()

        try:
            work("out/caught", lambda: 1 / 0)
        except ZeroDivisionError:
            work("out/exit", lambda: sys.exit(1))
    """)
    assert done.returncode == 1
    with pytest.raises(FileNotFoundError):
        payloads_of("out")


def test_a_child_fails_unless_one_of_its_threads_closes_the_writer():
    done = program("""
        kept = []

        def late():
            threading.main_thread().join()
            kept[0].close()

        def child(name, closing):
            kept.append(unclosed(name))
            if closing:
                threading.Thread(target=late).start()

        if __name__ == "__main__":
            for method, closing in (("fork", True), ("fork", False), ("spawn", False)):
                context = multiprocessing.get_context(method)
                process = context.Process(target=child, args=(f"out/{method}{closing}", closing))
                process.start()
                process.join()
                print(process.exitcode)
    """)
    assert (done.stdout.split(), payloads_of("out/*True")) == (["0", "1", "1"], [b"new"])
    for _ in range(2):  # the directory lacks two files, and says so
        with pytest.raises(tb.Error, match="never closed") as caught:
            payloads_of("out")
        follow(re.search(r"`(.*?)`", str(caught.value))[1])
    assert payloads_of("out") == [b"new"] * 3


def test_a_program_that_dies_publishes_nothing():
    write("out/t", b"old")
    done = program("""
        def failing(name):
            writers = unclosed(f"out/{name}"), unclosed("out/t")
            1 / 0

        (process := multiprocessing.get_context("fork").Process(target=failing, args="a")).start()
        process.join()
        failing("b")
    """)
    assert (done.returncode, done.stderr.count("ZeroDivisionError")) == (1, 2)
    assert (os.listdir("out"), payloads_of("out")) == (["t"], [b"old"])


def test_a_later_attempt_makes_up_for_an_unclosed_one():
    write("t", b"old")
    done = program("""
        unclosed("t")
        unclosed("t").close()
    """)
    assert (done.returncode, payloads_of("t")) == (0, [b"new"])


@pytest.mark.parametrize(("choice", "kept"), [(0, b"new"), (1, b"old")])
def test_a_childs_unclosed_writer_stops_readers_until_a_choice_is_made(choice, kept):
    write("t@2", b"old")
    (process := FORK.Process(target=lambda: tb.TFRecordWriter("t@2").write(b"new"))).start()
    process.join()
    assert process.exitcode == 1
    with pytest.raises(tb.Error, match="never closed") as caught:
        payloads_of("t-*")
    follow(re.findall(r"`(.*?)`", str(caught.value))[choice])
    assert (payloads_of("t@2"), len(os.listdir())) == ([kept], 2)


@pytest.mark.parametrize("leave", ["sys.exit(0)", "yield"])
def test_leaving_the_with_block_without_a_failure_is_not_silent(leave):
    program = f"""if True:
        import sys, tfbridge as tb
        def work():
            with tb.TFRecordWriter("a") as writer:
                writer.write(b"x")
                {leave}
            yield
        next(work())
    """
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.returncode, "tfbridge finish" in done.stderr) == (1, True), done.stderr
    assert CliRunner().invoke(app, ["finish", "a"]).exit_code == 0
    assert payloads_of("a") == [b"x"]
