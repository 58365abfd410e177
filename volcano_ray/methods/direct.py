"""Plain decoding, and the request that every method builds on."""

from volcano_ray.chat import (
    Answer,
    Blend,
    Conversation,
    Generator,
    Request,
    Sampling,
    derive_seed,
)
from volcano_ray.settings import MethodSettings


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


async def direct(model: Generator, chat: Conversation, settings: MethodSettings) -> Answer:
    completion = await model.generate(request(settings, chat))
    return Answer(completion.text, {})
