"""Loads the code that a user names: `file.py:name`, `package.module:name` or an entry point.

Call it only with what the person who starts a command wrote, never with a request or a file's text.
"""

import asyncio
import importlib
import os
import sys
import traceback
from collections.abc import Iterable
from contextlib import redirect_stdout
from operator import attrgetter
from pathlib import Path
from typing import Any

from volcano_ray.core.errors import InputError
from volcano_ray.core.plugins.sources import import_file

_FOLDERS = Path(__file__).parents[2], Path(importlib.__file__).parent, Path(asyncio.__file__).parent
_PLUMBING = ("<frozen", *(f"{folder}{os.sep}" for folder in _FOLDERS))


def load(spec: str, kind: str, built_in: Iterable[str]) -> Any:
    """Imports the object that `spec` names.

    `kind` is "method" or "task". Entry points are in the group `volcano_ray.<kind>s`.
    """
    from importlib.metadata import entry_points

    place, _, name = spec.rpartition(":")
    installed = () if place else entry_points(group=f"volcano_ray.{kind}s")
    if not place and name not in (names := [each.name for each in installed]):
        raise InputError(
            f"there is no {kind} {spec!r}. Use one of {', '.join([*built_in, *names])}, or your "
            "own as file.py:name or package.module:name"
        )
    try:
        with redirect_stdout(sys.stderr):  # standard output is for results
            if not place:
                return next(each for each in installed if each.name == name).load()
            if place.endswith(".py"):
                return attrgetter(name)(import_file(Path(place).expanduser().absolute()))
            if os.getcwd() not in sys.path:
                sys.path.append(os.getcwd())
            return attrgetter(name)(importlib.import_module(place))
    except Exception as error:
        is_relative = "relative import" in str(error)
        hint = "\nName a package's module as package.module:name." * is_relative
        raise InputError(
            f"cannot load the {kind} {spec}. {with_users_lines(error)}{hint}"
        ) from error


def with_users_lines(error: BaseException) -> str:
    """The error and its causes, each with its traceback outside this package and Python's own."""
    if isinstance(error, BaseExceptionGroup):
        return with_users_lines(error.exceptions[0])
    frames = traceback.extract_tb(error.__traceback__)
    theirs = traceback.format_list([f for f in frames if not f.filename.startswith(_PLUMBING)])
    cause = f"Caused by {with_users_lines(error.__cause__)}" if error.__cause__ else ""
    return f"{type(error).__name__}: {error}\n{''.join(theirs)}{cause}".rstrip()
