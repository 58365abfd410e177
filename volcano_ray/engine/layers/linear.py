"""A linear layer for inference, with its weight packed for the CPU's fastest product.

Every use of torch's private operators is here. pyproject.toml bounds torch's version for its sake.
"""

from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from volcano_ray.engine.kernels import Linear

_TYPICAL_ROWS = 256  # oneDNN picks a weight layout for this many
_ROUNDING = 2**-24  # float32's own, relative. In 16 bits, only a few tiny weights change


def packed_linear(weight: Tensor, bias: Tensor | None = None) -> Linear:
    if _fits_in_half(weight):  # half the bytes to read; inputs, products and sums stay float32
        halved = torch.ops.quantized.linear_prepack_fp16(weight, bias)
        widening = torch.ops.quantized.linear_dynamic_fp16.default
        return lambda rows: widening(rows, halved)
    if _suits_onednn(weight.device, weight.dtype):
        return onednn_linear(weight, bias)
    return partial(functional.linear, weight=weight, bias=bias)


def head_linear(weight: Tensor) -> Linear:
    """The output layer. On a GPU it gives float32: in 16 bits, logits would often tie."""
    if weight.is_cuda and weight.dtype != torch.float32:
        return partial(torch.mm, mat2=weight.T, out_dtype=torch.float32)
    return packed_linear(weight)


def onednn_linear(weight: Tensor, bias: Tensor | None, *, then_gelu: bool = False) -> Linear:
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_ROWS)
    product = torch.ops.mkldnn._linear_pointwise.default
    activation, variant = ("gelu", "tanh") if then_gelu else ("none", "")
    return lambda rows: product(rows, packed, bias, activation, [], variant)


def is_onednn_bfloat16(device: torch.device, dtype: torch.dtype) -> bool:
    return dtype == torch.bfloat16 and _suits_onednn(device, dtype)


def _fits_in_half(weight: Tensor) -> bool:
    """Whether float16 holds these float32 weights, as for any checkpoint saved in 16 bits."""
    # torch plans to drop its quantised operators, this one among them.
    has_fbgemm = (
        hasattr(torch.ops.quantized, "linear_dynamic_fp16")
        and torch.backends.quantized.engine in ("x86", "fbgemm")
        and torch.backends.cpu.get_cpu_capability().startswith("AVX")
    )
    if not (has_fbgemm and weight.is_cpu and weight.dtype == torch.float32):
        return False
    return bool(weight.half().float().sub_(weight).norm() <= _ROUNDING * weight.norm())


def _suits_onednn(device: torch.device, dtype: torch.dtype) -> bool:
    if device.type != "cpu" or not torch.backends.mkldnn.is_available():
        return False
    if dtype == torch.bfloat16:
        return torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return dtype == torch.float32
