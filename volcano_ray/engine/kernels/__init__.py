"""The device-specific operations of the decoder."""

from collections.abc import Callable
from typing import Protocol

from torch import Tensor

from volcano_ray.engine.scheduling.plan import Plan

Linear = Callable[[Tensor], Tensor]
# Takes a step's embeddings, and gives its logit rows' states, or None for a step too large.
Replay = Callable[[Plan, Tensor], Tensor | None]


class Attention(Protocol):
    def __call__(self, qkv: Tensor, cache: Tensor, norms: Tensor | None = None) -> Tensor:
        """Normalises heads, rotates, stores, attends, and gives [rows, heads * head_size].

        `qkv` is [rows, heads + 2 * kv_heads, head_size], and the layer's `cache` is [slots,
        2 * kv_heads, head_size]. `norms` has the queries' weights and the keys': [2, head_size].
        """


class Kernels(Protocol):
    name: str
    can_be_recorded: bool  # for a `Replay`

    def linear(self, weight: Tensor, bias: Tensor | None = None) -> Linear: ...

    def head(self, weight: Tensor) -> Linear:
        """The output layer. A fast one gives float32: in 16 bits, logits would often tie."""

    def add_norm(self, hidden: Tensor, update: Tensor | None, weight: Tensor) -> Tensor:
        """Adds `update` to `hidden` in place, and gives the sum's RMS norm."""

    def gate(self, gate_and_up: Tensor) -> Tensor:
        """SiLU of each row's first half, times its second half."""

    def attention(self, plan: Plan) -> Attention:
        """Prepares, once for a step, what every layer's attention needs."""
