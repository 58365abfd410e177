"""What the cluster's nodes have, and whether they see the files that a job needs."""

import logging
import os
import socket
import sys
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from volcano_ray.core.errors import InputError
from volcano_ray.core.settings import ModelSettings
from volcano_ray.runtime.autoscaler import GPUS_VARIABLE, TRAINING, node_groups

_MOST_FOLDERS = 64
_NODE_ID, _KEPT_FOR = "ray.io/node-id", "kept-for"


class Nodes(NamedTuple):
    number: int
    cpus: int
    gpus: int


def cluster_nodes(*, for_training: bool = False) -> list[Nodes]:
    """The nodes that the autoscaler may run or, with no autoscaler, those that are up.

    Those that are kept for training are counted apart.
    """
    import ray

    alive = [(1, node["Resources"]) for node in ray.nodes() if node["Alive"]]
    choices = [
        [kind for kind in kinds if (TRAINING in kind[1]) == for_training]
        for kinds in (node_groups(), alive)
    ]

    def total(kinds: list[tuple[int, Any]]) -> tuple[float, ...]:
        return tuple(sum(n * each.get(name, 0) for n, each in kinds) for name in ("GPU", "CPU"))

    return [
        Nodes(number, int(resources.get("CPU", 0)), int(resources.get("GPU", 0)))
        for number, resources in max(choices, key=total)
    ]


def off_training_nodes() -> dict[str, str] | None:
    """A label selector. Without it, the autoscaler would start such a node for any eight GPUs."""
    return {_KEPT_FOR: f"!{TRAINING}"} if cluster_nodes(for_training=True) else None


def usable_gpus(nodes: Iterable[Nodes], model: ModelSettings) -> int:
    gpus = 0 if model.device == "cpu" or model.endpoint else sum(n.number * n.gpus for n in nodes)
    if sys.platform == "darwin" and model.device == "auto":
        gpus = 0  # Ray may count Apple's GPU, which has no CUDA
    if model.device == "cuda" and not gpus:
        raise InputError(
            "--device cuda was asked for, but the cluster cannot supply a GPU. "
            f"If its autoscaler can, set {GPUS_VARIABLE} to how many."
        )
    return gpus


def say_if_taken(count: int, each: Mapping[str, float]) -> None:
    """Warns if `count` actors must wait for resources that other work holds."""
    import ray

    free = ray.available_resources()
    for name, amount in each.items():
        if free.get(name, 0) < count * amount:
            logging.getLogger(__name__).warning(
                "Waiting for %g %s, of which %g are free. A node must start, or other work end.",
                *(count * amount, f"{name}s", free.get(name, 0)),
            )


def this_node() -> dict[str, str]:
    """A label selector that places a task or an actor on the current node."""
    import ray

    return {_NODE_ID: ray.get_runtime_context().get_node_id()}


class SharedPaths(NamedTuple):
    """Local paths that the driver sees and every worker needs: one from each folder."""

    paths: tuple[str, ...] = ()

    @classmethod
    def among(cls, model: ModelSettings, sources: Iterable[object]) -> SharedPaths:
        folders = [] if model.endpoint else [model.model, model.model_base, model.vision_tower]
        paths = [each for each in folders if each and os.path.isabs(each)]
        by_folder: dict[str, str] = {}
        for source in sources:
            if isinstance(source, str) and os.path.isabs(source):
                folder = os.path.dirname(source)
                if folder not in by_folder and os.path.exists(source):
                    by_folder[folder] = source
            if len(by_folder) == _MOST_FOLDERS:
                break
        return cls((*paths, *by_folder.values()))

    def check_here(self) -> None:
        """Raises if this node lacks one of the paths.

        Each worker does this as it starts, since its node may have joined late.
        """
        if complaint := self._complaint():
            raise InputError(complaint)

    def check_on_nodes(self, *, with_gpu: bool) -> None:
        import ray

        others = [
            {_NODE_ID: node["NodeID"]}
            for node in ray.nodes()
            if node["Alive"] and node["Resources"].get("GPU" if with_gpu else "CPU")
        ]
        look = ray.remote(num_cpus=0)(lambda: self._complaint())
        looks = [look.options(label_selector=n).remote() for n in others if n != this_node()]
        for answer in ray.wait(looks, num_returns=len(looks), timeout=30)[0] if looks else ():
            try:
                complaint = ray.get(answer)
            except ray.exceptions.RayError:  # the node has just left
                continue
            if complaint:
                raise InputError(complaint)

    def _complaint(self) -> str | None:
        unseen = next((path for path in self.paths if not os.path.exists(path)), None)
        return unseen and (
            f"{unseen} is on the driver's node, and the node {socket.gethostname()} cannot see "
            "it. Use a folder that every node mounts, or object storage (s3://)."
        )
