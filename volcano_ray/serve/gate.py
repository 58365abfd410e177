"""Who may call the API."""

import hashlib
import hmac
from urllib.parse import urlsplit

from fastapi import Request

from volcano_ray.serve.errors import ApiError
from volcano_ray.serve.protocol import MAX_BODY_BYTES
from volcano_ray.serve.settings import API_KEY_VARIABLE, is_loopback


class Gate:
    """Admits callers by their API key or, with no key, from this machine.

    Holds only the key's hash, since Ray stores a deployment's arguments.
    """

    def __init__(self, key: str | None) -> None:
        self._digest = _digest(key) if key and key.strip() else None

    def admit(self, request: Request) -> None:
        if self._digest:
            scheme, _, key = request.headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not hmac.compare_digest(_digest(key), self._digest):
                raise ApiError(401, "the API key is missing or wrong", "invalid_api_key")
        elif not _is_from_this_machine(request):
            raise ApiError(
                403, f"with no {API_KEY_VARIABLE}, only this machine may call", "forbidden"
            )


async def read_body(request: Request) -> bytes:
    too_large = ApiError(413, f"the body is over {MAX_BODY_BYTES >> 20} MB", "request_too_large")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    async for piece in request.stream():
        body += piece
        if len(body) > MAX_BODY_BYTES:
            raise too_large
    return bytes(body)


def _is_from_this_machine(request: Request) -> bool:
    """Whether the caller, the host that it named and its page are all local.

    A Serve config may bind every address, and a web page may aim its visitor at loopback.
    """
    origin, host = request.headers.get("origin"), request.headers.get("host", "")
    try:
        names = [request.client and request.client.host, urlsplit(f"//{host}").hostname]
        is_own_page = origin is None or urlsplit(origin).netloc == host
    except ValueError:
        return False
    return is_own_page and all(name and is_loopback(name) for name in names)


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.strip().encode()).digest()
