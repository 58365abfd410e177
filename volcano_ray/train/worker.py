"""What each of Ray Train's workers does."""

from __future__ import annotations

import tempfile
import time
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from volcano_ray.batch.worker import physical_threads
from volcano_ray.errors import VolcanoError
from volcano_ray.train.feed import Feed
from volcano_ray.train.recipe import Recipe

if TYPE_CHECKING:
    from ray import ObjectRef
    from ray.util.queue import Queue

    from volcano_ray.train.zero import ShardedStudent


@dataclass(frozen=True, kw_only=True)
class Assignment:
    feed: Feed
    recipe: Recipe
    training: list[ObjectRef]  # for each worker, its records in each step
    validation: list[ObjectRef]
    out: str
    knows_the_loop: bool
    events: Queue  # takes lists of steps' figures, or the error that stops the run

    def __call__(self) -> None:
        try:
            self._train()
        except VolcanoError as error:  # Ray Train would try again, to no purpose
            self.events.put(error)

    def _train(self) -> None:
        self.feed.keys.install()
        self.feed.paths.check_here()
        import ray.train
        import torch

        from volcano_ray.engine import hardware
        from volcano_ray.models.checkpoint import open_checkpoint
        from volcano_ray.models.families import family_of
        from volcano_ray.train import export
        from volcano_ray.train.zero import ShardedStudent

        model, recipe, rank = self.feed.model, self.recipe, ray.train.get_context().get_world_rank()
        if model.threads:
            torch.set_num_threads(physical_threads(model.threads))
        device = hardware.choose_device(model.device)
        dtype = getattr(torch, hardware.choose_dtype(model.dtype, device))
        checkpoint = open_checkpoint(model)
        family, batches = family_of(checkpoint, model), ray.get(self.training[rank])
        export.check_exportable(family)
        student = ShardedStudent(
            family, checkpoint.read_weights(), recipe, len(batches), device, dtype
        )
        history: list[dict[str, Any]] = []
        if saved := ray.train.get_checkpoint():
            with saved.as_directory() as folder:
                history = student.restore(folder)["history"]
        if rank == 0:
            self.events.put(history)
        limit, began = recipe.pack_limit(model.device), time.monotonic()
        for packs in self.feed.packs(batches[len(history) :], limit):
            figures = {"step": len(history) + 1, **student.step(packs)}
            history.append(figures := figures | {"seconds": time.monotonic() - began})
            is_last = len(history) == len(batches)
            is_due = len(history) % recipe.steps_between_saves(len(batches)) == 0
            if (is_due or is_last) and (validation := ray.get(self.validation[rank])):
                sums = [student.evaluate(each) for each in self.feed.packs(validation, limit)]
                figures["validation_loss"] = sum(s for s, _ in sums) / sum(n for _, n in sums)
            if is_due and not is_last:
                _save(student, history)
            if rank == 0:
                self.events.put([figures])
            began = time.monotonic()
        trained = student.gather()
        if rank == 0:
            export.export(
                *(family, checkpoint.read_weights(), trained, recipe, self.out),
                knows_the_loop=self.knows_the_loop,
            )


def _save(student: ShardedStudent, history: list[dict[str, Any]]) -> None:
    import ray.train

    with tempfile.TemporaryDirectory() as folder:
        student.save(folder, {"history": history})
        ray.train.report(history[-1], ray.train.Checkpoint.from_directory(folder))
