"""The status page and the routes behind it. `api.http.access` guards everything under /admin."""

import os
import socket
from importlib.resources import files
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
from orchestrator.operations.dashboard import DashboardError
from orchestrator.operations.inspector import Inspector
from orchestrator.operations.scaler import Scaler

MAX_POOL = 1000
_BODY_BYTES = 4096
# Nothing loads from elsewhere, and no other page may frame the buttons.
_POLICY = (
    "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; connect-src 'self'; "
    "img-src data:; form-action 'none'; frame-ancestors 'none'"
)


class ScaleBody(Object, json_schema_extra={"additionalProperties": False}):
    """Either the pools' new sizes, or `release`, which hands the pools back to the planner."""

    prefill: Annotated[int, integer(0, MAX_POOL)] | None = None
    decode: Annotated[int, integer(1, MAX_POOL)] | None = None
    release: bool = False


_SCALE_BODY = TypeAdapter(ScaleBody)


def add_routes(app: FastAPI, model: str, inspector: Inspector, scaler: Scaler) -> None:
    html = files(__package__).joinpath("page.html").read_bytes()

    async def scaling() -> dict[str, Any]:
        try:
            return await scaler.state()
        except DashboardError as error:
            return {"scaling_error": str(error)}

    @app.api_route("/", methods=["GET", "HEAD"], summary="The status page")
    async def page() -> Response:
        return HTMLResponse(html, headers={"content-security-policy": _POLICY})

    @app.get("/admin/overview", summary="What the status page shows")
    async def overview() -> Response:
        seen = (await inspector.overview()).as_json(await scaling())
        return json_response({"model": model, "host": socket.gethostname(), "pid": os.getpid(), **seen})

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
