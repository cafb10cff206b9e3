"""The suffixes of pictures, video and sound, whether or not they can be decoded."""

from __future__ import annotations


def _suffixes(names: str) -> frozenset[str]:
    return frozenset(f".{name}" for name in names.split())


# What cameras and editors keep beside the finished picture or video, under the same name.
COMPANIONS = _suffixes("arw cr2 cr3 dng nef orf pef psd raf rw2 srw xcf lrf lrv thm")
IMAGES = (COMPANIONS - _suffixes("lrf lrv")) | _suffixes(
    "apng avif bmp dcm dds dib dicom exr fits gif hdr heic heif hif ico j2k jfif jif jp2 jpe jpeg "
    "jpf jpg jpx jxl mpo pam pbm pcx pfm pgm pjpeg png pnm ppm qoi svg svs tga tif tiff webp"
)
VIDEOS = _suffixes(
    "264 265 3g2 3gp asf avi divx dv f4v flv gif h264 h265 hevc ivf lrf lrv m1v m2t m2ts m2v m4v "
    "mjpeg mjpg mkv mov mp4 mpe mpeg mpg mts mxf nut ogv qt rm rmvb ts vob webm wmv y4m"
)
SOUNDS = _suffixes("aac ac3 aif aiff amr au flac m4a mka mp3 oga ogg opus wav wma")
ALL = IMAGES | VIDEOS | SOUNDS


def suffix_of(name: str) -> str:
    """In lower case, with its dot, or empty."""
    _, dot, suffix = name.rpartition("/")[2].rpartition(".")
    return (dot + suffix).lower() if dot else ""
