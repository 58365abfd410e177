"""Qwen3-VL: interleaved axes, and features of the tower that are added to early decoder layers."""

from dataclasses import replace

import torch
from torch import Tensor

from volcano_ray.models.families.base import Vision
from volcano_ray.models.families.qwen2_vl import Qwen2Vl, QwenVision
from volcano_ray.models.shape import DecoderShape


class Qwen3Vl(Qwen2Vl):
    def decoder_shape(self, vocabulary: int) -> DecoderShape:
        sections = self.config.text_config.rope_parameters["mrope_section"]
        axes = (at % 3 if at < 3 * sections[at % 3] else 0 for at in range(sum(sections)))
        return replace(
            DecoderShape.of(self.config, vocabulary, like="qwen3"),
            rope_axes=tuple(axes),
            deepstack_layers=len(self.config.vision_config.deepstack_visual_indexes),
        )

    def vision_module(self) -> Vision:
        return _Vision(self.config)


class _Vision(QwenVision):
    def patches(self, pixels: Tensor, *size: int) -> Tensor:
        grids = self.inputs(pixels, *size)["image_grid_thw"]
        found = self.tower(pixels.flatten(0, 1), grids, return_dict=True)
        features = torch.cat([found.pooler_output, *found.deepstack_features], 1)
        return features.unflatten(0, (len(pixels), -1))
