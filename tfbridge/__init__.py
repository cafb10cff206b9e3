"""TFRecord, HDF5, video and image files as PyTorch datasets, without TensorFlow."""

from tfbridge import native as _native  # noqa: F401  (first, so an unbuilt checkout says so)
from tfbridge import parity, queues, vision
from tfbridge.combine import from_generator, mix
from tfbridge.dataset import Dataset
from tfbridge.errors import CorruptDataError, Error, SchemaError
from tfbridge.features import Bytes, Float, Image, Int, Raw, SerializedTensor, Text
from tfbridge.loader import Loader
from tfbridge.ragged import Ragged, collate
from tfbridge.runtime.device import prefetch_to_device
from tfbridge.runtime.source import Source
from tfbridge.sources.fixed_length import FixedLengthDataset
from tfbridge.sources.hdf5 import HDF5Dataset
from tfbridge.sources.images import ImageDataset
from tfbridge.sources.tensorflow import from_tensorflow
from tfbridge.sources.tfds import TFDSDataset
from tfbridge.sources.tfrecord import TFRecordDataset
from tfbridge.sources.video import VideoDataset
from tfbridge.writer import TFRecordWriter

__all__ = [
    "Bytes",
    "CorruptDataError",
    "Dataset",
    "Error",
    "FixedLengthDataset",
    "Float",
    "HDF5Dataset",
    "Image",
    "ImageDataset",
    "Int",
    "Loader",
    "Ragged",
    "Raw",
    "SchemaError",
    "SerializedTensor",
    "Source",
    "TFDSDataset",
    "TFRecordDataset",
    "TFRecordWriter",
    "Text",
    "VideoDataset",
    "collate",
    "from_generator",
    "from_tensorflow",
    "mix",
    "parity",
    "prefetch_to_device",
    "queues",
    "vision",
]
