"""Finds the libsndfile that soundfile has loaded."""

from __future__ import annotations

from functools import cache

from tfbridge.errors import extra


@cache
def sound_library() -> tuple[int, ...]:
    """The addresses that `native.Sound` takes."""
    with extra("soundfile", "audio"):
        from soundfile import _ffi, _snd

    names = "sf_open_virtual", "sf_seek", "sf_readf_float", "sf_error", "sf_close"
    return tuple(int(_ffi.cast("uintptr_t", getattr(_snd, name))) for name in names)
