"""What each field of a folder holds, from features.json in any of its three layouts."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from tfbridge.errors import CorruptDataError
from tfbridge.features import Shape
from tfbridge.sources.example.survey import near_keys
from tfbridge.sources.tfds.folder import Folder

FEATURES = "features.json"

# The key that holds a feature's settings now, and the class that older folders name instead.
_CLASSES = {
    "featuresDict": "FeaturesDict",
    "sequence": "Sequence",
    "tensor": "Tensor",
    "classLabel": "ClassLabel",
    "image": "Image",
    "video": "Video",
    "audio": "Audio",
    "boundingBox": "BBoxFeature",
    "text": "Text",
    "translation": "Translation",
}
_PACKAGE = "tensorflow_datasets.core.features."
_KNOWN = {*_CLASSES.values(), "Dataset", "LabeledImage", "Scalar", "TranslationVariableLanguages"}
_STRINGS = ("string", "object", "str", "str_", "object_")
# The last parts of the keys under which TFDS stores nested sequences.
RAGGED_VALUES, RAGGED_LENGTHS = "ragged_flat_values", "ragged_row_lengths_"


@dataclass(frozen=True)
class Field:
    """One value at the end of `keys`, inside sequences of these `lengths` (None for any).

    `kind` is tensor, text, label or image; anything else names what cannot be read.
    """

    keys: tuple[str, ...]
    kind: str
    dtype: str = "bytes"
    shape: Shape = ()
    lengths: Shape = ()
    encoding: str = "none"
    optional: bool = False
    labelled: bool = False
    classes: int = 0  # where the metadata says how many
    is_sound: bool = False  # whether the bytes are a sound file
    guessed: bool = False  # whether an image's dtype is only assumed

    @property
    def path(self) -> str:
        return "/".join(self.keys)

    @property
    def first_axis(self) -> Shape:
        """Its size, or nothing for a single value or image."""
        return (*self.lengths, *(() if self.kind == "image" else self.shape))[:1]

    @property
    def variable(self) -> bool:
        return None in (*self.lengths, *(() if self.kind == "image" else self.shape))

    def __repr__(self) -> str:
        return f"<{self.kind} {self.dtype} {[*self.lengths, *self.shape]}>"


def side_file(keys: Iterable[str], suffix: str) -> str:
    return "-".join(key.replace("/", ".") for key in keys) + suffix


def described_fields(folder: Folder) -> list[Field] | None:
    """None if the folder is older than features.json."""
    root = folder.json(FEATURES)
    with folder.reading(FEATURES):
        return None if root is None else list(_fields(root, Field((), "tensor")))


def class_names(folder: Folder, fields: list[Field]) -> dict[str, list[str]]:
    names = {}
    for field in fields:
        file = side_file(field.keys, ".labels.txt")
        if not field.labelled or (text := folder.text(file)) is None:
            continue
        found = [line.strip() for line in text.removesuffix("\n").split("\n")]
        if len(found) != field.classes or not text:  # otherwise a blank line is a class's name
            found = list(filter(None, found))
        if field.classes > 0 and len(found) != field.classes:
            raise CorruptDataError.at(
                folder.shown(file),
                f"it has {len(found):,} names for {field.classes:,} classes; restore it, or "
                "delete it to read without names",
                field=field.path,
            )
        if found:
            names[field.path] = found
    return names


def chosen(fields: list[Field], wanted: str | Iterable[str] | None) -> list[Field]:
    """The fields at or below the wanted paths."""
    if wanted is None or any(not field.keys for field in fields):  # no path leads into that
        return fields
    kept: set[Field] = set()
    for path in [wanted] if isinstance(wanted, str) else wanted:
        if not isinstance(path, str):
            raise TypeError(f"fields are paths such as 'steps/action', not {path!r}")
        found = {
            field
            for field in fields
            if any("/".join(field.keys[: end + 1]) == path for end in range(len(field.keys)))
        }
        if not found:
            paths = [field.path for field in fields]
            guess = "".join(f"; did you mean {near!r}?" for near in near_keys(path, paths)[:1])
            raise ValueError(f"there is no field {path!r}{guess or '.'} The fields are {paths}")
        kept |= found
    if not kept:
        raise ValueError("fields is empty; leave it out to read every field")
    return [field for field in fields if field in kept]


def shape_of(sizes: Any) -> Shape:
    sizes = sizes.get("dimensions", ()) if isinstance(sizes, dict) else sizes
    return tuple(None if size is None or int(size) < 0 else int(size) for size in sizes or ())


def _settings(node: Any) -> tuple[str, Any]:
    """A feature's class and settings. The class is only a name: nothing is imported."""
    if "type" in node:
        name, content = node["type"].rpartition(".")[2], node["content"]
        content = json.loads(content) if isinstance(content, str) else content
        is_proto = bool(node.get("proto_cls"))
    else:
        for key, name in _CLASSES.items():
            if key in node:
                return name, node[key]
        name, is_proto = node.get("pythonClassName", "unnamed").rpartition(".")[2], False
        content = json.loads(node.get("jsonFeature", {}).get("json", "{}"))
    return name, {"features": content} if name == "FeaturesDict" and not is_proto else content


