"""Holds a completion to a JSON schema, with llguidance."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

import numpy as np
from llguidance import LLMatcher, LLTokenizer

from volcano_ray.core.errors import SampleError
from volcano_ray.core.schemas import grammar_of


class Grammars:
    """Makes grammars over one model's tokens."""

    def __init__(self, tokenizer_json: str, end_ids: Sequence[int]) -> None:
        try:
            self._tokenizer = LLTokenizer(tokenizer_json, eos_token=list(end_ids))
        except ValueError as error:
            raise SampleError(f"this model's tokenizer cannot keep to a schema: {error}") from error

    def start(self, schema: str) -> Grammar:
        return Grammar(LLMatcher(self._tokenizer, grammar_of(schema), log_level=0))


class Grammar:
    """One completion's place in its schema."""

    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher

    @cached_property
    def allowed(self) -> np.ndarray:
        """For each token, whether it may come next."""
        return np.frombuffer(self._matcher.compute_logit_bias(), np.uint8) > 0

    @property
    def fault(self) -> SampleError | None:
        said = self._matcher.get_error().partition("\n")[0]
        return SampleError(f"the schema cannot be kept to: {said}") if said else None

    def take(self, token: int) -> None:
        self._matcher.consume_token(token)
        vars(self).pop("allowed", None)
