"""The built-in benchmarks. Each module is one, named as on the command line."""

import importlib
import inspect
import pkgutil
from typing import TYPE_CHECKING

from volcano_ray.core import plugins
from volcano_ray.core.errors import InputError

if TYPE_CHECKING:
    from volcano_ray.eval.scoring.task import Task

NAMES = tuple(module.name for module in pkgutil.iter_modules(__path__))


def task_class(name: str) -> type[Task]:
    """The class of a built-in task, which has the task's name but for capitals."""
    members = vars(importlib.import_module(f"{__name__}.{name}")).items()
    return next(it for called, it in members if called.lower() == name and called != name)


def load_task(spec: str) -> tuple[str, type[Task]]:
    """Finds a built-in task or a user's.

    With the name that runs record. It may import code, so `spec` must come from the user.
    """
    from volcano_ray.eval.scoring.task import Task

    if spec in NAMES:
        return spec, task_class(spec)
    kind = plugins.load(spec, "task", NAMES)
    if not (isinstance(kind, type) and issubclass(kind, Task)) or inspect.isabstract(kind):
        raise InputError(f"{spec} must be a subclass of Task, with read, units and metrics")
    name = kind.__name__.lower() if ":" in spec else spec
    return f"{name}-plugin" if name in (*NAMES, "run", "check", "demo") else name, kind
