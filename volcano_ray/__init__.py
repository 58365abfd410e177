"""Self-correcting vision-language inference: Volcano and Residual Visual Decoding."""

from volcano_ray.chat import Answer, Conversation, Image, Turn
from volcano_ray.errors import InputError, SampleError, VolcanoError
from volcano_ray.replica import Replica
from volcano_ray.settings import MethodSettings, ModelSettings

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
