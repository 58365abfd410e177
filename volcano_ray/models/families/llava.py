"""LLaVA-1.5 and Volcano, with the prompt, tokens and padding that they were trained with."""

import copy
import re
from collections.abc import Sequence
from typing import Any

import PIL.Image
from torch import Tensor, nn
from transformers import CLIPImageProcessorPil, CLIPVisionModel, LlavaConfig
from transformers.activations import ACT2FN

from volcano_ray.core.chat import Image
from volcano_ray.core.errors import unsupported
from volcano_ray.core.images import decode
from volcano_ray.core.settings import ModelSettings
from volcano_ray.models.families.base import Family, Vision, processor_options
from volcano_ray.models.loading.checkpoint import Checkpoint
from volcano_ray.models.prompt import Box, ChatTemplate, Grid, Piece
from volcano_ray.models.shape import DecoderShape
from volcano_ray.models.text import TextCodec

_SYSTEM = (
    "A chat between a curious {0} and an artificial intelligence assistant. "
    "The assistant gives helpful, detailed, and polite answers to the {0}'s questions."
)
# Padding a thin strip to a square, or scaling its short side up, would take gigabytes.
LONGEST_SQUARE = 8192
_LONGEST_RATIO = 16


class Llava(Family):
    template: ChatTemplate

    def __init__(self, checkpoint: Checkpoint, settings: ModelSettings) -> None:
        settings.refuse("LLaVA-1.5, which sees one tile", "tiles", "max_pixels")
        if not {"text_config", "vision_config"} <= checkpoint.config.keys():
            raise unsupported("a LLaVA whose config lacks text_config or vision_config")
        self.config = LlavaConfig.from_dict(copy.deepcopy(checkpoint.config))
        vision, layer = self.config.vision_config, self.config.vision_feature_layer
        if vision.model_type != "clip_vision_model" or not isinstance(layer, int):
            raise unsupported(f"a LLaVA with the vision tower {vision.model_type!r}")
        if (kind := self.config.text_config.model_type) != "llama":
            raise unsupported(f"a LLaVA-1.5 with the language model {kind!r}")
        self.tower_layers = layer % (vision.num_hidden_layers + 1)
        self.keeps_class_token = self.config.vision_feature_select_strategy == "full"
        self._side = vision.image_size // vision.patch_size
        self.codec = TextCodec.read(checkpoint.tokenizer_files)
        self.shape = DecoderShape.of(self.config, self.codec.size(with_added_tokens=False))
        self.image_processor = CLIPImageProcessorPil(
            **processor_options(checkpoint.processor_files)
        )
        trained = "pad" if checkpoint.config.get("image_aspect_ratio", "pad") == "pad" else "crop"
        self.aspect = settings.aspect or trained
        self.end_ids, start = [self.codec.control("</s>")], (self.codec.control("<s>"), " ")
        if settings.template == "llava_v0":
            self.stops = ("###",)
            self.template = ChatTemplate(
                start=start,
                labels={"system": "", "user": "Human: ", "assistant": "Assistant: "},
                endings=dict.fromkeys(("system", "user", "assistant"), self.stops),
                default_system=_SYSTEM.format("human"),
            )
        else:
            self.template = ChatTemplate(
                start=start,
                labels={"system": "", "user": "USER: ", "assistant": "ASSISTANT: "},
                endings={"system": [" "], "user": [" "], "assistant": self.end_ids},
                default_system=_SYSTEM.format(
                    "human" if settings.template == "llava_v1" else "user"
                ),
            )

    def lay_out(self, image: Image) -> Sequence[Piece]:
        picture = decode(image)
        box = Box.square((max if self.aspect == "pad" else min)(picture.size), picture.size)
        picture = self._pad(picture) if self.aspect == "pad" else _trim_strip(picture)
        pixels = self.image_processor(picture, return_tensors="np")["pixel_values"]
        (tile,) = self.tiles(
            image, pixels, [[Grid(self.keeps_class_token, self._side, self._side, box)]]
        )
        # Training encoded the text after the image on its own, which put a marker before it.
        return tile, " \n"

    def vision_module(self) -> Vision:
        return _Vision(self)

    def is_unused(self, weight: str) -> bool:
        layer = re.match(r"vision\.encoder\.layers\.(\d+)\.", weight)
        stored_layers = self.config.vision_config.num_hidden_layers
        return layer is not None and self.tower_layers <= int(layer[1]) < stored_layers

    def _pad(self, picture: PIL.Image.Image) -> PIL.Image.Image:
        picture.thumbnail((LONGEST_SQUARE, LONGEST_SQUARE))
        side = max(picture.size)
        mean: Any = self.image_processor.image_mean
        square = PIL.Image.new("RGB", (side, side), tuple(int(each * 255) for each in mean))
        square.paste(picture, ((side - picture.width) // 2, (side - picture.height) // 2))
        return square


def _trim_strip(picture: PIL.Image.Image) -> PIL.Image.Image:
    """Drops the far ends of a strip, which the centre crop would drop anyway."""
    longest = min(picture.size) * _LONGEST_RATIO
    left, top = (max(0, side - longest) // 2 for side in picture.size)
    return picture.crop((left, top, picture.width - left, picture.height - top))


class _Vision(Vision):
    def __init__(self, family: Llava) -> None:
        super().__init__()
        config = family.config
        tower = copy.deepcopy(config.vision_config)
        tower.num_hidden_layers = family.tower_layers  # later layers are never read
        self.vision = CLIPVisionModel(tower)
        width, bias = family.shape.width, config.multimodal_projector_bias
        self.projector = nn.Sequential(nn.Linear(tower.hidden_size, width, bias))
        if getattr(config, "projector_layers", 2) == 2:
            self.projector.extend(
                [ACT2FN[config.projector_hidden_act], nn.Linear(width, width, bias)]
            )
        self.first_position = 0 if family.keeps_class_token else 1

    @property
    def tower(self) -> nn.Module:
        return self.vision

    def patches(self, pixels: Tensor, *_: int) -> Tensor:
        return self.vision(pixels).last_hidden_state[:, self.first_position :]
