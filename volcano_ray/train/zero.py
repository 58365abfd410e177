"""One worker's share of a model under DeepSpeed ZeRO-3. Every worker must make the same calls.

Every use of DeepSpeed's internals is here or in shards.py. pyproject.toml bounds its version.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import deepspeed
import torch
from torch import Tensor, distributed, nn
from transformers import get_cosine_schedule_with_warmup

from volcano_ray.core.errors import VolcanoError
from volcano_ray.models.families.base import Family
from volcano_ray.models.loading.weights import Weights
from volcano_ray.train.model import load_trainable, optimiser_for
from volcano_ray.train.packing import Pack
from volcano_ray.train.recipe import Recipe

if TYPE_CHECKING:
    from volcano_ray.train.shards import Shards

_MOST_TRIES = 10


class ShardedModel:
    def __init__(
        self,
        family: Family,
        weights: Weights,
        recipe: Recipe,
        steps: int,
        device: torch.device,
        dtype: torch.dtype,
        *,
        shards_base: bool = True,
    ) -> None:
        """Without `shards_base`, each worker keeps all that a LoRA leaves frozen."""
        # cuDNN's attention would plan anew for each pack's length.
        torch.backends.cuda.enable_cudnn_sdp(False)
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # needs a C++ compiler
        self._device = device
        config = _config(family, recipe, device, dtype)
        sharding = partial(deepspeed.zero.Init, config_dict_or_path=config, dtype=dtype)
        model, self._tower = load_trainable(
            *(family, weights, recipe, device, dtype),
            building=sharding if shards_base else None,
            fill=_fill_from_first,
        )
        if not shards_base:
            _hide_frozen(model)
        # A layer is gathered as one: a LoRA has many small modules, and each would get hooks.
        deepspeed.utils.set_z3_leaf_modules(model, [type(model.text.layers[0])])
        optimiser = optimiser_for(model, recipe)
        # Rounded down: the first step of a warm-up learns nothing, and may be the only one.
        warm_up = min(int(recipe.warmup_ratio * steps), steps - 1)
        self._engine = deepspeed.initialize(
            model=model,
            optimizer=optimiser,
            lr_scheduler=get_cosine_schedule_with_warmup(optimiser, warm_up, steps),
            config=config,
        )[0]
        self._engine.optimizer.loss_scaler.raise_error_at_min_scale = False  # `step` says more

    def step(self, packs: Sequence[Pack]) -> dict[str, float]:
        """Learns from this worker's part of a global batch, whose mean loss it gives."""
        rate, packs = self._engine.get_lr()[0], self._padded(packs)
        tokens = self._reduced(sum(len(pack.targets) for pack in packs))
        weight = self._reduced(sum(sum(pack.weights) for pack in packs))
        for _ in range(_MOST_TRIES):  # in float16, an overflow skips the step and lowers the scale
            loss = self._accumulate(packs, weight)
            if not math.isfinite(loss):
                break
            self._engine.step()
            if self._engine.was_step_applied():
                return {"loss": loss, "learning_rate": rate, "answer_tokens": int(tokens)}
        raise VolcanoError(
            "the loss or its gradient is not finite: lower --learning-rate, or change --dtype"
        )

    def _accumulate(self, packs: Sequence[Pack], weight: float) -> float:
        scale = distributed.get_world_size() / weight  # DeepSpeed averages over the workers
        total = torch.zeros((), device=self._device)
        for index, pack in enumerate(packs, 1):
            self._engine.set_gradient_accumulation_boundary(index == len(packs))
            loss = self._engine(pack, self._tower.features(pack))
            self._engine.backward(loss * scale)
            total += loss.detach()
        return self._reduced(total) / weight

    @torch.no_grad()
    def evaluate(self, packs: Sequence[Pack]) -> tuple[float, float]:
        """The summed loss over all workers, and the sum of its weights."""
        self._engine.eval()
        losses = [self._engine(pack, self._tower.features(pack)) for pack in self._padded(packs)]
        self._engine.train()
        return self._reduced(sum(losses)), self._reduced(sum(sum(pack.weights) for pack in packs))

    def save(self, folder: str, state: dict[str, Any]) -> None:
        self._engine.save_checkpoint(
            folder, "shards", {"ours": state}, save_latest=False, exclude_frozen_parameters=True
        )

    @torch.no_grad()
    def restore(self, saved: Shards) -> dict[str, Any]:
        """Takes this worker's slices, whatever the number of workers that saved them."""
        zero, rank = self._engine.optimizer, distributed.get_rank()
        names = {id(each): name for name, each in self._engine.module.named_parameters()}

        def flat(parameters: Sequence[Any], state: str) -> Tensor:
            sizes = ((names[id(each)], each.partition_numel()) for each in parameters)
            return torch.cat([saved.part(name, state, rank, size) for name, size in sizes])

        theirs, adam = saved.optimiser["optimizer_state_dict"], zero.state_dict()
        adam = adam["optimizer_state_dict"]
        for group, then in zip(adam["param_groups"], theirs["param_groups"], strict=True):
            group["lr"] = then["lr"]
        adam["state"] = {
            index: {"step": theirs["state"][0]["step"].clone()}
            | {moment: flat(parameters, moment) for moment in ("exp_avg", "exp_avg_sq")}
            for index, parameters in enumerate(zero.fp16_groups)
        }
        ours = saved.optimiser | {
            "optimizer_state_dict": adam,
            "fp32_flat_groups": (flat(parameters, "master") for parameters in zero.fp16_groups),
        }
        zero.checkpoint_event_prologue()
        zero.load_state_dict({rank: ours}, load_from_fp32_weights=True)
        zero.checkpoint_event_epilogue()
        self._engine.lr_scheduler.load_state_dict(saved.run["lr_scheduler"])
        return saved.run["ours"]

    def gather(self) -> dict[str, Tensor]:
        """The trained tensors, whole, on the first worker."""
        gathered = {}
        for name, parameter in self._engine.module.named_parameters():
            if parameter.requires_grad:
                with deepspeed.zero.GatheredParameters(parameter):
                    if distributed.get_rank() == 0:
                        gathered[name] = parameter.detach().to("cpu", copy=True)
        return gathered

    def _padded(self, packs: Sequence[Pack]) -> list[Pack]:
        most = int(self._reduced(len(packs), distributed.ReduceOp.MAX))
        return [*packs, *[Pack.idle()] * (most - len(packs))]

    def _reduced(self, value: float | Tensor, how: Any = distributed.ReduceOp.SUM) -> float:
        shared = torch.as_tensor(value, dtype=torch.float64, device=self._device)
        distributed.all_reduce(shared, how)
        return shared.item()


