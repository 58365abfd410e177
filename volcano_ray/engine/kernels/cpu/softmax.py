"""Attention as two matrix products, with the softmax's division left to the caller.

Torch's flash kernel takes three times as long in bfloat16 on a CPU. Most of a softmax's time goes
on each row's peak, which only keeps the exponent in range, so callers first try without it.
In bfloat16 the scores are rounded, as they are in transformers' eager attention.
"""

import math

import torch
from torch import Tensor

VALUES_AT_ONCE = {"cpu": 2**21, "cuda": 2**26}  # in a batch; a CPU should keep them in its cache


def score(queries: Tensor, keys: Tensor, out: Tensor, *, adding: bool = False) -> Tensor:
    """`keys` are columns. Gives [batch, queries, keys], as powers of two."""
    scale = math.log2(math.e) / math.sqrt(queries.shape[-1])
    return out.baddbmm_(queries, keys, beta=int(adding), alpha=scale)


def exponentiate(scores: Tensor, totals: Tensor) -> Tensor:
    """Turns scores into weights in place, and writes each query's total of them."""
    torch.sum(scores.exp2_(), -1, keepdim=True, out=totals)
    return scores


def in_range(totals: Tensor) -> bool:
    """True if no sum can have overflowed, and what underflowed is far below their rounding."""
    least, most = totals.aminmax()
    return least.item() > 2.0**-90 and most.item() < 2.0**100
