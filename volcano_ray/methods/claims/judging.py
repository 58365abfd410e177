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
    """What is known about one object. Only the first two come from the model."""

    log_odds: float
    is_listed: bool  # in the inventory
    is_first: bool  # the text's first object is usually large, so the model's word counts for more
    words_before: int  # models stray from the image as they go on
    mentions: int
    is_own: bool  # whether the model wrote the text, whose opening is then seldom wrong

    @property
    def support(self) -> float:
        """A logistic regression, fitted to both SmolVLMs at once but for its last term."""
        logit = (
            1.24
            + (0.87 if self.is_first and self.mentions == 1 else 0.35) * self.log_odds
            + 1.05 * self.is_listed
            - 1.31 * min(self.words_before / 100, 1)
            + 0.81 * math.log(self.mentions)
            + 1.2 * self.is_own * max(1 - self.words_before / 50, 0)
        )
        return round(1 / (1 + math.exp(-logit)), 4)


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
