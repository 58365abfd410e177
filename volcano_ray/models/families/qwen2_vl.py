"""Qwen2-VL and Qwen2.5-VL: an image keeps its size, and its tokens have rows and columns."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from transformers import Qwen2VLImageProcessorPil

from volcano_ray.core.chat import Image
from volcano_ray.models.families.base import Vision
from volcano_ray.models.families.standard import StandardFamily, StandardVision
from volcano_ray.models.prompt import Grid, Piece
from volcano_ray.models.shape import DecoderShape


class Qwen2Vl(StandardFamily):
    processor_class = Qwen2VLImageProcessorPil

    def decoder_shape(self, vocabulary: int) -> DecoderShape:
        sections = self.config.text_config.rope_parameters["mrope_section"]
        axes = tuple(axis for axis, count in enumerate(sections) for _ in range(count))
        return replace(DecoderShape.of(self.config, vocabulary, like="qwen2"), rope_axes=axes)

    def adjusted(self, options: dict[str, Any]) -> dict[str, Any]:
        own = self.processor_class(**options)
        least, most = own.size["shortest_edge"], own.size["longest_edge"]  # in pixels, not lengths
        self.within_max_pixels([(None, (own.patch_size * own.merge_size) ** 2)])
        most = min(most, self.max_pixels or most)
        kept = {k: v for k, v in options.items() if k not in ("min_pixels", "max_pixels")}
        return kept | {"size": {"shortest_edge": min(least, most // 2), "longest_edge": most}}

    def lay_out(self, image: Image) -> Sequence[Piece]:
        processed = self.image_processor(self.picture(image), return_tensors="np")
        _, *size = processed["image_grid_thw"][0].tolist()
        rows, columns = (side // self.image_processor.merge_size for side in size)
        (tile,) = self.tiles(image, processed["pixel_values"][None], [[Grid(0, rows, columns)]])
        return (replace(tile, size=tuple(size), has_axes=True),)

    def vision_module(self) -> Vision:
        return QwenVision(self.config)


class QwenVision(StandardVision):
    def inputs(self, pixels: Tensor, *size: int) -> dict[str, Any]:
        grids = torch.tensor([[1, *size]] * len(pixels), device=pixels.device)
        return {"pixel_values": pixels.flatten(0, 1), "image_grid_thw": grids}
