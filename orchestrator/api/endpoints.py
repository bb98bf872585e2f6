"""The POST routes, as plain ASGI: each reads a JSON body, and answers or fails in its own API's shape."""

import asyncio
import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

from pydantic import TypeAdapter
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from orchestrator.api import metrics
from orchestrator.api.completion.completion import prepare_completion
from orchestrator.api.completion.monitor import ChatMonitor
from orchestrator.api.errors import ApiError, as_api_error
from orchestrator.api.http.body import parse_json, read_body
from orchestrator.api.http.middleware import id_headers, new_id
from orchestrator.api.http.sender import EventStream, HungUp, ReplySender, json_response
from orchestrator.api.registry import Api, CompletionApi, TokenizerApi
from orchestrator.api.replies.base import Reply
from orchestrator.api.requests.base import Body, SamplingBody
from orchestrator.api.requests.validation import validate
from orchestrator.chat.model import ServedModel
from orchestrator.config.api import ApiSettings
from orchestrator.routing.backend import Backend, Overloaded
from transfer.rpc import tracing

logger = logging.getLogger(__name__)

T = TypeVar("T")
B = TypeVar("B")
A = TypeVar("A", bound=Api[Any])

_LARGE_BODY_BYTES = 256 * 1024
_MAX_WAITING_BODIES = 16
"""Of the largest size; smaller ones count by their bytes."""
_ANY_BODY = TypeAdapter(Body)
_HUNG_UP = 499
_SESSION_HEADERS = "x-session-affinity", "x-session-id", "session-id"


class Service:
    """What all routes share."""

    def __init__(self, backend: Backend, model: ServedModel, settings: ApiSettings) -> None:
        self.backend = backend
        self.model = model
        self.settings = settings
        self.monitor = ChatMonitor(log_raw_output=settings.log_raw_output)
        # Two pools, so that a small request never waits behind long histories.
        self._small = ThreadPoolExecutor(2, "small-requests")
        self._large = ThreadPoolExecutor(2, "large-requests")
        self._waiting_bytes = 0

    async def prepare(self, request: Request, schema: TypeAdapter[B], work: Callable[[B], T]) -> T:
        """Read the body, then validate it and do the work on it off the event loop."""
        raw = await read_body(request, self.settings.max_body_bytes)

        def run() -> T:
            sent = parse_json(raw, self.settings.max_json_depth)
            self.check_model(validate(_ANY_BODY, sent).model)
            return work(validate(schema, sent))

        if self._waiting_bytes + len(raw) > _MAX_WAITING_BODIES * self.settings.max_body_bytes:
            raise Overloaded("Too many prompts are waiting to be tokenized. Retry shortly.")
        pool = self._large if len(raw) > _LARGE_BODY_BYTES else self._small
        self._waiting_bytes += len(raw)
        try:
            return await asyncio.get_running_loop().run_in_executor(pool, run)
        finally:
            self._waiting_bytes -= len(raw)

    def check_model(self, name: str) -> None:
        if name and name not in (self.model.name, self.settings.model):
            message = f"The model {name[:128]!r} is not served here. Ask for {self.model.name!r}."
            raise ApiError(404, message, param="model", code="model_not_found")


@dataclass(eq=False)
class Endpoint(ABC, Generic[A]):
    service: Service
    api: A

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request_id, began = new_id(self.api.id_prefix), time.monotonic()
        request, status = Request(scope, receive), _HUNG_UP
        tenant = request.user.tenant
        span = tracing.begin(
            self.api.name, request.headers.get("traceparent", ""), request_id=request_id, tenant=tenant
        )
        metrics.IN_FLIGHT.inc()
        try:
            status = await self.serve(request, send, request_id, span)
        except (HungUp, ClientDisconnect):
            pass
        except Exception as cause:
            error = _reported(cause, request_id)
            status = error.status
            headers = id_headers(request_id) | error.headers
            await json_response(self.api.error_shape(error), status, headers)(scope, receive, send)
        finally:
            seconds = time.monotonic() - began
            metrics.IN_FLIGHT.dec()
            metrics.REQUESTS.labels(self.api.name, status).inc()
            metrics.REQUEST_SECONDS.labels(self.api.name).observe(seconds)
            span.end(str(status), failed=status >= 500)
            logger.info(
                "%s %s %d in %.3f s%s",
                request_id,
                self.api.name,
                status,
                seconds,
                tenant and f" for {tenant}",
            )

    @abstractmethod
    async def serve(self, request: Request, send: Send, request_id: str, span: tracing.Span) -> int:
        """Send the reply and return the status to count it under. Raise only while nothing has been sent."""


class TokenizerEndpoint(Endpoint[TokenizerApi[Any]]):
    async def serve(self, request: Request, send: Send, request_id: str, span: tracing.Span) -> int:
        def respond(body: Body) -> Response:
            return json_response(self.api.reply(body, self.service.model), headers=id_headers(request_id))

        response = await self.service.prepare(request, self.api.body, respond)
        await response(request.scope, request.receive, send)
        return 200


class CompletionEndpoint(Endpoint[CompletionApi[Any]]):
    async def serve(self, request: Request, send: Send, request_id: str, span: tracing.Span) -> int:
        service, arrived_at, headers = self.service, time.monotonic(), id_headers(request_id)
        max_length = service.backend.max_length
        session = next(filter(None, map(request.headers.get, _SESSION_HEADERS)), "")

        def prepare(body: SamplingBody) -> Reply:
            caller, params = request.user, body.to_params(service.model.vocab_size)
            params = replace(params, salt=caller.salt(params.salt), session=session or params.session)
            completion = prepare_completion(
                request_id, params, service.model, max_length, caller.tenant, span.traceparent
            )
            return self.api.reply(completion, body)

        reply = await service.prepare(request, self.api.body, prepare)
        service.monitor.check_history(reply.completion)
        events = EventStream(send, headers)
        sender = ReplySender(reply, events, service.monitor, arrived_at, service.settings.keep_alive_seconds)
        streams = service.backend.generate([choice.request for choice in reply.completion.choices])
        try:
            await sender.run(streams, request.receive)
        except Exception as cause:
            if isinstance(cause, HungUp) or not events.begun:
                raise
            error = _reported(cause, request_id)
            await sender.end_stream(error)
            return error.status
        finally:
            usage = reply.completion.usage()
            span.set(tokens=usage.prompt, cached_tokens=usage.cached, output_tokens=usage.output)
        if reply.streams:
            await sender.end_stream()
        else:
            whole = await asyncio.to_thread(reply.whole)  # With logprobs, it can run to many megabytes.
            await json_response(whole, headers=headers)(request.scope, request.receive, send)
        return 200


def _reported(cause: Exception, request_id: str) -> ApiError:
    error = as_api_error(cause, request_id)
    if error.status == 500:  # A refusal may quote the request, which stays out of logs.
        logger.warning("%s failed: %r", request_id, error.message)
    return error
