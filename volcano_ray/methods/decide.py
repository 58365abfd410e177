"""Volcano's third stage: the model chooses between its best answer and the revision."""

import asyncio
import re
from typing import Literal

from volcano_ray.chat import Conversation, Generator, derive_seed
from volcano_ray.choices import read_letter
from volcano_ray.methods.direct import request
from volcano_ray.settings import MethodSettings

Decision = Literal["accepted", "kept", "unreadable", "unchanged", "empty"]
Vote = dict[str, str | None]

_FORMAT_INSTRUCTION = re.compile(
    r"(please )?answer the question using a single word or phrase\.?\s*$", re.IGNORECASE
)


async def decide(
    model: Generator,
    chat: Conversation,
    settings: MethodSettings,
    best: str,
    revision: str,
    round_number: int,
) -> tuple[Decision, list[Vote]]:
    if revision == best:
        return "unchanged", []
    if not revision:
        return "empty", []
    if settings.decide == "none":
        return "accepted", []

    async def vote(position: str) -> Vote:
        one, other = (revision, best) if position == "A" else (best, revision)
        question = without_format_instruction(chat.question)
        prompt = settings.prompts.decide.format(question=question, one=one, other=other)
        reply = (await model.generate(request(settings, chat.asking(prompt), stage="decide"))).text
        choice = read_letter(reply, {"A": one, "B": other})
        return {"revision_is": position, "reply": reply, "choice": choice}

    drawn = "AB"[derive_seed(settings.seed, chat, "order", round_number) % 2]
    positions = "AB" if settings.decide == "both-orders" else drawn
    votes = await asyncio.gather(*map(vote, positions))
    if all(cast["choice"] == cast["revision_is"] for cast in votes):
        return "accepted", votes
    return ("kept" if all(cast["choice"] for cast in votes) else "unreadable"), votes


def without_format_instruction(question: str) -> str:
    """It would contradict decide's own instruction to answer with a letter."""
    return _FORMAT_INSTRUCTION.sub("", question).rstrip()
