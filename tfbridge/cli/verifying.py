"""`tfbridge verify`: checks every record, and can copy out the intact ones."""

from __future__ import annotations

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any

import tfbridge as tb
from tfbridge.cli import formats
from tfbridge.cli.output import progress
from tfbridge.errors import extra
from tfbridge.order.deal import Reader
from tfbridge.runtime.passes import Running
from tfbridge.runtime.placement import usable_cores
from tfbridge.sources.tfds.folder import Folder
from tfbridge.sources.tfds.splits import pieces_of
from tfbridge.storage import framing
from tfbridge.storage.files import DataFile
from tfbridge.storage.recovery import recovered

Outcome = tuple[int, list[tb.Error]]  # intact records, faults


def verify(patterns: list[str], salvage: Path | None) -> dict[str, Any]:
    found = formats.find(patterns)
    if salvage and found.format != formats.TFRECORD:
        raise tb.Error(f"--salvage copies TFRecords, and these files are {found.format}")
    files = list(dict.fromkeys(found.files))
    copies = _copies(files, salvage) if salvage else [None] * len(files)
    stop = threading.Event()

    def check(name: str, copy: Path | None) -> Outcome:
        if found.format == formats.TFRECORD:
            return _check_records(name, copy, stop)
        return _check_by_reading(found.format, name, max(usable_cores() // len(files), 1), stop)

    intact, faults = 0, []
    with ThreadPoolExecutor(usable_cores()) as pool:
        try:
            for count, errors in progress(pool.map(check, files, copies), "Verifying", len(files)):
                intact += count
                faults += errors
        except BaseException:
            stop.set()
            pool.shutdown(cancel_futures=True)
            for copy in filter(None, copies):  # a part of the set would pass for the whole
                with suppress(OSError):
                    copy.unlink()
            raise
    for folder in (one for pattern in patterns for one in formats.tfds_folders(pattern)):
        faults += _against_metadata(folder, {error.path for error in faults})
    return {
        "format": found.format,
        "files": len(files),
        "intact_records": intact,
        "salvaged_to": salvage and str(salvage),
        "faults": [
            {
                "file": error.path,
                "record": error.record,
                "offset": error.offset,
                "field": error.field,
                "message": str(error).removesuffix(f"; {framing.REMEDY}"),
            }
            for error in faults
        ],
    }


def _against_metadata(directory: str, damaged: set[str | None]) -> list[tb.Error]:
    """Shards of a TFDS folder that are missing, or are intact but of another length."""
    try:
        files = pieces_of(Folder(directory, None), "all")
    except (tb.Error, FileNotFoundError) as error:
        return [error if isinstance(error, tb.Error) else tb.Error.at(directory, str(error))]
    faults = []
    for name, _, _, listed in (piece for piece in files if piece.path not in damaged):
        found = len(tb.TFRecordDataset(name, parse=False))
        if found != listed:
            faults.append(
                tb.Error.at(name, f"it has {found} records, and its metadata lists {listed}")
            )
    return faults


def _copies(files: list[str], folder: Path) -> list[Path | None]:
    paths = [os.path.abspath(name) for name in files]
    common = os.path.commonpath([os.path.dirname(path) for path in paths])
    copies = [folder / os.path.relpath(path, common) for path in paths]
    for copy in copies:
        if os.path.lexists(copy):
            raise tb.Error(
                f"{str(copy)!r} exists, and salvaging overwrites nothing; use a new folder"
            )
    return [*copies]


def _check_records(name: str, copy: Path | None, stop: threading.Event) -> Outcome:
    file, intact, faults = DataFile.named(name), 0, []
    with ExitStack() as stack:
        compression = framing.detect_compression(file.head(framing.HEADER_BYTES))
        writer = copy and stack.enter_context(tb.TFRecordWriter(copy, compression=compression))
        for part in recovered(file):
            if stop.is_set():
                raise KeyboardInterrupt  # which discards the unfinished copy
            if isinstance(part, tb.Error):
                faults.append(part)
                continue
            intact += len(part)
            if writer:
                for payload in part.copies():
                    writer.write(payload)
    return intact, faults


def _datasets(format: str, name: str) -> list[tb.Dataset]:
    options: dict[str, Any] = {"on_error": "skip", "max_errors": 2**62}
    if format == formats.IMAGES:
        return [tb.ImageDataset(name, **options)]
    if format == formats.VIDEO:
        return [tb.VideoDataset(name, frames=1, clips="all", size=(8, 8), **options).batch(256)]
    with extra("h5py", "hdf5"):
        from tfbridge.sources.hdf5 import handles, schema

    with handles.inspecting(DataFile.named(name)) as root:
        keys = [path for path in schema.datasets_in(root) if schema.is_readable(root, path)]
    return [tb.HDF5Dataset(name, key, **options).batch(64) for key in keys]


def _check_by_reading(format: str, name: str, threads: int, stop: threading.Event) -> Outcome:
    intact, faults = 0, list[tb.Error]()
    try:
        for data in _datasets(format, name):
            running = Running(
                data.options(threads)._plan, Reader(), epoch=0, report_to=faults.append
            )
            with closing(running):
                for item in running:
                    intact += item.examples * (item.value is not None)
                    if stop.is_set():
                        break
    except tb.Error as error:
        faults.append(error)
    return intact, faults
