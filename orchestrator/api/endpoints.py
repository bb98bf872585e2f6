"""The POST routes, as plain ASGI: each reads a JSON body, and answers or fails in its own API's shape."""

import asyncio
import copy
import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any, Generic, TypeVar

from pydantic import TypeAdapter
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from orchestrator.api.completion.completion import prepare_completion
from orchestrator.api.completion.monitor import ChatMonitor
from orchestrator.api.errors import ApiError, as_api_error
from orchestrator.api.http.body import read_body
from orchestrator.api.http.middleware import id_headers, new_id
from orchestrator.api.http.open_requests import HungUp, OpenRequest, OpenRequests
from orchestrator.api.http.sender import EventStream, ReplySender, json_response, send_in_slices
from orchestrator.api.http.threads import FairThreads
from orchestrator.api.keys.keyring import Keyring
from orchestrator.api.keys.quotas import Meter, Quotas
from orchestrator.api.records.recent import RecentRequests
from orchestrator.api.records.recorder import Recorder
from orchestrator.api.registry import Api, CompletionApi, TokenizerApi
from orchestrator.api.replies.base import Reply
from orchestrator.api.requests.base import Body, SamplingBody
from orchestrator.api.requests.parsing import parse_and_size
from orchestrator.api.requests.validation import validate
from orchestrator.chat.grammar.compiler import CompilerLimits, GrammarCompiler
from orchestrator.chat.model import ServedModel
from orchestrator.config.api import ApiSettings
from orchestrator.routing.backend import Backend, OutputStream, Overloaded

logger = logging.getLogger(__name__)

T = TypeVar("T")
B = TypeVar("B")
A = TypeVar("A", bound=Api[Any])

_LARGE_BODY_BYTES = 256 * 1024
_BODY_BUDGET, _QUEUE_BUDGET = 16, 48
"""The memory for requests that are being read or prepared, and for those in the queue, in largest bodies."""
_BYTES_PER_REQUEST = 64 * 1024
"""For its connection and headers, so that empty uploads are limited too."""
_BYTES_PER_PROMPT_TOKEN = 4
_ANY_BODY = TypeAdapter(Body)
_MAX_ALIAS = 1024
_HUNG_UP = 499
_SESSION_HEADERS = "x-session-affinity", "x-session-id", "session-id", "x-claude-code-session-id"


def _budgets(settings: ApiSettings) -> tuple[int, int]:
    largest = max(settings.max_body_bytes, ApiSettings.max_body_bytes)
    return _BODY_BUDGET * largest, _QUEUE_BUDGET * largest


