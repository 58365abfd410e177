"""Tensors by one set of names, whatever format saved them. No file is loaded whole."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from volcano_ray.core.errors import InputError
from volcano_ray.models.loading.repository import WEIGHT_FILES, Repository, read_json
from volcano_ray.models.loading.tensor_files import open_tensors

_RENAMES = [
    (re.compile(pattern), name)
    for pattern, name in (
        (r"(model\.)?((vision_tower|vision_model|visual)\.)+", "vision."),
        (r"(model\.)?(multi_modal_projector\.linear_1|mm_projector\.0)\.", "projector.0."),
        (r"(model\.)?(multi_modal_projector\.linear_2|mm_projector\.2)\.", "projector.2."),
        (r"(model\.)?(mm_projector|connector\.modality_projection\.proj)\.", "projector.0."),
        (r"(model\.)?(multi_modal_projector\.|(?=image_newline))", "projector."),
        (r"(language_model\.)?lm_head\.", "head."),
        (r"(language_model\.model|model\.language_model|model\.text_model|model)\.", "text."),
    )
]
_COMPUTED_BUFFERS = ("rotary_emb.inv_freq", "position_ids")


def canonical(name: str) -> str:
    """A tensor's name for the engine: `text.*`, `head.weight`, `vision.*` or `projector.*`."""
    name = name.removeprefix("base_model.model.").replace(".base_layer.", ".")
    for pattern, prefix in _RENAMES:
        if found := pattern.match(name):
            return prefix + name[found.end() :]
    return name


class Stored(NamedTuple):
    name: str  # as the file has it, for messages
    read: Callable[[], Tensor]


class Weights:
    """A checkpoint's tensors, each taken once. One missing, misshapen or left is an error."""

    def __init__(self, source: str, tensors: Mapping[str, Callable[[], Tensor]]) -> None:
        self.source = source
        self.stored = {
            canonical(name): Stored(name, read)
            for name, read in tensors.items()
            if not name.endswith(_COMPUTED_BUFFERS)
        }

    @classmethod
    def of_file(cls, path: Path) -> Weights:
        return cls(str(path), open_tensors(path))

    @classmethod
    def of_repository(cls, repository: Repository) -> Weights:
        first = repository.require(*WEIGHT_FILES)
        if first.suffix != ".json":
            return cls(repository.name, open_tensors(first))
        shards = sorted(set(read_json(first).get("weight_map", {}).values()))
        tensors = [open_tensors(repository.require(shard)) for shard in shards]
        return cls(repository.name, {name: read for t in tensors for name, read in t.items()})

    def has(self, prefix: str) -> bool:
        return any(name.startswith(prefix) for name in self.stored)

    def discard(self, unused: Callable[[str], object]) -> None:
        self.stored = {name: s for name, s in self.stored.items() if not unused(name)}

    def take(self, name: str, *shape: int) -> Tensor:
        if name not in self.stored:
            raise InputError(f"{self.source} lacks the tensor {name}")
        stored = self.stored.pop(name)
        tensor = _filled(stored)
        if tensor.shape != shape:
            raise InputError(
                f"the tensor {stored.name} of {self.source} has shape {tuple(tensor.shape)}, "
                f"but its config needs {shape}"
            )
        if not tensor.is_floating_point() or tensor.element_size() < 2:
            raise InputError(f"the tensor {stored.name} is quantised, which is not supported")
        return tensor

    def check_all_taken(self) -> None:
        if self.stored:
            raise InputError(
                f"{self.source} holds unexpected tensors: "
                f"{_some(stored.name for stored in self.stored.values())}"
            )

    def overlay(self, other: Weights) -> None:
        self.stored |= other.stored

    def merge_lora(self, adapter: Weights, config: Mapping[str, Any]) -> None:
        """Adds each low-rank update as its weight is read. Whole tensors replace the base's.

        PEFT would need the whole of a transformers model in memory, and the engine has none.
        """
        updates = []
        for name in [name for name in adapter.stored if name.endswith(".lora_A.weight")]:
            module = name.removesuffix(".lora_A.weight")
            down, up = adapter.stored.pop(name), adapter.stored.pop(f"{module}.lora_B.weight", None)
            if up is None:
                raise InputError(f"{adapter.source} has {down.name} but not its lora_B")
            updates.append((f"{module}.weight", down, up))
        if not updates:
            raise InputError(f"{adapter.source} holds no LoRA tensors")
        self.overlay(adapter)
        for name, down, up in updates:
            if name not in self.stored:
                raise InputError(f"{down.name} adapts a weight that {self.source} lacks")
            base = self.stored[name]
            self.stored[name] = Stored(base.name, partial(_merged, base, down, up, config))


def _merged(base: Stored, down: Stored, up: Stored, config: Mapping[str, Any]) -> Tensor:
    weight, a, b = (_filled(each).float() for each in (base, down, up))
    module = down.name.removesuffix(".lora_A.weight")
    patterns = (config.get("alpha_pattern") or {}).items()
    special = (alpha for key, alpha in patterns if re.fullmatch(rf"(.*\.)?({key})", module))
    rank = len(a)
    scale = next(special, config["lora_alpha"]) / (
        math.sqrt(rank) if config.get("use_rslora") else rank
    )
    if (len(b), b[0].numel(), a[0].numel()) != (len(weight), rank, weight[0].numel()):
        raise InputError(f"{down.name} does not fit {base.name}: is --model-base the right model?")
    return weight + scale * (b.flatten(1) @ a.flatten(1)).view_as(weight)


def _filled(stored: Stored) -> Tensor:
    tensor = stored.read()
    if tensor.numel() == 0:
        raise InputError(
            f"the tensor {stored.name} is empty: it was saved under ZeRO-3 without being gathered"
        )
    return tensor


def _some(names: Iterable[str], shown: int = 5) -> str:
    listed = sorted(names)
    more = f" and {len(listed) - shown} more" if len(listed) > shown else ""
    return ", ".join(listed[:shown]) + more
