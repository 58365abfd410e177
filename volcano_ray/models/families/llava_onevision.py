"""LLaVA-OneVision: LLaVA-NeXT's grid, shrunk past nine crops. One of several images has none."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor
from transformers import LlavaOnevisionImageProcessorPil

from volcano_ray.core.chat import Conversation, Image
from volcano_ray.models.families.base import Vision
from volcano_ray.models.families.llava import LONGEST_SQUARE
from volcano_ray.models.families.llava_next import GriddedVision, LlavaNext
from volcano_ray.models.prompt import Box, Grid, Layouts, Piece, Prompt

_SLACK = 1.1  # a grid whose sides are too long by less than this is left as it is


class LlavaOnevision(LlavaNext):
    processor_class = LlavaOnevisionImageProcessorPil

    def lay_out(self, image: Image) -> Sequence[Piece]:
        """Its tile for when it is alone, and then the one for among others."""
        picture = self.picture(image)
        alone = self.gridded(image, picture)
        picture.thumbnail((LONGEST_SQUARE, LONGEST_SQUARE))
        # The processor takes an image for one of several only if it is given a second.
        pair = [picture, picture.resize((8, 8))]
        pixels = self.image_processor([pair], return_tensors="np")["pixel_values"][:1]
        grid = Grid(0, self.side, self.side, Box.square(max(picture.size), picture.size))
        (among_others,) = self.tiles(image, pixels, [[grid]], variant="among others")
        return *alone, replace(among_others, length=among_others.length + 1, size=(1, 1))

    def prompt(self, chat: Conversation, layouts: Layouts) -> Prompt:
        chosen = slice(1) if len(chat.images) == 1 else slice(1, None)
        return super().prompt(chat, {image: layouts[image][chosen] for image in chat.images})

    def fine_grid(self, size: tuple[int, int]) -> tuple[int, int]:
        rows, columns = super().fine_grid(size)
        most = int(self.config.vision_aspect_ratio.removeprefix("anyres_max_")) * self.side**2
        ratio = math.sqrt(rows * columns / most)
        return (int(rows // ratio), int(columns // ratio)) if ratio > _SLACK else (rows, columns)

    def vision_module(self) -> Vision:
        return _Vision(self.config)


class _Vision(GriddedVision):
    def inputs(self, pixels: Tensor, *size: int) -> dict[str, Any]:
        given = super().inputs(pixels, *size)
        # Any count but one means that there is no grid. Those past the last image go unread.
        return given | {"batch_num_images": [len(pixels) + 1]} if pixels.shape[1] == 1 else given
