"""Runs work in a child process, whose limits and mounts end with it."""

import ctypes
import multiprocessing
import os
import resource
import signal
import traceback

import psutil
import pytest
import torch

_NEW_MOUNT_NAMESPACE, _ALL_PRIVATE = 0x20000, 0x44000
_PATIENCE_SECONDS = 250  # only ever reached by a hang


def confined(work, *, megabytes=None, cpu_seconds=30):
    """Call `work` in a fork, which may take `megabytes` more memory than this process has."""
    ours, theirs = multiprocessing.Pipe()

    def child():
        os.setpgid(0, 0)
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
        resource.setrlimit(resource.RLIMIT_CPU, (cpu_seconds, cpu_seconds))
        if megabytes:
            most = psutil.Process().memory_info().data + (megabytes << 20)
            resource.setrlimit(resource.RLIMIT_DATA, (most, most))
        try:
            work()
            theirs.send((None, ""))
        except pytest.skip.Exception as reason:
            theirs.send(("skip", str(reason)))
        except BaseException:
            theirs.send(("fail", traceback.format_exc()))

    process = multiprocessing.get_context("fork").Process(target=child)
    with ours:
        with theirs:
            process.start()
        try:
            outcome, text = ours.recv() if ours.poll(_PATIENCE_SECONDS) else ("fail", "it hangs")
        except EOFError:
            outcome, text = "fail", "it crashed, or ran out of processor time"
        finally:
            os.killpg(process.pid, signal.SIGKILL)  # with any workers that it left
            process.join()
            process.close()
    if outcome:
        getattr(pytest, outcome)(text)


def mount_small_disk(folder, kilobytes, *, read_only=False):
    """For confined work: cover `folder` with a tmpfs that no other process sees."""
    libc = ctypes.CDLL(None)
    if libc.unshare(_NEW_MOUNT_NAMESPACE) or libc.mount(None, b"/", None, _ALL_PRIVATE, None):
        pytest.skip("this machine allows no private mounts")
    if libc.mount(b"none", os.fsencode(folder), b"tmpfs", int(read_only), b"size=%dk" % kilobytes):
        pytest.skip("this machine allows no tmpfs")


def fill(folder):
    with pytest.raises(OSError, match="No space"), open(f"{folder}/filler", "wb", 0) as filler:
        while True:
            filler.write(bytes(4096))
