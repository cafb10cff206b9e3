"""Image files."""

from __future__ import annotations

from collections.abc import Sequence
from types import EllipsisType
from typing import Any

from tfbridge.columns.images import Encoded
from tfbridge.columns.kinds import Column
from tfbridge.features import Image
from tfbridge.sources.labelled import LabelledDataset, LabelsLike, labelled_files
from tfbridge.sources.media_files import IMAGE_FILES
from tfbridge.sources.whole_files import WholeFiles
from tfbridge.storage.files import StorageOptions
from tfbridge.storage.patterns import Files

is_image_file = IMAGE_FILES


class ImageSource(WholeFiles):
    field, noun = "image", "an image"

    def column(self, files: list[bytes]) -> Column:
        return Encoded(files, self.features[self.field])

    def describe(self) -> str:
        return "images"


class ImageDataset(LabelledDataset):
    """Image files, as `image` ([H, W, C]) and `index` (the file's place in `files`).

    ```python
    photos = tb.ImageDataset("photos", labels="folder")
    ```

    Args:
        files: a path, glob, directory or a list of these. The format is told from content.
        channels: 1, 3 or 4; None keeps each file's own. By default 3, or 1 without a `palette`.
        labels: adds `label`. One for each file, or `"folder"` to number the class folders.
        classes: the name of each label, in order. Give every split the same.
        dtype: None gives uint8, and refuses grey of over 8 bits. `"uint16"` keeps such values,
            and `"uint8"` cuts them as TensorFlow does.
        dct: `"accurate"` decodes JPEG as Pillow does, and `"fast"` as TensorFlow does.
        palette: False gives an indexed image's ids, as a mask needs, rather than its colours.
        orient: turn each image upright, as its EXIF says.
        reduce: let a JPEG be decoded at 1/2, 1/4 or 1/8, if a transform shrinks it that much.
        on_error: `"skip"` logs an undecodable image and reads on.
        max_errors: how many different faults one reader may skip in a pass.
        with_key: add `key`, the file's path.
        with_index: a second name for `index`.
        storage_options: for fsspec, such as credentials or an endpoint.
    """

    def __init__(
        self,
        files: Files,
        *,
        channels: int | EllipsisType | None = ...,
        labels: LabelsLike = None,
        classes: Sequence[str] | None = None,
        dtype: Any = None,
        dct: str = "fast",
        palette: bool = True,
        orient: bool = False,
        reduce: bool = False,
        on_error: str = "raise",
        max_errors: int = 100,
        with_key: bool | str = False,
        with_index: bool | str = False,
        storage_options: StorageOptions = None,
    ) -> None:
        if channels is ...:
            channels = 3 if palette else 1
        image = Image(channels, dct=dct, dtype=dtype, palette=palette, orient=orient, reduce=reduce)
        paths, self._labels = labelled_files(
            files, storage_options, wanted=IMAGE_FILES, labels=labels, classes=classes
        )
        source = ImageSource(paths, storage_options, image, self._labels)
        super().__init__(
            source,
            on_error=on_error,
            max_errors=max_errors,
            with_key=with_key,
            with_index=with_index,
        )
