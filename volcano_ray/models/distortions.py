"""Applies an image's distortion to its pixels, and names the result."""

from collections.abc import Hashable
from functools import lru_cache
from typing import cast
from uuid import UUID, uuid4

import numpy as np

from volcano_ray.core.chat import Image
from volcano_ray.core.stateless import is_stateless


def distorted(image: Image, pixels: np.ndarray) -> np.ndarray:
    if (distort := image.distortion) is None:
        return pixels
    changed = np.asarray(distort(pixels), pixels.dtype)
    if changed.shape != pixels.shape:
        raise ValueError(
            f"the distortion {distort!r} must return an array of shape {pixels.shape}, "
            f"not {changed.shape}"
        )
    return changed


def identity_of(image: Image) -> str:
    """The same only where the pixels will be."""
    if (distort := image.distortion) is None:
        return image.digest
    named = _shared_id(cast(Hashable, distort)) if is_stateless(distort) else uuid4()
    return f"{image.digest}{named}"


@lru_cache(maxsize=2**15)
def _shared_id(distortion: Hashable) -> UUID:
    """The same for equal distortions only. A `repr` may omit a field, or hold a reused address."""
    return uuid4()
