"""The compiled kernels; `_kernels.pyi` lists them."""

try:
    from tfbridge.native._kernels import *  # noqa: F403
except ModuleNotFoundError as error:
    raise ImportError(
        "tfbridge was imported from a source folder whose C++ kernels are not built. Run "
        "`pip install -e .` (or `make test`) in that checkout; if tfbridge is already installed, "
        "start Python from another folder."
    ) from error
