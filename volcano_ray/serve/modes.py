"""The modes that a service offers. A request picks among them by name, and imports nothing."""

import inspect
import random
from collections.abc import Mapping
from dataclasses import fields, replace
from pathlib import PurePath
from typing import Any

from volcano_ray.core.errors import InputError
from volcano_ray.core.method import Mode, check_modules_differ
from volcano_ray.core.options import REQUIRED
from volcano_ray.core.settings import ModelSettings
from volcano_ray.core.trace import jsonable
from volcano_ray.methods import BUILT_IN, CHECK, OPTIONS, default_mode, known_mode, load_mode
from volcano_ray.methods.settings import Defaults, MethodSettings, parse_options
from volcano_ray.serve.errors import ApiError, unsupported
from volcano_ray.serve.protocol import ChatRequest


class Modes:
    def __init__(self, mode: Any = None, **defaults: Any) -> None:
        """`mode` names the user's own methods. The other keywords are as `MethodSettings` has."""
        named = mode if isinstance(mode, list | tuple) else [mode] if mode else ()
        loaded = list(map(load_mode, named))
        self._default = loaded[-1] if loaded else None
        self._aliases: dict[str, Mode] = {}
        own = [m for each in loaded for m in each.methods if m not in BUILT_IN.values()]
        self._methods = BUILT_IN | {each.name: each for each in own}
        if clash := next((m for m in own if self._methods[m.name].function != m.function), None):
            raise InputError(f"two of the methods are named {clash.name}: rename one")
        check_modules_differ(own)
        if taken := {name for each in own for name in each.parameters} & {
            *ChatRequest.model_fields
        }:
            raise InputError(f"the option {min(taken)} is also a field of every request: rename it")
        shared = {
            f.name: defaults.pop(f.name) for f in fields(MethodSettings) if f.name in defaults
        }
        defaults |= shared.pop("options", {})
        self._shared = MethodSettings(**shared)
        theirs = {name: parameter for each in own for name, parameter in each.parameters.items()}
        parse_options(
            {k: v for k, v in defaults.items() if k not in theirs}, OPTIONS | theirs, None
        )
        self._options: dict[str, dict[str, Any]] = {}
        for method in (*self._methods.values(), *CHECK.methods):
            # A name that a user's method has too is set for that method alone.
            names = method.parameters.keys() & defaults.keys() - (() if method in own else theirs)
            given = {name: defaults[name] for name in names}
            self._options[method.name] = parse_options(given, method.parameters, None)
        for each in self.listed():  # so that a fault in one shows at the start
            self._settings(each, {})

    def serve(self, model: ModelSettings) -> None:
        """Lets a request name the checkpoint. It gets the last `mode`, or else the checkpoint's."""
        self._defaults = Defaults.of(model)
        given = [name for each in self._options.values() for name in each]
        default = self._default or default_mode(**vars(self._defaults), options=given)
        names = {str(model.model), PurePath(str(model.model)).name} - self._methods.keys()
        self._aliases = dict.fromkeys(names, default)

    def listed(self) -> list[Mode]:
        """The modes to show: each method, and the built-in pairs that suit a conversation."""
        methods = self._methods.values()
        pairs = (
            f"{outer.name}+{inner.name}"
            for outer in methods
            for inner in methods
            if outer.revises
            and outer.is_built_in
            and inner.is_built_in
            and "alpha" in inner.trace_keys
        )
        return [known_mode(name, self._methods) for name in (*self._methods, *pairs)]

    def described(self, mode: Mode) -> dict[str, Any]:
        """What a mode does, and the fields that a request may set, with this server's defaults."""
        given = self._settings(mode, {})
        options = []
        for name, each in mode.parameters.items():
            if each.is_online:
                # A text that was given at the start may be a secret.
                is_text = each.kind is str and not each.choices
                default = given.options.get(name, self._defaults.of_option(each))
                option = {"name": name, "help": each.option.help, "choices": each.choices}
                option["type"] = "list" if each.container else each.kind.__name__
                options.append(
                    option
                    | {"default": None if is_text or default is REQUIRED else jsonable(default)}
                )
        docs = (
            inspect.getdoc(each.function) or "" for each in mode.methods[: mode.name.count("+") + 1]
        )
        return {
            "id": mode.name,
            "description": " ".join(doc.partition("\n")[0] for doc in reversed(list(docs))),
            "trace_keys": sorted(mode.trace_keys),
            "options": options,
            "defaults": {"max_tokens": given.max_new_tokens, "temperature": given.temperature},
        }

    def named(self, name: str) -> Mode:
        try:
            return self._aliases.get(name) or known_mode(name[:1000], self._methods)
        except InputError as error:
            raise ApiError(
                404, f"{error}, or the checkpoint's name", "model_not_found", "model"
            ) from None

    def settings(
        self, mode: Mode, shared: dict[str, Any], options: Mapping[str, Any]
    ) -> MethodSettings:
        """The settings for one request. `shared` are those that every mode has."""
        # A null is as good as no field, unless it is a value that the option lacks by default.
        nullable = [
            n for n, p in mode.parameters.items() if p.is_optional and p.default is not None
        ]
        options = {k: v for k, v in options.items() if v is not None or k in nullable}
        for name, value in options.items():
            if not (parameter := mode.parameters.get(name)) or not parameter.is_online:
                raise unsupported(name, f" by the model {mode}")
            try:
                parsed, most = parameter.parse(value), parameter.option.high_online
                if parameter.is_number and (parsed or 0) > most:
                    raise InputError(f"{name} must be at most {most}")
            except InputError as error:
                raise ApiError(400, str(error).lstrip("-"), "invalid_value", name) from None
        overridden = {n: None for n, p in mode.parameters.items() if p.option.replaces in options}
        if shared.get("temperature", self._shared.temperature):  # asking again gives another draw
            shared.setdefault("seed", random.getrandbits(63))
        return self._settings(mode, overridden | dict(options) | shared)

    def _settings(self, mode: Mode, given: Mapping[str, Any]) -> MethodSettings:
        options = {k: v for each in mode.methods for k, v in self._options[each.name].items()}
        return replace(self._shared, mode=mode, **options | dict(given))
