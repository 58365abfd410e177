"""The model as it is trained: transformers' decoder and the projector, beside a frozen tower."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AutoModel
from transformers.initialization import no_init_weights

from volcano_ray.engine.hardware import VISION_BATCH, can_use_numba
from volcano_ray.engine.layers.tile_cache import TileCache
from volcano_ray.models.families.base import Family, Vision
from volcano_ray.models.loading.weights import Weights
from volcano_ray.models.shape import DecoderShape
from volcano_ray.train import attention
from volcano_ray.train.packing import Pack
from volcano_ray.train.recipe import Recipe

_KEPT_TILES = 1024  # an image comes back in a later step if its records overflow a batch


class FrozenTower:
    """The vision tower. Each worker has all of it, outside ZeRO, and runs it only for images."""

    def __init__(self, vision: Vision, shape: DecoderShape) -> None:
        self._like = next(vision.tower.parameters()).new_empty(0)
        if can_use_numba(self._like.device):
            from volcano_ray.engine.kernels.cpu.tower import speed_up

            speed_up(vision.tower)
        first = next(vision.projector.parameters(), None)
        unprojected = shape.width * (1 + shape.deepstack_layers)
        self._width = unprojected if first is None else first.shape[1]
        batch = VISION_BATCH[self._like.device.type]
        self._tiles = TileCache(vision.patches, self._like, batch, _KEPT_TILES)

    @torch.no_grad()
    def features(self, pack: Pack) -> Tensor:
        """[image rows, width]. With no image, one row of zeros keeps the projector in step."""
        if not pack.tiles:
            return self._like.new_zeros(1, self._width)
        return torch.cat(self._tiles.features([tile for _, tile in pack.tiles]))


class TrainableModel(nn.Module):
    """The decoder, head and projector, with the parameter names that `Weights` gives them."""

    projector: nn.Module

    def __init__(self, family: Family, dtype: torch.dtype) -> None:
        super().__init__()
        self._shape = shape = family.shape
        with no_init_weights():
            self.text = AutoModel.from_config(
                family.config.text_config, dtype=dtype, attn_implementation=attention.NAME
            )
            self.head = nn.Linear(shape.width, shape.stored_vocabulary, bias=False, dtype=dtype)
        if shape.tied_head:
            self.head.weight = self.text.embed_tokens.weight

    def forward(self, pack: Pack, features: Tensor) -> Tensor:
        """The weighted sum of the answer tokens' losses."""

        def indices(values: Any) -> Tensor:
            return torch.tensor(values, dtype=torch.int64, device=features.device)

        image_rows = [row + at for row, tile in pack.tiles for at in range(tile.length)]
        first, *deepstack = self.projector(features)[: len(image_rows)].split(self._shape.width, 1)
        hidden = self.text.embed_tokens(indices(pack.ids)).index_copy(0, indices(image_rows), first)
        is_image = hidden.new_zeros(1, len(hidden), dtype=torch.bool)
        is_image[0, image_rows] = True
        added = {"visual_pos_masks": is_image, "deepstack_visual_embeds": deepstack}
        positions = indices(pack.positions).T
        states = self.text(
            inputs_embeds=hidden[None],
            position_ids=positions[:, None] if self._shape.rope_axes else positions[:1],
            blocks=attention.blocks_of(pack, features.device),
            use_cache=False,
            **added if deepstack else {},
        ).last_hidden_state[0]
        rows, tokens = indices(pack.targets).view(-1, 2).T
        losses = functional.cross_entropy(self.head(states[rows]).float(), tokens, reduction="none")
        return losses @ losses.new_tensor(pack.weights)


def _fill(parameter: nn.Parameter, weights: Weights, name: str) -> None:
    parameter.copy_(weights.take(name, *parameter.shape))


def load_trainable(
    family: Family,
    weights: Weights,
    recipe: Recipe,
    device: torch.device,
    dtype: torch.dtype,
    building: Callable[[], AbstractContextManager[Any]] | None = None,
    fill: Callable[[nn.Parameter, Weights, str], None] = _fill,
) -> tuple[TrainableModel, FrozenTower]:
    """Builds the model from a checkpoint's weights, with a LoRA if the recipe has one.

    Under ZeRO, `building` shards each parameter as it is made and `fill` sets all its shards.
    """
    vision = family.load_vision(weights, device, dtype)
    if family.shape.tied_head:
        weights.discard(lambda name: name == "head.weight")
    with building() if building else torch.device(device):
        model = TrainableModel(family, dtype)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            fill(parameter, weights, name)
    weights.check_all_taken()
    if recipe.lora:
        from peft import LoraConfig, inject_adapter_in_model

        torch.manual_seed(recipe.seed)
        model.head.requires_grad_(False)
        inject_adapter_in_model(LoraConfig(**lora_config(recipe)), model.text)
    model.projector = vision.projector.requires_grad_(True)
    if recipe.gradient_checkpointing:
        model.text.gradient_checkpointing_enable({"use_reentrant": False})
    return model.train(), FrozenTower(vision, family.shape)


def lora_config(recipe: Recipe) -> dict[str, Any]:
    return {"r": recipe.lora_rank, "lora_alpha": 2 * recipe.lora_rank, "target_modules": ".*_proj"}


def optimiser_for(model: TrainableModel, recipe: Recipe) -> torch.optim.Optimizer:
    """AdamW. Beside a LoRA, the projector learns at a tenth of its rate, as in LLaVA-1.5."""
    decoder = dict.fromkeys([*model.text.parameters(), *model.head.parameters()])
    projector_rate = recipe.peak_rate / (10 if recipe.lora else 1)
    groups: list[dict[str, Any]] = [
        {"params": [each for each in decoder if each.requires_grad]},
        {"params": list(model.projector.parameters()), "lr": projector_rate},
    ]
    groups = [group for group in groups if group["params"]]
    return torch.optim.AdamW(groups, recipe.peak_rate, weight_decay=recipe.weight_decay, fused=True)
