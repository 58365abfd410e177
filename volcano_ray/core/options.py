"""A method's options: its keyword-only parameters, read from its signature and checked."""

import inspect
import math
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, is_dataclass, replace
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from volcano_ray.core.errors import InputError
from volcano_ray.core.settings import check_range, flag

REQUIRED = inspect.Parameter.empty
_NOUNS = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}
_TRUTHS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


@dataclass(frozen=True)
class Option:
    """Describes an option, as in `beta: Annotated[float, Option("The weight.", low=0)] = 2`."""

    help: str = ""
    low: float = -math.inf
    high: float = math.inf
    high_online: float = math.inf  # a tighter limit for HTTP requests, which strangers send
    if_trained: Any = None  # the default for a checkpoint that was trained to revise its answers
    replaces: str | None = None  # another option, which has no effect while this one is given


@dataclass(frozen=True)
class Parameter:
    """One option of one method."""

    name: str
    kind: Any  # of the value, or of each item of a list
    default: Any
    option: Option
    choices: tuple[Any, ...] = ()
    is_optional: bool = False
    container: type | None = None

    @property
    def is_online(self) -> bool:
        """Whether an HTTP request may set it. One that names a file may not."""
        return self.kind in _NOUNS

    @property
    def is_number(self) -> bool:
        return self.kind in (int, float) and not self.container

    @property
    def noun(self) -> str:
        one = "one of " + ", ".join(map(str, self.choices)) if self.choices else None
        one = one or _NOUNS.get(self.kind, "a file")
        return f"a list, each {one}" if self.container else one

    @property
    def help(self) -> str:
        """Its help text, with its default."""
        if self.default is None or not self.is_online:
            return self.option.help
        default = "Required." if self.default is REQUIRED else f"Default: {self.default}."
        return f"{self.option.help} {default}".strip()

    def parse(self, value: Any) -> Any:
        """Takes a value of its type, or the text that a command line has for one."""
        if type(value) is type(self.default) and value == self.default:
            return value
        is_text = self.kind is str and (not self.choices or value in self.choices)
        if self.is_optional and (value is None or (not is_text and value in ("none", "None"))):
            return None
        try:
            if not self.container:
                return self._one(value)
            items = filter(None, value.split(",")) if isinstance(value, str) else value
            return self.container(map(self._one, items))
        except InputError:
            raise
        except OSError as error:
            raise InputError(f"{flag(self.name)}: {error}") from error
        except (TypeError, ValueError, KeyError, OverflowError):
            raise InputError(f"{flag(self.name)} must be {self.noun}, not {value!r:.80}") from None

    def _one(self, value: Any) -> Any:
        if not self.is_online:
            return self._file(value)
        if isinstance(value, str):
            value = _TRUTHS[value.lower()] if self.kind is bool else self.kind(value)
        if isinstance(value, bool) != (self.kind is bool):
            raise TypeError
        if self.kind in (int, float):
            check_range(self.name, value, self.option.low, self.option.high)
        if self.kind(value) != value or (self.choices and value not in self.choices):
            raise ValueError
        return self.kind(value)

    def _file(self, value: Any) -> Any:
        """A path or, for a dataclass with `read`, what that makes of the file."""
        if self.kind is Path:
            return Path(value).absolute()
        if isinstance(value, str | os.PathLike):
            return self.kind.read(Path(value))
        return value if isinstance(value, self.kind) else self.kind(**value)


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    """A function's signature.

    Evaluates no annotation: some name what was imported only for type checking.
    """
    if sys.version_info < (3, 14):
        return inspect.signature(function)
    from annotationlib import Format

    return inspect.signature(function, annotation_format=Format.FORWARDREF)


def evaluated(annotation: Any, function: Callable[..., Any]) -> Any:
    """Evaluates an annotation that is source text, as postponed ones are."""
    is_text = isinstance(annotation, str)
    return eval(annotation, inspect.unwrap(function).__globals__) if is_text else annotation


def parameters_of(function: Callable[..., Any]) -> Mapping[str, Parameter]:
    found = {}
    for name, each in signature_of(function).parameters.items():
        if each.kind is each.KEYWORD_ONLY:
            try:
                annotation = evaluated(each.annotation, function)
                found[name] = _typed(Parameter(name, annotation, each.default, Option()))
            except (NameError, TypeError) as error:
                raise InputError(f"the option {name} of {function.__name__}: {error}") from error
    return found


def _typed(it: Parameter) -> Parameter:
    """Unwraps its annotation, down to a plain type."""
    origin, arguments = get_origin(it.kind), get_args(it.kind)
    if origin is Annotated:
        notes = (Option(each) if isinstance(each, str) else each for each in arguments[1:])
        option = next((each for each in notes if isinstance(each, Option)), it.option)
        return _typed(replace(it, kind=arguments[0], option=option))
    if origin in (Union, UnionType):
        kinds = set(arguments) - {NoneType} - ({int} if float in arguments else set())
        if len(kinds) == 1:
            return _typed(replace(it, kind=kinds.pop(), is_optional=NoneType in arguments))
    if (container := origin or it.kind) in (list, tuple, Sequence) and not it.container:
        items = it.default if isinstance(it.default, list | tuple) else ()
        kinds = {*arguments} - {...} or {*map(type, items)} or {str}
        kind = float if float in kinds else kinds.pop()
        return _typed(replace(it, kind=kind, container=list if container is list else tuple))
    if origin is Literal:
        return _typed(replace(it, kind=type(arguments[0]), choices=arguments))
    if hasattr(it.kind, "__value__"):  # a `type` statement
        return _typed(replace(it, kind=it.kind.__value__))
    if it.kind is REQUIRED:
        kind = str if it.default in (None, REQUIRED) else type(it.default)
        return _typed(replace(it, kind=kind, is_optional=it.default is None))
    if it.is_online or it.kind is Path or (is_dataclass(it.kind) and hasattr(it.kind, "read")):
        return it
    raise TypeError(
        f"its type must be bool, int, float, str, Path, Literal or a list of one: {it.kind}"
    )
