"""The ways to answer a question: short async functions over a Generator."""

from collections.abc import Awaitable, Callable

from volcano_ray.core.chat import Answer, Conversation, Generator
from volcano_ray.core.errors import InputError
from volcano_ray.core.settings import MethodSettings, Mode
from volcano_ray.methods.anchor import anchor
from volcano_ray.methods.direct import direct
from volcano_ray.methods.rvd import rvd
from volcano_ray.methods.vcd import vcd
from volcano_ray.methods.volcano import volcano, volcano_with_anchor, volcano_with_rvd

Method = Callable[[Generator, Conversation, MethodSettings], Awaitable[Answer]]

METHODS: dict[Mode, Method] = {
    "direct": direct,
    "volcano": volcano,
    "rvd": rvd,
    "volcano+rvd": volcano_with_rvd,
    "vcd": vcd,
    "anchor": anchor,
    "volcano+anchor": volcano_with_anchor,
}

# A run records its mode's version. Raise it when the same settings could give another answer.
VERSIONS: dict[Mode, int] = dict.fromkeys(METHODS, 1) | {"volcano": 2, "volcano+rvd": 2}

# Their answer is their one generation. Any other method may read its own text before it answers.
SINGLE_PASS: tuple[Mode, ...] = ("direct", "rvd", "vcd", "anchor")


def check_runs_remotely(mode: Mode) -> None:
    if mode not in ("direct", "volcano"):
        raise InputError(
            f"--mode {mode} blends logits, which an --endpoint does not give. "
            "Use direct or volcano, or a local model."
        )
