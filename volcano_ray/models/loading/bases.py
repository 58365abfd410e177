"""Finds an adapter's base, and refuses a wrong one, which has the same shapes and answers worse."""

import logging
import re
from pathlib import PurePosixPath

from volcano_ray.core.errors import InputError
from volcano_ray.models.loading.repository import Repository

# LLaVA's authors trained on local copies, whose paths their LoRAs record.
_VICUNA_COPY = re.compile(r"vicuna-(?:(7b|13b)-v1[.-]5|v1[.-]5-(7b|13b))", re.IGNORECASE)
_SEEING_NAME = re.compile(r"llava|volcano", re.IGNORECASE)


def choose_base(model: Repository, given: str | None) -> str | None:
    """`given`, or else what an adapter records. None for a model that needs no base."""
    record = _recorded_base(model)
    if record is None:
        return given
    recorded = _find(record)
    if not given:
        if recorded:
            return recorded.name
        why = f"its recorded base {record!r} is not here" if record else "it records no base"
        raise InputError(f"{model.name} needs --model-base, the model it was trained on: {why}")
    # Only two hub names can be compared: a folder may be a copy of either.
    are_on_hub = recorded and not recorded.folder and not Repository(given).folder
    if recorded and are_on_hub and recorded.name.lower() != given.lower():
        logging.getLogger(__name__).warning(
            "%s was trained on %s. Unless %s is a copy of that, its answers will be worse.",
            *(model.name, recorded.name, given),
        )
    return given


def declares_projector(base: Repository) -> bool:
    """Whether its config shows a projector, which is known before any large download."""
    return bool((base.json("config.json") or {}).keys() & {"mm_vision_tower", "vision_config"})


def check_base(model: Repository, base: Repository, *, has_projector: bool) -> None:
    """Refuses a wrong base for a LLaVA LoRA or lone projector. `has_projector` is the base's."""
    record = _recorded_base(model)
    recorded = _find(record or "")
    if recorded and _is_same(recorded, base):
        return
    if recorded and recorded.folder:
        needs_projector = declares_projector(recorded)
    elif record:
        needs_projector = bool(_SEEING_NAME.search(_model_name(record)))
    else:  # what brings a projector was, by LLaVA's recipe, trained on a model with none
        needs_projector = not model.has("mm_projector.bin", "non_lora_trainables.bin")
    if has_projector == needs_projector or not (has_projector or record):
        return
    has = "already has a projector" if has_projector else "has no projector"
    trained_on = record or "a language model (lmsys/vicuna-7b-v1.5 for LLaVA-1.5 7B)"
    said = (
        f"{base.name} is the wrong base for {model.name}: it {has}. "
        f"Give as --model-base the model that it was trained on: {trained_on}."
    )
    if record is not None:
        said += " If this is that model, make it base_model_name_or_path in adapter_config.json."
    raise InputError(said)


def _recorded_base(model: Repository) -> str | None:
    """The base that an adapter records: empty if it names none, and None for other models."""
    adapter = model.adapter_config()
    return str(adapter.get("base_model_name_or_path") or "") if adapter else None


def _find(record: str) -> Repository | None:
    try:
        return Repository(record)
    except InputError:
        copy = _VICUNA_COPY.fullmatch(_model_name(record))
        return copy and Repository(f"lmsys/vicuna-{(copy[1] or copy[2]).lower()}-v1.5")


def _model_name(record: str) -> str:
    """The last part of a path, or the model's own name in a path into the hub's cache."""
    cached = re.search(r"models--[^/]+--([^/]+)/snapshots/", record)
    return cached[1] if cached else PurePosixPath(record).name


def _is_same(one: Repository, other: Repository) -> bool:
    if one.folder and other.folder:
        return one.folder.samefile(other.folder)
    return one.name.lower() == other.name.lower()
