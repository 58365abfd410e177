"""One worker's share of a model under DeepSpeed ZeRO-3. Every worker must make the same calls.

Every use of DeepSpeed's internals is here. pyproject.toml bounds its version for their sake.
"""

import math
import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import deepspeed
import torch
from pyarrow import fs
from torch import Tensor, distributed, nn
from transformers import get_cosine_schedule_with_warmup

from volcano_ray.core.errors import VolcanoError
from volcano_ray.models.families.base import Family
from volcano_ray.models.loading.weights import Weights
from volcano_ray.train.model import load_trainable, optimiser_for
from volcano_ray.train.packing import Pack
from volcano_ray.train.recipe import Recipe

_MOST_TRIES = 10
_OWNER = re.compile(r"zero_pp_rank_(\d+)_")  # in DeepSpeed's file names


class ShardedModel:
    def __init__(
        self,
        family: Family,
        weights: Weights,
        recipe: Recipe,
        steps: int,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # needs a C++ compiler
        self._device = device
        config = _config(family, recipe, device, dtype)
        model, self._tower = load_trainable(
            *(family, weights, recipe, device, dtype),
            building=partial(deepspeed.zero.Init, config_dict_or_path=config, dtype=dtype),
            fill=_fill_from_first,
        )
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
        for _ in range(_MOST_TRIES):  # in float16, an overflow skips the step and lowers the scale
            loss = self._accumulate(packs, tokens)
            if not math.isfinite(loss):
                break
            self._engine.step()
            if self._engine.was_step_applied():
                return {"loss": loss, "learning_rate": rate, "answer_tokens": int(tokens)}
        raise VolcanoError(
            "the loss or its gradient is not finite: lower --learning-rate, or change --dtype"
        )

    def _accumulate(self, packs: Sequence[Pack], tokens: float) -> float:
        scale = distributed.get_world_size() / tokens  # DeepSpeed averages over the workers
        total = torch.zeros((), device=self._device)
        for index, pack in enumerate(packs, 1):
            self._engine.set_gradient_accumulation_boundary(index == len(packs))
            loss = self._engine(pack, self._tower.features(pack))
            self._engine.backward(loss * scale)
            total += loss.detach()
        return self._reduced(total) / tokens

    @torch.no_grad()
    def evaluate(self, packs: Sequence[Pack]) -> tuple[float, float]:
        """The summed loss over all workers, and its number of tokens."""
        self._engine.eval()
        losses = [self._engine(pack, self._tower.features(pack)) for pack in self._padded(packs)]
        self._engine.train()
        return self._reduced(sum(losses)), self._reduced(sum(len(pack.targets) for pack in packs))

    def save(self, folder: str, state: dict[str, Any]) -> None:
        self._engine.save_checkpoint(
            folder, "shards", {"ours": state}, save_latest=False, exclude_frozen_parameters=True
        )

    def restore(self, folder: str) -> dict[str, Any]:
        return self._engine.load_checkpoint(folder, "shards", load_module_strict=False)[1]["ours"]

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


@contextmanager
def local_shard(filesystem: fs.FileSystem, checkpoint: str, rank: int) -> Iterator[str]:
    """A folder from which this rank can restore. Other ranks' files are not downloaded."""
    if isinstance(filesystem, fs.LocalFileSystem):
        yield checkpoint
        return
    found = filesystem.get_file_info(fs.FileSelector(checkpoint, recursive=True))
    with tempfile.TemporaryDirectory() as folder:
        for file in (each for each in found if each.is_file):
            copy = Path(folder, Path(file.path).relative_to(checkpoint))
            copy.parent.mkdir(parents=True, exist_ok=True)
            owner = _OWNER.search(file.base_name)
            if owner and int(owner[1]) != rank:
                copy.touch()  # DeepSpeed does not read it, but checks that it is there
            else:
                fs.copy_files(
                    file.path, str(copy), source_filesystem=filesystem, chunk_size=64 * 2**20
                )
        yield folder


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
