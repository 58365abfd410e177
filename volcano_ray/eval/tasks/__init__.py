"""Benchmarks. Each module here is one, named as on the command line, with its class as `TASK`."""

import importlib
import pkgutil
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from volcano_ray.eval.scoring.task import Task

NAMES = tuple(module.name for module in pkgutil.iter_modules(__path__))


def task_class(name: str) -> type[Task]:
    return importlib.import_module(f"{__name__}.{name}").TASK
