"""Why a video cannot be read. The source adds the file's name."""

from __future__ import annotations

CONVERT = "convert it with `ffmpeg -i IN OUT.mp4`"
EXPORT = "export it again in a common format, such as H.264"


class BadVideoError(Exception):
    """A video is damaged, or is no video."""


class UnsupportedVideoError(Exception):
    """A video is intact, but cannot be read. The message says what to do."""
