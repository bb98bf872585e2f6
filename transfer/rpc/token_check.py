"""Checks the cluster's token before any RPC of any service starts. A stream's messages never pass here."""

import hmac
import logging
import math
import time
from collections.abc import Awaitable, Callable
from typing import Any

import grpc

log = logging.getLogger(__name__)

TOKEN_HEADER = "baton-token"
_REFUSAL = "the cluster's token is missing or wrong; give every node the same BATON_CLUSTER_TOKEN"
_LOG_SECONDS = 60


class TokenCheck(grpc.aio.ServerInterceptor):
    def __init__(self, token: str) -> None:
        self._token = token.encode()
        self._logged_at = -math.inf

    async def intercept_service(
        self, continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]], details: Any
    ) -> Any:
        offered = dict(details.invocation_metadata or ()).get(TOKEN_HEADER, "")
        if offered and hmac.compare_digest(offered.encode(errors="replace"), self._token):
            return await continuation(details)
        # A handler of streams fits a method of any shape, and runs before a message is read.
        return grpc.stream_stream_rpc_method_handler(self._refuse)

    async def _refuse(self, messages: object, context: grpc.aio.ServicerContext[Any, Any]) -> None:
        if time.monotonic() - self._logged_at > _LOG_SECONDS:
            self._logged_at = time.monotonic()
            log.warning("refused a call from %s: %s", context.peer(), _REFUSAL)
        await context.abort(grpc.StatusCode.UNAUTHENTICATED, _REFUSAL)
