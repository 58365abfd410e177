"""Tries a plan on one of the nodes that will train, before any weights are downloaded."""

from typing import Any

from volcano_ray.core.errors import VolcanoError
from volcano_ray.train.data_loading import DataLoader, family_for
from volcano_ray.train.launch import WorkerPlan
from volcano_ray.train.memory import Machine, ModelSize, Plan
from volcano_ray.train.recipe import Recipe


class Probe:
    """Starts at once, and runs while the records are checked."""

    def __init__(self, loader: DataLoader, recipe: Recipe, workers: WorkerPlan) -> None:
        import ray

        others = dict(workers.resources)
        cpus, gpus = min(others.pop("CPU", 0), 1), others.pop("GPU", 0)
        task = ray.remote(
            num_cpus=cpus,
            num_gpus=gpus,
            resources=others,
            label_selector=workers.labels or {},
            max_calls=1,
        )(_planned)
        self._verdict = task.remote(loader, recipe, workers)

    def raise_if_refused(self) -> None:
        import ray

        if ray.wait([self._verdict], timeout=0)[0]:
            self.plan()

    def plan(self) -> Plan:
        import ray

        if isinstance(verdict := ray.get(self._verdict), VolcanoError):
            raise verdict
        return verdict


def _planned(loader: DataLoader, recipe: Recipe, workers: WorkerPlan) -> Any:
    import ray
    import torch

    from volcano_ray.engine import hardware
    from volcano_ray.runtime.ray_internals import node_memory
    from volcano_ray.train.export import check_exportable

    try:
        loader.keys.install()
        loader.paths.check_here()
        device = hardware.choose_device(loader.model.device)
        check_exportable(family := family_for(loader.model))
        dtype = getattr(torch, hardware.choose_dtype(loader.model.dtype, device))
        vision, projector = family.vision_counts()
        size = ModelSize(
            shape=family.shape,
            tower=vision - projector,
            projector=projector,
            value_bytes=dtype.itemsize,
        )
        here = ray.get_runtime_context().get_node_id()
        has = next(node["Resources"] for node in ray.nodes() if node["NodeID"] == here)
        machine = Machine(
            host_bytes=node_memory(),
            gpu_bytes=torch.cuda.mem_get_info(device)[1] if device.type == "cuda" else None,
            places=int(min(has[name] // each for name, each in workers.resources.items())) or 1,
        )
        plan = Plan(
            size=size,
            machine=machine,
            recipe=recipe,
            workers=workers.number,
            most_workers=workers.most,
        )
        plan.check()
    except VolcanoError as error:
        return error
    return plan
