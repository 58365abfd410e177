"""Which of the environment's keys may go to which endpoint."""

import os
from dataclasses import dataclass
from typing import Literal
from urllib.parse import urlsplit

type Role = Literal["endpoint", "judge", "teacher"]

OPENAI_ENDPOINT = "https://api.openai.com/v1"
_OPENAI_KEY, _BASE_URL, _HEADERS = "OPENAI_API_KEY", "OPENAI_BASE_URL", "OPENAI_CUSTOM_HEADERS"
_OPENAI_ACCOUNT = (_OPENAI_KEY, _BASE_URL, _HEADERS, "OPENAI_ORG_ID", "OPENAI_PROJECT_ID")


@dataclass(frozen=True)
class Credentials:
    """Chooses the key and headers that an endpoint may be sent.

    A role's own key goes wherever the role points. OpenAI's goes only where it belongs.
    """

    role: Role
    endpoint: str

    @property
    def is_openai_s(self) -> bool:
        """Whether the endpoint is OpenAI, or what the user has put in its place."""
        if not (address := _address(self.endpoint)):
            return False
        scheme, host, port, _ = address
        is_openai = (scheme, port) == ("https", 443) and f".{host}".endswith(".api.openai.com")
        return is_openai or address == _address(_value(_BASE_URL))

    @property
    def key(self) -> str:
        return _value(self._variable)

    def variables(self) -> tuple[str, ...]:
        """What another process needs in order to send the same."""
        # With no key of ours, our base URL must not redirect that process's own key.
        with_account = self.is_openai_s and _value(_OPENAI_KEY)
        return (self._own, *(_OPENAI_ACCOUNT if with_account else ()))

    def withheld_headers(self) -> list[str]:
        """The headers that the openai client would fill in, and this host must not get."""
        if self.is_openai_s:
            return []
        custom = (line.partition(":") for line in os.environ.get(_HEADERS, "").split("\n"))
        names = [name.strip() for name, colon, _ in custom if colon]
        return ["OpenAI-Organization", "OpenAI-Project", *names]

    def refusal(self, status: int) -> str:
        """What to tell a user whom the endpoint has turned away."""
        state = "refused the key in" if self.key else "needs a key in"
        said = f"{self.endpoint} {state} {self._variable} ({status})"
        if self.key or self.is_openai_s:
            return said
        return (
            f"{said}. {_OPENAI_KEY} goes only to OpenAI, or to {_BASE_URL}. If it holds this "
            f'server\'s key: export {self._own}="${_OPENAI_KEY}"'
        )

    @property
    def _own(self) -> str:
        return f"{self.role.upper()}_API_KEY"

    @property
    def _variable(self) -> str:
        return _OPENAI_KEY if self.is_openai_s and not _value(self._own) else self._own


def _value(variable: str) -> str:
    return os.environ.get(variable, "").strip()


def _address(url: str) -> tuple[str, str, int, str] | None:
    """The scheme, host, port and path by which two URLs are the same endpoint.

    The path counts too: a gateway may send each path to another provider.
    """
    try:
        parts = urlsplit(url)
        port = parts.port or (443 if parts.scheme == "https" else 80)
    except ValueError:
        return None
    return (parts.scheme, parts.hostname, port, parts.path.rstrip("/")) if parts.hostname else None
