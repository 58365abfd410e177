"""Volcano's third stage: the model chooses between its best answer and the revision."""

import asyncio
import re
from typing import Literal

from volcano_ray.chat import Conversation, Generator, derive_seed
from volcano_ray.methods.direct import request
from volcano_ray.settings import MethodSettings

Decision = Literal["accepted", "kept", "unreadable", "unchanged", "empty"]
Vote = dict[str, str | None]

_FORMAT_INSTRUCTION = re.compile(
    r"(please )?answer the question using a single word or phrase\.?\s*$", re.IGNORECASE
)
_ONLY_A_LETTER = re.compile(r"\W*(?:(?:answer|option)\W+)?([ab])\W*", re.IGNORECASE)
# "A" is also an article, so it counts only before punctuation or a verb of judgement.
_NAMED_LETTER = re.compile(
    r"(?<![\w'-])(B(?![\w'-])|A(?=[.,:;!)\]*\"]|\s*$|\s*\n|\s(?:is|was|seems|because|and|or)\b))"
)
_LEADING_LETTER = re.compile(
    r"\W*(?:(?i:(?:the )?(?:correct |best |better )?(?:answer|option|choice)(?: is)?)\W+)?"
    r"([AB])(?:[.,:)\]*]|\s*\n|\s*$| is (?:the )?(?:better|best|correct|right|more accurate))"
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
        return {"revision_is": position, "reply": reply, "choice": read_choice(reply, one, other)}

    drawn = "AB"[derive_seed(settings.seed, chat, "order", round_number) % 2]
    positions = "AB" if settings.decide == "both-orders" else drawn
    votes = await asyncio.gather(*map(vote, positions))
    if all(cast["choice"] == cast["revision_is"] for cast in votes):
        return "accepted", votes
    return ("kept" if all(cast["choice"] for cast in votes) else "unreadable"), votes


def without_format_instruction(question: str) -> str:
    """It would contradict decide's own instruction to answer with a letter."""
    return _FORMAT_INSTRUCTION.sub("", question).rstrip()


def read_choice(reply: str, one: str, other: str) -> str | None:
    """The letter that the reply picks, by naming it or by repeating one candidate."""
    if only := _ONLY_A_LETTER.fullmatch(reply):
        return only[1].upper()
    said = _words(re.sub(r"(?i)^\s*answer:", "", reply))
    repeated = [letter for letter, text in (("A", one), ("B", other)) if _words(text) == said]
    if said and len(repeated) == 1:
        return repeated[0]
    if leading := _LEADING_LETTER.match(reply):
        return leading[1]
    named = set(_NAMED_LETTER.findall(reply))
    rejects = re.search(r"(?i)\b(not|wrong|incorrect|worse|neither)\b|n't", reply)
    return named.pop() if len(named) == 1 and not rejects else None


def _words(text: str) -> list[str]:
    return re.findall(r"\w+", text.casefold())