def _hide_frozen(model: nn.Module) -> None:
    """Makes frozen weights buffers, which ZeRO leaves whole on each worker."""
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            if not parameter.requires_grad:
                delattr(module, name)
                module.register_buffer(name, parameter.detach(), persistent=False)


def _fill_from_first(parameter: nn.Parameter, weights: Weights, name: str) -> None:
    """Loads a parameter on the first worker. Its error is raised on all, or they would wait."""
    failure: list[VolcanoError | None] = [None]
    with deepspeed.zero.GatheredParameters(parameter, modifier_rank=0):
        if distributed.get_rank() == 0:
            try:
                parameter.copy_(weights.take(name, *parameter.shape))
            except VolcanoError as error:
                failure = [error]
        else:
            weights.discard(lambda other: other == name)
    distributed.broadcast_object_list(failure)
    if failure[0]:
        raise failure[0]
    if not hasattr(parameter, "ds_id"):  # a sharded one was sent as its context ended
        distributed.broadcast(parameter.data, 0)


def _config(
    family: Family, recipe: Recipe, device: torch.device, dtype: torch.dtype
) -> dict[str, Any]:
    width = family.shape.width
    zero: dict[str, Any] = {  # sized as transformers' integration sizes them
        "stage": 3,
        "overlap_comm": device.type == "cuda",
        "reduce_bucket_size": width**2,
        "stage3_prefetch_bucket_size": int(0.9 * width**2),
        "stage3_param_persistence_threshold": 10 * width,
    }
    if recipe.offload:
        on_cpu = {"device": "cpu", "pin_memory": device.type == "cuda"}
        zero |= {"offload_optimizer": on_cpu, "offload_param": on_cpu}
    return {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": 1.0,
        "bf16": {"enabled": dtype == torch.bfloat16},
        "fp16": {"enabled": dtype == torch.float16, "initial_scale_power": 8},
        "data_types": {"grad_accum_dtype": "fp32"},
        "zero_optimization": zero,
        "zero_force_ds_cpu_optimizer": False,  # torch's fused AdamW needs no compiler
    }
