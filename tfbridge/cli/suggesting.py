"""The arguments that `tfbridge inspect` suggests for an HDF5 file."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import h5py
import numpy as np

from tfbridge.audio.decoding import header_of
from tfbridge.columns.images import starts_as_image
from tfbridge.features import Audio, Image
from tfbridge.sources.hdf5 import schema
from tfbridge.sources.hdf5.field import HDF5Field
from tfbridge.sources.hdf5.handles import H5PY_ERRORS, inspecting
from tfbridge.sources.hdf5.links import find
from tfbridge.sources.hdf5.overview import Entry
from tfbridge.storage.files import DataFile

_EPISODE = re.compile(r"((?:[^/]+/)*?(?:demo|episode|traj|trajectory|ep)[_-]?)([0-9]+)/(.+)", re.I)
_NOT_A_VARIABLE = b"This is a netCDF dimension but not a netCDF variable"


def suggested(file: DataFile, entries: Sequence[Entry]) -> dict[str, Any]:
    """There are no keys if nothing can be read."""
    readable = [entry for entry in entries if entry.has_tensor_form and not entry.fault]
    with inspecting(file) as root:
        if schema.encoding_of(root) == "anndata":
            return {"keys": _of_cells(root, {entry.path for entry in readable})}
        readable = [one for one in readable if not _is_only_a_dimension(find(root, one.path))]
        found = [(match, entry) for entry in readable if (match := _EPISODE.fullmatch(entry.path))]
        if len({match[2] for match, _ in found}) < 2:
            return {"keys": [_key(root, one, one.path) for one in _of_one_length(readable)]}
        prefix = Counter(match[1] for match, _ in found).most_common(1)[0][0]
        first = next(match[2] for match, _ in found if match[1] == prefix)
        own = {
            one.path: (match[3], one)
            for match, one in found
            if match.group(1, 2) == (prefix, first)
        }
        chosen = _of_one_length([entry for _, entry in own.values()])
        return {
            "keys": [_key(root, one, own[one.path][0]) for one in chosen],
            "episodes": f"{prefix}[0-9]*",
        }


def _of_one_length(entries: Sequence[Entry]) -> list[Entry]:
    """Datasets of one length make examples; these hold the most."""
    by_length = defaultdict(list)
    for entry in entries:
        by_length[entry.shape[0]].append(entry)
    return max(by_length.values(), key=lambda own: sum(one.nbytes for one in own), default=[])


def _key(root: h5py.File, entry: Entry, path: str) -> str | HDF5Field:
    if entry.field:
        return HDF5Field(path, unpack=True)
    dataset = find(root, entry.path)
    is_listed = h5py.check_vlen_dtype(dataset.dtype) == np.uint8 and dataset.ndim == 1
    if dataset.size and (is_listed or (dataset.dtype == np.uint8 and dataset.ndim == 2)):
        with suppress(*H5PY_ERRORS):  # reading names a damaged chunk
            if starts_as_image(dataset[0]):
                return HDF5Field(path, feature=Image())
            if header_of(dataset[0].tobytes()):
                return HDF5Field(path, feature=Audio())
    return path


def _is_only_a_dimension(dataset: h5py.Dataset) -> bool:
    name = dataset.attrs.get("NAME") if "NAME" in dataset.attrs else None
    return isinstance(name, bytes) and name.startswith(_NOT_A_VARIABLE)


def _of_cells(root: h5py.File, readable: set[str]) -> list[str]:
    """The matrix, and what is known of each of its rows."""
    paths = ["X", *(f"{group}/{name}" for group in ("obs", "obsm") for name in root.get(group, ()))]
    kinds = schema.CSR, schema.CATEGORICAL
    return [one for one in paths if one in readable or schema.encoding_of(find(root, one)) in kinds]
