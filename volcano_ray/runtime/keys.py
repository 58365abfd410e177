"""Carries the user's keys to the actors, which on a cluster have another environment."""

import os

from volcano_ray.backends.credentials import Credentials
from volcano_ray.core.settings import ModelSettings

_FOR_S3 = (
    "AWS_ACCESS_KEY_ID",
    "AWS_SECRET_ACCESS_KEY",
    "AWS_SESSION_TOKEN",
    "AWS_ENDPOINT_URL",
    "AWS_DEFAULT_REGION",
    "AWS_REGION",
)


class Keys:
    """Secrets from the driver's environment, for an actor to install in its own.

    Goes in an actor's arguments. Ray logs a runtime environment, and of arguments their repr.
    """

    __slots__ = ("_variables",)

    def __init__(self, *names: str) -> None:
        self._variables = {n: os.environ[n] for n in (*names, *_FOR_S3) if n in os.environ}

    @classmethod
    def of(cls, model: ModelSettings) -> Keys:
        if model.endpoint:
            return cls(*Credentials("endpoint", model.endpoint).variables())
        return cls("HF_TOKEN")

    def __repr__(self) -> str:
        return "Keys()"

    def install(self) -> None:
        os.environ.update(self._variables)
