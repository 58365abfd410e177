"""A language model that grades answers."""

import asyncio
import hashlib
import logging
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from volcano_ray.backends.credentials import OPENAI_ENDPOINT
from volcano_ray.backends.reply_cache import TEMPERATURES, ReplyCache, quoted
from volcano_ray.core.errors import InputError, SampleError
from volcano_ray.core.sample import Sample
from volcano_ray.core.settings import ModelSettings
from volcano_ray.data.formats import read_text
from volcano_ray.eval.scoring.statistics import Unit
from volcano_ray.eval.scoring.task import Answers, Task, Verdict, Verdicts

_PLACEHOLDER = re.compile(r"\{(\w*)\}")


@dataclass(frozen=True, kw_only=True)
class JudgeSettings:
    model: str
    endpoint: str = OPENAI_ENDPOINT
    prompt: Path | None = None
    concurrency: int = 8


class Judge:
    def __init__(self, task: Task, settings: JudgeSettings) -> None:
        if task.judge_prompt is None:
            raise InputError("this task needs no judge: drop the --judge flags")
        self._task, self._settings = task, settings
        self._template = (
            _read_template(settings.prompt, task) if settings.prompt else task.judge_prompt
        )
        remote = ModelSettings(
            model=settings.model, endpoint=settings.endpoint, concurrency=settings.concurrency
        )
        self._replies = ReplyCache("judge", remote)
        self.check_endpoint = self._replies.check_endpoint

    def describe(self) -> dict[str, str]:
        return {
            "model": self._settings.model,
            "endpoint": self._settings.endpoint,
            "prompt": str(self._settings.prompt or "built-in"),
            "prompt_sha256": hashlib.sha256(self._template.encode()).hexdigest(),
        }

    def check_prompts(self, samples: Sequence[Sample]) -> None:
        for sample in samples:
            self.prompt(sample, "?")

    def prompt(self, sample: Sample, answer: str) -> str | None:
        """The filled template, or None for a sample that is not judged.

        An answer cannot leave its place: it is a JSON string in ours, and one line in others.
        """
        fields = self._task.judge_fields(sample, answer)
        if fields is None:
            return None
        if self._settings.prompt:
            fields["answer"] = re.sub("#+", "#", " ".join(answer.split()).replace("|", "/"))
        else:
            fields = {name: quoted(text) for name, text in fields.items()}
        in_order, used = iter(fields), set()

        def fill(found: re.Match[str]) -> str:
            name = found[1] or next(in_order, "")
            used.add(name)
            return fields.get(name, found[0])

        filled = _PLACEHOLDER.sub(fill, self._template)  # one pass: an answer's braces stay text
        if unused := [name for name in fields if name not in used]:
            raise InputError(
                f"{self._settings.prompt} has no {{{unused[0]}}}. It needs {list(fields)}."
            )
        return filled

    def grade(self, samples: Sequence[Sample], answers: Answers, folder: str) -> Verdicts:
        async def verdict(sample: Sample, prompt: str) -> Verdict:
            heard, value = [], None
            for temperature in TEMPERATURES:
                try:
                    heard.append(await self._replies.reply(prompt, temperature, folder))
                except SampleError as error:
                    logging.getLogger(__name__).warning("%s is unscored: %s", sample.id, error)
                    break
                if (value := self._task.read_verdict(sample, heard[-1])) is not None:
                    break
            return Verdict(value, tuple(heard), self._settings.prompt is not None)

        async def everything() -> Verdicts:
            # A blank answer is not judged: the rubrics would reward it for claiming nothing.
            given = ((sample, answers.get(sample.id) or "") for sample in samples)
            prompts = [(s, p) for s, text in given if text.strip() and (p := self.prompt(s, text))]
            found = await asyncio.gather(*(verdict(*each) for each in prompts))
            return {sample.id: each for (sample, _), each in zip(prompts, found, strict=True)}

        return asyncio.run(everything())


def judged_unit(
    sample: Sample,
    groups: Sequence[str],
    verdicts: Verdicts,
    counts: Callable[[Any], dict[str, float]],
    official_grade: Callable[[Verdict], Any] | None,
    worst: Any,
) -> Unit:
    """Scores one sample from its verdict. `counts` gives a grade's figures, with `right`.

    A missing answer gets the worst grade, and a failed judgement gets none.
    """
    verdict, official = verdicts.get(sample.id), None
    any_verdict = verdict or next(iter(verdicts.values()), None)
    if official_grade and any_verdict and any_verdict.is_official:
        if verdict is None:
            official = counts(worst)
        elif verdict.official_value is not None:
            official = counts(verdict.official_value)
        elif verdict.replies:  # the official scripts call until they get one
            official = counts(official_grade(verdict))
    if verdict is None:
        return Unit.of(sample, groups, False, counts(worst) | {"missing": 1}, official)
    if verdict.value is None:
        return Unit.of(sample, groups, None, {"unscored": 1}, official)
    graded = counts(verdict.value)
    return Unit.of(sample, groups, bool(graded["right"]), graded, official)


def last_grade(reply: str, label: str, most: float) -> float | None:
    """The number after the last `label`, through Markdown, unless it is too high or a range."""
    number = r"(\d+(?:\.\d+)?)(?![\d.]* *(?:-|to|or) *\d)"
    found = re.findall(rf"(?i)\b{label}[\s*_\"]*(?:[:=]|is)[\s*_\[(\"]*{number}", reply)
    return float(found[-1]) if found and float(found[-1]) <= most else None


def _read_template(path: Path, task: Task) -> str:
    text = read_text(str(path)).replace("\r\n", "\n")
    return text if _PLACEHOLDER.search(text) else text.rstrip("\n") + task.official_ending
