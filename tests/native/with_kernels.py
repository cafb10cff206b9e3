"""with_kernels.py KERNELS MODULE ARGUMENT...: `python -m`, with another build of the extension."""

import runpy
import sys
from importlib import util

_, kernels, *sys.argv = sys.argv
sys.path[0] = ""

spec = util.spec_from_file_location("tfbridge.native._kernels", kernels)
sys.modules[spec.name] = util.module_from_spec(spec)
spec.loader.exec_module(sys.modules[spec.name])

runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
