"""Self-correcting vision-language inference: Volcano and Residual Visual Decoding."""

from volcano_ray.core.chat import Answer, Conversation, Image, Turn
from volcano_ray.core.errors import InputError, SampleError, VolcanoError
from volcano_ray.core.settings import MethodSettings, ModelSettings
from volcano_ray.replica import Replica

__all__ = [
    "Answer",
    "Conversation",
    "Image",
    "InputError",
    "MethodSettings",
    "ModelSettings",
    "Replica",
    "SampleError",
    "Turn",
    "VolcanoError",
]
