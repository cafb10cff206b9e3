"""HDF5 files. h5py is imported only when a dataset is made."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from tfbridge.dataset import Dataset
from tfbridge.errors import extra, one_of, whole_number
from tfbridge.storage.files import StorageOptions
from tfbridge.storage.patterns import Files, resolve


class HDF5Dataset(Dataset):
    """Row i of each HDF5 dataset, or a window of rows, over many files.

    Args:
        files: a path, glob, directory, `name@N`, or a list of these.
        keys: paths in the file, or `{field: path}` to rename them. `"table/column"` is one column
            of a compound dataset. None takes every dataset, if their lengths agree.
        window: rows in each example, as a new first axis. A window never crosses files.
        stride: rows from one window's start to the next; `window` by default.
        short: `"skip"` leaves out files shorter than a window, which are otherwise refused.
        on_error: `"skip"` logs a damaged file or chunk and reads on.
        max_errors: how many different faults one reader may skip in a pass.
        with_key: add `key`, spelled `path:index`.
        storage_options: for fsspec, such as credentials or an endpoint.
    """

    def __init__(
        self,
        files: Files,
        keys: str | Sequence[str] | Mapping[str, str] | None = None,
        *,
        window: int | None = None,
        stride: int | None = None,
        short: str | None = None,
        on_error: str = "raise",
        max_errors: int = 100,
        with_key: bool = False,
        storage_options: StorageOptions = None,
    ) -> None:
        with extra("h5py", "hdf5"):
            from tfbridge.sources.hdf5.source import HDF5Source

        one_of("short", short, (None, "skip"))
        if window is None and stride is not None:
            raise ValueError("stride is the distance between windows, so it needs window= too")
        window = None if window is None else whole_number("window", window, 1)
        stride = (window or 1) if stride is None else whole_number("stride", stride, 1)
        listed = [keys] if isinstance(keys, str) else keys
        named = listed if listed is None or isinstance(listed, Mapping) else {k: k for k in listed}
        if named is not None and not (named and all(isinstance(k, str) for k in named.values())):
            raise ValueError(f"keys must be one or more paths inside the file, not {keys!r}")
        source = HDF5Source(
            resolve(files, storage_options),
            storage_options,
            named,
            window,
            stride,
            skip_errors=on_error == "skip",
            skip_short=short == "skip",
        )
        super().__init__(source, on_error=on_error, max_errors=max_errors, with_key=with_key)
