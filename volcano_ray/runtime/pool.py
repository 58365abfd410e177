"""Sizes the pool of replicas for the cluster, and maps units of work over it."""

from dataclasses import dataclass, replace
from math import ceil
from typing import TYPE_CHECKING

from volcano_ray.core.errors import InputError
from volcano_ray.core.settings import ModelSettings
from volcano_ray.methods.settings import MethodSettings
from volcano_ray.models.identity import pin
from volcano_ray.runtime.grouping import BlockSize
from volcano_ray.runtime.keys import Keys
from volcano_ray.runtime.ledger import Ledger
from volcano_ray.runtime.nodes import (
    Nodes,
    SharedPaths,
    cluster_nodes,
    off_training_nodes,
    say_if_taken,
    usable_gpus,
)
from volcano_ray.runtime.packed import forget_old_blocks
from volcano_ray.runtime.replicas import WorkerConfig
from volcano_ray.runtime.served import find_served

if TYPE_CHECKING:
    from ray.data import Dataset

_MOST_THREADS = 16  # past this, a second CPU replica does better than a wider one
_ROUNDS_WORTH_A_REPLICA = 4  # of as many blocks as it takes at once
SMALLEST_BLOCKS = {"cpu": BlockSize(4), "cuda": BlockSize(8)}
# Enough that an engine has the next blocks' questions while one block's last ones end.
_BLOCKS_AT_ONCE = {"cpu": 24, "cuda": 96}
# Each block costs Ray some milliseconds, so a large job has larger ones, and fewer at once.
_BLOCKS_FOR_A_REPLICA, _MOST_GROWTH = 256, 8
_PIECES_OF_A_SHARE = 6
# Of the blocks that the replicas have room for. Ray's own bounds lie beyond what we let them take.
_GROW_ABOVE, _SHRINK_BELOW = 0.6, 0.25


@dataclass(frozen=True, kw_only=True)
class Pool:
    model: ModelSettings
    least: int
    most: int
    cpus: int
    gpus: int
    block_size: BlockSize
    blocks_at_once: int
    is_fixed: bool = True
    takes_new_nodes: bool = False  # and so may grow past `most`
    labels: dict[str, str] | None = None  # select the nodes
    served: str | None = None  # the name of a `serve`, whose replicas one actor then feeds

    @property
    def rows_at_once(self) -> int:
        return self.blocks_at_once * self.block_size.least

    def sized_for(self, questions: int) -> Pool:
        """The pool with replicas and blocks sized for this many questions.

        Ray Data grows a pool only on the nodes that are up. A replica that waits starts one.
        """
        worth = questions // (_ROUNDS_WORTH_A_REPLICA * self.rows_at_once)
        least = max(self.least, min(worth, self.most))
        rows, of_an_image = self.block_size
        growth = min(max(questions // (least * rows * _BLOCKS_FOR_A_REPLICA), 1), _MOST_GROWTH)
        if least > 1:
            of_an_image = min(max(questions // (least * _PIECES_OF_A_SHARE), 1), of_an_image)
        pool = replace(
            self,
            least=least,
            block_size=BlockSize(min(rows * growth, of_an_image), of_an_image),
            blocks_at_once=min(ceil(1.6 * self.blocks_at_once / growth), self.blocks_at_once),
        )
        return pool._open_to_new_nodes() if questions > self.rows_at_once else pool

    def _open_to_new_nodes(self) -> Pool:
        """Lets a pool of CPU replicas grow onto nodes that join later.

        With no limit of its own, only a CPU replica that books all its threads is kept apart.
        """
        import ray

        if self.is_fixed or self.gpus:
            return self
        threads = self.model.threads or 1
        if ray.available_resources().get("CPU", 0) < self.least * threads:
            return self
        return replace(self, cpus=threads, takes_new_nodes=True)

    def map(
        self,
        blocks: Dataset,
        worker: type,
        method: MethodSettings,
        paths: SharedPaths,
        *arguments: object,
        ledger: Ledger | None = None,
    ) -> Dataset:
        """Maps blocks over a pool of `worker` actors, each made of a config and the `arguments`."""
        from ray.data import ActorPoolStrategy

        if not self.served:
            paths.check_on_nodes(with_gpu=self.gpus > 0)
        config = WorkerConfig(
            model=self.model,
            method=method,
            keys=Keys.of(self.model),
            paths=paths,
            ledger=ledger or Ledger(),
            starting=self.least,
            served=self.served,
        )
        answered = blocks.map_batches(
            worker,
            batch_size=1,  # a packed block. With a GPU, Ray Data refuses None
            batch_format="pyarrow",
            fn_constructor_args=(config, *arguments),
            compute=ActorPoolStrategy(
                min_size=self.least,
                max_size=None if self.takes_new_nodes else self.most,
                max_concurrent_calls_per_actor=self.blocks_at_once,
                max_tasks_in_flight_per_actor=self.blocks_at_once,  # none waits in a busy one
            ),
            num_cpus=self.cpus,
            num_gpus=self.gpus,
            label_selector=self.labels,
        )
        scaling = answered.context.autoscaling_config
        scaling.actor_pool_util_upscaling_threshold = _GROW_ABOVE
        scaling.actor_pool_util_downscaling_threshold = _SHRINK_BELOW
        forget_old_blocks(answered)
        return answered


def served_pool(name: str) -> Pool:
    model, replicas = find_served(name)
    return Pool(
        model=model,
        least=1,
        most=1,
        cpus=0,
        gpus=0,
        block_size=SMALLEST_BLOCKS[model.device],
        blocks_at_once=min(_BLOCKS_AT_ONCE[model.device] * replicas, 1024),
        served=name,
    )


def settle(model: ModelSettings, *, has_gpu: bool) -> ModelSettings:
    """Fills in the model, its revision and its device."""
    model = pin(model, has_gpu=has_gpu)
    return model if model.endpoint else replace(model, device="cuda" if has_gpu else "cpu")


def plan_pool(model: ModelSettings, replicas: int | None, least: int | None = None) -> Pool:
    """Settles the model and the resources. Ray must be connected.

    With `least`, the pool grows from that many, and `replicas` is only its limit.
    """
    if replicas is not None and replicas < 1:
        raise InputError("--replicas must be at least 1")
    nodes = cluster_nodes()
    gpus = usable_gpus(nodes, model)
    model = settle(model, has_gpu=gpus > 0)
    cpus, most, needed = 0, gpus, replicas or least or 1
    if model.endpoint:
        replicas = 1  # so that --concurrency bounds the whole run
    elif not gpus:
        threads, most = cpu_replicas(nodes, model.threads, needed)
        # One CPU stays unbooked on each node, or a user's own Ray Data tasks would wait for ever.
        model, cpus = replace(model, threads=threads), threads - 1
    elif needed > gpus:
        raise InputError(f"{needed} replicas need more GPUs than the cluster's {gpus}")
    least, device = least or replicas or 1, "cuda" if gpus else "cpu"
    say_if_taken(least, {"CPU": cpus, "GPU": min(gpus, 1)})
    return Pool(
        model=model,
        least=least,
        most=replicas or most,
        cpus=cpus,
        gpus=min(gpus, 1),
        block_size=SMALLEST_BLOCKS[device],
        blocks_at_once=_BLOCKS_AT_ONCE[device],
        is_fixed=bool(replicas),
        takes_new_nodes=bool(gpus) and not replicas,
        labels=off_training_nodes(),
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
