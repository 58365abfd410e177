"""Which files are photos."""

import os
from functools import cache

import PIL.Image

_KINDS = ("JPEG", "MPO", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "JPEG2000", "PPM")


def is_photo(name: str) -> bool:
    return os.path.splitext(name)[1].lower() in _suffixes()


def image_stem(name: str) -> str:
    return os.path.splitext(os.path.basename(name))[0]


@cache
def _suffixes() -> set[str]:
    # Phones' HEIC photos get a row too, so that they fail by name and are not passed over.
    known = PIL.Image.registered_extensions()
    return {".heic", ".heif"} | {suffix for suffix, kind in known.items() if kind in _KINDS}
