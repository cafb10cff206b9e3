"""Starts real ranks on the loopback interface. Starts are slow, so each serves many tests."""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

PROGRAMS = Path(__file__).parent / "programs"


def run(*arguments):
    environment = {
        **os.environ,
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        "CUDA_VISIBLE_DEVICES": "",
        "ACCELERATE_USE_CPU": "true",
        "PYTHONPATH": os.pathsep.join(map(str, PROGRAMS.parents[1:4:2])),
    }
    # A file, since a killed rank's workers would hold a pipe open.
    with tempfile.TemporaryFile("w+") as output:
        process = subprocess.Popen(
            [sys.executable, *map(str, arguments)],
            stdout=output,
            stderr=output,
            env=environment,
            start_new_session=True,
        )
        try:
            process.wait(200)
        except subprocess.TimeoutExpired:
            print("The launch hung.", file=output)
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGTERM)  # torchrun passes this on to its ranks
                process.wait()
        output.seek(0)
        return process.returncode, output.read()


@pytest.fixture(scope="session")
def torchrun():
    """Gives the exit status and the output."""

    def launch(size, program, *arguments):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        return run(
            *("-m", "torch.distributed.run", f"--nproc-per-node={size}", "--rdzv-backend=static"),
            *("--master-addr=127.0.0.1", f"--master-port={port}", PROGRAMS / program, *arguments),
        )

    return launch


@pytest.fixture(scope="session")
def ranks(tmp_path_factory):
    """Runs a program that uses `forking.run`, and gives a way to get a check's result by rank."""

    def launch(program):
        folder = tmp_path_factory.mktemp("ranks")
        _, output = run(PROGRAMS / program, folder)

        def results(check):
            found = sorted(folder.glob(f"{check}.*.json"))
            assert found, output
            return [json.loads(path.read_text()) for path in found]

        return results

    return launch
