"""Asks the model about each object afresh, and turns its replies into a probability."""

from __future__ import annotations

import math
from typing import NamedTuple

from volcano_ray.core.chat import Conversation, Generator, Request, Sampling, Turn
from volcano_ray.core.errors import EmptyReply
from volcano_ray.methods.claims.finding import Thing

STAGE = "check"
INVENTORY = "Name every object you can see. Answer briefly."

_INVENTORY_TOKENS = 28  # after these, small models only repeat themselves
_REPLIES = ("Yes", "No", "yes", "no")
_SUREST = 20.0  # in log-odds; an endpoint gives an unlikely reply no score at all


class Evidence(NamedTuple):
    log_odds: float
    is_listed: bool  # in the inventory
    words_before: int
    mentions: int
    is_first: bool

    @property
    def support(self) -> float:
        x = 5 + 0.3 * self.log_odds + 2 * self.is_listed - math.log(10 + self.words_before)
        return round(1 / (1 + math.exp(-x)), 4)


async def log_odds(model: Generator, chat: Conversation, thing: Thing) -> float:
    """Of yes. The object comes last, so that the questions about an image share a long prefix."""
    asked = _afresh(chat, f"Answer yes or no. Can you see {thing.asked}?")
    request = Request((asked,), Sampling(max_new_tokens=1), stage=STAGE, continuations=_REPLIES)
    chances = [math.exp(score) for score in (await model.generate(request)).scores]
    yes, no = (max(sum(chances[at::2]), math.exp(-_SUREST)) for at in (0, 1))
    return math.log(yes / no)


async def inventory(model: Generator, chat: Conversation) -> str:
    """The model's own short list of what it sees."""
    sampling = Sampling(max_new_tokens=_INVENTORY_TOKENS)
    request = Request((_afresh(chat, INVENTORY),), sampling, stage=STAGE, with_tokens=False)
    try:
        return (await model.generate(request)).text
    except EmptyReply:
        return ""


def _afresh(chat: Conversation, question: str) -> Conversation:
    """With no history, which would make the model stand by what it said."""
    return Conversation((Turn("user", question, chat.images),), chat.system)
