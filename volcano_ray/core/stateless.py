"""Tells blends and distortions that may be shared between requests from those that keep state."""

from dataclasses import fields, is_dataclass
from types import FunctionType, MethodType
from typing import Any


def is_stateless(value: Any) -> bool:
    """Whether an equal value can be trusted to behave the same, now and later.

    True of module-level functions, and of frozen dataclasses and other hashable values that hold
    only such things. False of closures, lambdas and mutable objects.
    """
    if isinstance(value, FunctionType):
        return "<" not in value.__qualname__ and not value.__closure__  # <lambda>, <locals>
    if isinstance(value, MethodType):
        return is_stateless(value.__self__)
    try:
        if hash(value) in (id(value), object.__hash__(value)):  # a tensor's, or a plain object's
            return False
    except TypeError:
        return False
    if is_dataclass(value):
        parts = (getattr(value, each.name) for each in fields(value))
        return value.__dataclass_params__.frozen and all(map(is_stateless, parts))  # type: ignore[union-attr]
    return not isinstance(value, tuple | frozenset) or all(map(is_stateless, value))
