"""Lists all that a file holds, so that one dataset that cannot be read hides no other."""

from __future__ import annotations

from typing import NamedTuple

import h5py

from tfbridge.errors import Error
from tfbridge.sources.hdf5 import schema
from tfbridge.sources.hdf5.companions import companions_of
from tfbridge.sources.hdf5.field import HDF5Field
from tfbridge.sources.hdf5.handles import inspecting
from tfbridge.sources.hdf5.layout import require_readable
from tfbridge.sources.hdf5.links import listing
from tfbridge.sources.hdf5.netcdf import is_packed
from tfbridge.sources.hdf5.values import foreign_type
from tfbridge.storage.files import DataFile


class Entry(NamedTuple):
    path: str
    type: str = "link"
    shape: tuple[int, ...] = ()
    compression: str = "none"
    nbytes: int = 0
    has_tensor_form: bool = False
    fault: Error | None = None  # why it cannot be read, where its type is not the reason
    field: HDF5Field | None = None  # if its path alone would not give its values


def overview(file: DataFile) -> list[Entry]:
    with inspecting(file) as root:
        datasets, broken = listing(root)
        entries = [_entry(file, root, path, dataset) for path, dataset in datasets.items()]
    return entries + [
        Entry(path, fault=kind.at(file.name, problem, field=path))
        for path, (problem, kind) in broken.items()
    ]


def _entry(file: DataFile, root: h5py.File, path: str, dataset: h5py.Dataset) -> Entry:
    kind = foreign_type(dataset) or ("compound" if dataset.dtype.names else str(dataset.dtype))
    entry = Entry(path, kind, dataset.shape or (), dataset.compression or "none")
    if not schema.has_tensor_form(dataset):
        return entry
    entry = entry._replace(nbytes=dataset.nbytes, has_tensor_form=True)
    entry = entry._replace(field=HDF5Field(path, unpack=True) if is_packed(dataset) else None)
    try:
        require_readable(file, path, root, dataset)
        companions_of(file.name, path, root, dataset)
    except Error as error:
        return entry._replace(fault=error)
    return entry
