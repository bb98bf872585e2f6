"""Stands before every route, so that a new one is closed until `access` says otherwise."""

import secrets

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from orchestrator.api import metrics
from orchestrator.api.errors import ApiError, ErrorShape, anthropic_error, openai_error
from orchestrator.api.http.access import Access
from orchestrator.api.registry import APIS

_ANTHROPIC_PATHS = (
    "/anthropic",
    *(path for api in APIS if api.error_shape is anthropic_error for path in api.paths),
)


class AccessMiddleware:
    """Refuses a call before its body is read, or leaves its `Caller` in the scope's `user`."""

    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app = app
        self._access = access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "lifespan":
            try:
                scope["user"] = self._access.admit(scope["method"], scope["path"], Headers(scope=scope))
            except ApiError as error:
                metrics.DENIED.labels(error.code).inc()
                headers = error.headers | id_headers(new_id("req_"))
                await JSONResponse(error_shape(scope)(error), error.status, headers)(scope, receive, send)
                return
        await self._app(scope, receive, send)


def error_shape(scope: Scope) -> ErrorShape:
    """That of the API which the caller seems to speak."""
    anthropic = "anthropic-version" in Headers(scope=scope) or scope["path"].startswith(_ANTHROPIC_PATHS)
    return anthropic_error if anthropic else openai_error


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def id_headers(request_id: str) -> dict[str, str]:
    """OpenAI's SDK reads the first, and Anthropic's the second."""
    return {"x-request-id": request_id, "request-id": request_id}
