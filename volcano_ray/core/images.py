"""Reads image files, and decodes them to what a person sees."""

from __future__ import annotations

import base64
import io
import os
import urllib.parse
import urllib.request
from http.client import HTTPException

import PIL.Image
import PIL.ImageOps

from volcano_ray.core.chat import Image
from volcano_ray.core.errors import InputError, SampleError

MAX_FILE_BYTES = 256 * 2**20
MAX_PIXELS = 150_000_000
_URL_TIMEOUT_SECONDS = 60

type ImageLike = str | os.PathLike[str] | bytes | PIL.Image.Image | Image


def load_image(source: ImageLike) -> Image:
    """Takes a path, a URL (http, data or object storage), a file's bytes or a Pillow image."""
    if isinstance(source, Image):
        return source
    if isinstance(source, bytes):
        _check_size(len(source), "(embedded)")
        return Image(source)
    if isinstance(source, PIL.Image.Image):
        buffer = io.BytesIO()
        _as_seen(source.copy()).save(buffer, "PNG", compress_level=0)
        return Image(buffer.getvalue())
    location = os.fspath(source)
    name = "(data URL)" if location.startswith("data:") else location
    try:
        data = _read(location, MAX_FILE_BYTES + 1)
    except FileNotFoundError as error:
        raise SampleError(f"image not found: {name}") from error
    except (OSError, ValueError, HTTPException) as error:
        raise SampleError(f"cannot read image {name}: {error}") from error
    _check_size(len(data), name)
    return Image(data, name)


def _check_size(size: int, name: str) -> None:
    if size > MAX_FILE_BYTES:
        raise SampleError(f"image {name} is over the limit of {MAX_FILE_BYTES >> 20} MB")


def _read(location: str, limit: int) -> bytes:
    if location.startswith("data:"):  # not by urllib, whose cache would keep the last 128 URLs
        kind, content = location.split(",", 1)
        data = urllib.parse.unquote_to_bytes(content)  # its padding may be missing
        return base64.b64decode(data + b"==") if kind.endswith(";base64") else data
    if location.startswith(("http://", "https://")):
        request = urllib.request.Request(location, headers={"User-Agent": "volcano-ray"})
        with urllib.request.urlopen(request, timeout=_URL_TIMEOUT_SECONDS) as response:
            return response.read(limit)
    if "://" in location:
        from volcano_ray.core.storage import open_file  # pyarrow, which local files do not need

        with open_file(location) as remote:
            _check_size(remote.size(), location)
            return remote.read()
    with open(location, "rb") as file:
        _check_size(size := os.fstat(file.fileno()).st_size, location)
        return file.read(size or limit)  # a pipe has no size


def decode(image: Image, enough: int | None = None) -> PIL.Image.Image:
    """Upright 8-bit RGB: the first frame, with transparency laid over white.

    A JPEG is decoded faster at a fraction of its size, if sides of `enough` pixels will do.
    """
    try:
        picture = PIL.Image.open(io.BytesIO(image.data))
        if picture.width * picture.height > MAX_PIXELS:
            raise InputError(f"{picture.width}x{picture.height} is over {MAX_PIXELS:,} pixels")
        if enough:
            picture.draft(None, (enough, enough))
        return _as_seen(picture)
    except PIL.Image.DecompressionBombError as error:  # Pillow's own limit, which is above ours
        raise SampleError(f"image {image.name} is over {MAX_PIXELS:,} pixels") from error
    except PIL.UnidentifiedImageError as error:
        raise SampleError(f"cannot decode image {image.name}: not an image file") from error
    except Exception as error:  # Pillow's decoders raise many types on damaged files
        raise SampleError(f"cannot decode image {image.name}: {error}") from error


def _as_seen(picture: PIL.Image.Image) -> PIL.Image.Image:
    """Turns a picture upright, and into RGB.

    May change `picture`: at the limit, each copy takes 600 MB.
    """
    PIL.ImageOps.exif_transpose(picture, in_place=True)
    if picture.mode[0] in "IF":
        picture = _to_eight_bits(picture)
    if picture.has_transparency_data:
        white = PIL.Image.new("RGBA", picture.size, "white")
        picture = PIL.Image.alpha_composite(white, picture.convert("RGBA"))
    return picture if picture.mode == "RGB" else picture.convert("RGB")


def _to_eight_bits(picture: PIL.Image.Image) -> PIL.Image.Image:
    """Scales a picture of more than 8 bits.

    Pillow's own conversion clips at 255, which turns a 16-bit photo white.
    """
    import numpy as np

    levels = np.asarray(picture, dtype=np.float32)
    # 32-bit modes do not say what white is, so take the first usual range that fits.
    ranges = (65535,) if picture.mode.startswith("I;16") else (1, 255, 65535)
    white = next((top for top in ranges if levels.max() <= top), levels.max())
    return PIL.Image.fromarray((levels.clip(0) * (255 / white)).round().astype(np.uint8))
