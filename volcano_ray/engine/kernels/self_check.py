"""Checks the fast paths against the plain ones when a model loads. Each raises if they differ."""

import numpy as np
import torch
from torch import Tensor

from volcano_ray.engine.kernels import Kernels, Replay
from volcano_ray.engine.layers.decoder import Decoder
from volcano_ray.engine.scheduling.plan import Plan
from volcano_ray.models.prompt import AXES
from volcano_ray.models.shape import DecoderShape

# A prefix's length, then those of the sequences that follow it. Together they launch every kernel.
# Each adds up to a graph's size, so that padding does not change how a product is rounded.
_STEPS = (11, 1, 1, 3), (93, 1, 2), (73, 1, 2, 20)
_TOLERANCES = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 0.03}  # relative, by row


@torch.inference_mode()
def check_kernels(
    kernels: Kernels, plain: Kernels, shape: DecoderShape, device: torch.device, dtype: torch.dtype
) -> None:
    """Compares each kernel with torch's, on random values. This also compiles them."""

    def results(of: Kernels) -> dict[str, Tensor]:
        generator = torch.Generator(device).manual_seed(0)

        def random(*size: int) -> Tensor:
            return torch.randn(size, generator=generator, device=device, dtype=dtype)

        hidden, weight = random(3, shape.width), random(shape.width)
        found = {
            "the norm": of.add_norm(hidden, None, weight),
            "the residual's norm": of.add_norm(hidden, random(3, shape.width), weight),
            "the residual": hidden,
            "the gate": of.gate(random(3, 2 * shape.mlp_width)),
        }
        for rows, depth in ((11, shape.width), (70, shape.mlp_width)):
            found[f"a product of {rows} rows"] = of.linear(random(64, depth))(random(rows, depth))
        for lengths in _STEPS:
            qkv = random(sum(lengths), shape.heads + 2 * shape.kv_heads, shape.head_size)
            cache = torch.full_like(qkv[:, shape.heads :], torch.nan).contiguous()
            norms = random(2, shape.head_size) if shape.has_head_norms else None
            found[f"attention over {lengths}"] = of.attention(_plan(*lengths))(qkv, cache, norms)
        return found

    with torch.cuda.device(device if device.type == "cuda" else -1):
        expected = results(plain)
        for name, got in results(kernels).items():
            _compare(name, got, expected[name])


def check_replay(replay: Replay, decoder: Decoder, pool: Tensor) -> None:
    """Compares whole steps with and without it. Overwrites the pool's first slots."""
    # A CPU takes long over a step, and has one way to replay them all.
    for lengths in _STEPS if pool.is_cuda else [(1, 1)]:
        if (rows := sum(lengths)) < pool.shape[1]:
            replay(_plan(*lengths), decoder.embedding[rows : 2 * rows].clone())  # which may record
            plan, hidden = _plan(*lengths), decoder.embedding[:rows]
            expected = decoder.forward(hidden.clone(), pool, decoder.kernels.attention(plan))
            pool[:, :rows] = torch.nan
            if (got := replay(plan, hidden.clone())) is not None:
                _compare(f"a step of {rows} tokens", got, expected)


def _compare(name: str, got: Tensor, expected: Tensor) -> None:
    errors = (got.float() - expected.float()).norm(dim=1) / expected.float().norm(dim=1)
    error = errors.where(expected.any(1), 0).max().item()
    if not error <= _TOLERANCES[got.dtype]:
        raise ArithmeticError(f"{name} has a relative error of {error:.2g}")


def _plan(prefix: int, *lengths: int) -> Plan:
    """A step that reads only what it writes. Each row has the slot of its own number."""
    counts = np.array([*lengths, prefix])
    starts, rows = counts.cumsum() - counts, np.arange(counts.sum(), dtype=np.int32)
    indices = np.concatenate([*(prefix + rows[:length] for length in lengths), rows[:prefix]])
    return Plan(
        ids=rows,
        positions=indices[:, None] + np.arange(AXES, dtype=np.int32),
        slots=rows,
        image_rows=[],
        key_slots=rows,
        shared=np.array([[0, sum(lengths), sum(lengths), prefix]]),
        own=np.column_stack([starts, counts, starts, counts]),
        shared_rows=sum(lengths),
        logit_rows=rows.astype(np.int64),
    )
