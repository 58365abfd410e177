"""Undoes a false history, and remembers the rest of the conversation."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from volcano_ray.chat import Answer, Completion, Conversation, Generator, Request
from volcano_ray.methods.direct import request, weights_trace
from volcano_ray.settings import MethodSettings

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Mixture:
    """Of probabilities, so that a token which only the history knows is not vetoed."""

    strength: float

    def __call__(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        full, residual = logits.softmax(-1)
        alpha = self.strength * residual.topk(2).values.sum(-1)
        return full.lerp(residual, alpha[:, None]).log(), alpha


@dataclass(frozen=True)
class Anchored:
    """A Generator that weighs each request's history against the images."""

    model: Generator
    strength: float

    async def generate(self, request: Request) -> Completion:
        (chat,) = request.contexts
        if (residual := chat.without_answers()) != chat:
            blend = Mixture(self.strength)
            request = replace(request, contexts=(chat, residual), blend=blend, with_tokens=True)
        return await self.model.generate(request)


async def anchor(model: Generator, chat: Conversation, settings: MethodSettings) -> Answer:
    completion = await Anchored(model, 0.9).generate(request(settings, chat))
    return Answer(completion.text, weights_trace(completion))
