"""All use of h5py goes through here: one thread at a time, and few files open."""

from __future__ import annotations

import contextlib
import os
import threading
import traceback
from collections import OrderedDict
from collections.abc import Iterator

import h5py

from tfbridge import forks
from tfbridge.columns.memory import Array
from tfbridge.errors import CorruptDataError
from tfbridge.sources.hdf5.filters import CheckedDataset
from tfbridge.sources.hdf5.links import find
from tfbridge.sources.hdf5.live import is_live
from tfbridge.storage.files import DataFile, Stamp
from tfbridge.storage.signatures import HEAD_BYTES, seems_to_be

with contextlib.suppress(ImportError):
    import hdf5plugin  # noqa: F401  (registers more filters)

MOST_OPEN = 16
_MOST_DATASETS = 64  # of each file, since each has a chunk cache
# h5py raises all of these for damage.
H5PY_ERRORS = (OSError, RuntimeError, KeyError, ValueError, TypeError)

# A child forked while another thread is inside the library would find it locked for ever.
_lock = threading.RLock()
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)
forks.wait_first()


def is_io_error(error: BaseException) -> bool:
    return isinstance(error, OSError) and (error.errno is not None or type(error) is not OSError)


def _opened(file: DataFile) -> h5py.File:
    if file.remote:
        return h5py.File(file.open(read_ahead=False), "r")
    try:
        return h5py.File(file.location, "r")
    except BlockingIOError as error:
        problem = "a program holds the file for writing; let it close the file, or use SWMR mode"
        raise BlockingIOError(error.errno, problem, file.name) from None
    except OSError as error:
        # Only then, since HDF5 does not check the length of a file that it opens so.
        if is_io_error(error) or not is_live(file):
            raise
        return h5py.File(file.location, "r", swmr=True)


def _open(file: DataFile) -> h5py.File:
    try:
        return _opened(file)
    except OSError as error:
        # HDF5 would crash at exit if these frames still held its reference to the stream.
        traceback.clear_frames(error.__traceback__)
        if is_io_error(error):
            raise
        kind = seems_to_be(file.head(HEAD_BYTES))
        problem = f"it seems to be {kind}" if kind and "HDF5" not in kind else str(error)
        raise CorruptDataError.at(file.name, f"cannot be opened as HDF5: {problem}") from None


@contextlib.contextmanager
def inspecting(file: DataFile) -> Iterator[h5py.File]:
    """Open a file briefly, to look at its structure."""
    with _lock, _open(file) as root:
        try:
            yield root
        except H5PY_ERRORS as error:
            if is_io_error(error):
                raise
            raise CorruptDataError.at(
                file.name, f"the HDF5 structure is damaged: {error}"
            ) from None


class Handles:
    """The most recently read files, kept open with their datasets' chunk caches."""

    def __init__(self) -> None:
        self._open: OrderedDict[DataFile, tuple[h5py.File, dict[str, CheckedDataset]]] = (
            OrderedDict()
        )

    @contextlib.contextmanager
    def root(self, file: DataFile) -> Iterator[h5py.File]:
        with _lock:
            if file not in self._open:
                if len(self._open) == MOST_OPEN:
                    self._open.popitem(last=False)[1][0].close()
                self._open[file] = _open(file), {}
            self._open.move_to_end(file)
            yield self._open[file][0]

    def read(
        self,
        file: DataFile,
        path: str,
        box: tuple[slice, ...],
        watched: list[tuple[DataFile, Stamp]],
    ) -> Array:
        """HDF5 reads zeros from a file that is gone or cut, so the `watched` must not change."""
        for other, stamp in watched:
            other.check_unchanged(stamp)
        try:
            with self.root(file) as root:
                datasets = self._open[file][1]
                if path not in datasets:
                    if not isinstance(found := find(root, path), h5py.Dataset):
                        raise file.changed()
                    if len(datasets) == _MOST_DATASETS:
                        del datasets[next(iter(datasets))]
                    datasets[path] = CheckedDataset(found)
                return datasets[path].read(box)
        finally:
            for other, stamp in watched:
                other.check_unchanged(stamp)

    def close(self) -> None:
        with _lock:
            while self._open:
                self._open.popitem()[1][0].close()
