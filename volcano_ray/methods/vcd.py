"""Visual contrastive decoding (Leng et al., CVPR 2024)."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from volcano_ray.core.chat import Answer, Conversation, Generator, Image
from volcano_ray.core.settings import MethodSettings
from volcano_ray.methods.direct import request

if TYPE_CHECKING:
    from numpy import ndarray
    from torch import Tensor

PLAUSIBLE_SHARE = 0.1  # of the likeliest token's probability, on the clean image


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


@dataclass(frozen=True)
class Contrast:
    strength: float

    def __call__(self, logits: Tensor, steps: Tensor) -> tuple[Tensor, None]:
        clean, noisy = logits
        implausible = clean < clean.amax(-1, keepdim=True) + math.log(PLAUSIBLE_SHARE)
        contrasted = (1 + self.strength) * clean - self.strength * noisy
        return contrasted.masked_fill(implausible, -math.inf), None


async def vcd(model: Generator, chat: Conversation, settings: MethodSettings) -> Answer:
    def blur(image: Image) -> Image:
        # Seeded by the image alone, so that its questions share one noisy copy.
        seed = (settings.seed % 2**64, int(image.digest[:16], 16))
        return replace(image, distortion=DiffusionNoise(settings.noise_step, seed))

    asked = request(settings, chat, chat.with_images(blur), blend=Contrast(settings.contrast))
    return Answer((await model.generate(asked)).text, {})
