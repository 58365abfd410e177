"""How much memory a training plan needs, and another plan for one that cannot fit."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from volcano_ray.core.errors import InputError
from volcano_ray.models.shape import DecoderShape
from volcano_ray.train.recipe import Recipe

_GB = 10**9
_ZERO_S_CHUNK = 10**9  # values that DeepSpeed gathers, and updates, at a time
_PROCESS_BYTES = 1.5 * _GB  # torch, DeepSpeed and a packer; on a GPU, the context and NCCL
_TILE_CACHE_BYTES = 2**29
_LOGIT_BYTES = 12  # in float32: the logits, their softmax and their gradient
_MOST_WORKERS = 64


@dataclass(frozen=True, kw_only=True)
class ModelSize:
    shape: DecoderShape
    tower: int  # parameters
    projector: int
    value_bytes: int

    @property
    def decoder(self) -> int:
        shape = self.shape
        return shape.parameter_count - shape.tied_head * shape.width * shape.stored_vocabulary

    def trained(self, recipe: Recipe) -> int:
        shape = self.shape
        sides = 7 * shape.width + 3 * shape.mlp_width
        sides += 2 * (shape.heads + shape.kv_heads) * shape.head_size
        lora = shape.layers * sides * recipe.lora_rank
        return self.projector + (lora if recipe.lora else self.decoder)


@dataclass(frozen=True, kw_only=True)
class Machine:
    host_bytes: int
    gpu_bytes: int | None  # of one; None where the workers use CPUs
    places: int  # for workers


class Need(NamedTuple):
    gpu: float  # bytes, on each
    host: float  # on the first worker's node


@dataclass(frozen=True, kw_only=True)
class Plan:
    size: ModelSize
    machine: Machine
    recipe: Recipe
    workers: int
    most_workers: int  # that the cluster can give memory of their own

    @property
    def shards_base(self) -> bool:
        """A LoRA's frozen base stays whole where it fits, so that it is never sent again."""
        return not self.recipe.lora or self.recipe.offload or not self._holds(self._need(False))

    @property
    def need(self) -> Need:
        return self._need(self.shards_base)

    @property
    def fits(self) -> bool:
        return self._holds(self.need)

    def check(self) -> None:
        if self.fits:
            return
        need, machine = self.need, self.machine
        if machine.gpu_bytes and need.gpu > machine.gpu_bytes:
            lack = f"{need.gpu / _GB:.0f} GB on each GPU, which has {machine.gpu_bytes / _GB:.0f}"
        else:
            lack = f"{need.host / _GB:.0f} GB on a node, which has {machine.host_bytes / _GB:.0f}"
        advice = "; or ".join(self._remedies()) or "a smaller --model"
        raise InputError(
            f"with --workers {self.workers}, this training needs about {lack}. What fits: {advice}."
        )

    def _remedies(self) -> Iterator[str]:
        """Each cheapest change that fits: more such workers, or other flags on these."""
        counts = range(self.workers + 1, _MOST_WORKERS + 1)
        if enough := next((n for n in counts if replace(self, workers=n).fits), None):
            yield f"--workers {enough}" + " on a larger cluster" * (enough > self.most_workers)
        changes = {
            "--gradient-checkpointing": {"gradient_checkpointing": True},
            "--lora": {"lora": True},
            "--offload": {"offload": True},
        }
        fitting = [flag for flag, change in changes.items() if self._with(**change).fits]
        yield from fitting
        if not fitting and self._with(lora=True, offload=True, gradient_checkpointing=True).fits:
            yield "--lora --offload --gradient-checkpointing"

    def _with(self, **change: bool) -> Plan:
        return replace(self, recipe=replace(self.recipe, **change))

    def _holds(self, need: Need) -> bool:
        return need.host <= self.machine.host_bytes and need.gpu <= (self.machine.gpu_bytes or 0)

    def _need(self, shards_base: bool) -> Need:
        size, recipe, value = self.size, self.recipe, self.size.value_bytes
        trained, frozen = size.trained(recipe), size.decoder * recipe.lora
        # A weight, its float32 gradient, Adam's two moments, and a float32 copy of a 16-bit one.
        state = trained * (value + 12 + 4 * (value < 4 or recipe.offload)) / self.workers
        state += 4 * min(trained / self.workers, _ZERO_S_CHUNK)  # the gradient, in an update
        working = _PROCESS_BYTES + _TILE_CACHE_BYTES + size.tower * value + self._activations()
        if shards_base:
            state += frozen * value / self.workers
        else:
            working += frozen * value
        if self.workers > 1 or recipe.offload:
            working += min(trained + frozen * shards_base, _ZERO_S_CHUNK) * value
        export = (trained + size.decoder + size.tower) * value
        neighbours = min(self.workers, self.machine.places)
        if self.machine.gpu_bytes is None:
            at_export = neighbours * (state + working - self._activations()) + export
            return Need(0, max(neighbours * (state + working), at_export))
        on_host = neighbours * (_PROCESS_BYTES + state * recipe.offload) + export
        return Need(working + state * (not recipe.offload), on_host)

    def _activations(self) -> float:
        """Of one pack, half of whose tokens are answers."""
        shape, recipe = self.size.shape, self.recipe
        tokens = recipe.pack_limit("cuda" if self.machine.gpu_bytes else "cpu") or recipe.max_length
        layer = 12 * shape.width + 4 * shape.mlp_width
        kept = shape.width if recipe.gradient_checkpointing else layer
        values = (shape.layers * kept + 2 * layer) * self.size.value_bytes
        return tokens * (values + shape.stored_vocabulary * _LOGIT_BYTES / 2)
