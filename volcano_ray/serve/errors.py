"""A refusal, in OpenAI's shape for an error."""

from dataclasses import dataclass
from typing import Any

RETRY_SECONDS = 2


@dataclass
class ApiError(Exception):
    status: int
    message: str
    code: str | None = None
    param: str | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return ApiError, (self.status, self.message, self.code, self.param)

    def body(self) -> dict[str, Any]:
        kinds = {401: "authentication_error", 429: "rate_limit_error"}
        usual = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = kinds.get(self.status, usual)
        return {
            "error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}
        }


def unsupported(param: str, by: str = "") -> ApiError:
    return ApiError(
        400, f"{param[:200]} is not supported{by}", "unsupported_parameter", param[:200]
    )
