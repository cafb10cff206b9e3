"""`HDF5Field`, and what its `index` makes of an array's shape."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import numpy as np

from tfbridge.errors import flag, whole_number
from tfbridge.features import Audio, Bytes, Feature, Image, Raw, SerializedTensor, Shape, Text


@dataclass(frozen=True, init=False, repr=False)
class HDF5Field:
    """Stands for a key of `HDF5Dataset`, and says how to read it.

    ```python
    top = tb.HDF5Field("camera/front", index=slice(24))
    frames = tb.HDF5Dataset("episodes-*.h5", {"top": top})
    ```

    Args:
        path: the dataset.
        index: cuts the axes after the first, as `numpy.s_[:2, 64:]` would one row. It has slices,
            numbers, lists of numbers and `...`.
        feature: decodes each row's bytes, as `tb.Image()` does JPEG, even if padded with zeros.
        shape: of one row, after `index`. None lets an axis differ between files.
        unpack: True applies netCDF's `scale_factor`, `add_offset` and `_FillValue`, as xarray does.
            False gives the stored numbers. A variable with a scale or an offset needs one of them.
    """

    path: str
    index: tuple[Any, ...] | None = None
    feature: Feature | None = None
    shape: Shape | None = None
    unpack: bool | None = None

    def __init__(
        self,
        path: str,
        *,
        index: Any = None,
        feature: Feature | None = None,
        shape: Sequence[int | None] | None = None,
        unpack: bool | None = None,
    ) -> None:
        if not isinstance(path, str):
            raise TypeError(f"HDF5Field takes a path inside the file, not {path!r}")
        is_array = isinstance(feature, Raw | SerializedTensor)
        is_one = isinstance(feature, Image | Audio | Bytes | Text) and not feature.shape
        if not (feature is None or is_array or is_one):
            raise TypeError(
                "feature decodes one row's bytes, as tb.Image(), tb.Audio(), tb.Text(), "
                f"tb.Bytes(), tb.Raw or tb.SerializedTensor do, and {feature!r} cannot"
            )
        if feature is not None and (index is not None or shape is not None or unpack):
            raise ValueError("a feature decodes whole rows, so it takes no index, shape or unpack")
        if index is not None:
            index = tuple(map(_checked, index if isinstance(index, tuple) else (index,)))
        if shape is not None:
            shape = tuple(None if n is None else whole_number("a size", n, 1) for n in shape)
        given = path, index, feature, shape, None if unpack is None else flag("unpack", unpack)
        for field, value in zip(fields(self), given, strict=True):
            object.__setattr__(self, field.name, value)

    def __repr__(self) -> str:
        path, *options = vars(self).items()
        shown = "".join(f", {name}={value!r}" for name, value in options if value is not None)
        return f"tb.HDF5Field({path[1]!r}{shown})"


def _checked(item: Any) -> Any:
    try:
        if isinstance(item, slice):
            parts = item.start, item.stop, item.step
            return slice(*(None if one is None else operator.index(one) for one in parts))
        if np.ndim(item) == 1 and len(item):
            return [whole_number("index", one, None) for one in item]
        return item if item is ... else whole_number("index", item, None)
    except TypeError:
        raise TypeError(
            f"index has slices, numbers, lists of numbers and ..., not {item!r}"
        ) from None


class View(NamedTuple):
    """The box that an index reads of an array, and what it then takes along each axis."""

    starts: tuple[int, ...]
    sizes: tuple[int, ...]
    picks: tuple[Any, ...]  # None for all, and otherwise a number or an array of them

    @staticmethod
    def of(index: tuple[Any, ...] | None, shape: Sequence[int]) -> View:
        """Raises IndexError if it does not fit."""
        items = [slice(None), *(index or ())]
        at = next((at for at, item in enumerate(items) if item is ...), len(items))
        del items[at : at + 1]
        if len(items) > len(shape) or any(item is ... for item in items):
            raise IndexError(f"its rows have {len(shape) - 1} axes, too few for the index")
        items[at:at] = [slice(None)] * (len(shape) - len(items))
        return View(*zip(*map(_axis, items, shape), strict=True))

    @property
    def kept(self) -> list[int]:
        """The axes that the result has."""
        return [axis for axis, pick in enumerate(self.picks) if not isinstance(pick, int)]

    @property
    def shape(self) -> tuple[int, ...]:
        sizes, picks = self.sizes, self.picks
        return tuple(sizes[axis] if picks[axis] is None else len(picks[axis]) for axis in self.kept)


def _axis(item: Any, size: int) -> tuple[int, int, Any]:
    if isinstance(item, slice):
        own = range(size)[item]
        if own.step == 1 or not own:
            return own.start if own else 0, len(own), None
        places = np.array(own)
    else:
        places = np.array(item)
        if ((places < -size) | (places >= size)).any():
            raise IndexError(f"the index {item} is out of range for an axis of {size:,}")
        places %= size
    first = int(places.min())
    return first, int(places.max()) + 1 - first, places - first if places.ndim else 0
