"""The router's routes."""

import asyncio
import re
import time
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from functools import cache
from typing import Any

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.routing import Route

from orchestrator.api.endpoints import CompletionEndpoint, Service, TokenizerEndpoint
from orchestrator.api.errors import ApiError, as_api_error
from orchestrator.api.gateway import gateway_gauges
from orchestrator.api.http import openapi
from orchestrator.api.http.access import Access
from orchestrator.api.http.cors import ListedOrigins
from orchestrator.api.http.middleware import AccessMiddleware, error_shape, id_headers, new_id
from orchestrator.api.http.sender import json_response
from orchestrator.api.registry import ANTHROPIC_BASES, APIS, OPENAI_BASES, CompletionApi
from orchestrator.chat.model import load_model
from orchestrator.config.api import ApiSettings
from orchestrator.routing.backend import Backend, Unavailable

Exposition = Callable[[], Awaitable[bytes]]
_HUB_SNAPSHOT = re.compile(r"/models--([^/]+)/snapshots/[^/]+$")


async def _own_metrics() -> bytes:
    return generate_latest()


def create_app(
    backend: Backend,
    settings: ApiSettings,
    *,
    routers: Exposition = _own_metrics,
    replaces: FastAPI | None = None,
) -> FastAPI:
    """Loads the tokenizer and the chat format, so it blocks. Raises `CheckpointError` or `ConfigError`.

    `routers` gives the metrics of the routers that share this one's port. `replaces` is the router's app
    with its earlier settings.
    """
    model = load_model(settings)
    service = (
        replaces.state.service.successor(model, settings) if replaces else Service(backend, model, settings)
    )
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    app.state.service = service
    app.add_middleware(AccessMiddleware, Access(settings, service.keyring))
    if settings.cors_origins:
        app.add_middleware(ListedOrigins, settings.cors_origins)
    for api in APIS:
        endpoint = (
            CompletionEndpoint(service, api)
            if isinstance(api, CompletionApi)
            else TokenizerEndpoint(service, api)
        )
        app.router.routes += [Route(path, endpoint, methods=["POST"]) for path in api.paths]
    _add_model_routes(app, service)
    _add_operator_routes(app, service, routers)
    _add_openapi_route(app)
    for kind in (HTTPException, ApiError, Unavailable, Exception):
        app.add_exception_handler(kind, _refuse)
    return app


def _add_openapi_route(app: FastAPI) -> None:
    # Made at the first call, by when the operator's routes have been added too.
    document = cache(lambda: openapi.document(app.routes))

    @app.get("/openapi.json", summary="This document")
    def describe() -> Response:
        return json_response(document())


def _add_model_routes(app: FastAPI, service: Service) -> None:
    name, created = service.model.name, int(time.time())
    # Benchmarks load the tokenizer from it, also on other hosts, which lack this one's hub cache.
    cached = _HUB_SNAPSHOT.search(service.settings.model)
    root = cached[1].replace("--", "/") if cached else service.settings.model

    def card() -> dict[str, Any]:
        """Both SDKs ask at the same path, so this has the fields of both."""
        return {
            "id": name,
            "object": "model",
            "created": created,
            "owned_by": "baton",
            "root": root,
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

    for base in dict.fromkeys(OPENAI_BASES + ANTHROPIC_BASES):
        app.get(f"{base}/models", summary="List the served model")(models)
        app.get(f"{base}/models/{{model:path}}", summary="Describe the served model")(one_model)


def _add_operator_routes(app: FastAPI, service: Service, routers: Exposition) -> None:
    backend = service.backend

    @app.api_route("/health", methods=["GET", "HEAD"], summary="Whether requests can be served")
    async def health() -> Response:
        if not backend.ready:
            raise Unavailable
        return json_response({"status": "ok"})

    @app.get("/status", summary="The workers and their load")
    async def status() -> Response:
        return json_response(await backend.status())

    @app.get("/admin/requests", summary="The latest slow and failed requests, without their text")
    async def recent_requests() -> Response:
        slow_seconds = service.settings.target_first_token_seconds
        return json_response({"slow_seconds": slow_seconds, "requests": service.recent.of_all_routers()})

    @app.get("/metrics", summary="Metrics in Prometheus text format")
    async def metrics() -> Response:
        ours, workers = await asyncio.gather(routers(), backend.metrics())
        return Response(ours + workers + gateway_gauges(backend.load, ours), media_type=CONTENT_TYPE_LATEST)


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
