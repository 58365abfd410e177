"""How to answer: the mode, its options and the sampling, with the defaults that a model implies."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

from volcano_ray.core.chat import Sampling
from volcano_ray.core.errors import InputError
from volcano_ray.core.method import MethodFunction, Mode
from volcano_ray.core.options import REQUIRED, Parameter
from volcano_ray.core.schemas import SchemaLike, checked_schema
from volcano_ray.core.settings import ModelSettings, check_range, flag
from volcano_ray.core.trace import jsonable
from volcano_ray.methods import OPTIONS, default_mode, load_mode
from volcano_ray.models.identity import is_trained_for_volcano

# Recorded only where they differ from these, so that a run's default folder keeps its name.
UNRECORDED = {
    "top_k": 0,
    "repetition_penalty": 1,
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "json_schema": None,
    "logprobs": False,
}


@dataclass(frozen=True, init=False)
class MethodSettings:
    """How to answer: a mode, its options and the sampling.

    Any other keyword is an option of the mode. With no `mode`, the checkpoint chooses one.
    A built-in mode ignores the options of the other built-in ones, so one set can serve them all.
    """

    mode: Mode | None
    max_new_tokens: int
    temperature: float
    top_p: float
    top_k: int
    repetition_penalty: float
    frequency_penalty: float
    presence_penalty: float
    json_schema: str | None
    logprobs: bool
    seed: int
    system: str | None
    options: Mapping[str, Any]

    def __init__(
        self,
        *,
        mode: str | MethodFunction | Mode | None = None,
        max_new_tokens: int = 1024,
        temperature: float = 0.0,
        top_p: float = 1.0,
        top_k: int = 0,
        repetition_penalty: float = 1.0,
        frequency_penalty: float = 0.0,
        presence_penalty: float = 0.0,
        json_schema: SchemaLike | None = None,
        logprobs: bool = False,
        seed: int = 0,
        system: str | None = None,
        options: Mapping[str, Any] | None = None,
        **more: Any,
    ) -> None:
        check_range("max_new_tokens", max_new_tokens, 1)
        check_range("temperature", temperature, 0)
        check_range("top_p", top_p, 0, 1)
        check_range("top_k", top_k, 0)
        check_range("repetition_penalty", repetition_penalty, 0.01, 100)
        check_range("frequency_penalty", frequency_penalty, -2, 2)
        check_range("presence_penalty", presence_penalty, -2, 2)
        chosen = mode if mode is None or isinstance(mode, Mode) else load_mode(mode)
        if chosen and (taken := chosen.parameters.keys() & _SETTINGS):
            raise InputError(f"{chosen} has an option {min(taken)}, as every mode has: rename it")
        known = chosen.parameters if chosen and not chosen.is_built_in else OPTIONS
        vars(self).update(
            mode=chosen,
            max_new_tokens=max_new_tokens,
            temperature=temperature,
            top_p=top_p,
            top_k=top_k,
            repetition_penalty=repetition_penalty,
            frequency_penalty=frequency_penalty,
            presence_penalty=presence_penalty,
            json_schema=None if json_schema is None else checked_schema(json_schema),
            logprobs=logprobs,
            seed=seed,
            system=system,
            options=parse_options({**(options or {}), **more}, known, chosen),
        )

    @cached_property
    def sampling(self) -> Sampling:
        return Sampling(
            max_new_tokens=self.max_new_tokens,
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=self.top_k,
            repetition_penalty=self.repetition_penalty,
            frequency_penalty=self.frequency_penalty,
            presence_penalty=self.presence_penalty,
            seed=self.seed,
        )

    def recorded(self, *, with_unused: bool = False) -> dict[str, Any]:
        """The settings as a run folder keeps them: flat, and as JSON."""
        named = {each.name: getattr(self, each.name) for each in fields(self)}
        named = {k: v for k, v in named.items() if k not in UNRECORDED or v != UNRECORDED[k]}
        used = self.mode.parameters if self.mode and not with_unused else self.options
        options = {name: value for name, value in named.pop("options").items() if name in used}
        return jsonable(named | {"mode": self.mode and self.mode.name} | options)


_SETTINGS = {each.name for kind in (MethodSettings, ModelSettings) for each in fields(kind)}


def parse_options(
    given: Mapping[str, Any], known: Mapping[str, Parameter], mode: Mode | None
) -> dict[str, Any]:
    """Checks the given options. An error lists those that there are."""
    try:
        if unknown := given.keys() - known.keys():
            raise InputError(f"unknown settings: {', '.join(sorted(unknown))}")
        return {
            name: known[name].parse(value)
            for name, value in given.items()
            if value is not None or known[name].is_optional
        }
    except InputError as error:
        raise InputError(f"{error}\n{list_options(mode, known)}") from error


def list_options(mode: Mode | None, otherwise: Mapping[str, Parameter] = OPTIONS) -> str:
    listed = (mode.parameters if mode else otherwise).values()
    lines = "".join(f"\n  {each.name}: {each.noun}. {each.help}" for each in listed)
    return f"The options of {mode or 'the methods'}:{lines or ' none.'}"


@dataclass(frozen=True)
class Defaults:
    """Completes the settings for one model."""

    is_trained: bool  # for Volcano's loop
    is_remote: bool

    @classmethod
    def of(cls, model: ModelSettings) -> Defaults:
        return cls(is_trained_for_volcano(model), bool(model.endpoint))

    def fill(self, settings: MethodSettings) -> MethodSettings:
        """Gives the settings a mode, and a value for each of its options."""
        given = settings.options
        mode = settings.mode or default_mode(**vars(self), options=given)
        if self.is_remote and any(each.traits.needs_logits for each in mode.methods):
            raise InputError(
                f"--mode {mode} blends logits, which an --endpoint does not give. "
                "Use another mode, or a local model."
            )
        if self.is_remote and settings.logprobs:
            raise InputError("--logprobs needs a local model")
        unset = {
            name: self.of_option(p) for name, p in mode.parameters.items() if name not in given
        }
        if name := next((name for name, value in unset.items() if value is REQUIRED), None):
            raise InputError(f"{flag(name)} is required: {mode.parameters[name].noun}")
        return settings if settings.mode and not unset else replace(settings, mode=mode, **unset)

    def of_option(self, parameter: Parameter) -> Any:
        trained = parameter.option.if_trained if self.is_trained else None
        return parameter.default if trained is None else trained
