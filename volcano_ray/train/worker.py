"""What each of Ray Train's workers does."""

import os
import tempfile
import time
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from volcano_ray.core.errors import InputError, SampleError, VolcanoError
from volcano_ray.runtime.replicas import physical_threads
from volcano_ray.train.data_loading import DataLoader
from volcano_ray.train.recipe import Recipe

if TYPE_CHECKING:
    from ray import ObjectRef
    from ray.util.queue import Queue

    from volcano_ray.train.zero import ShardedModel

CHECKPOINTS = "checkpoints"


@dataclass(frozen=True, kw_only=True)
class TrainLoop:
    """Ray Train's `train_loop_per_worker`, with all that it needs."""

    loader: DataLoader
    recipe: Recipe
    training: list[ObjectRef]  # for each worker, its records in each step
    validation: list[ObjectRef]
    usable: str  # a digest of which records those are
    out: str
    trained_for_volcano: bool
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
        self.loader.keys.install()
        self.loader.paths.check_here()
        import ray.train
        import torch

        from volcano_ray.engine import hardware
        from volcano_ray.models.families import family_of
        from volcano_ray.models.loading.checkpoint import open_checkpoint
        from volcano_ray.train import export
        from volcano_ray.train.zero import ShardedModel, local_shard

        settings, recipe = self.loader.model, self.recipe
        rank = ray.train.get_context().get_world_rank()
        # A GPU worker books no CPU, and Ray would give an offloaded optimiser one thread.
        share = (os.cpu_count() or 1) // ray.train.get_context().get_local_world_size()
        torch.set_num_threads(physical_threads(settings.threads or max(1, share // 2)))
        device = hardware.choose_device(settings.device)
        dtype = getattr(torch, hardware.choose_dtype(settings.dtype, device))
        checkpoint = open_checkpoint(settings)
        family, batches = family_of(checkpoint, settings), ray.get(self.training[rank])
        export.check_exportable(family)
        model = ShardedModel(family, checkpoint.read_weights(), recipe, len(batches), device, dtype)
        history: list[dict[str, Any]] = []
        if saved := ray.train.get_checkpoint():
            with local_shard(saved.filesystem, saved.path, rank) as folder:
                state = model.restore(folder)
            if state["usable"] != self.usable:
                raise InputError(
                    "other images are readable than when this run began, which would change its "
                    "batches. Put them back as they were, or choose another --out."
                )
            history = state["history"]
        if rank == 0:
            self.events.put(history)
        limit, began = recipe.pack_limit(settings.device), time.monotonic()
        for packs in self.loader.packs(batches[len(history) :], limit):
            figures = {"step": len(history) + 1, **model.step(packs)}
            history.append(figures := figures | {"seconds": time.monotonic() - began})
            is_last = len(history) == len(batches)
            is_due = len(history) % recipe.steps_between_saves(len(batches)) == 0
            if (is_due or is_last) and (validation := ray.get(self.validation[rank])):
                sums = [model.evaluate(each) for each in self.loader.packs(validation, limit)]
                figures["validation_loss"] = sum(s for s, _ in sums) / sum(n for _, n in sums)
            if is_due and not is_last:
                self._save(model, history)
            if rank == 0:
                self.events.put([figures])
            began = time.monotonic()
        trained = model.gather()
        if rank == 0:
            export.export(
                *(family, checkpoint.read_weights(), trained, recipe, self.out),
                trained_for_volcano=self.trained_for_volcano,
            )

    def _save(self, model: ShardedModel, history: list[dict[str, Any]]) -> None:
        """Saves a checkpoint, in place if `out` is local: at 7B, few temporary folders hold one."""
        from ray.train import Checkpoint, CheckpointUploadMode, report

        is_local, modes = "://" not in self.out, CheckpointUploadMode
        with tempfile.TemporaryDirectory() as scratch:
            folder = f"{self.out}/{CHECKPOINTS}/step-{len(history)}" if is_local else scratch
            model.save(folder, {"history": history, "usable": self.usable})
            mode = modes.NO_UPLOAD if is_local else modes.SYNC
            report(history[-1], Checkpoint.from_directory(folder), checkpoint_upload_mode=mode)
