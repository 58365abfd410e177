"""A multi-call method: volcano-ray ask photo.jpg "Why?" --mode examples/best_of.py:best_of"""

import asyncio
from dataclasses import replace
from typing import Annotated

from volcano_ray import Answer, Conversation, Generator, Request, Sampling
from volcano_ray.methods.direct import direct


async def best_of(
    model: Generator,
    chat: Conversation,
    sampling: Sampling,
    initial: Answer,
    *,
    drafts: Annotated[int, "How many rivals to draw."] = 3,
) -> Answer:
    """Draws rivals to the initial answer, and keeps the one that the model finds truest."""

    async def draw(number: int) -> str:
        warm = replace(sampling, temperature=0.8, seed=sampling.seed + number)
        return (await direct(model, chat, warm)).text

    async def log_odds(text: str) -> float:
        asked = chat.asking(f"{chat.question}\nAnswer: {text}\nIs that true? Answer yes or no.")
        request = Request((asked,), sampling, stage="check", continuations=("Yes", "No"))
        yes, no = (await model.generate(request)).scores
        return yes - no

    # Calls that are awaited together run in one batch, and share the image.
    texts = [initial.text, *await asyncio.gather(*map(draw, range(drafts)))]
    scores = await asyncio.gather(*map(log_odds, texts))
    return Answer(texts[scores.index(max(scores))], {"candidates": texts, "log_odds": scores})
