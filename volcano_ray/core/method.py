"""What a method is: an async function, with the options and traits that it declares."""

import inspect
import pickle
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import suppress
from copy import copy
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, get_args

from volcano_ray.core.chat import Answer, Conversation, Generator, Sampling
from volcano_ray.core.errors import InputError
from volcano_ray.core.options import Parameter, evaluated, parameters_of, signature_of
from volcano_ray.core.plugins.sources import SourceFile, Sources, import_sources, sources_of
from volcano_ray.core.trace import jsonable

type MethodFunction = Callable[..., Awaitable[Answer[Any]]]


@dataclass(frozen=True)
class Traits:
    version: int = 1
    needs_logits: bool = False
    streams: bool = False


def method[F: MethodFunction](
    *, version: int = 1, needs_logits: bool = False, streams: bool = False
) -> Callable[[F], F]:
    """An optional decorator, for what a signature cannot say.

    `version`: raise it when the same settings could give another answer, so that no run mixes both.
    `needs_logits`: it blends, so an endpoint is refused before any work.
    `streams`: its answer is its one generation, unchanged, and may be sent token by token.
    """

    def declare(function: F) -> F:
        function.traits = Traits(version, needs_logits, streams)  # type: ignore[attr-defined]
        return function

    return declare


class Method:
    """A method's function, and what its signature declares. It pickles with its source files."""

    def __init__(self, function: MethodFunction, name: str | None = None) -> None:
        if not (
            inspect.isfunction(function) and inspect.iscoroutinefunction(inspect.unwrap(function))
        ):
            raise InputError(
                f"a method must be a function made with `async def`, and {name or function} is not"
            )
        self.function, self.name = function, name or function.__name__
        signature = signature_of(function)
        positional = [p for p in signature.parameters.values() if p.kind < p.VAR_POSITIONAL]
        self.revises = [p.name for p in positional[3:]] == ["initial"]
        if len(positional) != 3 + self.revises:
            raise InputError(
                f"{self.name} must take (model, chat, sampling), then `initial` if it revises an "
                "answer, and then its options after a *"
            )
        self.parameters = parameters_of(function)
        self.traits: Traits = getattr(function, "traits", Traits())
        self.is_built_in = function.__module__.startswith("volcano_ray.")
        self.trace_keys: tuple[str, ...] = ()
        with suppress(NameError, ValueError, AttributeError):  # its trace has no declared type
            (trace,) = get_args(evaluated(signature.return_annotation, function))
            self.trace_keys = tuple(trace.__required_keys__ | trace.__optional_keys__)

    async def __call__(self, options: Mapping[str, Any], *arguments: Any) -> Answer[Any]:
        own = {name: options[name] for name in self.parameters if name in options}
        if self.is_built_in:
            return await self.function(*arguments, **own)
        answer = await self.function(*arguments, **{k: copy(v) for k, v in own.items()})
        trace = jsonable(answer.trace or {}) if isinstance(answer, Answer) else None
        if not isinstance(trace, dict) or not isinstance(answer.text, str):
            raise TypeError(
                f"{self.name} must return Answer(text, optional dict), not {answer!r:.80}"
            )
        answer.text.encode()  # half a character could not be saved
        return Answer(answer.text, trace, follow_up=answer.follow_up)

    @cached_property
    def sources(self) -> Sources:
        return () if self.is_built_in else sources_of(self.function)

    @cached_property
    def pickled(self) -> bytes:
        import cloudpickle

        try:
            return (pickle if self.is_built_in else cloudpickle).dumps(self.function)
        except Exception as error:
            raise InputError(f"{self.name} cannot be sent to a worker: {error}") from error

    def __reduce__(self) -> tuple[Any, ...]:
        return _received, (self.name, self.sources, self.pickled)


@lru_cache
def _received(name: str, sources: Sources, pickled: bytes) -> Method:
    received = Method(import_sources(sources, lambda: pickle.loads(pickled)), name)
    received.sources, received.pickled = sources, pickled  # it may be sent on
    return received


@dataclass(frozen=True)
class Mode:
    """One method, or several as OUTER+INNER: each revises the answer of the one after it."""

    name: str
    methods: tuple[Method, ...]

    def __post_init__(self) -> None:
        if plain := next((each for each in self.methods[:-1] if not each.revises), None):
            raise InputError(f"{plain.name} revises no answer, so it cannot stand before a +")
        names = [name for each in self.methods for name in (f"+{each.name}", *each.parameters)]
        if twice := next((name for name in names if names.count(name) > 1), None):
            raise InputError(f"{self.name} does not compose: it has {twice.lstrip('+')} twice")
        check_modules_differ(self.methods)

    def __str__(self) -> str:
        return self.name

    async def __call__(
        self, model: Generator, chat: Conversation, sampling: Sampling, options: Mapping[str, Any]
    ) -> Answer[Any]:
        answer = await self.methods[-1](options, model, chat, sampling)
        for outer in reversed(self.methods[:-1]):
            model = answer.follow_up or model
            revised = await outer(options, model, chat, sampling, answer)
            earlier = answer.trace
            if earlier.keys() & {"initial", *revised.trace}:
                earlier = {"inner": earlier}
            trace = {"initial": answer.text, **earlier, **revised.trace}
            answer = Answer(revised.text, trace, follow_up=revised.follow_up)
        return answer

    @cached_property
    def parameters(self) -> dict[str, Parameter]:
        return {name: p for each in self.methods for name, p in each.parameters.items()}

    @cached_property
    def is_built_in(self) -> bool:
        return all(each.is_built_in for each in self.methods)

    @cached_property
    def streams(self) -> bool:
        return len(self.methods) == 1 and self.methods[0].traits.streams

    @property
    def version(self) -> int:
        """The version that a run records. It rises with that of any of its methods."""
        return 1 + sum(each.traits.version - 1 for each in self.methods)

    @property
    def trace_keys(self) -> set[str]:
        """The keys of its trace that its methods declare, as `Answer[SomeTypedDict]`."""
        flat = self.methods[:1] if len(self.methods) > 2 else self.methods
        keys = {key for each in flat for key in each.trace_keys}
        return keys | {"initial"} if len(self.methods) > 1 else keys


def check_modules_differ(methods: Iterable[Method]) -> None:
    """Raises if two plug-ins have different modules of one name: a process can hold only one."""
    own = [each for each in methods if not each.is_built_in]
    seen: dict[str, SourceFile] = {}
    for file in (file for each in own for file in each.sources) if len(own) > 1 else ():
        if (first := seen.setdefault(file.module, file)).content != file.content:
            raise InputError(f"{first.path} and {file.path} are both {file.module}: rename one")
