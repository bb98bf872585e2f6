"""The OpenAPI document. FastAPI's own would lack the APIs' routes, which are plain ASGI."""

from collections.abc import Sequence
from typing import Any

from pydantic import BaseModel, TypeAdapter
from pydantic.json_schema import GenerateJsonSchema
from starlette.routing import BaseRoute, Route

from orchestrator.api.http.access import OPEN_PATHS
from orchestrator.api.registry import APIS

_ABOUT = (
    "In a body, null counts as absent. Fields that are not listed are ignored, except under /admin. "
    "A key is needed only if the server has keys, and /status and /admin then need the admin key."
)
_KEYS = {
    "bearer": {"type": "http", "scheme": "bearer"},
    "x-api-key": {"type": "apiKey", "in": "header", "name": "x-api-key"},
}
_RESPONSES = {
    "200": {"description": "The reply."},
    "default": {"description": "An error, in the API's shape."},
}


class _Schemas(GenerateJsonSchema):
    def field_is_required(self, field: Any, total: bool) -> bool:
        """A `Needed` object has a default only to fail on it."""
        return bool(field["schema"].get("validate_default")) or super().field_is_required(field, total)

    def default_schema(self, schema: Any) -> dict[str, Any]:
        """An absent object needs no default of its own: its fields show theirs."""
        if isinstance(schema.get("default"), BaseModel):
            return self.generate_inner(schema["schema"])
        return super().default_schema(schema)

    def tagged_union_schema(self, schema: Any) -> dict[str, Any]:
        """A value may fit two variants, which `oneOf` forbids."""
        return {"anyOf": super().tagged_union_schema(schema)["oneOf"]}


def request_body(schema: dict[str, Any]) -> dict[str, Any]:
    """For a route's `openapi_extra`."""
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}


def document(routes: Sequence[BaseRoute]) -> dict[str, Any]:
    bodies, definitions = TypeAdapter.json_schemas(
        [(api.name, "validation", api.body) for api in APIS],
        ref_template="#/components/schemas/{model}",
        schema_generator=_Schemas,
    )
    described = {
        path: {"summary": api.summary, **request_body(bodies[api.name, "validation"])}
        for api in APIS
        for path in api.paths
    }
    paths: dict[str, dict[str, Any]] = {}
    for route in routes:
        if isinstance(route, Route):
            for method in (route.methods or set()) - {"HEAD"}:
                operation = _operation(route) | described.get(route.path, {})
                paths.setdefault(route.path_format, {})[method.lower()] = operation
    return {
        "openapi": "3.1.0",
        "info": {"title": "Baton", "version": "1", "description": _ABOUT},
        "paths": paths,
        "components": {"schemas": definitions["$defs"], "securitySchemes": _KEYS},
    }


def _operation(route: Route) -> dict[str, Any]:
    return {
        "summary": getattr(route, "summary", None),
        "parameters": [
            {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
            for name in route.param_convertors
        ],
        "security": [] if route.path in OPEN_PATHS else [{name: []} for name in _KEYS],
        "responses": _RESPONSES,
        **(getattr(route, "openapi_extra", None) or {}),
    }