class Service:
    """What all routes share."""

    def __init__(self, backend: Backend, model: ServedModel, settings: ApiSettings) -> None:
        self.backend = backend
        self.model = model
        self.settings = settings
        self.monitor = ChatMonitor(log_raw_output=settings.log_raw_output)
        # Two pools, so that a small request never waits behind long histories.
        self._small = FairThreads(2, "small-requests")
        self._large = FairThreads(2, "large-requests")
        self.open_requests = OpenRequests(*_budgets(settings))
        self.compiler = GrammarCompiler(CompilerLimits())
        self.recent = RecentRequests()
        self.keyring = Keyring(settings)
        self.quotas = Quotas()

    def successor(self, model: ServedModel, settings: ApiSettings) -> "Service":
        """For new requests, while this one ends those that it has. They share threads and memory."""
        service = copy.copy(self)
        service.model, service.settings = model, settings
        service.monitor = ChatMonitor(log_raw_output=settings.log_raw_output)
        self.open_requests.set_budgets(*_budgets(settings))
        return service

    async def prepare(
        self, request: Request, opened: OpenRequest, schema: TypeAdapter[B], work: Callable[[B], T]
    ) -> T:
        """Read the body, then validate it and do the work on it off the event loop."""

        def on_size(size: int) -> None:
            opened.received_at = time.monotonic()
            self.open_requests.resize(opened, _BYTES_PER_REQUEST + size)

        raw = await read_body(request, self.settings.max_body_bytes, on_size)
        self.open_requests.end_on_hang_up(opened, request.receive)

        def run() -> tuple[T, int]:
            sent, size = parse_and_size(raw, self.settings.max_json_depth)
            self.check_model(validate(_ANY_BODY, sent).model)
            body = validate(schema, sent, self.settings)
            if not opened.size:  # It has been ended, so spare the tokenizing.
                raise HungUp
            return work(body), size

        threads = self._large if len(raw) > _LARGE_BODY_BYTES else self._small
        result, size = await threads.run(opened.tenant, len(raw), run)
        self.open_requests.resize(opened, _BYTES_PER_REQUEST + size)
        return result

    async def generate(self, opened: OpenRequest, reply: Reply) -> list[OutputStream]:
        """Wait for the grammar, if there is one, and put the choices in the queue."""
        completion, choices = reply.completion, reply.completion.choices
        prompt_bytes = _BYTES_PER_PROMPT_TOKEN * completion.copied_ids
        self.open_requests.enqueue(opened, opened.size + prompt_bytes + reply.echo_bytes)
        if spec := completion.grammar_spec:
            future = self.compiler.submit(spec, opened.tenant)
            # Cancelling this wait ends the build.
            grammar = future.result() if future.done() else await asyncio.wrap_future(future)
            completion.set_grammar(grammar)
            self.open_requests.grow(opened, len(grammar) * len(choices))
        while True:
            try:
                opened.streams = streams = self.backend.generate([choice.request for choice in choices])
                return streams
            except Overloaded:
                if not self.open_requests.end_unread_stream():
                    raise

    async def send_whole(self, opened: OpenRequest, response: Response, send: Send) -> None:
        """A reply counts until its client has read it."""
        self.open_requests.resize(opened, opened.size + len(response.body))
        opened.replying = True
        await send_in_slices(response, send)

    async def send_rest(self, tenant: str, events: EventStream) -> None:
        """What a failed stream has yet to send counts as a body, so that it ends no answer."""
        with suppress(HungUp, Overloaded), self.open_requests.open(tenant, last_write=True) as opened:
            opened.events, opened.replying = events, True
            self.open_requests.resize(opened, _BYTES_PER_REQUEST + events.held_bytes)
            await events.write()

    def check_model(self, name: str) -> None:
        if name and name not in (self.model.name, self.settings.model) and not self._is_alias(name):
            message = (
                f"The model {name[:128]!r} is not served here. "
                f"Ask for {self.model.name!r}, or have the operator add that name with --model-alias."
            )
            raise ApiError(404, message, param="model", code="model_not_found")

    def _is_alias(self, name: str) -> bool:
        # Only `*` is special: Claude's names may end in "[1m]".
        patterns = (alias.replace("[", "[[]").replace("?", "[?]") for alias in self.settings.model_alias)
        return len(name) <= _MAX_ALIAS and any(fnmatchcase(name, pattern) for pattern in patterns)


@dataclass(eq=False)
class Endpoint(ABC, Generic[A]):
    service: Service
    api: A

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, status, service = Request(scope, receive), _HUNG_UP, self.service
        recorder = Recorder(
            new_id(self.api.id_prefix), self.api.name, request.user.tenant, request.headers, service.settings
        )
        meter = service.quotas.meter(request.user)
        try:
            await meter.admit(uses_tokens=isinstance(self.api, CompletionApi))
            status = await self.serve(request, send, recorder, meter)
        except (HungUp, ClientDisconnect):
            pass
        except Exception as cause:
            refusal = self._refusal(cause, recorder)
            status = refusal.status_code
            await refusal(scope, receive, send)
        finally:
            record = recorder.end(status)
            meter.close(record)
            service.recent.note(record)

    def _refusal(self, cause: Exception, recorder: Recorder) -> Response:
        error = _reported(cause, recorder)
        return json_response(
            self.api.error_shape(error), error.status, id_headers(recorder.id) | error.headers
        )

    @abstractmethod
    async def serve(self, request: Request, send: Send, recorder: Recorder, meter: Meter) -> int:
        """Send the reply and return the status to count it under. Raise only while nothing has been sent."""


