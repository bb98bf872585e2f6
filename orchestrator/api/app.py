"""The router's routes."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from typing import Any

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.routing import Route

from orchestrator.api import translate
from orchestrator.api.access import Access
from orchestrator.api.endpoints import Endpoint, Generate, Query, Service, json_response
from orchestrator.api.errors import ApiError, anthropic_error, as_api_error, openai_error
from orchestrator.api.fields import Fields
from orchestrator.api.gate import Gate, error_shape, id_headers, new_id
from orchestrator.api.replies.chat import ChatReply
from orchestrator.api.replies.completions import CompletionsReply
from orchestrator.api.replies.messages import MessagesReply
from orchestrator.api.replies.responses import ResponsesReply
from orchestrator.api.requests import chat, completions, messages, responses
from orchestrator.chat.model import ServedModel, load_model
from orchestrator.config.api import ApiSettings
from orchestrator.routing.backend import Backend, Unavailable

Exposition = Callable[[], Awaitable[bytes]]


async def _own_metrics() -> bytes:
    return generate_latest()


def create_app(backend: Backend, settings: ApiSettings, *, routers: Exposition = _own_metrics) -> FastAPI:
    """Loads the tokenizer and the chat format, so it blocks for a moment. Raises `CheckpointError`.

    `routers` gives the metrics of the routers that share this one's port.
    """
    service = Service(backend, load_model(settings), settings)
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    app.add_middleware(Gate, Access(settings))
    for paths, endpoint in _post_routes(service):
        app.router.routes += [Route(path, endpoint, methods=["POST"]) for path in paths]
    _add_model_routes(app, service)
    _add_operator_routes(app, backend, routers)
    for kind in (HTTPException, ApiError, Unavailable, Exception):
        app.add_exception_handler(kind, _refuse)
    return app


def _post_routes(service: Service) -> list[tuple[list[str], Endpoint]]:
    return [
        (translate.CHAT_PATHS, Generate(service, "chat", "chatcmpl-", openai_error, chat.job, ChatReply)),
        (
            translate.COMPLETIONS_PATHS,
            Generate(service, "completions", "cmpl-", openai_error, completions.job, CompletionsReply),
        ),
        (
            translate.MESSAGES_PATHS,
            Generate(service, "messages", "msg_", anthropic_error, messages.job, MessagesReply),
        ),
        (
            translate.RESPONSES_PATHS,
            Generate(service, "responses", "resp_", openai_error, responses.job, ResponsesReply),
        ),
        (
            translate.COUNT_TOKENS_PATHS,
            Query(service, "count_tokens", "req_", anthropic_error, _count_tokens),
        ),
        ([translate.TOKENIZE_PATH], Query(service, "tokenize", "req_", openai_error, _tokenize)),
    ]


def _count_tokens(body: Fields, model: ServedModel) -> dict[str, Any]:
    return {"input_tokens": len(model.chat_format().prompt(messages.conversation(body)).tokens)}


def _tokenize(body: Fields, model: ServedModel) -> dict[str, Any]:
    if body.has("prompt"):
        text = body.text("prompt")
        tokens = model.encode_raw(text, add_special_tokens=body.flag("add_special_tokens", True))
    else:
        prompt = model.chat_format().prompt(chat.conversation(body))
        text, tokens = prompt.text, list(prompt.tokens)
    return {"count": len(tokens), "tokens": tokens, "prompt": text}


def _add_model_routes(app: FastAPI, service: Service) -> None:
    name, created = service.model.name, int(time.time())

    def card() -> dict[str, Any]:
        """Both SDKs ask at the same path, so this has the fields of both."""
        return {
            "id": name,
            "object": "model",
            "created": created,
            "owned_by": "baton",
            "max_model_len": service.backend.max_length if service.backend.ready else None,
            "type": "model",
            "display_name": name,
            "created_at": datetime.fromtimestamp(created, UTC),
        }

    async def models() -> Response:
        return json_response({"object": "list", "data": [card()], "has_more": False})

    async def one_model(model: str) -> Response:
        service.check_model(model)
        return json_response(card())

    for base in {*translate.OPENAI_BASES, *translate.ANTHROPIC_BASES}:
        app.get(f"{base}/models")(models)
        app.get(f"{base}/models/{{model:path}}")(one_model)


def _add_operator_routes(app: FastAPI, backend: Backend, routers: Exposition) -> None:
    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        if not backend.ready:
            raise Unavailable
        return json_response({"status": "ok"})

    @app.get("/status")
    async def status() -> Response:
        return json_response(await backend.status())

    @app.get("/metrics")
    async def metrics() -> Response:
        texts = await asyncio.gather(routers(), backend.metrics())
        return Response(b"".join(texts), media_type=CONTENT_TYPE_LATEST)


async def _refuse(request: Request, cause: Exception) -> Response:
    """Errors outside the POST routes, in the shape of the API that the caller seems to speak."""
    route = f"{request.method} {request.scope['path'][:128]!r}"
    request_id = new_id("req_")
    if isinstance(cause, HTTPException):
        headers = dict(cause.headers or {})
        advice = (
            f"Use {headers['Allow']}." if "Allow" in headers else "Check the path and the client's base URL."
        )
        error = ApiError(cause.status_code, f"There is no route {route}. {advice}")
    else:
        error = as_api_error(cause, request_id)
        headers = error.headers
    return json_response(error_shape(request.scope)(error), error.status, headers | id_headers(request_id))
