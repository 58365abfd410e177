"""For gpu_check.py: a packed step's loss is transformers', and the step lowers it."""

import os
from pathlib import Path
from typing import Any

import questions
import torch
from measure import Figures
from torch import distributed
from transformers_peer import TransformersPeer

from volcano_ray.core.chat import Conversation, Turn
from volcano_ray.core.images import load_image
from volcano_ray.core.sample import Sample
from volcano_ray.models.families.base import Family
from volcano_ray.models.loading.weights import Weights
from volcano_ray.train.model import load_trainable, optimiser_for
from volcano_ray.train.packing import Tokeniser, pack_records
from volcano_ray.train.recipe import Recipe

_RECIPE = Recipe(learning_rate=1e-3)


class TrainingCheck:
    def __init__(self, model: Any, family: Family, scratch: Path) -> None:
        self._model, self._family, self._scratch = model, family, scratch
        photos = questions.generate_photos(scratch, 2, seed=3)
        asked = [(photo, text) for photo in photos for text in questions.OPEN_QUESTIONS]
        records = [
            Sample("", (Turn("user", text, (photo,)), Turn("assistant", text)))
            for photo, text in asked
        ]
        (self._pack,) = pack_records(records, Tokeniser(family, _RECIPE.max_length), 4096)
        peer, self._theirs = TransformersPeer(model, family, 1), 0.0
        for photo, text in asked:
            ids = [*family.answer_ids(text), family.end_ids[0]]
            logits = peer.logits(Conversation((Turn("user", text, (load_image(photo),)),)), ids)
            loss = -float(logits.log_softmax(1)[range(len(ids)), ids].sum())
            self._theirs += loss / len(self._pack.targets)

    def plain_step(self) -> Figures:
        model, pack = self._model, self._pack
        trainable, tower = load_trainable(
            self._family, self._weights(), _RECIPE, model.device, model.dtype
        )
        before = trainable(pack, tower.features(pack)) / len(pack.targets)
        before.backward()
        optimiser_for(trainable, _RECIPE).step()
        after = trainable(pack, tower.features(pack)) / len(pack.targets)
        return self._judged(before.item(), after.item())

    def zero_step(self) -> Figures:
        """As one worker of `train` takes it."""
        model, had_cudnn = self._model, torch.backends.cuda.cudnn_sdp_enabled()
        os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
        os.environ["DS_ACCELERATOR"] = model.device.type
        from volcano_ray.train.zero import ShardedModel

        backend = "nccl" if model.device.type == "cuda" else "gloo"
        distributed.init_process_group(backend, f"file://{self._scratch}/meeting", None, 1, 0)
        try:
            sharded = ShardedModel(
                self._family, self._weights(), _RECIPE, 1, model.device, model.dtype
            )
            before = sharded.step([self._pack])["loss"]
            total, weight = sharded.evaluate([self._pack])
        finally:
            distributed.destroy_process_group()
            torch.backends.cuda.enable_cudnn_sdp(had_cudnn)  # for the peers' timing
        return self._judged(before, total / weight)

    def _weights(self) -> Weights:
        tensors = self._model.state_dict()
        return Weights("the random model", {name: each.clone for name, each in tensors.items()})

    def _judged(self, before: float, after: float) -> Figures:
        # Transformers' logits are cut to the real vocabulary, and training's have the filler rows.
        passed = abs(before - self._theirs) < 0.15 and after < before - 0.1
        return {"passed": passed, "loss": before, "transformers_loss": self._theirs, "after": after}
