"""The built-in methods, and how a name becomes a mode. No other module lists them."""

import re
from collections.abc import Callable, Collection, Mapping

from volcano_ray.core import plugins
from volcano_ray.core.errors import InputError
from volcano_ray.core.method import Method, MethodFunction, Mode
from volcano_ray.methods import anchor, direct, icd, m3id, rvd, vcd, verify, volcano

BUILT_IN = {
    each.__name__: Method(each)
    for each in (
        direct.direct,
        anchor.anchor,
        volcano.volcano,
        verify.verify,
        rvd.rvd,
        vcd.vcd,
        m3id.m3id,
        icd.icd,
    )
}
OPTIONS = {name: p for each in BUILT_IN.values() for name, p in each.parameters.items()}
PLAIN = "direct"
# Of the `check` command and route, which ask nothing.
CHECK = Mode("check", (Method(verify.check),))
_TERM = re.compile(r"([\w-]*|.+?:[\w.]+|.+)\+", re.DOTALL)  # a path may hold a +


def load_mode(given: str | MethodFunction) -> Mode:
    """Finds the mode that a name or a function stands for.

    May import code, so `given` must come from whoever started the program.
    """
    if isinstance(given, str):
        return _compose(given, _load)
    return _compose("it", lambda _: _named(given))


def known_mode(name: str, methods: Mapping[str, Method] = BUILT_IN) -> Mode:
    """Composes a mode of known methods. It imports nothing, so any name is safe."""

    def find(term: str) -> Method:
        if term not in methods:
            raise InputError(f"there is no method {term[:100]!r}: use one of {', '.join(methods)}")
        return methods[term]

    return _compose(name, find)


def default_mode(*, is_trained: bool, is_remote: bool, options: Collection[str]) -> Mode:
    """What suits a checkpoint: a default must not make its answers worse."""
    inner = "rvd" if BUILT_IN["rvd"].parameters.keys() & options else "anchor"
    return known_mode(PLAIN if is_remote else f"volcano+{inner}" if is_trained else inner)


def _compose(text: str, find: Callable[[str], Method]) -> Mode:
    methods = tuple(map(find, _TERM.findall(f"{text}+")))
    first_answer = (BUILT_IN[PLAIN],) if methods[-1].revises else ()
    return Mode("+".join(each.name for each in methods), methods + first_answer)


def _load(term: str) -> Method:
    if term in BUILT_IN:
        return BUILT_IN[term]
    return _named(plugins.load(term, "method", BUILT_IN), re.split("[:.]", term)[-1])


def _named(function: MethodFunction, name: str | None = None) -> Method:
    """Wraps a function. A user's copy of a built-in method gets another name."""
    loaded = Method(function, name)
    if loaded.name in (*BUILT_IN, CHECK.name) and not loaded.is_built_in:
        loaded.name += "-plugin"
    return loaded
