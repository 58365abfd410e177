"""Volcano's third stage: the model chooses between its best answer and the revision."""

import asyncio
import math
import re
from contextlib import suppress
from dataclasses import replace
from statistics import fmean
from typing import Literal

from volcano_ray.core.chat import Conversation, Generator, Request, Sampling, derive_seed
from volcano_ray.core.errors import NoScores
from volcano_ray.core.extraction import read_letter, read_yes_no
from volcano_ray.core.trace import Decision, Vote
from volcano_ray.methods.volcano.prompts import StagePrompts

DecideRule = Literal["random-order", "scored", "both-orders", "none"]

_REPLIES = ("A", "B", "Answer: A", "Answer: B")  # a model that is new to the loop gives both forms
_CLEAR_LEAD = 0.5  # in log-odds
_FORMAT_INSTRUCTION = re.compile(
    r"(please )?answer the question using a single word or phrase\.?\s*$", re.IGNORECASE
)


async def choose(
    model: Generator,
    chat: Conversation,
    sampling: Sampling,
    best: str,
    revision: str,
    rule: DecideRule = "scored",
    prompts: StagePrompts = StagePrompts(),  # noqa: B008
    round_number: int = 1,
) -> tuple[Decision, list[Vote]]:
    if revision == best:
        return "unchanged", []
    if not revision:
        return "empty", []
    if rule == "none":
        return "accepted", []

    def ballot(position: str) -> tuple[Request, dict[str, str]]:
        """The question with the revision at `position`, and its options."""
        one, other = (revision, best) if position == "A" else (best, revision)
        question = without_format_instruction(chat.question)
        prompt = prompts.decide.format(question=question, one=one, other=other)
        asked = Request((chat.asking(prompt),), sampling, stage="decide", with_tokens=False)
        return asked, {"A": one, "B": other}

    async def written(position: str) -> Vote:
        asked, options = ballot(position)
        reply = (await model.generate(asked)).text
        return {"revision_is": position, "reply": reply, "choice": read_letter(reply, options)}

    async def scored(position: str) -> Vote:
        asked = replace(ballot(position)[0], continuations=_REPLIES)
        chances = list(map(math.exp, (await model.generate(asked)).scores))
        a, b = sum(chances[::2]), sum(chances[1::2])
        choice = None if a == b == 0 else "A" if a > b else "B"
        sign = 1 if position == "A" else -1
        log_odds = round(sign * (math.log(a) - math.log(b)), 4) if a and b else None
        return {"revision_is": position, "log_odds": log_odds, "choice": choice}

    if rule == "scored":
        if read_yes_no(best, chat.question) and not read_yes_no(revision, chat.question):
            return "kept", []  # a small model will prefer "Luggage." to "Yes."
        with suppress(NoScores):
            return _count(await asyncio.gather(*map(scored, "AB")))
    drawn = "AB"[derive_seed(sampling.seed, chat, "order", round_number) % 2]
    positions = "AB" if rule in ("scored", "both-orders") else drawn
    return _count(await asyncio.gather(*map(written, positions)))


def _count(votes: list[Vote]) -> tuple[Decision, list[Vote]]:
    """Decides from the votes.

    A liking for one letter cancels in the mean of the two orders' log-odds.
    """
    if not all(vote["choice"] for vote in votes):
        return "unreadable", votes
    log_odds = [each for vote in votes if (each := vote.get("log_odds")) is not None]
    if len(log_odds) == len(votes):
        wins = fmean(log_odds) > _CLEAR_LEAD
    else:
        wins = all(vote["choice"] == vote["revision_is"] for vote in votes)
    return "accepted" if wins else "kept", votes


def without_format_instruction(question: str) -> str:
    """Drops a question's request for a single word.

    It would contradict decide's own instruction to answer with a letter.
    """
    return _FORMAT_INSTRUCTION.sub("", question).rstrip()
