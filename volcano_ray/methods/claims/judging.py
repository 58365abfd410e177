"""Asks the model about each object afresh, and turns its replies into a probability."""

from __future__ import annotations

import asyncio
import math
from typing import NamedTuple

from volcano_ray.core.chat import Conversation, Generator, Request, Sampling, Turn
from volcano_ray.core.errors import EmptyReply
from volcano_ray.methods.claims.finding import Thing, find_mentions
from volcano_ray.methods.claims.tagging import read_sentences

STAGE = "check"
INVENTORY = "Name every object you can see. Answer briefly."

_INVENTORY_TOKENS = 28  # after these, small models only repeat themselves
_REPLIES = ("Yes", "No", "yes", "no")
_SUREST = 20.0  # in log-odds; an endpoint gives an unlikely reply no score at all
_FIRMEST_FITTED = 8.0


class Evidence(NamedTuple):
    """What is known about one object. Only the first three come from the model."""

    log_odds: float
    usual_yes: float  # the log-odds for the inventory's first object: models differ in firmness
    is_listed: bool  # in the inventory
    is_first: bool  # the text's first object is usually large, so the model's word counts for more
    is_plural: bool  # models say yes to a plural more readily
    words_before: int  # models stray from the image as they go on
    mentions: int

    def support(self, *, is_own: bool) -> float:
        """Logistic regressions for both SmolVLMs: on their own descriptions, and on COCO's."""
        usual_yes = min(self.usual_yes, _FIRMEST_FITTED)
        if is_own:  # it chose these words, so its yes says less
            logit = (
                0.68
                + 0.29 * self.log_odds
                - 0.15 * usual_yes
                + 1.01 * self.is_listed
                + 1.08 * max(1 - self.words_before / 50, 0)
                + 0.64 * math.log(self.mentions)
            )
        else:
            logit = (
                2.52
                + (1.12 if self.is_first and self.mentions == 1 else 0.67) * self.log_odds
                - 0.17 * usual_yes
                + 1.68 * self.is_listed
                - 1.22 * self.is_plural
                - 1.31 * min(self.words_before / 100, 1)
                + 0.81 * math.log(self.mentions)
            )
        return round(1 / (1 + math.exp(-logit)), 4)


async def log_odds(model: Generator, chat: Conversation, thing: Thing) -> float:
    """Of yes. The object comes last, so that the questions about an image share a long prefix."""
    asked = _afresh(chat, f"Answer yes or no. Can you see {thing.asked}?")
    request = Request((asked,), Sampling(max_new_tokens=1), stage=STAGE, continuations=_REPLIES)
    chances = [math.exp(score) for score in (await model.generate(request)).scores]
    yes, no = (max(sum(chances[at::2]), math.exp(-_SUREST)) for at in (0, 1))
    return math.log(yes / no)


class Inventory(NamedTuple):
    """The model's own short list of what it sees."""

    text: str = ""
    first: Thing | None = None
    first_log_odds: float = 2.0


async def inventory(model: Generator, chat: Conversation) -> Inventory:
    sampling = Sampling(max_new_tokens=_INVENTORY_TOKENS)
    request = Request((_afresh(chat, INVENTORY),), sampling, stage=STAGE, with_tokens=False)
    try:
        text = (await model.generate(request)).text
    except EmptyReply:
        return Inventory()
    if mentions := await asyncio.to_thread(lambda: find_mentions(text, read_sentences(text), "")):
        return Inventory(text, mentions[0].thing, await log_odds(model, chat, mentions[0].thing))
    return Inventory(text)


def _afresh(chat: Conversation, question: str) -> Conversation:
    """With no history, which would make the model stand by what it said."""
    return Conversation((Turn("user", question, chat.images),), chat.system)
