"""Sizes the pool of replicas for the cluster, and maps units of work over it."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from volcano_ray.batch.served import find_served
from volcano_ray.batch.shelf import Shelf
from volcano_ray.batch.worker import Orders
from volcano_ray.errors import InputError
from volcano_ray.methods import check_runs_remotely
from volcano_ray.models.identity import default_mode, pin
from volcano_ray.runtime.keys import Keys
from volcano_ray.runtime.nodes import Nodes, SharedPaths, cluster_nodes, say_if_taken, usable_gpus
from volcano_ray.settings import MethodSettings, ModelSettings

if TYPE_CHECKING:
    from ray.data import Dataset

_MOST_THREADS = 16  # past this, a second CPU replica does better than a wider one
_ROUNDS_WORTH_A_REPLICA = 4  # of as many blocks as it takes at once


@dataclass(frozen=True, kw_only=True)
class Pool:
    model: ModelSettings
    method: MethodSettings
    least: int
    most: int
    cpus: int
    gpus: int
    served: str | None = None  # the name of a `serve`, whose replicas one actor then feeds
    served_replicas: int = 1

    @property
    def block_rows(self) -> int:
        """A block takes whole images until it has this many questions."""
        return 8 if self.model.device == "cuda" else 4

    @property
    def blocks_at_once(self) -> int:
        """Enough that an engine has the next blocks' questions while one block's last ones end."""
        return min((96 if self.model.device == "cuda" else 24) * self.served_replicas, 1024)

    def sized_for(self, questions: int) -> Pool:
        """Ray Data grows a pool only on the nodes that are up. A replica that waits starts one."""
        worth = questions // (_ROUNDS_WORTH_A_REPLICA * self.blocks_at_once * self.block_rows)
        return replace(self, least=max(self.least, min(worth, self.most)))

    def map(
        self, blocks: Dataset, worker: type, paths: SharedPaths, shelf: Shelf | None = None
    ) -> Dataset:
        from ray.data import ActorPoolStrategy

        if not self.served:
            paths.check_on_nodes(with_gpu=self.gpus > 0)
        keys = Keys.of(self.model)
        orders = Orders(
            model=self.model,
            method=self.method,
            keys=keys,
            paths=paths,
            shelf=shelf,
            served=self.served,
        )
        return blocks.map_batches(
            worker,
            batch_size=None,
            batch_format="pyarrow",
            fn_constructor_args=(orders,),
            compute=ActorPoolStrategy(
                min_size=self.least,
                max_size=self.most,
                max_concurrent_calls_per_actor=self.blocks_at_once,
            ),
            num_cpus=self.cpus,
            num_gpus=self.gpus,
        )


def served_pool(name: str, method: MethodSettings) -> Pool:
    model, replicas = find_served(name)
    method = replace(method, mode=method.mode or default_mode(model))
    sizes = {"least": 1, "most": 1, "cpus": 0, "gpus": 0}
    return Pool(model=model, method=method, served=name, served_replicas=replicas, **sizes)


def plan_pool(
    model: ModelSettings, method: MethodSettings, replicas: int | None, least: int | None = None
) -> Pool:
    """Settles the model, the mode and the resources. Ray must be connected.

    With `least`, the pool grows from that many, and `replicas` is only its limit.
    """
    if replicas is not None and replicas < 1:
        raise InputError("--replicas must be at least 1")
    nodes = cluster_nodes()
    gpus = usable_gpus(nodes, model)
    model = pin(model, has_gpu=gpus > 0)
    mode = method.mode or default_mode(model)
    cpus, most, needed = 0, 1, replicas or least or 1
    if model.endpoint:
        check_runs_remotely(mode)
        replicas = 1  # so that --concurrency bounds the whole run
    elif gpus:
        model, most = replace(model, device="cuda"), gpus
        if needed > gpus:
            raise InputError(f"{needed} replicas need more GPUs than the cluster's {gpus}")
    else:
        threads, most = cpu_replicas(nodes, model.threads, needed)
        # One CPU stays unbooked on each node, or Ray Data's own tasks would wait for ever.
        model, cpus = replace(model, device="cpu", threads=threads), threads - 1
    least = least or replicas or 1
    say_if_taken(least, {"CPU": cpus, "GPU": min(gpus, 1)})
    return Pool(
        model=model,
        method=replace(method, mode=mode),
        least=least,
        most=replicas or most,
        cpus=cpus,
        gpus=min(gpus, 1),
    )


def cpu_replicas(nodes: list[Nodes], threads: int | None, replicas: int) -> tuple[int, int]:
    """Each replica's threads, and how many such replicas fit."""
    widest = max(each.cpus for each in nodes)
    if threads and threads > widest:
        raise InputError(f"--threads {threads} is more than any node's {widest} CPUs")

    def fitting(width: int) -> int:
        return sum(each.number * (each.cpus // width) for each in nodes)

    widths = [threads] if threads else range(min(widest, _MOST_THREADS), 0, -1)
    if width := next((width for width in widths if fitting(width) >= replicas), None):
        return width, fitting(width)
    raise InputError(
        f"{replicas} replicas need {replicas * (threads or 1)} CPUs, and the cluster has room for "
        f"{fitting(threads or 1)}"
    )
