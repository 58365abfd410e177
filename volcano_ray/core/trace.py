"""The kinds of trace that the terminal, the report and the scorers understand.

Any method may give one of these, and any other keys besides. A method's own key may have one of
these names and another meaning, so each reader checks the shape before it believes a name.
"""

import base64
import dataclasses
import math
from collections.abc import Mapping
from typing import Any, Literal, NotRequired, TypedDict, cast

from volcano_ray.core.chat import Completion

type Trace = Mapping[str, Any]
type Decision = Literal["accepted", "kept", "unreadable", "unchanged", "empty"]


class Weights(TypedDict):
    """Each token's text, and the weight that a blend gave its second context at that step."""

    tokens: list[str]
    alpha: list[float]


class Vote(TypedDict):
    revision_is: str
    reply: NotRequired[str]
    log_odds: NotRequired[float | None]
    choice: str | None


class Round(TypedDict):
    feedback: str
    revision: str
    decision: Decision
    votes: list[Vote]


class Loop(TypedDict):
    """Rounds of critique, revision and decision, and why they stopped."""

    initial: str
    rounds: list[Round]
    stop: Decision | Literal["max_rounds"]


class Claim(TypedDict):
    """One mention of an object. `start` and `end` are offsets in the trace's `initial`."""

    text: str
    start: int
    end: int
    support: float
    supported: bool


class Checks(TypedDict):
    """The claims of a text, each judged against the image."""

    initial: str
    claims: list[Claim]
    unchecked: str | None  # why the text, or a part of it, was not checked
    added: list[str]  # objects that the answer names and the checked text did not


def weights_of(completion: Completion) -> Weights:
    return {
        "tokens": [token.text for token in completion.tokens],
        "alpha": [round(token.note or 0.0, 4) for token in completion.tokens],
    }


def initial_in(trace: Trace | None) -> str | None:
    """The answer that a revising method began with."""
    initial = (trace or {}).get("initial")
    return initial if isinstance(initial, str) else None


def weights_in(trace: Trace | None) -> Weights | None:
    match trace:
        case {"tokens": [str(), *_] as tokens, "alpha": [float() | int(), *_] as alpha}:
            return cast("Weights", trace) if len(tokens) == len(alpha) else None
    return None


def loop_in(trace: Trace | None) -> Loop | None:
    match trace:
        case {"initial": str(), "rounds": list(rounds), "stop": str()} if all(
            map(_is_round, rounds)
        ):
            return cast("Loop", trace)
    return None


def checks_in(trace: Trace | None) -> Checks | None:
    match trace:
        case {
            "initial": str(),
            "claims": list(claims),
            "unchecked": str() | None,
            "added": list(),
        } if all(map(_is_claim, claims)):
            return cast("Checks", trace)
    return None


def by_kind(trace: Trace) -> tuple[dict[str, Any], dict[str, Any]]:
    """Splits a trace into the keys of the kinds above, and the method's own."""
    known = {"mode", "truncated", "usage", *["initial"] * (initial_in(trace) is not None)}
    for kind, read in ((Weights, weights_in), (Loop, loop_in), (Checks, checks_in)):
        known.update(kind.__annotations__ if read(trace) else ())
    own = {key: value for key, value in trace.items() if key not in known and value != []}
    return {key: trace[key] for key in trace if key in known}, own


def jsonable(value: Any) -> Any:
    """`value` as JSON can hold it. NaN and infinities become null."""
    match value:
        case float() if not math.isfinite(value):
            return None
        case None | bool() | int() | float() | str():
            return value
        case bytes():
            return base64.b64encode(value).decode()
        case Mapping():
            return {str(key): jsonable(each) for key, each in value.items()}
        case list() | tuple():
            return [jsonable(each) for each in value]
        case set() | frozenset():
            return sorted(map(jsonable, value), key=str)
        case _ if dataclasses.is_dataclass(value):
            return {f.name: jsonable(getattr(value, f.name)) for f in dataclasses.fields(value)}
    return jsonable(value.tolist()) if hasattr(value, "tolist") else str(value)


def _is_round(value: Any) -> bool:
    match value:
        case {"feedback": str(), "revision": str(), "decision": str(), "votes": list(votes)}:
            return all(isinstance(v, dict) and v.keys() >= Vote.__required_keys__ for v in votes)
    return False


def _is_claim(value: Any) -> bool:
    match value:
        case {"text": str(), "start": int(), "end": int(), "support": float(), "supported": bool()}:
            return True
    return False
