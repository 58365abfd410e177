"""What each of Ray Train's workers does."""

import os
import tempfile
import time
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from volcano_ray.core.errors import InputError, SampleError, VolcanoError
from volcano_ray.runtime.replicas import physical_threads
from volcano_ray.train.data_loading import Feed
from volcano_ray.train.recipe import Recipe

if TYPE_CHECKING:
    from ray import ObjectRef
    from ray.util.queue import Queue

    from volcano_ray.train.zero import ShardedStudent

CHECKPOINTS = "checkpoints"


@dataclass(frozen=True, kw_only=True)
class Assignment:
    feed: Feed
    recipe: Recipe
    training: list[ObjectRef]  # for each worker, its records in each step
    validation: list[ObjectRef]
    usable: str  # a digest of which records those are
    out: str
    knows_the_loop: bool
    events: Queue  # takes lists of steps' figures, or the error that stops the run

    def __call__(self) -> None:
        try:
            self._train()
        except SampleError:  # an image that was readable before: worth another try
            raise
        except VolcanoError as error:  # Ray Train would try again, to no purpose
            self.events.put(error)
        except RuntimeError as error:
            if type(error).__name__ != "OutOfMemoryError":  # torch's, which is not imported here
                raise
            advice = "use --lora, --offload, more --workers or fewer --pack-tokens"
            self.events.put(VolcanoError(f"a GPU ran out of memory: {advice}"))

    def _train(self) -> None:
        self.feed.keys.install()
        self.feed.paths.check_here()
        import ray.train
        import torch

        from volcano_ray.engine import hardware
        from volcano_ray.models.families import family_of
        from volcano_ray.models.loading.checkpoint import open_checkpoint
        from volcano_ray.train import export
        from volcano_ray.train.zero import ShardedStudent, local_shard

        model, recipe, rank = self.feed.model, self.recipe, ray.train.get_context().get_world_rank()
        # A GPU worker books no CPU, and Ray would give an offloaded optimiser one thread.
        share = (os.cpu_count() or 1) // ray.train.get_context().get_local_world_size()
        torch.set_num_threads(physical_threads(model.threads or max(1, share // 2)))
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
            with local_shard(saved.filesystem, saved.path, rank) as folder:
                state = student.restore(folder)
            if state["usable"] != self.usable:
                raise InputError(
                    "other images are readable than when this run began, which would change its "
                    "batches. Put them back as they were, or choose another --out."
                )
            history = state["history"]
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
                self._save(student, history)
            if rank == 0:
                self.events.put([figures])
            began = time.monotonic()
        trained = student.gather()
        if rank == 0:
            export.export(
                *(family, checkpoint.read_weights(), trained, recipe, self.out),
                knows_the_loop=self.knows_the_loop,
            )

    def _save(self, student: ShardedStudent, history: list[dict[str, Any]]) -> None:
        """Straight into a local folder: at 7B, it would not fit most temporary ones."""
        from ray.train import Checkpoint, CheckpointUploadMode, report

        is_local, modes = "://" not in self.out, CheckpointUploadMode
        with tempfile.TemporaryDirectory() as scratch:
            folder = f"{self.out}/{CHECKPOINTS}/step-{len(history)}" if is_local else scratch
            student.save(folder, {"history": history, "usable": self.usable})
            mode = modes.NO_UPLOAD if is_local else modes.SYNC
            report(history[-1], Checkpoint.from_directory(folder), checkpoint_upload_mode=mode)
