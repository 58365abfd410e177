"""InternVL3: up to twelve tiles and a thumbnail, each of 256 positions."""

import math
from collections.abc import Sequence
from typing import Any

from transformers import GotOcr2ImageProcessorPil
from transformers.models.got_ocr2.image_processing_pil_got_ocr2 import get_optimal_tiled_canvas

from volcano_ray.core.chat import Image
from volcano_ray.models.families.standard import StandardFamily
from volcano_ray.models.prompt import Box, Grid, Piece


class InternVl(StandardFamily):
    processor_class = GotOcr2ImageProcessorPil

    def adjusted(self, options: dict[str, Any]) -> dict[str, Any]:
        own = self.processor_class(**options)
        area, counts = own.size["height"] * own.size["width"], range(1, own.max_patches + 1)
        most = max(self.within_max_pixels((count, count * area) for count in counts))
        # The checkpoint says not to crop, and transformers' processor overrules it.
        return options | {"crop_to_patches": True, "max_patches": most}

    def lay_out(self, image: Image) -> Sequence[Piece]:
        picture, own = self.picture(image), self.image_processor
        tile_size = own.size["height"], own.size["width"]
        columns, rows = get_optimal_tiled_canvas(
            picture.size[::-1], tile_size, own.min_patches, own.max_patches
        )
        pixels = own(picture, return_tensors="np")["pixel_values"]
        side, boxes = math.isqrt(self.config.image_seq_length), [*Box.cells(rows, columns), Box()]
        tiles = self.tiles(image, pixels, [[Grid(0, side, side, b)] for b in boxes[: len(pixels)]])
        return self.codec.control("<img>"), *tiles, self.codec.control("</img>")
