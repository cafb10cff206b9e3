"""Where the deflate package keeps libdeflate. That may change, so its version is capped."""

import os

from deflate import _deflate

LIBDEFLATE = os.fsencode(_deflate.__file__)
