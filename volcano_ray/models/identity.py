"""Which model a run uses, and what it was trained for. Reads no weights and needs no torch."""

from __future__ import annotations

import logging
import re
from dataclasses import replace

from volcano_ray.core.settings import CPU_MODEL, GPU_MODEL, MAX_PIXELS, ModelSettings
from volcano_ray.models.families import FAMILIES, why_unknown
from volcano_ray.models.loading.bases import choose_base
from volcano_ray.models.loading.repository import Repository

TRAINED_MARK = "trained_for_volcano"  # a key of config.json
_RELEASED_VOLCANO = re.compile(r"volcano[-_](7|13)b", re.IGNORECASE)  # a copy keeps the name


def pin(settings: ModelSettings, *, has_gpu: bool) -> ModelSettings:
    """Fills in the model, revision, backend and pixel limit, and makes folders absolute."""
    if settings.endpoint:
        return settings
    model = Repository(settings.model or (GPU_MODEL if has_gpu else CPU_MODEL), settings.revision)
    base = choose_base(model, settings.model_base)
    config = model.json("config.json") or (base and Repository(base).json("config.json")) or {}
    # The LLaVA authors' format is the engine's alone, as is the error for a missing config.
    unknown = config and "mm_vision_tower" not in config and why_unknown(config)
    if unknown and not settings.backend:
        logging.getLogger(__name__).warning("Using transformers: the engine lacks %s.", unknown)
    backend = settings.backend or ("transformers" if unknown else "engine")
    listed = FAMILIES.get(str(config.get("model_type")))
    is_unbounded = listed.takes_any_size if listed else backend == "transformers"
    return replace(
        settings,
        backend=backend,
        max_pixels=settings.max_pixels or (MAX_PIXELS if is_unbounded else None),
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
