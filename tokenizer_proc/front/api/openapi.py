"""The OpenAPI document, made from the route table and the structs that validate requests."""

import re
from typing import Any

import msgspec

from ....protocol import VERSION
from ..transport.errors import error_body, sglang_error_body
from ..transport.http_server import Route

Json = dict[str, Any]

_ABOUT = "In a request, a null means that the field is not given."
_REFERENCE = "#/components/schemas/{name}"
_ERRORS: dict[str, Json] = {
    "Error": {
        "message": "string",
        "type": "string",
        "param": ["string", "null"],
        "code": "integer",
    },
    "AnthropicError": {"message": "string", "type": "string"},
}


def document(routes: list[Route], key_required: bool) -> Json:
    kinds = list(dict.fromkeys(route.body for route in routes if route.body))
    references, schemas = msgspec.json.schema_components(kinds, ref_template=_REFERENCE)
    bodies = dict(zip(kinds, references, strict=True))
    paths: dict[str, Json] = {}
    for route in routes:
        operation = _operation(route, bodies[route.body] if route.body else None, key_required)
        path = route.path.replace(":.+}", "}")
        paths.setdefault(path, {}).update(dict.fromkeys(route.methods.lower().split(), operation))
    return {
        "openapi": "3.1.0",
        "info": {"title": "Stretto", "version": VERSION, "description": _ABOUT},
        "paths": paths,
        "components": {
            "schemas": schemas | {name: _error_schema(fields) for name, fields in _ERRORS.items()},
            "securitySchemes": {"apiKey": {"type": "http", "scheme": "bearer"}},
        },
    }


def _operation(route: Route, body: Json | None, key_required: bool) -> Json:
    name = "Error" if route.error_body in (error_body, sglang_error_body) else "AnthropicError"
    error = _content({"$ref": _REFERENCE.format(name=name)})
    operation: Json = {
        "summary": route.summary,
        "parameters": [
            {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
            for name in re.findall(r"{(\w+)", route.path)
        ],
        "security": [{"apiKey": []}] if key_required and not route.keyless else [],
        "responses": {
            "200": {"description": "Done. A stream is sent as server-sent events."},
            "default": {"description": "Refused, or failed.", **error},
        },
    }
    return operation | ({"requestBody": {"required": True, **_content(body)}} if body else {})


def _content(schema: Json) -> Json:
    return {"content": {"application/json": {"schema": schema}}}


def _error_schema(fields: Json) -> Json:
    properties = {name: {"type": kind} for name, kind in fields.items()}
    error = {"type": "object", "properties": properties, "required": list(fields)}
    return {"type": "object", "properties": {"error": error}, "required": ["error"]}
