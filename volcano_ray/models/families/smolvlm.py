"""SmolVLM and SmolVLM2: a SigLIP tower whose patches are shuffled into 64 positions a tile."""

import copy
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from transformers import CONFIG_MAPPING, AutoModel
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

from volcano_ray.core.chat import Image
from volcano_ray.core.images import decode
from volcano_ray.core.settings import ModelSettings
from volcano_ray.models.families.base import Family, Vision, processor_options
from volcano_ray.models.loading.checkpoint import Checkpoint
from volcano_ray.models.prompt import Box, ChatTemplate, Grid, Piece
from volcano_ray.models.shape import DecoderShape
from volcano_ray.models.text import TextCodec


class SmolVlm(Family):
    template: ChatTemplate

    def __init__(self, checkpoint: Checkpoint, settings: ModelSettings) -> None:
        settings.refuse("SmolVLM", "template", "aspect", "max_pixels")
        self.config = CONFIG_MAPPING[checkpoint.config["model_type"]].from_dict(
            copy.deepcopy(checkpoint.config)
        )
        vision = self.config.vision_config
        self.side = vision.image_size // vision.patch_size // self.config.scale_factor
        self.codec = TextCodec.read(checkpoint.tokenizer_files)
        self.shape = DecoderShape.of(self.config, self.codec.size(with_added_tokens=True))
        options = processor_options(checkpoint.processor_files)
        # Tiles are all one size, so there is nothing to pad.
        options |= {"do_image_splitting": settings.tiles, "do_pad": False}
        self.image_processor = Idefics3ImageProcessorPil(**options)
        self.end_ids = [self.codec.control("<end_of_utterance>")]
        labels = {"system": "System: ", "user": "User: ", "assistant": "Assistant: "}
        self.template = ChatTemplate(
            start=[self.codec.control("<|im_start|>")],
            labels=labels,
            endings=dict.fromkeys(labels, (*self.end_ids, "\n")),
            space_before_image=False,
        )

    def lay_out(self, image: Image) -> Sequence[Piece]:
        processed = self.image_processor(
            [[decode(image)]], return_row_col_info=True, return_tensors="np"
        )
        rows, columns = processed["rows"][0][0], processed["cols"][0][0]
        grids = [[Grid(0, self.side, self.side, box)] for box in (*Box.cells(rows, columns), Box())]
        *parts, whole = self.tiles(image, processed["pixel_values"][0], grids)
        control = self.codec.control
        border = control("<fake_token_around_image>")
        pieces: list[Piece] = []
        for index, tile in enumerate(parts):
            row, column = divmod(index, columns)
            pieces += border, control(f"<row_{row + 1}_col_{column + 1}>"), tile
            if column == columns - 1:
                pieces.append("\n")
        if parts:
            pieces.append("\n")
        return *pieces, border, control("<global-img>"), whole, border

    def vision_module(self) -> Vision:
        return _Vision(self.config)


class _Vision(Vision):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self.vision = AutoModel.from_config(config.vision_config)
        self.scale = config.scale_factor
        shuffled_width = config.vision_config.hidden_size * self.scale**2
        self.projector = nn.Sequential(
            nn.Linear(shuffled_width, config.text_config.hidden_size, False)
        )

    @property
    def tower(self) -> nn.Module:
        return self.vision

    def patches(self, pixels: Tensor, *_: int) -> Tensor:
        patches = self.vision(pixels).last_hidden_state  # [tiles, side * side, width]
        cells = round(patches.shape[1] ** 0.5) // self.scale
        grid = patches.view(len(patches), cells, self.scale, cells, self.scale, -1)
        return grid.transpose(2, 3).reshape(len(patches), cells * cells, -1)
