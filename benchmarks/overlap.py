"""How much of the host-to-device copy `prefetch_to_device` hides behind a training step."""

from __future__ import annotations

import argparse
import itertools
import math
import statistics
import time
from collections.abc import Callable, Iterable

import torch

import tfbridge as tb

Step = Callable[[torch.Tensor], object]
MATRIX_SIZE = 2048


def step_milliseconds(batches: Iterable[torch.Tensor], step: Step) -> float:
    torch.cuda.synchronize()
    start, steps = time.perf_counter(), 0
    for batch in batches:
        step(batch)
        steps += 1
    torch.cuda.synchronize()
    return 1000 * (time.perf_counter() - start) / steps


def make_step(milliseconds: float) -> Step:
    """A step that reads its batch and keeps the GPU busy for about this long."""
    weights = torch.randn(MATRIX_SIZE, MATRIX_SIZE, device="cuda")
    product = torch.empty_like(weights)

    def multiply(matrix: torch.Tensor) -> None:
        torch.mm(matrix, weights, out=product)

    step_milliseconds([weights] * 20, multiply)
    multiplications = math.ceil(milliseconds / step_milliseconds([weights] * 50, multiply))

    def step(batch: torch.Tensor) -> float:
        for _ in range(multiplications):
            multiply(weights)
        return (batch.max() + product[0, 0]).item()  # waits for the GPU, as logging a loss does

    return step


def measure(options: argparse.Namespace) -> dict[str, float]:
    """The median milliseconds for a step, for each way of feeding it."""
    pool = [torch.randint(256, (options.megabytes << 20,), dtype=torch.uint8) for _ in range(4)]
    pageable = list(itertools.islice(itertools.cycle(pool), options.steps))
    pinned_pool = [batch.pin_memory() for batch in pool]
    pinned = list(itertools.islice(itertools.cycle(pinned_pool), options.steps))
    resident = [pool[0].cuda()] * options.steps
    feeds: dict[str, Callable[[], Iterable[torch.Tensor]]] = {
        "compute alone": lambda: resident,
        "blocking copy, pageable": lambda: (batch.cuda() for batch in pageable),
        "prefetch_to_device, pageable": lambda: tb.prefetch_to_device(pageable, "cuda"),
        "blocking copy, pinned": lambda: (batch.cuda() for batch in pinned),
        "prefetch_to_device, pinned": lambda: tb.prefetch_to_device(pinned, "cuda"),
    }
    step = make_step(options.step_ms)
    # The feeds take turns, so that drift affects them alike. The first round warms up.
    rounds = [
        {name: step_milliseconds(feed(), step) for name, feed in feeds.items()}
        for _ in range(1 + options.rounds)
    ]
    return {name: statistics.median(times[name] for times in rounds[1:]) for name in feeds}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=64, help="size of a batch, in MiB")
    parser.add_argument("--step-ms", type=float, default=10, help="compute in each step")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if min(vars(options).values()) <= 0:
        parser.error("every option must be positive")
    if not torch.cuda.is_available():
        print("Skipped: the overlap benchmark needs a CUDA device.")
        return

    times = measure(options)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {options.megabytes} MiB")
    print(f"{'':30}{'ms/step':>10}{'over compute':>14}")
    for name, milliseconds in times.items():
        print(f"{name:30}{milliseconds:10.2f}{milliseconds - times['compute alone']:+14.2f}")


if __name__ == "__main__":
    main()
