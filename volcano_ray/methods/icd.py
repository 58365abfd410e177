"""Instruction contrastive decoding (Wang et al., ACL Findings 2024)."""

from dataclasses import replace
from typing import Annotated, Any

from volcano_ray.core.chat import Answer, Conversation, Generator, Request, Sampling
from volcano_ray.core.errors import TemplateRefuses
from volcano_ray.core.method import method
from volcano_ray.methods.vcd import Contrast, Strength

CONFUSED = "You are a confused object detector."


@method(needs_logits=True, streams=True)
async def icd(
    model: Generator,
    chat: Conversation,
    sampling: Sampling,
    *,
    contrast: Strength = 1.0,
    disturbance: Annotated[str, "The second context's system prompt."] = CONFUSED,
) -> Answer[Any]:
    """Contrasts the model with itself when told that it is confused. It is a baseline."""

    async def against(disturbed: Conversation) -> Answer[Any]:
        asked = Request((chat, disturbed), sampling, Contrast(contrast))
        return Answer((await model.generate(asked)).text)

    try:
        return await against(replace(chat, system=disturbance))
    except TemplateRefuses:  # Mistral's has no system role
        return await against(chat.asking(f"{disturbance} {chat.question}"))