class TokenizerEndpoint(Endpoint[TokenizerApi[Any]]):
    async def serve(self, request: Request, send: Send, recorder: Recorder, meter: Meter) -> int:
        service, tenant = self.service, request.user.tenant

        def respond(body: Body) -> Response:
            reply = self.api.reply(body, service.model, tenant)
            return json_response(reply, headers=id_headers(recorder.id))

        with service.open_requests.open(tenant) as opened:
            response = await service.prepare(request, opened, self.api.body, respond)
            await service.send_whole(opened, response, send)
        return 200


class CompletionEndpoint(Endpoint[CompletionApi[Any]]):
    async def serve(self, request: Request, send: Send, recorder: Recorder, meter: Meter) -> int:
        events = EventStream(send, id_headers(recorder.id), request.scope)
        status = await self._answer(request, send, events, recorder, meter)
        if events.held_bytes:  # By now the request and its reply have been freed.
            await self.service.send_rest(request.user.tenant, events)
        return status

    async def _answer(
        self, request: Request, send: Send, events: EventStream, recorder: Recorder, meter: Meter
    ) -> int:
        """Leaves the end of a stream that fails in `events`."""
        service, headers = self.service, id_headers(recorder.id)
        max_length = service.backend.max_length
        session = next(filter(None, map(request.headers.get, _SESSION_HEADERS)), "")

        def prepare(body: SamplingBody) -> Reply:
            body = body.with_defaults(service.model.sampling_defaults)
            caller, params = request.user, body.to_params(service.model.vocab_size)
            priority, rank = caller.priority_and_rank(body.priority)
            salt = caller.salt(params.salt)
            params = replace(
                params, salt=salt, session=session or params.session, priority=priority, rank=rank
            )
            completion = prepare_completion(
                recorder.id, params, service.model, max_length, caller.tenant, recorder.span.traceparent
            )
            return self.api.reply(completion, body)

        def grow(size: int) -> None:
            service.open_requests.grow(opened, size)
            meter.set_tokens(reply.completion.tokens)

        try:
            with service.open_requests.open(request.user.tenant) as opened:
                reply = await service.prepare(request, opened, self.api.body, prepare)
                meter.check_tokens()  # Again, since others may have begun while this one was being read.
                meter.set_tokens(reply.completion.tokens)
                service.monitor.check_history(reply.completion)
                keep_alive, opened.events = service.settings.keep_alive_seconds, events
                sender = ReplySender(reply, events, service.monitor, recorder.arrived_at, keep_alive)
                streams = await service.generate(opened, reply)
                try:
                    await sender.run(streams, grow)
                finally:
                    recorder.note_answer(reply.completion, [stream.timeline for stream in streams])
                if reply.streams:
                    sender.end_stream()
                    await events.write()
                else:
                    # With logprobs, it can run to many MB.
                    whole = await asyncio.to_thread(lambda: json_response(reply.whole(), headers=headers))
                    await service.send_whole(opened, whole, send)
        except Exception as cause:
            if isinstance(cause, HungUp) or not events.begun:
                raise
            error = _reported(cause, recorder)
            if not events.ended:
                sender.end_stream(error)
                return error.status
        return 200


def _reported(cause: Exception, recorder: Recorder) -> ApiError:
    error = as_api_error(cause, recorder.id)
    recorder.note_error(error)
    # Their frames hold the body, which a cycle would keep until a collection.
    cause.__traceback__ = cause.__context__ = None
    if error.status == 500:  # A refusal may quote the request, which stays out of logs.
        logger.warning("%s failed: %r", recorder.id, error.message)
    return error
