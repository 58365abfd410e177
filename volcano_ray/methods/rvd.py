"""Residual Visual Decoding (Zhong et al., ACL 2024), equations 8 to 10."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

from volcano_ray.core.chat import Answer, Conversation, Generator
from volcano_ray.core.settings import MethodSettings
from volcano_ray.methods.direct import request, weights_trace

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


async def rvd(model: Generator, chat: Conversation, settings: MethodSettings) -> Answer:
    residual = chat.without_history()
    if residual == chat:
        asked = request(settings, chat)
    elif settings.alpha is not None:
        asked = request(settings, chat, residual, blend=FixedBlend(settings.alpha))
    else:
        blind = residual.with_images(lambda _: None)
        asked = request(settings, chat, residual, blind, blend=AdaptiveBlend(settings.beta))
    completion = await model.generate(asked)
    return Answer(completion.text, weights_trace(completion))
