"""A decoding method: volcano-ray ask photo.jpg "Describe it." --mode examples/blurred.py:blurred"""

from typing import Annotated

from PIL.ImageFilter import GaussianBlur
from torch import Tensor

from volcano_ray import Answer, Conversation, Generator, Image, Option, Request, Sampling
from volcano_ray.core.images import decode, load_image


def blur(image: Image) -> Image:
    return load_image(decode(image).filter(GaussianBlur(16)))


async def blurred(
    model: Generator,
    chat: Conversation,
    sampling: Sampling,
    *,
    strength: Annotated[float, Option("The weight of the contrast.", low=0)] = 1.0,
    ramp: Annotated[int, Option("The steps that it takes to reach that.", low=1)] = 16,
) -> Answer:
    """Favours tokens that a sharp image makes likelier than a blurred one, more so later on."""
    overruled: list[int] = []  # state of this question's own

    def contrast(logits: Tensor, steps: Tensor) -> Tensor:
        sharp, soft = logits.log_softmax(-1)
        weight = strength * (steps[:, None] / ramp).clamp(max=1)
        mixed = sharp + weight * (sharp - soft)
        mixed = mixed.masked_fill(sharp < sharp.amax(-1, keepdim=True) - 2, -float("inf"))
        if mixed.argmax() != sharp.argmax():
            overruled.append(int(steps))
        return mixed

    done = await model.generate(Request((chat, chat.with_images(blur)), sampling, contrast))
    return Answer(done.text, {"overruled": overruled})
