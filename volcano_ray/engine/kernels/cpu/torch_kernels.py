"""The decoder's operations in plain torch: the CPU path, and the GPU's where Triton cannot run."""

import torch
from torch import Tensor
from torch.nn import functional

from volcano_ray.engine.kernels import Attention, Linear
from volcano_ray.engine.kernels.cpu.attention import TorchAttention
from volcano_ray.engine.layers.linear import packed_linear
from volcano_ray.engine.layers.rotary import rotations
from volcano_ray.engine.scheduling.plan import Plan
from volcano_ray.models.shape import DecoderShape


class TorchKernels:
    def __init__(self, shape: DecoderShape, device: torch.device, dtype: torch.dtype) -> None:
        self._shape, self._dtype = shape, dtype
        self._least_length = torch.tensor((shape.norm_epsilon * shape.width) ** 0.5, device=device)
        self._zero = torch.zeros((), device=device)
        self._rotations = torch.view_as_complex(rotations(shape, device))

    def linear(self, weight: Tensor) -> Linear:
        return packed_linear(weight)

    def add_norm(self, hidden: Tensor, update: Tensor | None, weight: Tensor) -> Tensor:
        if update is not None:
            hidden.add_(update)
        # Fewer passes over the rows than torch's rms_norm, which the CPU does not fuse.
        wide = hidden.float()
        unit = wide / torch.linalg.vector_norm(wide, 2, -1, True).hypot_(self._least_length)
        torch.addcmul(self._zero, unit, weight, value=self._shape.width**0.5, out=unit)
        return unit.to(hidden.dtype)

    def gate(self, gate_and_up: Tensor) -> Tensor:
        gate, up = gate_and_up.chunk(2, -1)
        return functional.silu(gate).mul_(up)

    def attention(self, plan: Plan) -> Attention:
        return TorchAttention(plan, self._shape, self._rotations, self._dtype)
