"""One ZeRO worker, which loads a model and writes down what it read and how that ended."""

import json
import os
import sys
from pathlib import Path

import torch
from torch import distributed

from volcano_ray.core.errors import InputError
from volcano_ray.core.settings import ModelSettings
from volcano_ray.models.families import family_of
from volcano_ray.models.loading.checkpoint import open_checkpoint
from volcano_ray.models.loading.weights import Stored
from volcano_ray.train.recipe import Recipe
from volcano_ray.train.zero import ShardedModel


def main(model, folder):
    rank, settings = int(os.environ["RANK"]), ModelSettings(model=model)
    distributed.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=2)
    checkpoint, report = open_checkpoint(settings), {"read": [], "error": None}
    family, weights = family_of(checkpoint, settings), checkpoint.read_weights()

    def noted(name, stored):
        return Stored(stored.name, lambda: report["read"].append(name) or stored.read())

    weights.stored = {name: noted(name, stored) for name, stored in weights.stored.items()}
    try:
        trainable = ShardedModel(family, weights, Recipe(), 1, torch.device("cpu"), torch.float32)
        torch.save(trainable.gather(), f"{folder}/{rank}.pt")
    except InputError as error:
        report["error"] = str(error)
    Path(folder, f"{rank}.json").write_text(json.dumps(report))
    distributed.barrier()
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
