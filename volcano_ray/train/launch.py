"""Places the workers on the cluster, and follows them from the driver."""

import queue
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import replace
from typing import Any, NamedTuple

from volcano_ray.core import storage
from volcano_ray.core.errors import InputError, VolcanoError
from volcano_ray.core.settings import CPU_MODEL, ModelSettings
from volcano_ray.models.identity import pin
from volcano_ray.runtime.autoscaler import TRAINING
from volcano_ray.runtime.nodes import cluster_nodes, off_training_nodes, say_if_taken, usable_gpus
from volcano_ray.runtime.pool import cpu_replicas
from volcano_ray.train.worker import CHECKPOINTS, TrainLoop

GPU_BASE_MODEL = "liuhaotian/llava-v1.5-7b"
_PAPER_S_GPUS = 8
_MOST_FAILURES = 3


class WorkerPlan(NamedTuple):
    model: ModelSettings
    number: int
    resources: dict[str, float]
    most: int  # the GPUs, or else the nodes
    labels: dict[str, str] | None = None


def plan_workers(model: ModelSettings, number: int | None) -> WorkerPlan:
    nodes, kept = cluster_nodes(), cluster_nodes(for_training=True)
    kept_gpus = usable_gpus(kept, replace(model, device="auto")) * (model.device != "cpu")
    # Several workers go where GPUs are linked. One alone does not start so large a node.
    is_kept = (number or 1) <= kept_gpus and (number != 1 or not any(n.gpus for n in nodes))
    gpus = kept_gpus if is_kept else usable_gpus(nodes, model)
    name = model.model or (GPU_BASE_MODEL if gpus else CPU_MODEL)
    model = pin(replace(model, model=name, backend="engine"), has_gpu=gpus > 0)
    if gpus and number and number > gpus:
        raise InputError(
            f"--workers {number} needs more GPUs than the cluster's {max(gpus, kept_gpus)}"
        )
    if gpus:
        each = {"GPU": 1.0} | ({TRAINING: 1.0} if is_kept else {})
        workers = WorkerPlan(
            *(replace(model, device="cuda"), number or min(gpus, _PAPER_S_GPUS), each, gpus),
            None if is_kept else off_training_nodes(),
        )
    else:
        threads, _ = cpu_replicas(nodes, model.threads, number or 1)
        workers = WorkerPlan(
            replace(model, device="cpu", threads=threads),
            number or 1,
            {"CPU": threads},
            sum(each.number for each in nodes if each.cpus),
        )
    say_if_taken(workers.number, workers.resources)
    return workers


def run_workers(loop: TrainLoop, workers: WorkerPlan) -> Iterator[list[dict[str, Any]]]:
    """Trains, and yields steps' figures. After a restart, they come again from the first."""
    from ray.train import CheckpointConfig, FailureConfig, RunConfig, ScalingConfig
    from ray.train.torch import TorchTrainer

    from volcano_ray.train.gpu_backend import GpuConfig

    filesystem, path = storage.resolve(loop.out)
    on_gpus = "GPU" in workers.resources
    trainer = TorchTrainer(
        lambda: loop(),
        torch_config=GpuConfig(events=loop.events) if on_gpus else None,
        scaling_config=ScalingConfig(  # type: ignore[call-arg]
            num_workers=workers.number,
            use_gpu=on_gpus,
            resources_per_worker=workers.resources,
            label_selector=workers.labels,
        ),
        # Under the same name, it goes on from its last checkpoint. mypy sees the older class.
        run_config=RunConfig(  # type: ignore[call-arg]
            name=CHECKPOINTS,
            storage_path=path,
            storage_filesystem=filesystem,
            checkpoint_config=CheckpointConfig(num_to_keep=1),
            failure_config=FailureConfig(max_failures=_MOST_FAILURES),
            # DeepSpeed would take a GPU that the node has and the job did not book.
            worker_runtime_env={"env_vars": {"DS_ACCELERATOR": workers.model.device}},
        ),
    )
    fitted: Future[object] = Future()

    def fit() -> None:
        try:
            fitted.set_result(trainer.fit())
        except BaseException as error:
            fitted.set_exception(error)

    # Off the main thread, where Ray Train would turn Ctrl-C into exit status 0.
    threading.Thread(target=fit, daemon=True).start()
    while not (fitted.done() and loop.events.empty()):
        try:
            event = loop.events.get(timeout=1)
        except queue.Empty:
            continue
        if isinstance(event, VolcanoError):
            raise event
        yield event
    if error := fitted.exception():
        raise VolcanoError(f"training stopped. The same command resumes it.\n{error}")
