"""Write TFRecord files that appear under their names whole, or not at all."""

from __future__ import annotations

import multiprocessing
import os
import re
import shutil
import tempfile
import threading
import weakref
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from itertools import pairwise
from typing import Any, Self

import numpy as np
import torch.distributed as dist
from torch.utils.data import get_worker_info

from tfbridge.encoding.batch import frame_batch
from tfbridge.encoding.example import Declaration, encode_example, require_storable
from tfbridge.errors import Error, redacted
from tfbridge.order.refs import Integers
from tfbridge.runtime.peers import peers_of
from tfbridge.runtime.placement import process_rank
from tfbridge.storage import unclosed, uploads
from tfbridge.storage.authors import Author, process_start
from tfbridge.storage.file_set import FileSet, naming_errors
from tfbridge.storage.files import StorageOptions
from tfbridge.storage.framing import OVERHEAD_BYTES
from tfbridge.storage.patterns import local_path, shard_names
from tfbridge.storage.record_file import (
    BUFFER_BYTES,
    RecordFile,
    check_size,
    choose_compression,
    framed,
)
from tfbridge.storage.remote import is_remote

_BUFFER_BYTES_IN_ALL = 128 << 20
_MARK = re.compile(r"\{(rank|worker)(:0[0-9]d?)?\}")
_ENDING = re.compile(r"(@[0-9]{1,5})?(\.[^/@]*)?$")


