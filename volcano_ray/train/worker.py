"""What each of Ray Train's workers does."""

import os
import tempfile
import time
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from volcano_ray.core.errors import InputError, SampleError, VolcanoError
from volcano_ray.runtime.replicas import physical_threads
from volcano_ray.train.data_loading import DataLoader, family_for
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
    shards_base: bool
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
        from volcano_ray.models.loading.checkpoint import open_checkpoint
        from volcano_ray.train.export import export
        from volcano_ray.train.zero import ShardedModel

        settings, recipe = self.loader.model, self.recipe
        rank = ray.train.get_context().get_world_rank()
        # A GPU worker books no CPU, and Ray would give an offloaded optimiser one thread.
        share = (os.cpu_count() or 1) // ray.train.get_context().get_local_world_size()
        device = hardware.choose_device(settings.device)
        hardware.prepare(device, physical_threads(settings.threads or max(1, share // 2)))
        dtype = getattr(torch, hardware.choose_dtype(settings.dtype, device))
        family, read_weights = family_for(settings), open_checkpoint(settings).read_weights
        batches, validation = ray.get([self.training[rank], self.validation[rank]])
        model = ShardedModel(
            *(family, read_weights(), recipe, len(batches), device, dtype),
            shards_base=self.shards_base,
        )
        history = self._restored(model, rank)
        if rank == 0:
            self.events.put(history)
        steps = range(len(history) + 1, len(batches) + 1)
        every = recipe.steps_between_saves(len(batches))
        # The last step is saved too, or a failed export would lose the latest ones.
        saved = {step for step in steps if step % every == 0 or step == steps[-1]}
        # One stream, so that validation starts no actor of its own.
        wanted = [each for n in steps for each in (batches[n - 1], *validation * (n in saved))]
        stream = self.loader.packs(wanted, recipe.pack_limit(settings.device))
        for step in steps:
            began = time.monotonic()
            figures = {"step": step, **model.step(next(stream))}
            history.append(figures := figures | {"seconds": time.monotonic() - began})
            if step in saved:
                if sums := [model.evaluate(next(stream)) for _ in validation]:
                    figures["validation_loss"] = sum(s for s, _ in sums) / sum(n for _, n in sums)
                self._save(model, history)
            if rank == 0:
                self.events.put([figures])
        next(stream, None)  # which ends its actors
        trained, marked = model.gather(), self.trained_for_volcano
        if rank == 0:
            export(family, read_weights(), trained, recipe, self.out, trained_for_volcano=marked)

    def _restored(self, model: ShardedModel, rank: int) -> list[dict[str, Any]]:
        """Loads the latest checkpoint, if there is one, and gives the figures of its steps."""
        from ray.train import get_checkpoint

        from volcano_ray.train.shards import open_shards

        if not (saved := get_checkpoint()):
            return []
        with open_shards(saved.filesystem, saved.path, rank) as shards:
            state = model.restore(shards)
        if state["usable"] != self.usable:
            raise InputError(
                "other images are readable than when this run began, which would change its "
                "batches. Put them back as they were, or choose another --out."
            )
        return state["history"]

    def _save(self, model: ShardedModel, history: list[dict[str, Any]]) -> None:
        """Saves a checkpoint, in place if `out` is local: at 7B, few temporary folders hold one."""
        from ray.train import Checkpoint, CheckpointUploadMode, report

        is_local, modes = "://" not in self.out, CheckpointUploadMode
        with tempfile.TemporaryDirectory() as scratch:
            folder = f"{self.out}/{CHECKPOINTS}/step-{len(history)}" if is_local else scratch
            model.save(folder, {"history": history, "usable": self.usable})
            mode = modes.NO_UPLOAD if is_local else modes.SYNC
            report(history[-1], Checkpoint.from_directory(folder), checkpoint_upload_mode=mode)
