"""The decoder's operations in plain torch: the CPU path, and the GPU's where Triton cannot run."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from volcano_ray.engine.kernels import Attention, Linear
from volcano_ray.engine.linear import packed_linear
from volcano_ray.engine.plan import Plan
from volcano_ray.engine.rotary import rotations
from volcano_ray.engine.torch_attention import TorchAttention
from volcano_ray.models.shape import DecoderShape


class TorchKernels:
    def __init__(self, shape: DecoderShape, device: torch.device) -> None:
        self._shape = shape
        self._epsilon = torch.tensor(shape.norm_epsilon, device=device)
        self._rotations = torch.view_as_complex(rotations(shape, device))

    def linear(self, weight: Tensor) -> Linear:
        return packed_linear(weight)

    def add_norm(self, hidden: Tensor, update: Tensor | None, weight: Tensor) -> Tensor:
        if update is not None:
            hidden.add_(update)
        # Fewer passes over the rows than torch's rms_norm, which the CPU does not fuse.
        length = torch.linalg.vector_norm(hidden, dim=-1, keepdim=True, dtype=torch.float32)
        scale = torch.addcmul(self._epsilon, length, length, value=1 / len(weight)).rsqrt_()
        return (hidden * scale).to(hidden.dtype).mul_(weight)

    def gate(self, gate_and_up: Tensor) -> Tensor:
        gate, up = gate_and_up.chunk(2, -1)
        return functional.silu(gate).mul_(up)

    def attention(self, plan: Plan) -> Attention:
        return TorchAttention(plan, self._shape, self._rotations)