class TFRecordWriter:
    """Writes examples to a TFRecord file, or in turn to the N shards of `name@N`.

    ```python
    with tb.TFRecordWriter("out@2.tfrecord") as writer:
        writer.write({"pixels": [[0, 255], [255, 0]], "label": 3})
    ```

    `compression` is "gzip" or "zlib"; None means gzip for a name ending in `.gz`, and otherwise
    none. `features` declares fields as a dataset does: those are checked, and stored so that the
    same declaration reads them. Other fields are stored by the type of their values.

    Missing folders are made. The files, listed in `files`, appear when the writer is closed, and
    replace any of the same names. If the `with` block raises, nothing is written or replaced.
    A writer that is never closed sets its records aside, and makes the process exit with 1.
    Files for a URL are sent when it is closed, with `storage_options`, and replace nothing.
    Threads may share a writer. Each process needs a path of its own: `"{rank}"` in the name
    stands for its rank, and `"{worker}"` for its number among a loader's workers.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        compression: str | None = None,
        features: Mapping[str, Declaration] | None = None,
        storage_options: StorageOptions = None,
    ) -> None:
        peers_of()  # so that other ranks do not wait for this one, if it is refused and exits
        name = text if is_remote(text := os.fsdecode(path)) else local_path(path)
        name = _own_name(name, storage_options)
        compression = choose_compression(compression, name)
        self._features = _checked_features(features)
        self.files: tuple[str, ...] = shard_names(name)
        self._process = os.getpid()
        self._output = (
            _Upload(name, self.files, compression, storage_options)
            if is_remote(name)
            else _Output(name, self.files, compression)
        )
        weakref.finalize(self, unclosed.dropped, self._output).atexit = False

    def write(
        self, example: Mapping[str, Any] | bytes, *, sequences: Mapping[str, Any] | None = None
    ) -> None:
        """Add one record: a dict of Python, NumPy or torch values, or bytes to store as they are.

        Integers and booleans are stored as an int64 list, floats as a float32 list, and bytes and
        text as a bytes list; arrays are flattened. A number of which more than a fraction would be
        rounded is refused. `sequences` maps names to one value per step, and makes the record a
        SequenceExample. A refused example leaves the writer usable.
        """
        record = framed(self._payload(example, sequences))
        self._require_own_process()
        self._output.append(record)

    def write_batch(self, batch: Mapping[str, Any]) -> None:
        """Add a record for each row of a dict of tensors, arrays, lists and `Ragged`s.

        Each is what `write` would make of that row. Of a refused batch, nothing is written.
        """
        if not isinstance(batch, Mapping):
            raise TypeError(f"write_batch() takes a dict of fields, not {type(batch).__name__}")
        frames, bounds = frame_batch(batch, self._features)
        check_size(int(np.diff(bounds).max(initial=0)) - OVERHEAD_BYTES)
        self._require_own_process()
        self._output.append_all(frames, bounds)

    def close(self) -> None:
        """Finish the files and give them their final names. Closing again does nothing."""
        self._require_own_process()
        self._output.close()

    def __enter__(self) -> Self:
        self._output.require_open()
        return self

    def __exit__(self, error_type: object, error: BaseException | None, *details: object) -> None:
        if error_type is None:
            self.close()
        elif isinstance(error, GeneratorExit) or (isinstance(error, SystemExit) and not error.code):
            unclosed.dropped(self._output)  # no failure, so nothing else would tell
        elif os.getpid() == self._process:
            self._output.discard()

    def __reduce__(self) -> str:
        raise TypeError("a TFRecordWriter cannot be copied or sent: give each process its own")

    def _payload(self, example: object, sequences: object) -> bytes:
        if isinstance(example, bytes | bytearray | memoryview):
            if sequences is not None:
                raise TypeError("sequences= goes with a dict of context fields, not with bytes")
            return bytes(example)
        if not isinstance(example, Mapping):
            raise TypeError(
                f"write() takes a dict of fields or a record's bytes, not {type(example).__name__}"
            )
        if not (sequences is None or isinstance(sequences, Mapping)):
            raise TypeError(f"sequences must be a dict of fields, not {type(sequences).__name__}")
        return encode_example(example, sequences, self._features)

    def _require_own_process(self) -> None:
        if os.getpid() != self._process:
            raise RuntimeError("this TFRecordWriter belongs to another process: give each its own")


class _Output:
    """A writer's shards, which outlive it if it is dropped without being closed."""

    def __init__(self, name: str, paths: tuple[str, ...], compression: str | None) -> None:
        self._name, self._author = paths[0], _this_author()
        advice = _own_name_advice(name, self._author)
        self.files = FileSet(paths, advice=advice)
        self._lock = threading.RLock()
        self._shards: list[RecordFile] = []
        self._records, self._closed = 0, False
        try:
            for path in self.files.destinations:
                if self._author and (sibling := self._author.sibling_who_wrote(path)):
                    raise Error.at(
                        path,
                        f"{sibling} wrote it, and those records would be lost; {advice}. If it is "
                        "from an earlier job, remove it",
                    )
            size = min(BUFFER_BYTES, _BUFFER_BYTES_IN_ALL // len(paths))
            self._shards = [RecordFile(self.files, n, compression, size) for n in range(len(paths))]
            unclosed.watch(self)
        except BaseException:
            self.discard()
            raise

    def append_all(self, frames: bytes, bounds: Integers) -> None:
        with self._lock:
            if len(self._shards) <= 1:
                return self.append(frames)
            for start, stop in pairwise(bounds.tolist()):
                self.append(frames[start:stop])
            return None

    def append(self, record: bytes) -> None:
        with self._lock:
            self.require_open()
            try:
                self._shards[self._records % len(self._shards)].append(record)
                self._records += 1
            except BaseException:
                self.discard()
                raise

    def close(self) -> None:
        with self._lock:
            if self._closed:
                return
            try:
                self._finish_shards()
                self.files.publish()
                self._closed = True
            finally:
                self.discard()

    def set_aside(self, *, refuse_readers: bool) -> None:
        with self._lock:
            try:
                self._finish_shards()
                self.files.set_aside(refuse_readers=refuse_readers)
            finally:
                self.discard()

    def discard(self) -> None:
        """Let go of whatever is not published or set aside."""
        with self._lock:
            unclosed.forget(self, published=self._closed)
            self._shards = []
            self.files.discard()

    def require_open(self) -> None:
        if self._closed:
            raise ValueError(f"the writer of {self._name!r} is closed")
        if not self._shards:
            raise ValueError(f"{self._name!r} was discarded after an earlier error")

    def _finish_shards(self) -> None:
        self.require_open()
        for shard in self._shards:
            shard.finish()
        if self._author:
            for staged, destination in zip(self.files.staged, self.files.destinations, strict=True):
                with naming_errors(destination):
                    self._author.sign(staged, destination)


class _Upload(_Output):
    """Files for a store. They are written to a temporary folder, and sent when they are whole."""

    def __init__(
        self, name: str, urls: tuple[str, ...], compression: str | None, options: StorageOptions
    ) -> None:
        author = _this_author()
        advice = _own_name_advice(redacted(name), author) if author else "choose another name"
        uploads.require_free(urls, options, advice)
        self._folder = tempfile.mkdtemp(prefix="tfbridge-upload-")
        paths = tuple(os.path.join(self._folder, os.path.basename(redacted(url))) for url in urls)
        self._send = partial(uploads.upload, dict(zip(paths, urls, strict=True)), options, advice)
        super().__init__(redacted(name), paths, compression)

    def close(self) -> None:
        with self._lock:
            super().close()
            try:
                self._send()
            except BaseException as error:
                error.add_note(
                    f"The records are safe in {self._folder!r}. Close again to send the rest."
                )
                raise
            shutil.rmtree(self._folder, ignore_errors=True)

    def discard(self) -> None:
        super().discard()
        with suppress(OSError):
            os.rmdir(self._folder)  # unless records were published or set aside there


def _this_author() -> Author | None:
    """None for a process that has no siblings."""
    (rank, world_size), worker = process_rank(), get_worker_info()
    if world_size == 1 and (worker is None or worker.num_workers == 1):
        return None
    parent = multiprocessing.parent_process() if worker else None
    process = (parent and parent.pid) or os.getpid()
    run = os.environ.get("TORCHELASTIC_RUN_ID")
    # Only under torchrun or in a group is every rank running before any can have written.
    together = run is not None or (dist.is_available() and dist.is_initialized())
    return Author(
        job=f"{world_size} {run} {os.environ.get('MASTER_PORT')}",
        since=process_start(process) if together else 0,
        rank=rank,
        # A pass's workers count their seeds from one base.
        loader=f"{process} {worker.seed - worker.id}" if worker else None,
        worker=worker.id if worker else 0,
    )


def _own_name(name: str, options: StorageOptions) -> str:
    """With this process's rank and worker. Files of more of those would pass for this job's."""
    (rank, ranks), info = process_rank(), get_worker_info()
    worker, workers = (info.id, info.num_workers) if info else (0, 1)

    def of(rank: int, worker: int) -> str:
        return _MARK.sub(lambda mark: mark[0].format(rank=rank, worker=worker), name)

    exists = partial(uploads.exists, options=options) if is_remote(name) else os.path.exists
    for mark, beyond in (("rank", of(ranks, 0)), ("worker", of(0, workers))):
        if beyond != of(0, 0) and exists(stale := shard_names(beyond)[0]):
            raise Error.at(
                stale,
                f"a job with more {mark}s left this, and its records would be read beside "
                "the new ones; remove that job's files, or choose another name",
            )
    return of(rank, worker)


def _own_name_advice(name: str, author: Author | None) -> str:
    if author is None:
        return "wait for it, or give each process a name of its own"
    parts = "-{rank}" * (process_rank().world_size > 1) + "-{worker}" * (author.loader is not None)
    own = _ENDING.sub(lambda ending: parts + ending[0], name, count=1)
    return f"give each a name of its own, such as {own!r}"


def _checked_features(features: object) -> dict[str, Declaration]:
    if features is None:
        return {}
    if not isinstance(features, Mapping):
        raise TypeError(f"features must be a dict of declarations, not {features!r}")
    for name, feature in features.items():
        if not isinstance(feature, Declaration):
            raise TypeError(
                f"features[{name!r}] must be a tb.Int(), tb.Float(), tb.Bytes(), tb.Text(), "
                f"tb.Raw(...) or tb.SerializedTensor(...), not {feature!r}"
            )
        require_storable(name, feature)
    return dict(features)
