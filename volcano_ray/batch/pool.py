"""Sizes the pool of replicas for the cluster, and maps units of work over it."""

from __future__ import annotations

import sys
import warnings
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

from volcano_ray.batch.keys import Keys
from volcano_ray.errors import InputError
from volcano_ray.methods import check_runs_remotely
from volcano_ray.models.identity import default_mode, pin
from volcano_ray.settings import MethodSettings, ModelSettings

if TYPE_CHECKING:
    from ray.data import Dataset

_MOST_THREADS = 16  # past this, a second CPU replica does better than a wider one
_MOST_NODES = 1000  # stands for an autoscaler with no limit


class Nodes(NamedTuple):
    number: int
    cpus: int
    gpus: int


@dataclass(frozen=True, kw_only=True)
class Pool:
    model: ModelSettings
    method: MethodSettings
    least: int
    most: int
    cpus: int
    gpus: int

    @property
    def block_rows(self) -> int:
        """A block takes whole images until it has this many questions."""
        return 8 if self.gpus else 4

    @property
    def blocks_at_once(self) -> int:
        """Enough that an engine has the next blocks' questions while one block's last ones end."""
        return 96 if self.gpus else 24

    def map(self, blocks: Dataset, worker: type) -> Dataset:
        from ray.data import ActorPoolStrategy

        # Ray 2.61 deprecates `max_task_retries` and offers nothing in its place.
        warnings.filterwarnings("ignore", "`ray_remote_args` is deprecated")
        return blocks.map_batches(
            worker,
            batch_size=None,
            batch_format="pyarrow",
            fn_constructor_kwargs={
                "model": self.model,
                "method": self.method,
                "keys": Keys(self.model),
            },
            compute=ActorPoolStrategy(
                min_size=self.least,
                max_size=self.most,
                max_concurrent_calls_per_actor=self.blocks_at_once,
            ),
            num_cpus=self.cpus,
            num_gpus=self.gpus,
            max_task_retries=3,  # Ray's default retries a fatal block for ever
        )


def plan_pool(model: ModelSettings, method: MethodSettings, replicas: int | None) -> Pool:
    """Settles the model, the mode and the resources. Ray must be connected."""
    if replicas is not None and replicas < 1:
        raise InputError("--replicas must be at least 1")
    nodes = _nodes()
    gpus = 0 if model.device == "cpu" or model.endpoint else sum(n.number * n.gpus for n in nodes)
    if sys.platform == "darwin" and model.device == "auto":
        gpus = 0  # Ray may count Apple's GPU, which has no CUDA
    if model.device == "cuda" and not gpus:
        raise InputError("--device cuda was asked for, but the cluster cannot supply a GPU")
    model = pin(model, has_gpu=gpus > 0)
    mode = method.mode or default_mode(model)
    cpus, most = 0, 1
    if model.endpoint:
        check_runs_remotely(mode)
        replicas = 1  # so that --concurrency bounds the whole run
    elif gpus:
        model, most = replace(model, device="cuda"), gpus
        if replicas and replicas > gpus:
            raise InputError(f"--replicas {replicas} needs more GPUs than the cluster's {gpus}")
    else:
        threads, most = _cpu_replicas(nodes, model.threads, replicas)
        # One CPU stays unbooked on each node, or Ray Data's own tasks would wait for ever.
        model, cpus = replace(model, device="cpu", threads=threads), threads - 1
    return Pool(
        model=model,
        method=replace(method, mode=mode),
        least=replicas or 1,
        most=replicas or most,
        cpus=cpus,
        gpus=min(gpus, 1),
    )


def _cpu_replicas(nodes: list[Nodes], threads: int | None, replicas: int | None) -> tuple[int, int]:
    """Each replica's threads, and how many such replicas fit."""
    widest = max(each.cpus for each in nodes)
    if threads and threads > widest:
        raise InputError(f"--threads {threads} is more than any node's {widest} CPUs")

    def fitting(width: int) -> int:
        return sum(each.number * (each.cpus // width) for each in nodes)

    widths = [threads] if threads else range(min(widest, _MOST_THREADS), 0, -1)
    width = next((width for width in widths if fitting(width) >= (replicas or 1)), 1)
    return width, max(1, fitting(width))


def _nodes() -> list[Nodes]:
    """The nodes that the autoscaler may run or, with no autoscaler, those that are up."""
    import ray
    from ray._private.state import state

    config = state.get_cluster_config()
    groups = [
        (_MOST_NODES if group.max_count < 0 else group.max_count, group.resources)
        for group in (config.node_group_configs if config else ())
        if group.max_count
    ]
    alive = [(1, node["Resources"]) for node in ray.nodes() if node["Alive"]]

    def total(kinds: list[tuple[int, Any]]) -> tuple[float, ...]:
        return tuple(sum(n * each.get(name, 0) for n, each in kinds) for name in ("GPU", "CPU"))

    return [
        Nodes(number, int(resources.get("CPU", 0)), int(resources.get("GPU", 0)))
        for number, resources in max(groups, alive, key=total)
    ]
