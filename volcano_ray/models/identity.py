"""Which model a run uses, and what follows from that. Reads no weights and needs no torch."""

from __future__ import annotations

from dataclasses import replace

from volcano_ray.models.bases import choose_base
from volcano_ray.models.repository import Repository
from volcano_ray.settings import CPU_MODEL, GPU_MODEL, Mode, ModelSettings

TRAINED_MARK = "trained_for_volcano"  # a key of config.json
_RELEASED_VOLCANOS = (GPU_MODEL, "kaist-ai/volcano-13b")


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


def default_mode(settings: ModelSettings) -> Mode:
    """The loop only where the model was trained for it: a default must not make answers worse."""
    if settings.endpoint:
        return "direct"
    if str(settings.model).lower() in _RELEASED_VOLCANOS:
        return "volcano+rvd"
    config = Repository(str(settings.model), settings.revision).json("config.json") or {}
    return "volcano+rvd" if config.get(TRAINED_MARK) else "rvd"


def _location(repository: Repository) -> str:
    return str(repository.folder.resolve()) if repository.folder else repository.name
