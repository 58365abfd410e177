"""Which model a run uses, and what follows from that. Reads no weights and needs no torch."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace

from volcano_ray.core.settings import (
    CPU_MODEL,
    GPU_MODEL,
    DecideRule,
    MethodSettings,
    Mode,
    ModelSettings,
)
from volcano_ray.models.loading.bases import choose_base
from volcano_ray.models.loading.repository import Repository

TRAINED_MARK = "trained_for_volcano"  # a key of config.json
_RELEASED_VOLCANO = re.compile(r"volcano[-_](7|13)b", re.IGNORECASE)  # a copy keeps the name
_WITH_RVD: dict[Mode, Mode] = {"anchor": "rvd", "volcano+anchor": "volcano+rvd"}


def pin(settings: ModelSettings, *, has_gpu: bool) -> ModelSettings:
    """Fills in the default model and its revision, and makes folders absolute."""
    if settings.endpoint:
        return settings
    model = Repository(settings.model or (GPU_MODEL if has_gpu else CPU_MODEL), settings.revision)
    base = choose_base(model, settings.model_base)
    return replace(
        settings,
        model=_location(model),
        revision=model.revision(),
        model_base=base and _location(Repository(base)),
        vision_tower=settings.vision_tower and _location(Repository(settings.vision_tower)),
    )


@dataclass(frozen=True)
class Defaults:
    """What suits a checkpoint: a default must not make its answers worse."""

    mode: Mode
    decide: DecideRule

    @classmethod
    def of(cls, settings: ModelSettings) -> Defaults:
        is_trained = is_trained_for_volcano(settings)
        mode: Mode = "volcano+anchor" if is_trained else "anchor"
        return cls(
            mode="direct" if settings.endpoint else mode,
            decide="random-order" if is_trained else "scored",
        )

    def fill(self, method: MethodSettings) -> MethodSettings:
        tunes_rvd = method.alpha is not None or method.beta != MethodSettings.beta
        mode = method.mode or (_WITH_RVD.get(self.mode, self.mode) if tunes_rvd else self.mode)
        decide = method.decide or (self.decide if "volcano" in mode else None)
        is_same = (mode, decide) == (method.mode, method.decide)
        return method if is_same else replace(method, mode=mode, decide=decide)


def is_trained_for_volcano(settings: ModelSettings) -> bool:
    if _RELEASED_VOLCANO.search(str(settings.model)):
        return True
    if settings.endpoint:
        return False
    config = Repository(str(settings.model), settings.revision).json("config.json") or {}
    return bool(config.get(TRAINED_MARK))


def _location(repository: Repository) -> str:
    return str(repository.folder.resolve()) if repository.folder else repository.name
