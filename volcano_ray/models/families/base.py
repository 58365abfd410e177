"""What the engine needs to know about a model family."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from functools import lru_cache
from typing import Any, cast
from uuid import UUID, uuid4

import numpy as np
import torch
from torch import Tensor, nn

from volcano_ray.core.chat import Conversation, Image
from volcano_ray.core.stateless import is_stateless
from volcano_ray.models.loading.repository import Repository, read_json
from volcano_ray.models.loading.weights import Weights
from volcano_ray.models.prompt import Box, ChatTemplate, Layouts, Piece, Prompt, Tile
from volcano_ray.models.shape import DecoderShape
from volcano_ray.models.text import TextCodec


class Vision(nn.Module, ABC):
    """A vision tower and its projector, named as their weights are."""

    vision: nn.Module
    projector: Any  # a Sequential that starts with a Linear

    @abstractmethod
    def patches(self, pixels: Tensor) -> Tensor:
        """Maps [tiles, 3, side, side] to the projector's input, [tiles, tile_length, features]."""

    def forward(self, pixels: Tensor) -> Tensor:
        return self.projector(self.patches(pixels))


class Family(ABC):
    """A model family's tokenizer, template and image processing. Thread-safe, with no weights."""

    config: Any  # transformers' config object
    codec: TextCodec
    template: ChatTemplate
    shape: DecoderShape
    tile_length: int
    image_processor: Any
    end_id: int  # ends an answer
    stops: tuple[str, ...] = ()  # texts that also end one

    @abstractmethod
    def lay_out(self, image: Image) -> Sequence[Piece]:
        """Decodes an image into its tiles and the tokens that frame them."""

    @abstractmethod
    def vision_module(self) -> Vision: ...

    def is_unused(self, weight: str) -> bool:
        return False

    def prompt(self, chat: Conversation, layouts: Layouts) -> Prompt:
        return Prompt.assemble(self.template.pieces(chat, layouts), self.codec)

    def answer_ids(self, text: str) -> list[int]:
        """An answer as it follows a prompt, without its end token."""
        return self.codec.encode(f" {text}")

    def parameter_count(self) -> int:
        with torch.device("meta"):
            vision = sum(each.numel() for each in self.vision_module().parameters())
        return vision + self.shape.parameter_count

    def load_vision(self, weights: Weights, device: torch.device, dtype: torch.dtype) -> Vision:
        with torch.device("meta"):
            module = self.vision_module()
        state = {
            name: weights.take(name.replace("vision_model.", ""), *empty.shape).to(device, dtype)
            for name, empty in module.state_dict().items()
        }
        module.load_state_dict(state, assign=True)
        for name, buffer in list(module.named_buffers()):  # CLIP's position ids, never saved
            owner, _, attribute = name.rpartition(".")
            positions = torch.arange(buffer.numel(), device=device).view(buffer.shape)
            setattr(module.get_submodule(owner), attribute, positions)
        weights.discard(self.is_unused)
        return module.eval().requires_grad_(False)

    def _tiles(self, image: Image, pixels: np.ndarray, boxes: Sequence[Box]) -> list[Tile]:
        identity = image.digest
        if (distort := image.distortion) is not None:
            shape, pixels = pixels.shape, np.asarray(distort(pixels), pixels.dtype)
            if pixels.shape != shape:
                raise ValueError(
                    f"the distortion {distort!r} must return an array of shape {shape}, "
                    f"not {pixels.shape}"
                )
            identity += str(
                _shared_id(cast(Hashable, distort)) if is_stateless(distort) else uuid4()
            )
        return [
            Tile.of(f"{identity} {index}", self.tile_length, tile, box)
            for index, (tile, box) in enumerate(zip(pixels, boxes, strict=True))
        ]


@lru_cache(maxsize=2**15)
def _shared_id(distortion: Hashable) -> UUID:
    """The same for equal distortions only. A `repr` may omit a field, or hold a reused address."""
    return uuid4()


def processor_options(files: Repository) -> dict[str, Any]:
    """The image processor's settings. Transformers 5 saves them inside the processor's."""
    config = files.json("preprocessor_config.json")
    config = config or (files.json("processor_config.json") or {}).get("image_processor")
    config = config or read_json(files.require("preprocessor_config.json"))
    return {k: v for k, v in config.items() if k not in ("image_processor_type", "processor_class")}
