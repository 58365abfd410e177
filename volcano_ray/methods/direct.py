"""Plain decoding."""

from typing import Any

from volcano_ray.core.chat import Answer, Conversation, Generator, Request, Sampling
from volcano_ray.core.method import method


@method(streams=True)
async def direct(model: Generator, chat: Conversation, sampling: Sampling) -> Answer[Any]:
    """Plain decoding, with no cure."""
    return Answer((await model.generate(Request((chat,), sampling, with_tokens=False))).text)
