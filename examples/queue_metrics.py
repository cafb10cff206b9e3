"""Queues as plumbing: values enqueued by hand feed streaming metrics.

The original's workers also told each other through a shared queue that they were done. Between
ranks, `tb.Loader` does that by itself, with a vote before each step.
"""

from collections.abc import Iterable, Iterator

import torch

from tfbridge.queues import FIFOQueue


def filled(rows: list[list[float]]) -> FIFOQueue:
    queue = FIFOQueue(len(rows), "float32", shapes=(len(rows[0]),))
    for row in rows:
        queue.enqueue(row)
    queue.close()
    return queue


def running_means(values: Iterable[torch.Tensor]) -> Iterator[float]:
    total, count = 0.0, 0
    for value in values:
        total, count = total + float(value.sum()), count + value.numel()
        yield total / count


def errors(predictions: FIFOQueue, labels: FIFOQueue) -> tuple[float, float]:
    """The mean squared and mean absolute error, of two queues read in step."""
    gaps = torch.cat([guess - label for guess, label in zip(predictions, labels, strict=True)])
    return float(gaps.square().mean()), float(gaps.abs().mean())


def main() -> None:
    for mean in running_means(filled([[0, 1], [-4.2, 9.1], [6.5, 0], [-3.2, 4.0]])):
        print(f"running mean {mean:.4f}")
    squared, absolute = errors(filled([[10, 8, 6], [-4, 3, -1]]), filled([[1, 3, 2], [2, 4, 6]]))
    print(f"MSE {squared:.4f}, MAE {absolute:.4f}")


if __name__ == "__main__":
    main()
