"""Cures for vision-language models' hallucinations, and the engine and benchmarks for new ones."""

from volcano_ray.core.chat import (
    Answer,
    Completion,
    Conversation,
    Generator,
    Image,
    Request,
    Sampling,
    Token,
    Turn,
)
from volcano_ray.core.errors import InputError, SampleError, VolcanoError
from volcano_ray.core.method import method
from volcano_ray.core.options import Option
from volcano_ray.core.settings import ModelSettings
from volcano_ray.methods.settings import MethodSettings
from volcano_ray.replica import Replica

__all__ = [
    "Answer",
    "Completion",
    "Conversation",
    "Generator",
    "Image",
    "InputError",
    "MethodSettings",
    "ModelSettings",
    "Option",
    "Replica",
    "Request",
    "SampleError",
    "Sampling",
    "Token",
    "Turn",
    "VolcanoError",
    "method",
]
