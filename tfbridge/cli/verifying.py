"""`tfbridge verify`: checks every record, and can copy out the intact ones."""

from __future__ import annotations

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext
from typing import Any

import tfbridge as tb
from tfbridge.cli import formats
from tfbridge.cli.output import progress
from tfbridge.dataset import plan_of
from tfbridge.errors import extra, redacted
from tfbridge.order.shares import Reader
from tfbridge.runtime.passes import ReaderPass
from tfbridge.runtime.placement import usable_cores
from tfbridge.sources.tfds.folder import Folder
from tfbridge.storage import framing
from tfbridge.storage.file_set import FileSet
from tfbridge.storage.files import DataFile
from tfbridge.storage.patterns import local_path, require_outside
from tfbridge.storage.record_file import RecordFile, framed
from tfbridge.storage.recovery import recovered
from tfbridge.storage.remote import is_remote
from tfbridge.storage.shard_sets import MissingShardsError
from tfbridge.storage.staging import require_whole

Outcome = tuple[int, list[tb.Error]]  # intact records, faults

_MISSING = "this shard of the set is missing; fetch it"


def verify(patterns: list[str], salvage: str | os.PathLike[str] | None) -> dict[str, Any]:
    found, faults = _present(patterns)
    if salvage and found.format != formats.TFRECORD:
        raise tb.Error(f"--salvage copies TFRecords, and these files are {found.format}")
    # Each file once, under the first of its spellings.
    by_place: dict[str, str] = {}
    for name in found.files:
        by_place.setdefault(DataFile.named(name).location, name)
    require_whole({os.path.dirname(place) for place in by_place if not is_remote(place)}, by_place)
    files = list(by_place.values())
    target = local_path(salvage) if salvage else None
    copies = _copies(patterns, files, target) if target else None
    stop = threading.Event()

    def check(number: int) -> Outcome:
        if found.format == formats.TFRECORD:
            return _check_records(files[number], copies, number, stop)
        threads = max(usable_cores() // len(files), 1)
        return _check_by_reading(found.format, files[number], threads, stop)

    intact = 0
    with copies or nullcontext(), ThreadPoolExecutor(usable_cores()) as pool:
        try:
            outcomes = pool.map(check, range(len(files)))
            for count, errors in progress(outcomes, "Verifying", len(files)):
                intact += count
                faults += errors
        except BaseException:
            stop.set()
            pool.shutdown(cancel_futures=True)
            raise
    for folder in (one for pattern in patterns for one in formats.tfds_folders(pattern)):
        faults += _against_metadata(folder, {error.path for error in faults})
    return {
        "format": found.format,
        "files": len(files),
        "intact_records": intact,
        "salvaged_to": target,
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


def _present(patterns: list[str]) -> tuple[formats.Found, list[tb.Error]]:
    """The files to check, and a fault for each shard that their sets lack."""
    try:
        return formats.find(patterns), []
    except MissingShardsError as error:
        return formats.find([*error.present]), [tb.Error.at(one, _MISSING) for one in error.missing]


def _against_metadata(directory: str, faulty: set[str | None]) -> list[tb.Error]:
    """Shards of a TFDS folder that are missing, or are intact but of another length."""
    try:
        folder = Folder(directory, None)
        shards = [
            (folder.place_of(name, number), split.lengths[number] if split.lengths else None)
            for name, split in folder.splits.items()
            for number in range(split.shards)
        ]
    except (tb.Error, FileNotFoundError) as error:
        return [error if isinstance(error, tb.Error) else tb.Error.at(directory, str(error))]
    faults, reported = [], {os.path.abspath(path) for path in faulty if path}
    for name, listed in shards:
        if os.path.abspath(name) in reported:
            continue
        if not os.path.isfile(name):
            faults.append(tb.Error.at(name, _MISSING))
        elif listed is not None and (found := len(tb.TFRecordDataset(name, parse=False))) != listed:
            problem = f"it has {found} records, and its metadata lists {listed}"
            faults.append(tb.Error.at(name, problem))
    return faults


def _copies(patterns: list[str], files: list[str], folder: str) -> FileSet:
    paths = [os.path.abspath(redacted(name)) for name in files]
    common = os.path.commonpath([os.path.dirname(path) for path in paths])
    copies = [os.path.join(folder, os.path.relpath(path, common)) for path in paths]
    require_outside(patterns, copies)
    return FileSet(copies, if_exists="salvaging overwrites nothing; use a new folder")


def _check_records(
    name: str, copies: FileSet | None, number: int, stop: threading.Event
) -> Outcome:
    file, intact, faults = DataFile.named(name), 0, []
    compression = framing.detect_compression(file.head(framing.HEADER_BYTES))
    copy = RecordFile(copies, number, compression) if copies else None
    for part in recovered(file):
        if stop.is_set():
            raise KeyboardInterrupt
        if isinstance(part, tb.Error):
            faults.append(part)
            continue
        intact += len(part)
        if copy:
            for payload in part.copies():
                copy.append(framed(payload))
    if copy:
        copy.finish()
    return intact, faults


def _datasets(format: str, name: str, faults: list[tb.Error]) -> list[tb.Dataset]:
    options: dict[str, Any] = {"on_error": "skip", "max_errors": 2**62}
    if format == formats.IMAGES:
        return [tb.ImageDataset(name, dtype="uint8", **options)]
    if format == formats.SOUND:
        return [tb.AudioDataset(name, **options)]
    if format == formats.VIDEO:
        return [tb.VideoDataset(name, frames=1, clips="all", size=(8, 8), **options).batch(256)]
    with extra("h5py", "hdf5"):
        from tfbridge.sources.hdf5.overview import overview

    entries = overview(DataFile.named(name))
    faults += [entry.fault for entry in entries if entry.fault]
    keys = [
        entry.field or entry.path for entry in entries if entry.has_tensor_form and not entry.fault
    ]
    return [tb.HDF5Dataset(name, key, **options).batch(64) for key in keys]


def _check_by_reading(format: str, name: str, threads: int, stop: threading.Event) -> Outcome:
    intact, faults = 0, list[tb.Error]()
    try:
        for data in _datasets(format, name, faults):
            plan = plan_of(data.options(threads))
            with closing(ReaderPass(plan, Reader(), epoch=0, report_to=faults.append)) as items:
                for item in items:
                    intact += item.examples * (item.value is not None)
                    if stop.is_set():
                        break
    except tb.Error as error:
        faults.append(error)
    return intact, faults
