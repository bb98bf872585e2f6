import json
import re

import httpx
import pytest
from fastapi.openapi.models import OpenAPI
from jsonschema import Draft202012Validator

from orchestrator.api.app import create_app
from orchestrator.config.api import ApiSettings
from orchestrator.operations.routes import add_routes
from tests.support.api import BODIES, HI
from tests.support.paths import DATA
from workers.checkpoint.tiny_model import write_tiny_model

COMPLETIONS, CHAT, MESSAGES, RESPONSES = BODIES


@pytest.fixture(scope="module")
def app(tmp_path_factory):
    model = write_tiny_model("v4", tmp_path_factory.mktemp("model"))
    app = create_app(None, ApiSettings(str(model), api_keys=("sk-user",)))
    add_routes(app, "model", None, None)
    return app


async def fetch(app, **headers):
    async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://localhost") as http:
        return await http.get("/openapi.json", headers=headers)


@pytest.fixture
async def document(app):
    return (await fetch(app, authorization="Bearer sk-user")).json()


def fits(document, path, body):
    schema = document["paths"][path]["post"]["requestBody"]["content"]["application/json"]["schema"]
    return Draft202012Validator({**schema, "components": document["components"]}).is_valid(body)


async def test_it_needs_a_key_like_the_apis(app):
    assert (await fetch(app)).status_code == 401


def test_it_is_valid_and_every_reference_resolves(document):
    OpenAPI.model_validate(document)
    schemas = document["components"]["schemas"]
    for schema in schemas.values():
        Draft202012Validator.check_schema(schema)
    references = set(re.findall(r'"\$ref": "(.*?)"', json.dumps(document)))
    assert references == {f"#/components/schemas/{name}" for name in schemas}


def test_it_describes_every_route(app, document):
    operations = {(path, m): o for path, methods in document["paths"].items() for m, o in methods.items()}
    assert set(operations) == {(r.path_format, m.lower()) for r in app.routes for m in r.methods - {"HEAD"}}
    assert all(operation["summary"] for operation in operations.values())
    assert {path for (path, _), o in operations.items() if not o["security"]} == {"/", "/health", "/metrics"}
    bodiless = [path for (path, m), o in operations.items() if m == "post" and "requestBody" not in o]
    assert bodiless == ["/admin/checkup"]


def test_what_real_clients_send_fits_its_schema(document):
    def without_nulls(pairs):
        return {key: value for key, value in pairs if value is not None}

    for line in (DATA / "request_shapes.jsonl").read_bytes().splitlines():
        shape = json.loads(line, object_pairs_hook=without_nulls)
        assert fits(document, shape["path"].partition("?")[0], shape["body"]), shape["id"]


@pytest.mark.parametrize(
    ("path", "good", "bad"),
    [
        (COMPLETIONS, {"temperature": 2}, {"temperature": 2.1}),
        (COMPLETIONS, {"prompt": [[1], "a"]}, {"prompt": [1.5]}),
        (COMPLETIONS, {"use_beam_search": False}, {"use_beam_search": True}),
        (CHAT, {"n": 128}, {"n": 129}),
        (CHAT, {"stop": ["a"] * 32}, {"stop": ["a"] * 33}),
        (CHAT, {"messages": HI}, {"messages": [{"role": "robot"}]}),
        (CHAT, {"tools": [{"function": {"name": "f"}}]}, {"tools": [{}]}),
        (MESSAGES, {"system": [{"text": "a"}]}, {"system": [{"type": "image"}]}),
        (RESPONSES, {"tool_choice": "none"}, {"tool_choice": "any"}),
        ("/tokenize", {"prompt": "a"}, {"prompt": 1}),
        ("/admin/scale", {"decode": 1}, {"decoed": 1}),
    ],
)
def test_a_schema_has_its_routes_limits(document, path, good, bad):
    assert [fits(document, path, BODIES.get(path, {}) | fields) for fields in (good, bad)] == [True, False]
