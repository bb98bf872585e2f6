"""Lets pages on the origins that the operator lists call the API. The admin routes stay closed to them."""

from collections.abc import Sequence

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from orchestrator.api.http.access import ADMIN_PREFIXES


class ListedOrigins:
    """Stands before `AccessMiddleware`: a preflight has no key, and a page must be able to read a 401."""

    def __init__(self, app: ASGIApp, origins: Sequence[str]) -> None:
        self._app = app
        self._cors = CORSMiddleware(
            app,
            allow_origins=origins,
            allow_methods=("GET", "HEAD", "POST"),
            allow_headers=("*",),
            allow_private_network=True,
            expose_headers=("x-request-id", "request-id", "retry-after"),
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        listed = (
            scope["type"] == "http"
            and not scope["path"].startswith(ADMIN_PREFIXES)
            and self._cors.is_allowed_origin(Headers(scope=scope).get("origin", ""))
        )
        await (self._cors if listed else self._app)(scope, receive, send)
