"""HDF5 files. h5py is imported only when a dataset is made."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, Self

from tfbridge.dataset import Dataset, plan_of, rewritten
from tfbridge.errors import extra, one_of, whole_number
from tfbridge.sources.hdf5.field import HDF5Field
from tfbridge.sources.hdf5.grid import Grid
from tfbridge.sources.stored import StoredSource
from tfbridge.storage.files import StorageOptions
from tfbridge.storage.patterns import Files, resolve

__all__ = ["HDF5Dataset", "HDF5Field"]

Key = str | HDF5Field


class HDF5Dataset(Dataset):
    """Rows, windows of rows, episodes or patches of HDF5 datasets, over many files.

    ```python
    steps = tb.HDF5Dataset("episodes-*.h5", ["camera/front", "action"], window=4)
    ```

    Args:
        files: a path, glob, directory, `name@N`, or a list of these.
        keys: paths in the file or `HDF5Field`s, or `{field: key}` to rename them. `"table/column"`
            is one column of a compound dataset, and `"@name"` an attribute. None takes every
            dataset, if their lengths agree.
        episodes: makes an example of each group that matches a pattern such as `"data/demo_*"`, is
            in a list, or is named by a dataset such as `"mask/train"`. `"/"` makes one of each
            file. Keys are relative to the group.
        window: rows in each example, as a new first axis. A window never crosses files.
        patch: makes an example of each box of this size over the leading axes, with its `origin`
            and `volume_index`.
        stride: from one window's or patch's start to the next; by default its size.
        short: `"skip"` leaves out data smaller than a window or patch, which is otherwise refused.
        on_error: `"skip"` logs a damaged file, episode or chunk and reads on.
        max_errors: how many different faults one reader may skip in a pass.
        with_key: add `key`, spelled `path:index`, or `path:group` for an episode.
        with_index: add `index`, the record's position in the stored order.
        storage_options: for fsspec, such as credentials or an endpoint.

    Attributes:
        categories: for each AnnData categorical among the fields, what its codes stand for.
    """

    categories: dict[str, list[Any]]

    def __init__(
        self,
        files: Files,
        keys: Key | Sequence[Key] | Mapping[str, Key] | None = None,
        *,
        episodes: str | Iterable[str | bytes] | None = None,
        window: int | None = None,
        patch: Sequence[int] | None = None,
        stride: int | Sequence[int] | None = None,
        short: str | None = None,
        on_error: str = "raise",
        max_errors: int = 100,
        with_key: bool | str = False,
        with_index: bool | str = False,
        storage_options: StorageOptions = None,
    ) -> None:
        with extra("h5py", "hdf5"):
            from tfbridge.sources.hdf5.anndata import check_dense_columns
            from tfbridge.sources.hdf5.grouped import GroupedSource
            from tfbridge.sources.hdf5.schema import NotADatasetError
            from tfbridge.sources.hdf5.source import HDF5Source

        one_of("short", short, (None, "skip"))
        fields, (form, grid) = _fields(keys), _cut(episodes, window, patch, stride)
        where = resolve(files, storage_options), storage_options
        skips = on_error == "skip", short == "skip"
        source: StoredSource | None = None
        paths = {
            name: one.path for name, one in (fields or {}).items() if one == HDF5Field(one.path)
        }
        if grid and form != "patch" and len(paths) == len(fields or ()):
            with suppress(NotADatasetError):
                source = HDF5Source(
                    *where, paths or None, window and grid.size[0], grid.stride[0], *skips
                )
        source = source or GroupedSource(where, fields, _groups(episodes), grid, form, *skips)
        check_dense_columns(
            source.all_files(), [one.path for one in (fields or {}).values()] or source.features
        )
        self.categories = getattr(source, "categories", {})
        super().__init__(
            source,
            on_error=on_error,
            max_errors=max_errors,
            with_key=with_key,
            with_index=with_index,
        )

    def map(self, fn: Callable[[Any], Any], *, threads: int = 1) -> Self:
        """As for any dataset. Rows that differ in size between files reach `fn` as they are."""
        data: Any = self
        if hasattr(source := plan_of(self).root.source, "of_any_size"):
            data = rewritten(self, lambda root: root.with_sources(lambda _: source.of_any_size()))  # type: ignore[union-attr]
        mapped: Self = Dataset.map(data, fn, threads=threads)
        return mapped


def _fields(keys: Any) -> dict[str, HDF5Field] | None:
    if keys is None:
        return None
    listed = [keys] if isinstance(keys, Key) else keys
    pairs = [*listed.items()] if isinstance(listed, Mapping) else [(None, key) for key in listed]
    if not pairs or not all(isinstance(key, Key) for _, key in pairs):
        raise ValueError(f"keys must be one or more paths inside the file, not {keys!r}")
    fields: dict[str, HDF5Field] = {}
    for name, key in pairs:
        field = HDF5Field(key) if isinstance(key, str) else key
        if fields.setdefault(field.path if name is None else name, field) != field:
            raise ValueError(f"{field.path!r} is given twice; name each in a dict of keys")
    return fields


def _groups(episodes: Any) -> str | tuple[str, ...]:
    if episodes is None or isinstance(episodes, str):
        return episodes or "/"
    names = [*episodes] if isinstance(episodes, Iterable) else []
    if not names or not all(isinstance(name, str | bytes) for name in names):
        raise ValueError(f'episodes is a pattern such as "data/demo_*", or names, not {episodes!r}')
    return tuple(
        n.decode(errors="surrogateescape") if isinstance(n, bytes) else str(n) for n in names
    )


def _cut(episodes: Any, window: Any, patch: Any, stride: Any) -> tuple[str, Grid | None]:
    """What an example is, and unless that is a whole group, where each lies."""
    if window is not None and (patch is not None or episodes is not None):
        raise ValueError("window= cuts rows of whole files; for steps of episodes, use .windows()")
    if window is None and patch is None:
        if stride is not None:
            raise ValueError("stride is the distance between windows, so it needs window= too")
        return ("row", Grid((1,), (1,))) if episodes is None else ("episode", None)
    if patch is None:
        size = whole_number("window", window, 1)
        return "window", Grid(
            (size,), (whole_number("stride", size if stride is None else stride, 1),)
        )
    if not isinstance(patch, Sequence) or not patch:
        raise TypeError(
            f"patch has a size for each leading axis, as in (64, 64, 64), not {patch!r}"
        )
    steps = (
        patch
        if stride is None
        else stride
        if isinstance(stride, Sequence)
        else [stride] * len(patch)
    )
    if len(steps) != len(patch):
        raise ValueError(f"stride is one number, or one for each of the patch's {len(patch)} axes")
    sizes = tuple(whole_number("a patch's size", one, 1, 2**40) for one in patch)
    return "patch", Grid(sizes, tuple(whole_number("stride", one, 1, 2**40) for one in steps))
