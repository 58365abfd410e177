"""What the engine needs to know about a model family."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from volcano_ray.core.chat import Conversation, Image
from volcano_ray.models.distortions import distorted, identity_of
from volcano_ray.models.loading.repository import Repository, read_json
from volcano_ray.models.loading.weights import Weights, canonical
from volcano_ray.models.own_template import OwnTemplate
from volcano_ray.models.prompt import ChatTemplate, Grid, Layouts, Prompt, Tile, tile_key
from volcano_ray.models.prompter import Prompter
from volcano_ray.models.shape import DecoderShape


class Vision(nn.Module, ABC):
    """A vision tower and its projector, named as their weights are."""

    projector: Any  # the part that training changes

    @property
    @abstractmethod
    def tower(self) -> nn.Module: ...

    @abstractmethod
    def patches(self, pixels: Tensor, *size: int) -> Tensor:
        """Maps like tiles' stacked pixels to the projector's input: [tiles, length, features]."""

    def forward(self, pixels: Tensor, *size: int) -> Tensor:
        """[tiles, length, width], or a width more for each deepstack layer."""
        return self.projector(self.patches(pixels, *size))


class Family(Prompter):
    """What the engine needs beyond prompts: the decoder's shape, and the vision tower."""

    config: Any  # transformers' config object
    template: ChatTemplate | OwnTemplate
    shape: DecoderShape
    image_processor: Any

    @abstractmethod
    def vision_module(self) -> Vision: ...

    @property
    def context(self) -> int:
        return self.shape.context

    def is_unused(self, weight: str) -> bool:
        return False

    def prompt(self, chat: Conversation, layouts: Layouts) -> Prompt:
        return Prompt.assemble(self.template.pieces(chat, layouts), self.codec)

    def parameter_count(self) -> int:
        return self.vision_counts()[0] + self.shape.parameter_count

    def vision_counts(self) -> list[int]:
        """The parameters of the whole vision module, and of its projector."""
        with _NoMemoryForWeights():
            vision = self.vision_module()
        return [sum(p.numel() for p in part.parameters()) for part in (vision, vision.projector)]

    def load_vision(self, weights: Weights, device: torch.device, dtype: torch.dtype) -> Vision:
        with _NoMemoryForWeights():
            module = self.vision_module()
        state = {
            name: weights.take(canonical(name).replace("vision_model.", ""), *empty.shape).to(
                device, dtype
            )
            for name, empty in module.state_dict().items()
        }
        module.load_state_dict(state, assign=True)
        weights.discard(self.is_unused)
        return module.to(device).eval().requires_grad_(False)

    def tiles(
        self, image: Image, pixels: np.ndarray, grids: Sequence[Sequence[Grid]], variant: str = ""
    ) -> list[Tile]:
        """One for each of `pixels` and `grids`, with the image's distortion done."""
        identity, pixels = identity_of(image) + variant, distorted(image, pixels)
        return [
            Tile(key=tile_key(f"{identity} {at}"), length=own[-1].end, pixels=tile, grids=own)
            for at, (tile, own) in enumerate(zip(pixels, grids, strict=True))
        ]


class _NoMemoryForWeights(TorchFunctionMode):
    """Layers are made on the meta device, but for the buffers that they compute and never save."""

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        placed = {"device": "meta"} if function is torch.empty else {}
        return function(*args, **(kwargs or {}) | placed)


def processor_options(files: Repository) -> dict[str, Any]:
    """The image processor's settings. Transformers 5 saves them inside the processor's."""
    config = files.json("preprocessor_config.json")
    config = config or (files.json("processor_config.json") or {}).get("image_processor")
    config = config or read_json(files.require("preprocessor_config.json"))
    return {k: v for k, v in config.items() if k not in ("image_processor_type", "processor_class")}
