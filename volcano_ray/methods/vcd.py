"""Visual contrastive decoding (Leng et al., CVPR 2024)."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated, Any

from volcano_ray.core.chat import Answer, Conversation, Generator, Image, Request, Sampling
from volcano_ray.core.method import method
from volcano_ray.core.options import Option

if TYPE_CHECKING:
    from numpy import ndarray
    from torch import Tensor

PLAUSIBLE_SHARE = 0.1  # of the likeliest token's probability, on the clean image
Strength = Annotated[float, Option("The weight of the contrast.", 0, high_online=1000)]


@dataclass(frozen=True)
class DiffusionNoise:
    step: int
    seed: tuple[int, int]

    def __call__(self, pixels: ndarray) -> ndarray:
        import numpy as np

        variances = 1e-5 + (5e-3 - 1e-5) / (1 + np.exp(-np.linspace(-6, 6, 1000)))
        kept = float(np.prod(1 - variances[: self.step + 1]))
        noise = np.random.default_rng(self.seed).standard_normal(pixels.shape, dtype=np.float32)
        return math.sqrt(kept) * pixels + math.sqrt(1 - kept) * noise


def among_plausible(contrasted: Tensor, clean: Tensor) -> Tensor:
    implausible = clean < clean.amax(-1, keepdim=True) + math.log(PLAUSIBLE_SHARE)
    return contrasted.masked_fill(implausible, -math.inf)


@dataclass(frozen=True)
class Contrast:
    strength: float

    def __call__(self, logits: Tensor, steps: Tensor) -> tuple[Tensor, None]:
        clean, noisy = logits
        return among_plausible((1 + self.strength) * clean - self.strength * noisy, clean), None


@method(needs_logits=True, streams=True)
async def vcd(
    model: Generator,
    chat: Conversation,
    sampling: Sampling,
    *,
    noise_step: Annotated[int, Option("The step of forward diffusion, below 1000.", 0, 999)] = 500,
    contrast: Strength = 1.0,
) -> Answer[Any]:
    """Contrasts the image with a noisy copy. It is the usual baseline."""

    def blur(image: Image) -> Image:
        # Seeded by the image alone, so that its questions share one noisy copy.
        seed = (sampling.seed % 2**64, int(image.digest[:16], 16))
        return replace(image, distortion=DiffusionNoise(noise_step, seed))

    asked = Request((chat, chat.with_images(blur)), sampling, Contrast(contrast))
    return Answer((await model.generate(asked)).text)
