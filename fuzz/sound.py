"""Sound files: the checks of their containers, and the calls into libsndfile."""

import io

import numpy as np
import soundfile

import tfbridge as tb
from tfbridge.audio import containers, decoding

TRACED = [
    containers.checked,
    containers.format_of,
    containers._after_tags,
    containers._checked_wav,
    containers._checked_mp3,
    containers._end_of_ogg,
    containers._mp3_frame,
    decoding.opened,
]
_DECLARED = tb.Audio(length=4000)


def run(data):
    """Returns whether it was decoded."""
    out = np.empty((_DECLARED.length, 1), np.float32)
    try:
        content, header = decoding.opened(data)
        decoding.check(header, _DECLARED, None)
        decoding.decode(content, header, _DECLARED, out)
    except containers.BadSound:
        return False
    assert not out[header.frames :].any()
    return True


def seeds():
    samples = np.sin(np.arange(1200).reshape(-1, 2) / 9) / 2
    for format in ("WAV", "RF64", "FLAC", "MP3", "OGG", "NIST"):
        soundfile.write(file := io.BytesIO(), samples, 16000, format=format)
        yield file.getvalue()
