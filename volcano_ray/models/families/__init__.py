"""The families that the engine knows. Importing the list needs no torch."""

from __future__ import annotations

from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, NamedTuple

from volcano_ray.core.errors import unsupported

if TYPE_CHECKING:
    from volcano_ray.core.settings import ModelSettings
    from volcano_ray.models.families.base import Family
    from volcano_ray.models.loading.checkpoint import Checkpoint


class Listed(NamedTuple):
    name: str  # module:class, imported only when it is needed
    takes_any_size: bool = False  # so that a large photo needs `max_pixels` by default


FAMILIES = {  # by the config's model_type
    "idefics3": Listed("smolvlm:SmolVlm"),
    "internvl": Listed("internvl:InternVl"),
    "llava": Listed("llava:Llava"),
    "llava_next": Listed("llava_next:LlavaNext"),
    "llava_onevision": Listed("llava_onevision:LlavaOnevision"),
    "qwen2_5_vl": Listed("qwen2_vl:Qwen2Vl", takes_any_size=True),
    "qwen2_vl": Listed("qwen2_vl:Qwen2Vl", takes_any_size=True),
    "qwen3_vl": Listed("qwen3_vl:Qwen3Vl", takes_any_size=True),
    "smolvlm": Listed("smolvlm:SmolVlm"),
}


def why_unknown(config: dict[str, Any]) -> str | None:
    """What the engine cannot run about a config in Hugging Face's format, if anything."""
    if config.get("quantization_config"):
        return "a quantised checkpoint"
    kind = config.get("model_type")
    return None if str(kind) in FAMILIES else f"the architecture {kind!r}"


def family_of(checkpoint: Checkpoint, settings: ModelSettings) -> Family:
    if unknown := why_unknown(checkpoint.config):
        raise unsupported(unknown)
    listed = FAMILIES[checkpoint.config["model_type"]]
    return resolve_name(f"{__name__}.{listed.name}")(checkpoint, settings)
