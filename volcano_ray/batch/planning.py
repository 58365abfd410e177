"""Settles what a run will use, and starts Ray only once it is needed."""

import os
from dataclasses import replace

from volcano_ray.core.settings import Dtype, ModelSettings
from volcano_ray.methods.settings import Defaults, MethodSettings
from volcano_ray.runtime.cluster import connect, has_cluster
from volcano_ray.runtime.pool import SMALLEST_BLOCKS, Pool, plan_pool, served_pool, settle
from volcano_ray.runtime.private_ray import clear_leftovers

_GPU_DRIVERS = ("/dev/nvidiactl", "/dev/dxg", "/dev/kfd")  # NVIDIA's, WSL's and AMD's


class Plan:
    def __init__(
        self, model: ModelSettings, method: MethodSettings, replicas: int | None, served: str | None
    ) -> None:
        self.model, self._replicas, self._served = model, replicas, served
        self._pool: Pool | None = None
        wants_gpu = model.device != "cpu" and not model.endpoint
        counts_gpus = model.device == "cuda" or (
            wants_gpu and any(map(os.path.exists, _GPU_DRIVERS))
        )
        self.may_do_without_ray = not (
            served or counts_gpus or (replicas or 1) > 1 or has_cluster()
        )
        self.smallest_blocks = SMALLEST_BLOCKS["cpu"]
        if self.may_do_without_ray:
            clear_leftovers()
        self.model = settle(model, has_gpu=False) if self.may_do_without_ray else self.pool().model
        self.method = Defaults.of(self.model).fill(method)

    def keep_dtype(self, dtype: Dtype) -> None:
        """Fixes the dtype of a run that resumes, perhaps on hardware that prefers another."""
        self.model = replace(self.model, dtype=dtype)
        if self._pool:
            self._pool = replace(self._pool, model=replace(self._pool.model, dtype=dtype))

    def pool(self) -> Pool:
        if not self._pool:
            connect(self._served)
            self._pool = (
                served_pool(self._served) if self._served else plan_pool(self.model, self._replicas)
            )
        return self._pool
