"""The workloads, written once over the Generator protocol so that every system does the same.

Stage lengths are fixed with `ignore_eos`, so random weights can stand in for real ones. Each
stage's prompt holds the text that the earlier stages produced.
"""

from __future__ import annotations

import asyncio
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from volcano_ray.core.chat import (
    Completion,
    Conversation,
    Generator,
    Image,
    Request,
    Sampling,
    Turn,
)
from volcano_ray.core.images import load_image
from volcano_ray.methods import running
from volcano_ray.methods.settings import MethodSettings
from volcano_ray.methods.volcano.decide import without_format_instruction
from volcano_ray.methods.volcano.prompts import StagePrompts

_OPEN_LENGTHS = {"answer": 48, "critique": 96, "revise": 56, "decide": 1}
LENGTHS = {
    "pope-loop": {"answer": 2, "critique": 64, "revise": 8, "decide": 1},
    "open-loop": _OPEN_LENGTHS,
    "snowball": {"answer": 32},
    "single": _OPEN_LENGTHS,
    "check": {},  # it generates nothing
}
_QUESTIONS_IN_FLIGHT = 1536  # as a batch actor bounds them, so that memory stays flat
_PROMPTS = StagePrompts()
_ONE_TOKEN = Sampling(max_new_tokens=1)


class Question(NamedTuple):
    image: str
    text: str
    rounds: int = 1
    history: tuple[str, str] | None = None

    def conversation(self, image: Image) -> Conversation:
        if self.history is None:
            return Conversation((Turn("user", self.text, (image,)),))
        asked, answered = self.history
        return Conversation(
            (Turn("user", asked, (image,)), Turn("assistant", answered), Turn("user", self.text))
        )


@dataclass(frozen=True)
class Workload:
    name: str
    questions: Sequence[Question]
    natural: bool = False  # the product's own methods, with real stops
    mode: str | None = None

    def first(self, count: int) -> Workload:
        return replace(self, questions=self.questions[:count])

    def distinct(self) -> Workload:
        return replace(self, questions=list(dict.fromkeys(self.questions)))

    @cached_property
    def _settings(self) -> MethodSettings:
        mode = self.mode or ("rvd" if self.name == "snowball" else "volcano")
        return MethodSettings(mode=mode, max_new_tokens=128, decide="random-order")

    async def answer(self, model: Generator, question: Question, image: Image) -> str:
        chat = question.conversation(image)
        if self.name == "check":
            scored = Request((chat,), _ONE_TOKEN, stage="check", continuations=("Yes", "No"))
            yes, no = (await model.generate(scored)).scores
            return "Yes" if yes > no else "No"
        if self.natural or self.name == "snowball":
            return (await running.answer(model, chat, self._settings)).text

        async def stage(name: str, prompt: str) -> str:
            asked = Request(
                (chat.asking(prompt),), self._settings.sampling, stage=name, with_tokens=False
            )
            return (await model.generate(asked)).text

        prompts, text = _PROMPTS, question.text
        best = await stage("answer", text)
        for _ in range(question.rounds):
            feedback = await stage("critique", prompts.critique.format(question=text, best=best))
            revision = await stage(
                "revise", prompts.revise.format(question=text, best=best, feedback=feedback)
            )
            bare = without_format_instruction(text)
            await stage("decide", prompts.decide.format(question=bare, one=best, other=revision))
            best = revision
        return best


@dataclass
class Timing:
    seconds: float = 0.0
    answers: dict[Question, str] = field(default_factory=dict)
    new_tokens: int = 0
    distinct_tokens: dict[int, int] = field(default_factory=dict)  # by the hash of each request


@dataclass
class _Metered:
    """One question's calls: fixes and checks their lengths, and counts their tokens."""

    model: Generator
    workload: Workload
    timing: Timing
    asked_at: float = field(default_factory=time.monotonic)

    async def generate(self, asked: Request) -> Completion:
        sampling = asked.sampling
        if not (self.workload.natural or asked.continuations):
            length = LENGTHS[self.workload.name][asked.stage]
            sampling = replace(sampling, max_new_tokens=length, ignore_eos=True)
        done = await self.model.generate(replace(asked, sampling=sampling, asked_at=self.asked_at))
        if sampling.ignore_eos and done.new_tokens != sampling.max_new_tokens:
            raise AssertionError(f"{done.new_tokens} tokens, and not {sampling.max_new_tokens}")
        count = 1 if asked.continuations else done.new_tokens  # scoring takes one token's step
        self.timing.new_tokens += count
        self.timing.distinct_tokens[hash((asked.contexts, sampling))] = count
        return done


def run(workload: Workload, model: Generator, *, one_at_a_time: bool = False) -> Timing:
    """Times from the first image file opened to the last answer."""
    timing = Timing()
    groups: dict[object, list[Question]] = defaultdict(list)
    for index, question in enumerate(workload.questions):
        groups[index if one_at_a_time else question.image].append(question)
    per_group = len(workload.questions) / len(groups)
    lanes = 1 if one_at_a_time else max(1, round(_QUESTIONS_IN_FLIGHT / per_group))
    waiting = iter(groups.values())

    async def answer(question: Question, image: Image) -> None:
        metered = _Metered(model, workload, timing)
        timing.answers[question] = await workload.answer(metered, question, image)

    async def lane() -> None:
        for group in waiting:
            image = load_image(group[0].image)
            await asyncio.gather(*(answer(question, image) for question in group))

    async def everything() -> None:
        started = time.perf_counter()
        await asyncio.gather(*(lane() for _ in range(min(lanes, len(groups)))))
        timing.seconds = time.perf_counter() - started

    asyncio.run(everything())
    return timing
