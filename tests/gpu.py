"""What the tests on a real GPU share. With TFBRIDGE_REQUIRE_GPU=1, having none is a failure."""

import os

import pytest
import torch

from tfbridge.device.transfer import resolve_device

STALL_CYCLES = 200_000_000  # about a tenth of a second


def require_gpu():
    if not torch.cuda.is_available():
        if os.environ.get("TFBRIDGE_REQUIRE_GPU") == "1":
            pytest.fail("TFBRIDGE_REQUIRE_GPU=1, but PyTorch sees no GPU", pytrace=False)
        pytest.skip("needs a CUDA device")
    return resolve_device("cuda")


def stall(stream):
    with torch.cuda.stream(stream):
        torch.cuda._sleep(STALL_CYCLES)
