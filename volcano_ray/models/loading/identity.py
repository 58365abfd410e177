"""Which model a run uses, and what it was trained for. Reads no weights and needs no torch."""

from __future__ import annotations

import re
from dataclasses import replace

from volcano_ray.core.settings import CPU_MODEL, GPU_MODEL, ModelSettings
from volcano_ray.models.loading.bases import choose_base
from volcano_ray.models.loading.repository import Repository

TRAINED_MARK = "trained_for_volcano"  # a key of config.json
_RELEASED_VOLCANO = re.compile(r"volcano[-_](7|13)b", re.IGNORECASE)  # a copy keeps the name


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


def is_trained_for_volcano(settings: ModelSettings) -> bool:
    if _RELEASED_VOLCANO.search(str(settings.model)):
        return True
    if settings.endpoint:
        return False
    config = Repository(str(settings.model), settings.revision).json("config.json") or {}
    return bool(config.get(TRAINED_MARK))


def _location(repository: Repository) -> str:
    return str(repository.folder.resolve()) if repository.folder else repository.name
