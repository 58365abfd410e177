"""Small copies of a run's photos, which together stay within the page's size."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from volcano_ray.core import pages
from volcano_ray.core.errors import SampleError
from volcano_ray.core.images import decode, load_image
from volcano_ray.core.sample import ImageSource

_BYTES = 14 * 2**20
_BYTES_A_PIXEL = 0.2  # of a small JPEG in base64, by the square of its longer side
_LARGEST, _SMALLEST = 480, 48


def thumbnails[T](sources: Sequence[T], locate: Callable[[T], ImageSource]) -> list[str]:
    """A data URL for each, or "" if it cannot be read or there are too many to show."""
    each = _BYTES / max(len(sources), 1)
    side = int(min(max(math.sqrt(each / _BYTES_A_PIXEL), _SMALLEST), _LARGEST))
    shown = int(_BYTES / (_BYTES_A_PIXEL * _SMALLEST**2))

    def thumbnail(source: T) -> str:
        try:
            picture = decode(load_image(locate(source)), enough=side)
        except SampleError:
            return ""
        tries = (pages.data_url(picture, side, quality) for quality in (75, 50, 25))
        return next((url for url in tries if len(url) <= 1.2 * each), None) or pages.data_url(
            picture, side * 2 // 3, 25
        )

    with ThreadPoolExecutor() as threads:
        return [*threads.map(thumbnail, sources[:shown]), *[""] * (len(sources) - shown)]
