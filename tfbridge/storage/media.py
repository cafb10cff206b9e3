"""The suffixes of pictures, video and sound: those that are read, and those that are not."""

from __future__ import annotations


def _suffixes(names: str) -> frozenset[str]:
    return frozenset(f".{name}" for name in names.split())


# What a folder gives.
READ_IMAGES = _suffixes("apng avif bmp gif jfif jpe jpeg jpg pbm pgm png pnm ppm tif tiff webp")
READ_VIDEOS = _suffixes(
    "264 265 3g2 3gp amv asf avc avi cpk divx dnxhd dnxhr drc dv f4v flv gxf h261 h263 h264 h265 "
    "hevc ismv ivf m1v m2t m2ts m2v m4v mjpeg mjpg mkv mov mp4 mpe mpeg mpg mts mxf nut obu ogv qt "
    "rm rmvb roq swf ts vc2 vob webm wmv wtv y4m"
)
# These are read as video only when named, since they are as often a preview or a still.
ANIMATIONS = _suffixes("apng gif")
PROXIES = _suffixes("lrf lrv")  # a camera's small copy of a video
_ORIGINALS = _suffixes("arw cr2 cr3 dng nef orf pef psd raf rw2 srw thm xcf")
# What cameras and editors keep beside the finished picture or video, under the same name.
COMPANIONS = _ORIGINALS | PROXIES | ANIMATIONS

_UNREAD_IMAGES = _suffixes(
    "dcm dds dib dicom exr fits hdr heic heif hif ico j2k jif jp2 jpf jpx jxl mpo pam pcx pfm "
    "pjpeg qoi svg svs tga"
)
IMAGES = READ_IMAGES | _UNREAD_IMAGES | _ORIGINALS
VIDEOS = READ_VIDEOS | ANIMATIONS | PROXIES | _suffixes("bik braw r3d")
READ_SOUNDS = _suffixes("flac mp3 oga ogg opus sph wav wave")
SOUNDS = READ_SOUNDS | _suffixes("aac ac3 aif aiff amr ape au caf m4a mka w64 wma wv")
ALL = IMAGES | VIDEOS | SOUNDS


def suffix_of(name: str) -> str:
    """In lower case, with its dot, or empty."""
    _, dot, suffix = name.rpartition("/")[2].rpartition(".")
    return (dot + suffix).lower() if dot else ""
