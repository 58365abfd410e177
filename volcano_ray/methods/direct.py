"""Plain decoding, and the request that every method builds on."""

from typing import Any

from volcano_ray.core.chat import (
    Answer,
    Blend,
    Completion,
    Conversation,
    Generator,
    Request,
    Sampling,
    derive_seed,
)
from volcano_ray.core.settings import MethodSettings


def request(
    settings: MethodSettings,
    *contexts: Conversation,
    blend: Blend | None = None,
    stage: str = "answer",
) -> Request:
    sampling = Sampling(
        max_new_tokens=settings.max_new_tokens,
        temperature=settings.temperature,
        top_p=settings.top_p,
        seed=derive_seed(settings.seed, contexts[0]) if settings.temperature else 0,
    )
    return Request(contexts, sampling, blend, stage, with_tokens=blend is not None)


def weights_trace(completion: Completion) -> dict[str, Any]:
    """Each token's text, and the weight that the blend gave the residual context."""
    return {
        "tokens": [token.text for token in completion.tokens],
        "alpha": [round(token.note or 0.0, 4) for token in completion.tokens],
    }


async def direct(model: Generator, chat: Conversation, settings: MethodSettings) -> Answer:
    completion = await model.generate(request(settings, chat))
    return Answer(completion.text, {})
