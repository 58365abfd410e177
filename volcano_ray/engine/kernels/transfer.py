"""Copies to and from a device. Torch's plain copies would wait for all of a GPU's queued work."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor


def to_device(values: ArrayLike, device: torch.device) -> Tensor:
    tensor = torch.from_numpy(np.asarray(values))
    if device.type == "cpu":
        return tensor
    pinned = torch.empty_like(tensor, pin_memory=True)
    pinned.numpy()[:] = tensor.numpy()  # torch's own copy would wake its threads
    return pinned.to(device, non_blocking=True)


def to_list_later(tensor: Tensor) -> Callable[[], list[Any]]:
    """Gives a function that waits for the tensor, and for nothing that is queued after it."""
    if tensor.is_cpu:
        return tensor.tolist
    copy, copied = tensor.to("cpu", non_blocking=True), torch.cuda.Event()
    copied.record()

    def read() -> list[Any]:
        copied.synchronize()
        return copy.tolist()

    return read