def _fields(node: Any, at: Field) -> Iterator[Field]:
    # A subclass stores its parent's settings, but may decode in any way.
    declared = node.get("type") or node.get("pythonClassName")
    if declared and not (_PACKAGE in declared and declared.rpartition(".")[2] in _KNOWN):
        yield replace(at, kind=f"the feature class {declared!r}, which may decode in its own way")
        return
    name, settings = _settings(node)
    if name == "FeaturesDict":
        for key, inner in sorted(settings.get("features", {}).items()):
            yield from _fields(inner, replace(at, keys=(*at.keys, key)))
    elif name in ("Sequence", "Dataset"):
        (length,) = shape_of([settings.get("length")])
        yield from _fields(settings["feature"], replace(at, lengths=(*at.lengths, length or None)))
    elif name in ("Translation", "TranslationVariableLanguages"):
        keys = sorted(settings.get("languages") or ())
        if name != "Translation" or settings.get("variableLanguagesPerExample"):
            keys, at = ["language", "translation"], replace(at, lengths=(*at.lengths, None))
        yield from (_leaf("Text", settings, replace(at, keys=(*at.keys, key))) for key in keys)
    else:
        yield _leaf(name, settings, at)


def _leaf(name: str, settings: Any, at: Field) -> Field:
    if name not in _KNOWN:
        return replace(at, kind=f"the feature class {name!r}")
    shape, dtype = shape_of(settings.get("shape")), settings.get("dtype")
    if name == "Text":
        if settings.get("use_encoder"):
            return replace(at, dtype="int64", shape=(None,))
        # TFDS does not record whether a Text is optional, and only one that is can be absent.
        return replace(at, kind="text", optional=True)
    if name == "ClassLabel":
        classes = int(settings.get("numClasses") or settings.get("num_classes") or 0)
        return replace(at, kind="label", dtype="int64", labelled=True, classes=classes)
    if name == "BBoxFeature":
        return replace(at, dtype=dtype or "float32", shape=shape or (4,))
    if name == "Video":
        at, shape = replace(at, lengths=(*at.lengths, shape[0] if shape else None)), shape[1:]
    if name in ("Image", "LabeledImage", "Video"):
        shape, labelled = shape or (None, None, 3), "label" in settings or name == "LabeledImage"
        return replace(at, kind="image", dtype=dtype or "uint8", shape=shape, labelled=labelled)
    if settings.get("lazyDecode") or settings.get("lazy_decode"):
        return replace(at, is_sound=True)
    return replace(
        at,
        dtype="bytes" if dtype in _STRINGS else str(settings["dtype"]),
        shape=shape,
        encoding=str(settings.get("encoding") or "none").lower(),
        optional=bool(settings.get("optional")),
    )
