"""Failures as HTTP sees them, and their shape in each family of APIs."""

import logging
import re
from collections.abc import Callable
from typing import Any

from orchestrator.chat.grammar.builder import CompilerUnavailable
from orchestrator.config.errors import InvalidRequest
from orchestrator.routing.backend import Overloaded, Unavailable

logger = logging.getLogger(__name__)

_MAX_TEXT = 1000
# opencode retries any error whose body holds one of these statuses, even inside a longer number.
_INSIDE_RETRIED_STATUS = re.compile(r"(?<=4)(?=29)|(?<=5)(?=0[0234]|24)")
_WORD_JOINER = "\u2060"
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


class ApiError(Exception):
    def __init__(
        self,
        status: int,
        message: str,
        *,
        param: str | None = None,
        code: str | None = None,
        retry_after: int = 1,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.retryable = status == 429 or status >= 500
        self.message = self._presentable(message)
        self.param = param and self._presentable(param)
        self.code = code
        self._retry_after = retry_after

    @property
    def headers(self) -> dict[str, str]:
        if self.status == 401:
            return {"www-authenticate": "Bearer"}
        if self.status == 408:
            return {"connection": "close"}
        return {"retry-after": str(self._retry_after)} if self.status in (429, 503) else {}

    def _presentable(self, text: str) -> str:
        text = text[:_MAX_TEXT].encode(errors="replace").decode()
        return text if self.retryable else _INSIDE_RETRIED_STATUS.sub(_WORD_JOINER, text)


ErrorShape = Callable[[ApiError], dict[str, Any]]


def as_api_error(error: BaseException, request_id: str) -> ApiError:
    """What the caller is told of an exception. One that nobody expected is logged instead of shown."""
    match error:
        case ApiError():
            return error
        case InvalidRequest():
            return ApiError(400, str(error), param=error.param, code=error.code)
        case Overloaded():
            return ApiError(
                429, str(error) or "The queue is full. Retry shortly.", code="rate_limit_exceeded"
            )
        case Unavailable() | CompilerUnavailable():
            return ApiError(503, str(error) or "No worker is ready. Retry shortly.", code="unavailable")
    logger.error("%s failed in the router", request_id, exc_info=error)
    return ApiError(
        500, f"The router failed. Its log has the cause, under {request_id}.", code="server_error"
    )


def openai_error(error: ApiError) -> dict[str, Any]:
    kind = "server_error" if error.status >= 500 else "invalid_request_error"
    kind = "rate_limit_error" if error.status == 429 else kind
    return {"error": {"message": error.message, "type": kind, "param": error.param, "code": error.code}}


def anthropic_error(error: ApiError) -> dict[str, Any]:
    kind = _ANTHROPIC_TYPES.get(error.status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": error.message}}
