import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from volcano_ray.models.shape import DecoderShape


def decoder_shape(width, mlp_width, heads, kv_heads, layers=1, vocabulary=1):
    return DecoderShape(
        layers=layers,
        width=width,
        mlp_width=mlp_width,
        heads=heads,
        kv_heads=kv_heads,
        head_size=width // heads,
        context=2048,
        stored_vocabulary=vocabulary,
        vocabulary=vocabulary,
        norm_epsilon=1e-5,
        rope_base=1e4,
        tied_head=False,
    )


class PeakMemory(TorchDispatchMode):
    """The most bytes that tensors on the meta device held at once."""

    def __init__(self):
        super().__init__()
        self.peak, self._sizes = 0, weakref.WeakKeyDictionary()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if torch.is_tensor(result) and result.is_meta:
            self._sizes[result.untyped_storage()] = result.untyped_storage().nbytes()
            self.peak = max(self.peak, sum(self._sizes.values()))
        return result
