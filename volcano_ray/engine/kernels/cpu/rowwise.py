"""The kernels that take one row at a time. Each task is a row."""

import math
from typing import Any

from volcano_ray.engine.kernels.cpu.launching import arguments
from volcano_ray.engine.kernels.cpu.vectors import (
    complex_product,
    exp2,
    lanes,
    total_of,
    zeros,
)

LOG2_E = math.log2(math.e)


def add_norm(first: int, last: int, frame: Any) -> None:
    hidden, update, weight, out, width, adds, epsilon = arguments(frame)
    for start in range(first * width, last * width, width):
        squares = zeros(hidden)
        for at in range(start, start + width, lanes(hidden)):
            if adds:
                hidden[at] = hidden[at] + update[at]
            squares += hidden[at] * hidden[at]
        scale = 1 / math.sqrt(total_of(squares) / width + epsilon)
        for column in range(0, width, lanes(hidden)):
            out[start + column] = hidden[start + column] * scale * weight[column]


def gate(first: int, last: int, frame: Any) -> None:
    gate_and_up, out, width = arguments(frame)
    for start in range(first * width, last * width, width):
        for at in range(start, start + width, lanes(out)):
            x = gate_and_up[start + at]
            out[at] = x * gate_and_up[start + at + width] / (1 + exp2(x * -LOG2_E))


def rotate_and_store(first: int, last: int, frame: Any) -> None:
    """Turns the queries in place, and writes turned keys and plain values to the pool."""
    qkv, cache, turns, slots, norms, has_norms, epsilon, heads, kv_heads = arguments(frame)
    size = lanes(qkv)
    for row in range(first, last):
        own = qkv + row * (heads + 2 * kv_heads) * size
        stored = cache + slots[row] * 2 * kv_heads * size
        for head in range(heads + kv_heads):
            x, is_key = own[head * size], head >= heads
            if has_norms:
                x = x * (1 / math.sqrt(total_of(x * x) / size + epsilon)) * norms[is_key * size]
            x = complex_product(x, turns[row * size])
            if is_key:
                stored[(head - heads) * size] = x
                stored[(head - heads + kv_heads) * size] = own[(head + kv_heads) * size]
            else:
                own[head * size] = x
