"""Residual Visual Decoding (Zhong et al., ACL 2024), equations 8 to 10."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated

from volcano_ray.core.chat import Answer, Completion, Conversation, Generator, Request, Sampling
from volcano_ray.core.method import method
from volcano_ray.core.options import Option
from volcano_ray.core.trace import Weights, weights_of
from volcano_ray.methods.anchor import without_claims

if TYPE_CHECKING:
    from torch import Tensor


def jensen_shannon(one: Tensor, other: Tensor) -> Tensor:
    """The divergence of each row, in nats as in the authors' code: at most ln 2."""
    log_p, log_q = one.log_softmax(-1), other.log_softmax(-1)
    log_mean = log_p.logaddexp(log_q) - math.log(2)
    both = log_p.exp() * (log_p - log_mean) + log_q.exp() * (log_q - log_mean)
    return (both.sum(-1) / 2).clamp(min=0)


@dataclass(frozen=True)
class AdaptiveBlend:
    beta: float

    def __call__(self, logits: Tensor, steps: Tensor) -> tuple[Tensor, Tensor]:
        full, residual, blind = logits
        tau = jensen_shannon(residual, blind)  # (9)
        alpha = (self.beta * tau).clamp(max=1)  # (10)
        return full.lerp(residual, alpha[:, None]), alpha  # (8)


@dataclass(frozen=True)
class FixedBlend:
    alpha: float

    def __call__(self, logits: Tensor, steps: Tensor) -> tuple[Tensor, Tensor]:
        full, residual = logits
        return full.lerp(residual, self.alpha), full.new_full((len(full),), self.alpha)


@dataclass(frozen=True)
class _UsersSide:
    """A Generator for a revising method's stages, which see only the user's side of `chat`."""

    model: Generator
    chat: Conversation

    async def generate(self, request: Request) -> Completion:
        if request.follows(self.chat):
            asked = without_claims(self.chat).asking(request.contexts[0].question)
            request = replace(request, contexts=(asked,))
        return await self.model.generate(request)


@method(needs_logits=True, streams=True)
async def rvd(
    model: Generator,
    chat: Conversation,
    sampling: Sampling,
    *,
    beta: Annotated[float, Option("Scales the image's weight.", 0, high_online=1000)] = 2.0,
    alpha: Annotated[
        float | None, Option("A fixed weight from 0 to 1, in place of beta.", 0, 1, replaces="beta")
    ] = None,
) -> Answer[Weights]:
    """Weighs the whole history against the image at every token. It forgets what it was told."""
    residual = chat.without_history()
    if residual == chat:
        asked = Request((chat,), sampling, with_tokens=False)
    elif alpha is not None:
        asked = Request((chat, residual), sampling, FixedBlend(alpha))
    else:
        blind = residual.with_images(lambda _: None)
        asked = Request((chat, residual, blind), sampling, AdaptiveBlend(beta))
    completion = await model.generate(asked)
    return Answer(completion.text, weights_of(completion), follow_up=_UsersSide(model, chat))
