"""Attention over a pack, a block of rows at a time, each with only the rows that it can see.

In a tree of several records, most of the whole mask is false, and SDPA would compute it all.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AttentionInterface

from volcano_ray.train.packing import Pack

NAME = "volcano_ray_tree"
_CPU_ROWS = 128  # on a GPU, one launch is cheaper than many small ones


class Block(NamedTuple):
    columns: Tensor
    mask: Tensor  # [the block's rows, its columns]


def blocks_of(pack: Pack, device: torch.device) -> list[Block]:
    blocks = []
    rows = _CPU_ROWS if device.type == "cpu" else len(pack.ids)
    for sees in torch.from_numpy(pack.visibility()).split(rows):
        columns = sees.any(0).nonzero()[:, 0]
        blocks.append(Block(columns.to(device), sees[:, columns].to(device)))
    return blocks


def _attend(
    _module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    blocks: list[Block],
    scaling: float,
    dropout: float = 0.0,
    **_: Any,
) -> tuple[Tensor, None]:
    """Takes [1, heads, rows, width], and gives the rows before the heads."""
    group = query.shape[1] // key.shape[1]

    def seen(heads: Tensor, columns: Tensor) -> Tensor:
        """With a mask, CUDA's fused kernels need a key for each head."""
        return heads.index_select(2, columns).repeat_interleave(group, 1)

    queries = query.split([len(block.mask) for block in blocks], 2)
    attended = [
        functional.scaled_dot_product_attention(
            some, seen(key, columns), seen(value, columns), mask, dropout, scale=scaling
        ).transpose(1, 2)
        for some, (columns, mask) in zip(queries, blocks, strict=True)
    ]
    return torch.cat(attended, 1), None


AttentionInterface.register(NAME, _attend)
