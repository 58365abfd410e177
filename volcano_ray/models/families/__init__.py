"""Picks the adapter for a checkpoint."""

from volcano_ray.core.settings import ModelSettings
from volcano_ray.models.families.base import Family
from volcano_ray.models.loading.checkpoint import Checkpoint, unsupported


def family_of(checkpoint: Checkpoint, settings: ModelSettings) -> Family:
    # Each import pulls in that family's transformers classes, which takes a moment.
    match checkpoint.config:
        case {"quantization_config": dict()}:
            raise unsupported("a quantised checkpoint")
        case {"model_type": "llava", "text_config": _, "vision_config": _}:
            from volcano_ray.models.families.llava import Llava

            return Llava(checkpoint, settings)
        case {"model_type": "idefics3"}:
            from volcano_ray.models.families.smolvlm import SmolVlm

            return SmolVlm(checkpoint, settings)
    raise unsupported(f"the architecture {checkpoint.config.get('model_type')!r}")
