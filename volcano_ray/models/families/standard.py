"""The base of families that use their checkpoint's template, and transformers' image features."""

import copy
from collections.abc import Iterable
from typing import Any, ClassVar

import PIL.Image
import torch
from torch import Tensor, nn
from transformers import CONFIG_MAPPING, AutoModel

from volcano_ray.core.chat import Image
from volcano_ray.core.errors import InputError, SampleError
from volcano_ray.core.images import decode
from volcano_ray.core.settings import ModelSettings
from volcano_ray.models.families.base import Family, Vision, processor_options
from volcano_ray.models.loading.checkpoint import Checkpoint
from volcano_ray.models.loading.tokenizer_files import end_ids, read_template, read_tokenizer
from volcano_ray.models.own_template import OwnTemplate
from volcano_ray.models.shape import DecoderShape
from volcano_ray.models.text import TextCodec

_LONGEST_RATIO = 200  # Qwen's own limit. The others would leave nothing of such a strip


class StandardFamily(Family):
    processor_class: ClassVar[Any]  # transformers' image processor

    def __init__(self, checkpoint: Checkpoint, settings: ModelSettings) -> None:
        kind = checkpoint.config["model_type"]
        settings.refuse(kind, "tiles", "template", "aspect")
        self.config = CONFIG_MAPPING[kind].from_dict(copy.deepcopy(checkpoint.config))
        self.max_pixels = settings.max_pixels
        files = checkpoint.tokenizer_files
        self.tokenizer, self.template_source = read_tokenizer(files), read_template(files)
        self.codec = TextCodec(self.tokenizer.backend_tokenizer)
        self.end_ids = end_ids(files, self.tokenizer)
        self.template = OwnTemplate(
            self.template_source, self.tokenizer, self.codec, self.config.image_token_id
        )
        self.shape = self.decoder_shape(self.codec.size(with_added_tokens=True))
        options = processor_options(checkpoint.processor_files)
        self.image_processor = self.processor_class(**self.adjusted(options))

    def decoder_shape(self, vocabulary: int) -> DecoderShape:
        return DecoderShape.of(self.config, vocabulary)

    def adjusted(self, options: dict[str, Any]) -> dict[str, Any]:
        """The image processor's options, within `max_pixels`."""
        return options

    def vision_module(self) -> Vision:
        return StandardVision(self.config)

    def picture(self, image: Image) -> PIL.Image.Image:
        picture = decode(image)
        if max(picture.size) > _LONGEST_RATIO * min(picture.size):
            raise SampleError(
                f"the image {image.name} is too thin for this model: {picture.width} by "
                f"{picture.height}, where one side may be {_LONGEST_RATIO} times the other"
            )
        return picture

    def within_max_pixels[Choice](self, areas: Iterable[tuple[Choice, int]]) -> list[Choice]:
        """The choices whose number of pixels is allowed."""
        pairs = list(areas)
        if (least := min(area for _, area in pairs)) > (self.max_pixels or least):
            raise InputError(f"--max-pixels must be at least {least} for this model")
        return [choice for choice, area in pairs if area <= (self.max_pixels or area)]


class StandardVision(Vision):
    """All of transformers' model but its decoder. Training leaves the whole of it frozen."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.model = AutoModel.from_config(config)
        del self.model.language_model
        self.projector = nn.Identity()

    @property
    def tower(self) -> nn.Module:
        return self.model.get_encoder("image")

    def inputs(self, pixels: Tensor, *size: int) -> dict[str, Any]:
        """The arguments of `get_image_features`."""
        return {"pixel_values": pixels}

    def patches(self, pixels: Tensor, *size: int) -> Tensor:
        found = self.model.get_image_features(**self.inputs(pixels, *size), return_dict=True)
        return torch.stack(list(found.pooler_output))
