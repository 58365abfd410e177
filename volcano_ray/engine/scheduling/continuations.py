"""Scores continuations with one step for each of their distinct prefixes, which run together."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

type Ids = tuple[int, ...]


class Scored(NamedTuple):
    """The tokens that one step gives as its pick's alternatives."""

    ids: Ids
    step: int  # within the continuation


UNSCORED = Scored((), 0)


def branches(continuations: Sequence[Ids]) -> dict[Ids, Ids]:
    """Each prefix that a continuation goes on from, with the tokens that follow it."""
    following: dict[Ids, dict[int, None]] = {}
    for ids in continuations:
        for at, token in enumerate(ids):
            following.setdefault(ids[:at], {})[token] = None
    return {prefix: tuple(tokens) for prefix, tokens in following.items()}


def total(ids: Ids, logprobs: dict[Ids, dict[int, float]]) -> float:
    """`logprobs` has those of the tokens that follow each prefix."""
    return sum(logprobs[ids[:at]][token] for at, token in enumerate(ids))
