"""Memory for a CPU to stream through. NumPy asks Linux for huge pages, and torch does not."""

import math
import threading
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

_BLOCK_BYTES = 2**25  # small tensors share one, which is freed with the last of them
_ALIGNMENT = 64
_unused = threading.local()


def empty(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    size = math.prod(shape) * dtype.itemsize
    room = getattr(_unused, "room", np.empty(0, np.uint8))
    if len(room) < size + _ALIGNMENT:
        room = np.empty(max(size + _ALIGNMENT, _BLOCK_BYTES), np.uint8)
    start = -room.ctypes.data % _ALIGNMENT
    _unused.room = room[start + size :]
    return torch.from_numpy(room[start : start + size]).view(dtype).view(shape)
