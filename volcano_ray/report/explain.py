"""Attention while a model answers and while it critiques: for one case, and over a run."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import PIL.Image

from volcano_ray.core.chat import Completion, Conversation, Request
from volcano_ray.core.errors import InputError, SampleError
from volcano_ray.core.extraction import words
from volcano_ray.core.images import decode, load_image
from volcano_ray.core.settings import ModelSettings, take
from volcano_ray.core.trace import Trace, loop_in, weights_in
from volcano_ray.methods import known_mode, running
from volcano_ray.methods.settings import MethodSettings
from volcano_ray.replica import Replica, load_long_lived
from volcano_ray.report.attention import Attention, attention_of
from volcano_ray.report.source import SavedRun, sample_of

if TYPE_CHECKING:
    from volcano_ray.engine.engine import Engine

STAGES = ("initial answer", "feedback")
_SALIENT_TOKENS = 3
_SMALL_WORDS = {"a", "an", "and", "are", "in", "is", "of", "the"}  # their maps explain little
_OF_ONE_MODEL = "revision endpoint model_base vision_tower template aspect tiles max_pixels".split()
SATURATION = 0.995  # the quantile at which colours end
_NEEDS_FEEDBACK = "`explain` needs the feedback of a Volcano mode, with at least one round"


@dataclass(frozen=True, kw_only=True)
class Panel:
    """One stage. Its maps are [SIDE, SIDE], over the photo."""

    name: str
    overall: np.ndarray
    amount: float
    coverage: float
    tokens: Sequence[str] = ()
    amounts: Sequence[float] = ()
    maps: Sequence[np.ndarray] = ()
    salient: Sequence[int] = ()


@dataclass(frozen=True, kw_only=True)
class Explanation:
    title: str
    model: str
    panels: list[Panel]
    photo: PIL.Image.Image | None = None
    facts: dict[str, Any] = field(default_factory=dict)

    @property
    def top(self) -> float:
        """One scale for both stages, so that their colours can be compared."""
        return float(np.quantile([panel.overall for panel in self.panels], SATURATION)) or 1.0

    def figures(self) -> dict[str, Any]:
        stages = {p.name: {"amount": p.amount, "coverage": p.coverage} for p in self.panels}
        return {"model": self.model, **stages, **self.facts}


def explain_case(
    replica: Replica, chat: Conversation, method: MethodSettings, chosen: Sequence[str]
) -> Explanation:
    """Answers one question, and maps the attention of its first two stages.

    `chosen` are words whose maps are shown, in place of the most attentive tokens'.
    """
    if not method.mode or "rounds" not in method.mode.trace_keys:
        raise InputError(_NEEDS_FEEDBACK)
    answer = asyncio.run(replica.answer(chat, method))
    both = asyncio.run(_attentions(replica, chat, method, answer.trace))
    panels = [
        replace(
            panel,
            tokens=each.tokens,
            amounts=each.amounts.tolist(),
            maps=list(each.on_photo(each.weights)),
            salient=_salient(each, chosen),
        )
        for panel, each in zip(_panels(both), both, strict=True)
    ]
    facts = {"answer": answer.text, "trace": answer.trace}
    facts["not_found"] = [word for word in chosen if not any(_salient(a, [word]) for a in both)]
    photo, model = decode(chat.images[0]), str(replica.settings.model)
    return Explanation(title=chat.question, model=model, panels=panels, photo=photo, facts=facts)


def explain_run(
    run: SavedRun,
    source: Mapping[str, Any],
    changes: Mapping[str, Any],
    limit: int | None,
    advance: Callable[[int, int], None],
) -> Explanation:
    """The paper's Figure 5. `changes` are to the run's settings, such as its device."""
    variant = run.summary.get("variant") if "variants" in run.summary else None  # a sweep's first
    traced = (
        r for r in run.rows("answers.jsonl") if r["trace"] and variant in (None, r.get("variant"))
    )
    rows = [
        row
        for row in traced
        if (loop := loop_in(row["trace"]))
        and [r["decision"] for r in loop["rounds"][:1]] == ["accepted"]
    ][:limit]
    if not rows:
        raise InputError(f"no revision was accepted in {run.folder.location}")
    settings = run.summary["settings"] | {"mode": known_mode(run.summary["settings"]["mode"])}
    if "model" in changes:
        settings = {key: value for key, value in settings.items() if key not in _OF_ONE_MODEL}
    settings |= changes
    model, method = take(ModelSettings, settings), MethodSettings(**settings)
    questions, replica = run.questions(source), local_replica(model)
    samples = {str(sample.id): sample for sample in questions.samples}
    version = (run.folder.manifest() or {}).get("method_version", 1)
    cases: list[list[Panel]] = []
    problem = "their questions are no longer in the data"
    for done, row in enumerate(sorted(rows, key=lambda row: str(row.get("image"))), 1):
        try:
            if sample := sample_of(row, samples):
                chat = sample.with_images(questions.locate).conversation(load_image)
                both = asyncio.run(_attentions(replica, chat, method, row["trace"], version))
                cases.append(_panels(both))
        except SampleError as error:
            problem = str(error)
        advance(done, len(rows))
    if not cases:
        raise InputError(f"none of the {len(rows)} cases can be explained: {problem}")
    panels = [
        Panel(
            name=stage[0].name,
            overall=np.mean([panel.overall for panel in stage], 0),
            amount=float(np.mean([panel.amount for panel in stage])),
            coverage=float(np.mean([panel.coverage for panel in stage])),
        )
        for stage in zip(*cases, strict=True)
    ]
    facts = {"cases": len(cases), "left_out": len(rows) - len(cases)}
    facts["feedback_attends_more"] = sum(
        feedback.amount > first.amount for first, feedback in cases
    )
    title = f"The mean of {len(cases):,} cases whose revision was accepted"
    return Explanation(title=title, model=str(replica.settings.model), panels=panels, facts=facts)


def local_replica(model: ModelSettings) -> Replica:
    if model.endpoint:
        raise InputError("an endpoint gives no attention: `explain` needs a local model")
    return load_long_lived(model)


class _Replay:
    """A Generator that gives a saved initial answer again, to learn what the critique was asked."""

    def __init__(self, initial: str) -> None:
        self._initial = initial
        self.asked: dict[str, Conversation] = {}  # the first context of each stage

    async def generate(self, request: Request) -> Completion:
        self.asked.setdefault(request.stage, request.contexts[0])
        return Completion(self._initial, "stop", 0, 0)  # as a revision, it ends the loop


async def _attentions(
    replica: Replica, chat: Conversation, method: MethodSettings, trace: Trace, version: int = 0
) -> list[Attention]:
    engine, loop = cast("Engine", replica.generator), loop_in(trace)
    if not loop or not loop["rounds"]:
        raise InputError(_NEEDS_FEEDBACK)
    await running.answer(replay := _Replay(trace["initial"]), chat, method)
    critique = replay.asked["critique"]
    if version == 1 and weights_in(trace):  # then, a loop after a blend saw no history
        critique = critique.without_history()
    return [
        await attention_of(engine, replay.asked["answer"], trace["initial"]),
        await attention_of(engine, critique, loop["rounds"][0]["feedback"]),
    ]


def _panels(both: Sequence[Attention]) -> list[Panel]:
    """Summarises the two stages' attention.

    Coverage is the share of image positions above the two stages' common mean.
    """
    shorter = min(len(each.tokens) for each in both)
    pooled = [each.over_tokens(shorter) for each in both]
    return [
        Panel(
            name=name,
            overall=each.on_photo(weights),
            amount=float(weights.sum()),
            coverage=float((weights > np.mean(pooled)).mean()),
        )
        for name, each, weights in zip(STAGES, both, pooled, strict=True)
    ]


def _salient(attention: Attention, chosen: Sequence[str]) -> list[int]:
    """The positions of the tokens whose maps are shown.

    Of a word in several tokens, the first: that is where the model picks it.
    """
    tokens = attention.tokens
    if not chosen:
        wordy = [
            at
            for at in np.argsort(-attention.amounts).tolist()
            if {*words(tokens[at])} - _SMALL_WORDS
        ]
        return sorted(wordy[:_SALIENT_TOKENS])
    starts = [
        at
        for at, t in enumerate(tokens)
        if words(t) and not (at and (tokens[at - 1][-1:] + t[0]).isalnum())
    ]
    rest = {at: words("".join(tokens[at : at + 16])) for at in starts}
    found = (
        next((at for at in starts if rest[at][:1] == words(word)[:1]), None) for word in chosen
    )
    return sorted({at for at in found if at is not None})
