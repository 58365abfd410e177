"""JSON schemas for answers."""

import json
import os
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

from volcano_ray.core.errors import InputError

type SchemaLike = Mapping[str, Any] | str | os.PathLike[str]


def checked_schema(schema: SchemaLike) -> str:
    """The JSON text of a schema that can be enforced. It is given as a mapping, text or a path."""
    try:
        if not isinstance(schema, Mapping):
            schema = json.loads(schema if isinstance(schema, str) else Path(schema).read_bytes())
        text = json.dumps(schema, ensure_ascii=False)
        grammar_of(text)
    except (OSError, ValueError, TypeError, RecursionError) as error:
        raise InputError(f"the JSON schema cannot be used: {error!s:.300}") from error
    return text


@lru_cache(64)
def grammar_of(schema: str) -> str:
    from llguidance import LLMatcher

    # With free white space, a weak model writes nothing else.
    grammar = LLMatcher.grammar_from_json_schema(
        schema,
        overrides={"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "},
    )
    if fault := LLMatcher.validate_grammar(grammar):
        raise ValueError(fault)
    return grammar
