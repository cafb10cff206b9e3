"""One module per workload, each defining `WORKLOAD`. Modules named `_*` are helpers."""

import importlib
import pkgutil

from benchmarks.spec import Workload


def discover() -> dict[str, Workload]:
    workloads = [
        importlib.import_module(f"{__name__}.{module.name}").WORKLOAD
        for module in pkgutil.iter_modules(__path__)
        if not module.name.startswith("_")
    ]
    return {workload.name: workload for workload in workloads}
