"""Multi-modal mutual-information decoding (Favero et al., CVPR 2024).

By default it is as the much-copied reimplementation has it: at every step, among plausible tokens.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

from volcano_ray.core.chat import Answer, Conversation, Generator, Request, Sampling
from volcano_ray.core.method import method
from volcano_ray.core.options import Option
from volcano_ray.methods.vcd import among_plausible

if TYPE_CHECKING:
    from torch import Tensor

_LARGEST_EXPONENT = 60  # the weight stays finite in float32


@dataclass(frozen=True)
class MutualInformation:
    forgetting: float
    confidence: float

    def __call__(self, logits: Tensor, steps: Tensor) -> Tensor:
        seeing, blind = logits.log_softmax(-1)
        # (1 - g) / g, where g = exp(-forgetting * t)
        weight = (self.forgetting * steps[:, None]).clamp(max=_LARGEST_EXPONENT).expm1()
        is_in_doubt = seeing.amax(-1, keepdim=True).exp() <= self.confidence
        return among_plausible(seeing + is_in_doubt * weight * (seeing - blind), seeing)


@method(needs_logits=True, streams=True)
async def m3id(
    model: Generator,
    chat: Conversation,
    sampling: Sampling,
    *,
    forgetting: Annotated[float, Option("How fast the image's weight grows.", 0, 1)] = 0.02,
    confidence: Annotated[
        float, Option("A surer step is left alone, as in the paper.", 0, 1)
    ] = 1.0,
) -> Answer[Any]:
    """Adds to what the image contributes, more with each token. It is a baseline."""
    contexts = chat, chat.with_images(lambda _: None)
    asked = Request(contexts, sampling, MutualInformation(forgetting, confidence))
    return Answer((await model.generate(asked)).text)
