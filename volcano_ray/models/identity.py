"""Which model a run uses, and what follows from that. Reads no weights and needs no torch."""

from __future__ import annotations

from dataclasses import replace

from volcano_ray.errors import InputError
from volcano_ray.models.repository import Repository
from volcano_ray.settings import CPU_MODEL, GPU_MODEL, Mode, ModelSettings

TRAINED_MARK = "trained_for_volcano"  # a key of config.json
_RELEASED_VOLCANOS = (GPU_MODEL, "kaist-ai/volcano-13b")


def pin(settings: ModelSettings, *, has_gpu: bool) -> ModelSettings:
    """Fills in the default model and its revision, and makes folders absolute."""
    if settings.endpoint:
        return settings
    model = Repository(settings.model or (GPU_MODEL if has_gpu else CPU_MODEL), settings.revision)
    base = settings.model_base or recorded_base(model)
    return replace(
        settings,
        model=_location(model),
        revision=model.revision(),
        model_base=base and _location(Repository(base)),
        vision_tower=settings.vision_tower and _location(Repository(settings.vision_tower)),
    )


def recorded_base(model: Repository) -> str | None:
    """A PEFT adapter's own record of its base. LLaVA's LoRAs hold a path of their authors'."""
    adapter = model.adapter_config()
    if not adapter or "mm_vision_tower" in (model.json("config.json") or {}):
        return None
    try:
        return Repository(adapter.get("base_model_name_or_path") or "").name
    except InputError as error:
        raise InputError(f"{model.name} needs --model-base: its recorded base {error}") from error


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
