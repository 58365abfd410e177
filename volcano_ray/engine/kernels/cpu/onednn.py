"""oneDNN's linear layer, for CPUs with AMX: Numba's kernels do not use that matrix unit.

Every use of torch's private operators is here. pyproject.toml bounds torch's version for its sake.
"""

import torch
from torch import Tensor

from volcano_ray.engine.kernels import Linear

_TYPICAL_ROWS = 256  # oneDNN picks a weight layout for this many


def is_faster(dtype: torch.dtype, quantize: bool) -> bool:
    has_amx = bool(torch.cpu.get_capabilities().get("amx_bf16"))
    return has_amx and dtype == torch.bfloat16 and not quantize


def linear(weight: Tensor, bias: Tensor | None = None) -> Linear:
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_ROWS)
    product = torch.ops.mkldnn._linear_pointwise.default
    return lambda rows: product(rows, packed, bias, "none", [], "")
