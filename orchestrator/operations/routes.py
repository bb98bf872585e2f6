"""The status page and the routes behind it. `api.access` guards everything under /admin."""

import socket
from importlib.resources import files

from fastapi import FastAPI, Request, Response
from fastapi.responses import HTMLResponse

from orchestrator.api.body import parse_json, read_body
from orchestrator.api.endpoints import json_response
from orchestrator.api.errors import ApiError, as_api_error
from orchestrator.api.fields import Fields
from orchestrator.config.errors import InvalidRequest
from orchestrator.operations.dashboard import DashboardError
from orchestrator.operations.inspector import Inspector
from orchestrator.operations.scaler import Scaler

MAX_POOL = 1000
_FEWEST = {"prefill": 0, "decode": 1}
_BODY_BYTES = 4096
# Nothing loads from elsewhere, and no other page may frame the buttons.
_POLICY = (
    "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; connect-src 'self'; "
    "img-src data:; form-action 'none'; frame-ancestors 'none'"
)


def add_routes(app: FastAPI, model: str, inspector: Inspector, scaler: Scaler) -> None:
    html = files(__package__).joinpath("page.html").read_bytes()

    @app.api_route("/", methods=["GET", "HEAD"])
    async def page() -> Response:
        return HTMLResponse(html, headers={"content-security-policy": _POLICY})

    @app.get("/admin/overview")
    async def overview() -> Response:
        try:
            scaling = await scaler.state()
        except DashboardError as error:
            scaling = {"scaling_error": str(error)}
        seen = (await inspector.overview()).as_json()
        return json_response({"model": model, "host": socket.gethostname(), **scaling, **seen})

    @app.post("/admin/scale")
    async def scale(request: Request) -> Response:
        try:
            if sizes := _sizes(Fields(parse_json(await read_body(request, _BODY_BYTES)))):
                await scaler.scale(sizes)
            else:
                await scaler.release()
            return json_response(await scaler.state())
        except InvalidRequest as error:
            raise as_api_error(error, "") from None
        except DashboardError as error:
            raise ApiError(503, str(error), code="dashboard_unavailable") from None

    @app.post("/admin/checkup")
    async def checkup() -> Response:
        return json_response({"workers": await inspector.examine()})


def _sizes(body: Fields) -> dict[str, int]:
    """Empty for a release."""
    for key in body.raw.keys() - {*_FEWEST, "release"}:
        body.fail(key, "is not a pool. Use prefill or decode")
    given = {role: body.integer(role, fewest, MAX_POOL) for role, fewest in _FEWEST.items()}
    sizes = {role: size for role, size in given.items() if size is not None}
    if bool(sizes) == body.flag("release"):
        raise InvalidRequest("Give either sizes (`prefill`, `decode`) or `release`.")
    return sizes
