"""Folders prepared by TensorFlow Datasets, RLDS among them."""

from __future__ import annotations

import os
from collections.abc import Iterable

from tfbridge.dataset import Dataset
from tfbridge.errors import UnsupportedError
from tfbridge.features import Audio
from tfbridge.sources.tfds import schema
from tfbridge.sources.tfds.absent_texts import AbsentTexts
from tfbridge.sources.tfds.folder import Folder
from tfbridge.sources.tfds.layout import Layout
from tfbridge.sources.tfds.legacy import recovered_fields
from tfbridge.sources.tfds.source import TFDSSource
from tfbridge.sources.tfds.splits import pieces_of
from tfbridge.stages.read.selection import Ranges, Selection
from tfbridge.storage.files import StorageOptions


class TFDSDataset(Dataset):
    """Nested dicts from a prepared TFDS or RLDS folder, as its own metadata describes them.

    ```python
    episodes = tb.TFDSDataset("robot/1.0.0", "train[:90%]", fields=["steps/action"])
    ```

    Args:
        directory: the path or URL of the folder that holds dataset_info.json.
        split: such as `"train"`, `"train[:10%]"`, `"train[5:20]"`, `"train+test"` or `"all"`.
        fields: the paths to read, such as `"steps/action"`. The path of a dict takes all below it.
        decode_images: False gives images and video frames as bytes, which `transform` decodes.
        audio: decodes the sound files of `Audio(lazy_decode=True)`, which are otherwise bytes.
        on_error: `"skip"` logs a damaged or mismatched record and reads on.
        max_errors: how many different faults one reader may skip in a pass.
        with_key: add `key`, spelled `path:offset` as by TensorFlow's `TFRecordReader`.
        with_index: add `index`, the record's position in the stored order.
        storage_options: for fsspec, such as credentials or an endpoint.

    Attributes:
        class_names: the names of each label field's classes, by the field's path.
    """

    class_names: dict[str, list[str]]

    def __init__(
        self,
        directory: str | os.PathLike[str],
        split: str = "train",
        *,
        fields: str | Iterable[str] | None = None,
        decode_images: bool = True,
        audio: Audio | None = None,
        on_error: str = "raise",
        max_errors: int = 100,
        with_key: bool | str = False,
        with_index: bool | str = False,
        storage_options: StorageOptions = None,
    ) -> None:
        folder = Folder(directory, storage_options)
        pieces = pieces_of(folder, split)
        source = TFDSSource(pieces, storage_options, on_error == "skip")
        found = schema.described_fields(folder)
        if found is None:
            found = recovered_fields(folder, source.survey)
        kept = schema.chosen(found, fields)
        if not isinstance(audio, Audio | None):
            raise TypeError(f"audio is a declaration such as tb.Audio(rate=16000), not {audio!r}")
        if audio and not any(field.is_sound for field in kept):
            raise ValueError(
                "audio= decodes sound files, and none of these fields holds any. An Audio feature "
                "without lazy_decode holds samples, which come as they are stored"
            )
        layouts = [_layout(folder, field, decode_images, audio) for field in kept]
        source.lay_out(
            layouts,
            {one.name: field for one, field in zip(layouts, kept, strict=True)},
            AbsentTexts(kept, found),
        )
        source.decodes_images = decode_images
        self.class_names = source.class_names = schema.class_names(folder, kept)
        chosen = Selection(source, Ranges([p.start for p in pieces], [p.stop for p in pieces]))
        super().__init__(
            chosen,
            on_error=on_error,
            max_errors=max_errors,
            with_key=with_key,
            with_index=with_index,
        )


def _layout(
    folder: Folder, field: schema.Field, decode_images: bool, audio: Audio | None
) -> Layout:
    try:
        return Layout(field, decode_images, audio)
    except ValueError as error:
        others = "Choose the other fields with fields=, or read" if field.keys else "Read"
        problem = f"this is not supported: {error}. {others} the shards with tb.TFRecordDataset"
        name = folder.shown(schema.FEATURES)
        raise UnsupportedError.at(name, problem, field=field.path or None) from None
