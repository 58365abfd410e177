"""A resumable training run: from records to a folder that holds the model."""

import hashlib
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

from volcano_ray.core import storage
from volcano_ray.core.settings import ModelSettings
from volcano_ray.models.identity import is_trained_for_volcano
from volcano_ray.runs import identity
from volcano_ray.runs.folder import MANIFEST, SUMMARY_FORMAT, RunFolder, json_line
from volcano_ray.runtime.cluster import connect
from volcano_ray.runtime.keys import Keys
from volcano_ray.runtime.nodes import SharedPaths, this_node
from volcano_ray.runtime.watcher import Watcher
from volcano_ray.train.corpus import Corpus, image_digest
from volcano_ray.train.data_loading import DataLoader
from volcano_ray.train.launch import WorkerPlan, plan_workers, run_workers
from volcano_ray.train.probe import Probe
from volcano_ray.train.recipe import SPEED_ONLY, Recipe
from volcano_ray.train.worker import CHECKPOINTS, TrainLoop


def train(
    training: Corpus,
    validation: Corpus,
    model: ModelSettings,
    recipe: Recipe,
    *,
    out: str | None,
    workers: int | None,
    watcher: Watcher,
) -> dict[str, Any]:
    began = time.monotonic()
    connect()
    plan = plan_workers(model, workers)
    chosen = {k: v for k, v in asdict(recipe).items() if k not in SPEED_ONLY}
    chosen |= {"data": training.digest(), "validation": validation.digest()}
    manifest = identity.identify("train", plan.model, chosen)
    settings = manifest["settings"] | {"workers": plan.number}
    # At 00078d7, the number of workers was part of a default folder's name.
    if storage.is_folder(earlier := identity.run_location(out, manifest | {"settings": settings})):
        out = earlier
    manifest["image_content"] = image_digest([*training.all, *validation.all])
    with identity.claimed(
        "training", out, manifest, lambda it: it.read("summary.json") or _has_checkpoint(it)
    ) as folder:
        watcher.announce(folder.location, plan.model)
        if folder.read("summary.json"):
            folder.remove(CHECKPOINTS)
            return folder.summary()
        loop, steps = _prepare(folder, training, validation, plan, recipe, watcher)
        history: dict[int, dict[str, Any]] = {}
        watcher.begin("steps", 0, steps)
        with _tensorboard(folder) as board:
            for event in run_workers(loop, plan):
                for figures in event:
                    if figures["step"] not in history:  # a restart repeats steps
                        for name in figures.keys() - {"step"}:
                            board.add_scalar(name, figures[name], figures["step"])
                    history[figures["step"]] = figures
                if event:
                    last = event[-1]
                    watcher.advance(last["step"], 1 / last["seconds"], f"loss {last['loss']:.3f}")
        folder.write("losses.jsonl", map(json_line, history.values()))
        seconds = sum(figures["seconds"] for figures in history.values())
        summary = {
            "format": SUMMARY_FORMAT,
            "task": "train",
            "out": folder.location,
            **training.tally(),
            "validation": validation.tally() if validation.all else None,
            "steps": steps,
            "metrics": {k: v for k, v in history[steps].items() if k.endswith("loss")},
            "groups": {},
            "official": None,
            "trained_for_volcano": loop.trained_for_volcano,
            "settings": settings,
            "model_revision": plan.model.revision,
            "timings": {
                "total_seconds": time.monotonic() - began,
                "training_seconds": seconds,
                "samples_per_second": len(training.usable) * recipe.epochs / seconds,
            },
        }
        folder.write_summary(summary)
        folder.remove(CHECKPOINTS)
    return summary


def _prepare(
    folder: RunFolder,
    training: Corpus,
    validation: Corpus,
    plan: WorkerPlan,
    recipe: Recipe,
    watcher: Watcher,
) -> tuple[TrainLoop, int]:
    import ray
    from ray.util.queue import Queue

    model, corpora = plan.model, {"--data": training, "--validation": validation}
    images = (image for corpus in corpora.values() for r in corpus.all for image in r.images)
    paths = SharedPaths.among(model, (f"{folder.location}/{MANIFEST}", *images))
    paths.check_on_nodes(with_gpu=False)
    loader = DataLoader(model, Keys.of(model), paths, recipe.max_length)
    probe = Probe(loader, recipe, plan)

    def advance(done: int) -> None:
        probe.raise_if_refused()
        watcher.advance(done)

    for flag, corpus in corpora.items():
        if corpus.all or corpus is training:
            watcher.begin("records checked", 0, len(corpus.all))
            corpus.measure(loader, advance)
            corpus.check_not_empty(flag)
            watcher.account(corpus.tally())
    folder.write("dropped.jsonl", map(json_line, training.problems() + validation.problems()))
    size, workers = recipe.batch_size, plan.number
    shares = training.shares(size, recipe.epochs, recipe.seed, workers)
    loop = TrainLoop(
        loader=loader,
        recipe=recipe,
        training=list(map(ray.put, shares)),
        validation=list(map(ray.put, validation.shares(size, 1, 0, workers))),
        usable=hashlib.sha256(ascii(list(training.usable)).encode()).hexdigest(),
        shards_base=probe.plan().shards_base,
        out=folder.location,
        trained_for_volcano=training.teaches_volcano() or is_trained_for_volcano(model),
        events=Queue(actor_options={"num_cpus": 0, "label_selector": this_node()}),
    )
    return loop, len(shares[0])


def _has_checkpoint(folder: RunFolder) -> bool:
    names = storage.list_files(f"{folder.location}/{CHECKPOINTS}", recursive=True)
    return any(name.endswith(".pt") for name in names)


@contextmanager
def _tensorboard(folder: RunFolder) -> Iterator[Any]:
    """A TensorBoard writer. A local log is live; one in object storage is copied at the end."""
    from tensorboardX import SummaryWriter

    folder.remove("tensorboard")  # a resumed run logs its earlier steps again
    logs = f"{folder.location}/tensorboard"
    with tempfile.TemporaryDirectory() as scratch:
        try:
            with SummaryWriter(scratch if "://" in logs else logs, flush_secs=10) as board:
                yield board
        finally:
            storage.move_files(scratch, logs)
