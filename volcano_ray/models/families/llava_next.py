"""LLaVA-NeXT: the whole photo, and then a finer grid whose rows each end in a newline."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import PIL.Image
import torch
from torch import Tensor
from transformers import LlavaNextImageProcessorPil
from transformers.models.llava_next.modeling_llava_next import (
    get_anyres_image_grid_shape,
    unpad_image,
)

from volcano_ray.core.chat import Image
from volcano_ray.core.errors import unsupported
from volcano_ray.models.families.base import Vision
from volcano_ray.models.families.standard import StandardFamily, StandardVision
from volcano_ray.models.prompt import Grid, Piece


class LlavaNext(StandardFamily):
    processor_class = LlavaNextImageProcessorPil

    @property
    def side(self) -> int:
        """Of one crop, in positions."""
        return self.config.vision_config.image_size // self.config.vision_config.patch_size

    def adjusted(self, options: dict[str, Any]) -> dict[str, Any]:
        has_class_token = self.config.vision_config.model_type == "clip_vision_model"
        if has_class_token != (self.config.vision_feature_select_strategy == "default"):
            raise unsupported("a LLaVA whose image features are no square")
        canvases = self.config.image_grid_pinpoints
        kept = self.within_max_pixels((each, each[0] * each[1]) for each in canvases)
        self.config.image_grid_pinpoints = kept
        return options | {"image_grid_pinpoints": kept}

    def lay_out(self, image: Image) -> Sequence[Piece]:
        return self.gridded(image, self.picture(image))

    def gridded(self, image: Image, picture: PIL.Image.Image) -> Sequence[Piece]:
        pixels = self.image_processor(picture, return_tensors="np")["pixel_values"]
        rows, columns = self.fine_grid(size := picture.size[::-1])
        grids = Grid(0, self.side, self.side), Grid(self.side**2, rows, columns, newlines=1)
        return [replace(tile, size=size) for tile in self.tiles(image, pixels, [grids])]

    def fine_grid(self, size: tuple[int, int]) -> tuple[int, int]:
        """Its rows and columns, less the padding."""
        crops = get_anyres_image_grid_shape(
            size, self.config.image_grid_pinpoints, self.config.vision_config.image_size
        )
        padded = torch.empty(0, *(count * self.side for count in crops))
        return unpad_image(padded, size).shape[1:]

    def vision_module(self) -> Vision:
        return GriddedVision(self.config)


class GriddedVision(StandardVision):
    def inputs(self, pixels: Tensor, *size: int) -> dict[str, Any]:
        return {"pixel_values": pixels, "image_sizes": torch.tensor([size] * len(pixels))}
