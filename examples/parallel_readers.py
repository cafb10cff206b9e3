"""TF-Slim's parallel reader, ported: several readers feed one shuffle buffer.

The original's readers shared a file-name queue and a RandomShuffleQueue. Here they take turns, so
the order is repeatable. A pattern that matches nothing is still an error.
"""

import tempfile
from collections import Counter
from pathlib import Path

import tfbridge as tb


def parallel_read(
    patterns: str | list[str], num_readers: int, num_epochs: int | None = None
) -> tb.Dataset:
    """Gives each record's `key` and its unparsed bytes, `record`."""
    data = tb.TFRecordDataset(patterns, parse=False, with_key=True, cycle_length=num_readers)
    return data.repeat(num_epochs).shuffle(256)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        with tb.TFRecordWriter(f"{folder}/train@3") as writer:
            for number in range(3000):
                writer.write({"id": number})
        data = parallel_read(f"{folder}/train-*", num_readers=3)
        print("3 readers on", *data.files, sep="\n  ")
        paths = (example["key"].rpartition(":")[0] for example in data.take(50))
        for path, count in sorted(Counter(paths).items()):
            print(f"{count} of 50 reads from {Path(path).name}")


if __name__ == "__main__":
    main()
