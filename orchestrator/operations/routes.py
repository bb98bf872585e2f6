"""The status page and the routes behind it. `api.http.access` guards everything under /admin."""

import asyncio
import os
import socket
import time
from typing import Annotated, Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import HTMLResponse
from pydantic import TypeAdapter

from orchestrator.api.errors import ApiError, as_api_error
from orchestrator.api.http.body import read_body
from orchestrator.api.http.openapi import request_body
from orchestrator.api.http.sender import json_response
from orchestrator.api.requests.parsing import parse_json
from orchestrator.api.requests.validation import Object, integer, invalid, validate
from orchestrator.config.errors import InvalidRequest
from orchestrator.operations.dashboard import DashboardError, NoDashboard
from orchestrator.operations.inspector import Inspector
from orchestrator.operations.page import assemble
from orchestrator.operations.scaler import Scaler

MAX_POOL = 1000
_BODY_BYTES = 4096
_SIZES_SECONDS = 3.0
"""For Ray's dashboard, which must not hold up the rest of the overview."""
_UNWATCHED_SECONDS = 90.0
"""If nobody has asked it for so long, it may have been back in between."""


class ScaleBody(Object, json_schema_extra={"additionalProperties": False}):
    """Either the pools' new sizes, or `release`, which hands the pools back to the planner."""

    prefill: Annotated[int, integer(0, MAX_POOL)] | None = None
    decode: Annotated[int, integer(1, MAX_POOL)] | None = None
    release: bool = False


_SCALE_BODY = TypeAdapter(ScaleBody)


def add_routes(app: FastAPI, model: str, inspector: Inspector, scaler: Scaler) -> None:
    html, policy = assemble()
    failing_since = failed_at = 0.0

    async def scaling(seconds: float | None = None) -> dict[str, Any]:
        nonlocal failing_since, failed_at
        asked_at = time.time()
        try:
            state = await asyncio.wait_for(scaler.state(), seconds)
        except NoDashboard as error:
            return {"scaling_error": str(error)}
        except (DashboardError, TimeoutError) as error:
            if asked_at > failed_at + _UNWATCHED_SECONDS:
                failing_since = asked_at
            failed_at = time.time()
            cause = str(error) or f"Ray's dashboard has not answered in {_SIZES_SECONDS:g} s."
            return {"scaling_error": cause, "scaling_error_since": failing_since}
        failed_at = 0.0
        return state

    @app.api_route("/", methods=["GET", "HEAD"], summary="The status page")
    async def page() -> Response:
        return HTMLResponse(html, headers={"content-security-policy": policy, "cache-control": "no-cache"})

    @app.get("/admin/overview", summary="What the status page shows")
    async def overview(request: Request) -> Response:
        seconds = None if "wait" in request.query_params else _SIZES_SECONDS
        found, sizes = await asyncio.gather(inspector.overview(), scaling(seconds))
        seen = await asyncio.to_thread(found.as_json, sizes)
        body = {"model": model, "host": socket.gethostname(), "pid": os.getpid(), **seen}
        return json_response(body, headers={"cache-control": "no-store"})

    @app.post(
        "/admin/scale", summary="Resize the pools", openapi_extra=request_body(_SCALE_BODY.json_schema())
    )
    async def scale(request: Request) -> Response:
        try:
            if sizes := _sizes(parse_json(await read_body(request, _BODY_BYTES))):
                await scaler.scale(sizes)
            else:
                await scaler.release()
            return json_response((await inspector.overview()).corrected(await scaler.state()))
        except InvalidRequest as error:
            raise as_api_error(error, "") from None
        except DashboardError as error:
            raise ApiError(503, str(error), code="dashboard_unavailable") from None

    @app.post("/admin/checkup", summary="Examine the workers, for `baton doctor`")
    async def checkup() -> Response:
        workers = await inspector.examine()
        sizes = (await inspector.overview()).corrected(await scaling())
        wrong = await inspector.saw_wrong_workers()
        return json_response({"workers": workers, "saw_wrong_workers": wrong, **sizes})


def _sizes(sent: dict[str, Any]) -> dict[str, int]:
    """Empty for a release."""
    for key in sent.keys() - ScaleBody.model_fields.keys():
        raise invalid(key, "is not a pool. Use prefill or decode")
    body = validate(_SCALE_BODY, sent)
    sizes = body.model_dump(exclude={"release"}, exclude_none=True)
    if bool(sizes) == body.release:
        raise InvalidRequest("Give either sizes (`prefill`, `decode`) or `release`.")
    return sizes
