"""A request's images: data URLs, and URLs on allowed hosts. Never a local file."""

import asyncio
import io
from collections.abc import Sequence

import aiohttp
import PIL.Image
from yarl import URL

from volcano_ray.core.chat import Image
from volcano_ray.core.errors import SampleError
from volcano_ray.core.images import load_image
from volcano_ray.serve.errors import ApiError
from volcano_ray.serve.protocol import MAX_BODY_BYTES, MAX_IMAGES, MAX_PIXELS

_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")  # not EPS, which runs Ghostscript
_MOST_REDIRECTS = 5
_FETCH_SECONDS = 20


async def read_images(urls: Sequence[str], allowed_hosts: Sequence[str]) -> dict[str, Image]:
    if len(urls) > MAX_IMAGES:
        raise _refusal(f"a request may hold {MAX_IMAGES} images", "too_many_images")
    images = {url: await _read(url, allowed_hosts) for url in dict.fromkeys(urls)}
    if sum(map(_pixels, images.values())) > MAX_PIXELS:
        raise _too_many_pixels()
    return images


async def _read(url: str, allowed_hosts: Sequence[str]) -> Image:
    try:
        if url.startswith("data:"):
            return await asyncio.to_thread(load_image, url)
        async with asyncio.timeout(_FETCH_SECONDS):
            return Image(await _fetch(URL(url), allowed_hosts), "(fetched)")
    except (SampleError, ValueError, TimeoutError, aiohttp.ClientError) as error:
        raise _refusal(f"cannot read an image's URL ({type(error).__name__})") from error


async def _fetch(url: URL, allowed_hosts: Sequence[str]) -> bytes:
    """Downloads an image from an allowed host.

    The URL that is checked is the parsed one that is fetched, at every redirect.
    """
    allowed = {host.lower() for host in allowed_hosts}
    for _ in range(1 + _MOST_REDIRECTS):
        if (
            url.scheme not in ("http", "https")
            or not {url.host, f"{url.host}:{url.port}"} & allowed
        ):
            raise _refusal(
                "send images as data URLs: this server fetches only from the hosts that "
                "--allow-image-host names, redirects included",
                "image_url_not_allowed",
            )
        async with aiohttp.request("GET", url, allow_redirects=False) as reply:
            if reply.status // 100 == 3 and "Location" in reply.headers:
                url = url.join(URL(reply.headers["Location"]))
                continue
            if reply.status != 200:
                raise _refusal(f"an image's URL gave HTTP {reply.status}")
            content = bytearray()
            async for piece in reply.content.iter_any():
                content += piece
                if len(content) > MAX_BODY_BYTES:
                    raise _refusal(f"an image is over {MAX_BODY_BYTES >> 20} MB", "image_too_large")
            return bytes(content)
    raise _refusal("an image's URL redirects too often")


def _pixels(image: Image) -> int:
    """An image's width times its height, from its header alone."""
    try:
        picture = PIL.Image.open(io.BytesIO(image.data), formats=_FORMATS)
    except PIL.Image.DecompressionBombError as error:
        raise _too_many_pixels() from error
    except Exception as error:  # Pillow's readers raise many types on damaged files
        raise _refusal(f"an image is not a file of type {', '.join(_FORMATS)}") from error
    return picture.width * picture.height


def _too_many_pixels() -> ApiError:
    return _refusal(f"a request's images may have {MAX_PIXELS:,} pixels in all", "image_too_large")


def _refusal(message: str, code: str = "invalid_image") -> ApiError:
    return ApiError(400, message, code, "messages")
