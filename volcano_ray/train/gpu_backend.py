"""Checks each worker's driver before Ray Train starts NCCL, which would fail with no reason."""

from dataclasses import dataclass
from typing import Any

from ray.train.backend import Backend
from ray.train.torch import TorchConfig
from ray.util.queue import Queue

from volcano_ray.engine import cuda_faults, hardware


@dataclass(kw_only=True)
class GpuConfig(TorchConfig):
    events: Queue  # takes the error that stops the run

    @property
    def backend_cls(self) -> type[Backend]:
        class Checking(super().backend_cls):  # type: ignore[misc]
            def on_start(self, worker_group: Any, backend_config: GpuConfig) -> None:
                worker_group.execute(_check_driver, backend_config.events)
                super().on_start(worker_group, backend_config)

        return Checking


def _check_driver(events: Queue) -> None:
    if fault := cuda_faults.driver_fault():
        events.put(hardware.unusable_gpu(fault))
