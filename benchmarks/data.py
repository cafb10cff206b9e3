"""Generates each workload's files once."""

import multiprocessing
import os
import shutil
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.spec import Columns, Workload

DEFAULT_ROOT = Path(__file__).parent.parent / "build" / "bench-data"


@dataclass(frozen=True)
class Data:
    """A workload's files: the full-size set, and a small one whose values are known."""

    workload: Workload
    folder: Path

    @property
    def cache(self) -> Path:
        return self.folder / "cache"

    def files(self, part: str = "full") -> list[str]:
        return sorted(map(str, (self.folder / part).glob(self.workload.pattern)))

    def expected(self) -> Columns:
        with np.load(self.folder / "expected.npz") as arrays:
            return dict(arrays)

    def multiplied(self, times: int) -> list[str]:
        """Hard links: distinct files to a reader, but no more disk or page cache."""
        folder = self.folder / f"times{times}"
        folder.mkdir(exist_ok=True)
        links = []
        for copy in range(times):
            for file in self.files():
                link = folder / f"{copy:02}-{Path(file).name}"
                if not link.exists():
                    os.link(file, link)
                links.append(str(link))
        return links


def prepare(workload: Workload, root: Path) -> Data:
    name = f"{workload.name}-{workload.records}-r{workload.revision}"
    data = Data(workload, root.resolve() / name)
    if not data.folder.exists():
        print(f"{workload.name}: generating {data.folder}", file=sys.stderr)
        # Renamed only when whole, so an interrupted run leaves nothing that looks finished.
        draft = Data(workload, data.folder.with_suffix(".partial"))
        shutil.rmtree(draft.folder, ignore_errors=True)
        # In another process, so that the writer's threads and memory are gone before timing.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            pool.submit(_generate, draft).result()
        draft.folder.rename(data.folder)
    return data


def _generate(data: Data) -> None:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    for part, records in (("check", data.workload.check_records), ("full", data.workload.records)):
        (data.folder / part).mkdir(parents=True)
        data.workload.write(data.folder / part, records)
    np.savez(data.folder / "expected.npz", **data.workload.expected(data.files("check")))
    for file in data.files():
        # Write-back would otherwise run during the first rounds, and dirty pages resist eviction.
        with open(file, "rb") as stream:
            os.fsync(stream.fileno())
