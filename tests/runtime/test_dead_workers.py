import multiprocessing
import multiprocessing.connection
import os
import signal
import threading
import time

import pytest
import torch

import tfbridge as tb


def bulky(shard):
    """Each example is sent by value and overfills a pipe, so workers wait in mid-message."""
    while True:
        yield {"process": os.getpid(), "bulk": torch.zeros(100_000, dtype=torch.uint8)}


def leaving(shard):
    yield {"id": 0}
    os._exit(3)


def kill(number, process):
    (worker,) = [child for child in multiprocessing.active_children() if child.pid == process]
    os.kill(process, number)
    multiprocessing.connection.wait([worker.sentinel])


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize(
    ("number", "advice"),
    [(signal.SIGKILL, "SIGKILL.*memory may have run out"), (signal.SIGBUS, "SIGBUS.*/dev/shm")],
)
def test_a_death_is_raised_by_the_loader_and_never_inside_the_training_step(
    workers, number, advice
):
    threads = threading.active_count()
    batches = iter(tb.Loader(tb.from_generator(bulky), num_workers=workers))
    process = int(next(batches)["process"])
    time.sleep(0.1)
    kill(number, process)
    time.sleep(0.1)  # the step, in which torch's own handler would raise
    with pytest.raises(RuntimeError, match=rf"DataLoader worker \(pid {process}\).*{advice}"):
        for _ in range(100):
            next(batches)
    assert not multiprocessing.active_children()
    names = [thread.name for thread in threading.enumerate()[threads:]]
    assert not [name for name in names if name.startswith("tfbridge")]


def test_an_exit_gives_its_status():
    with pytest.raises(RuntimeError, match="exited with status 3"):
        list(iter(tb.Loader(tb.from_generator(leaving), num_workers=1)))
