"""python -m fuzz TARGET OPTION... INPUT: run a Python target under atheris.

INPUT is a corpus folder, or a file to replay.
"""

import sys
from importlib import import_module
from pathlib import Path

import atheris

program, name, *options = sys.argv

target = import_module(f"fuzz.{name}")
for function in target.TRACED:
    atheris.instrument_func(function)

if (corpus := Path(options[-1])).is_dir():
    for number, seed in enumerate(target.seeds()):
        (corpus / f"seed-{number}").write_bytes(seed)

atheris.Setup([program, *options], target.run)
atheris.Fuzz()
