"""TFRecord, HDF5, video and image files as PyTorch datasets, without TensorFlow."""

from importlib import import_module
from typing import TYPE_CHECKING

from tfbridge import native as _native  # noqa: F401  (at once, so an unbuilt checkout says so)

if TYPE_CHECKING:
    from tfbridge import parity, queues, vision
    from tfbridge.columns.collate import collate
    from tfbridge.combine import concatenate, from_generator, mix, zip
    from tfbridge.dataset import Dataset
    from tfbridge.errors import CorruptDataError, Error, SchemaError, UnsupportedError
    from tfbridge.features import Audio, Bytes, Float, Image, Int, Raw, SerializedTensor, Text
    from tfbridge.loader import Loader
    from tfbridge.loader.prefetch import prefetch_to_device
    from tfbridge.loader.trainer import TrainerMixin
    from tfbridge.ragged import Ragged
    from tfbridge.source import Source
    from tfbridge.sources.audio import AudioDataset
    from tfbridge.sources.example.ids import Hashed, Lookup
    from tfbridge.sources.fixed_length import FixedLengthDataset
    from tfbridge.sources.hdf5 import HDF5Dataset, HDF5Field
    from tfbridge.sources.images import ImageDataset
    from tfbridge.sources.tensorflow import from_tensorflow
    from tfbridge.sources.tfds import TFDSDataset
    from tfbridge.sources.tfrecord import TFRecordDataset
    from tfbridge.sources.video import VideoDataset
    from tfbridge.writer import TFRecordWriter

__all__ = [
    "Audio",
    "AudioDataset",
    "Bytes",
    "CorruptDataError",
    "Dataset",
    "Error",
    "FixedLengthDataset",
    "Float",
    "HDF5Dataset",
    "HDF5Field",
    "Hashed",
    "Image",
    "ImageDataset",
    "Int",
    "Loader",
    "Lookup",
    "Ragged",
    "Raw",
    "SchemaError",
    "SerializedTensor",
    "Source",
    "TFDSDataset",
    "TFRecordDataset",
    "TFRecordWriter",
    "Text",
    "TrainerMixin",
    "UnsupportedError",
    "VideoDataset",
    "collate",
    "concatenate",
    "from_generator",
    "from_tensorflow",
    "mix",
    "parity",
    "prefetch_to_device",
    "queues",
    "vision",
    "zip",
]

# Names load on first use, so that `tfbridge --help` does not wait for torch.
_HOMES = {
    "columns.collate": ["collate"],
    "combine": ["concatenate", "from_generator", "mix", "zip"],
    "dataset": ["Dataset"],
    "errors": ["CorruptDataError", "Error", "SchemaError", "UnsupportedError"],
    "features": ["Audio", "Bytes", "Float", "Image", "Int", "Raw", "SerializedTensor", "Text"],
    "loader": ["Loader"],
    "loader.prefetch": ["prefetch_to_device"],
    "loader.trainer": ["TrainerMixin"],
    "ragged": ["Ragged"],
    "source": ["Source"],
    "sources.audio": ["AudioDataset"],
    "sources.example.ids": ["Hashed", "Lookup"],
    "sources.fixed_length": ["FixedLengthDataset"],
    "sources.hdf5": ["HDF5Dataset", "HDF5Field"],
    "sources.images": ["ImageDataset"],
    "sources.tensorflow": ["from_tensorflow"],
    "sources.tfds": ["TFDSDataset"],
    "sources.tfrecord": ["TFRecordDataset"],
    "sources.video": ["VideoDataset"],
    "writer": ["TFRecordWriter"],
}

if not TYPE_CHECKING:

    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(f"module 'tfbridge' has no attribute {name!r}")
        home = next((module for module, names in _HOMES.items() if name in names), None)
        module = import_module(f"tfbridge.{home or name}")
        globals()[name] = getattr(module, name) if home else module
        return globals()[name]

    def __dir__():
        return __all__
