"""Carries the user's keys to the actors, which on a cluster have another environment."""

import os

from volcano_ray.settings import KEY_VARIABLE, ModelSettings


class Keys:
    """Goes in an actor's arguments. Ray logs a runtime environment, and of arguments their repr."""

    __slots__ = ("_variables",)

    def __init__(self, model: ModelSettings) -> None:
        name = KEY_VARIABLE if model.endpoint else "HF_TOKEN"
        self._variables = {name: os.environ[name]} if name in os.environ else {}

    def __repr__(self) -> str:
        return "Keys()"

    def install(self) -> None:
        os.environ.update(self._variables)
