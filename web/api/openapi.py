"""The OpenAPI 3.1 description of /api."""

import functools
import importlib.metadata
import inspect
from typing import Any

from pydantic import TypeAdapter
from pydantic.json_schema import JsonSchemaMode
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from ..failures import Failure
from .operation import Operation

Json = dict[str, Any]
PATH = "/api/openapi.json"
SECURITY_SCHEMES = {
    "bearer": {"type": "http", "scheme": "bearer"},
    "header": {"type": "apiKey", "in": "header", "name": "x-api-key"},
}


def route(operations: list[Operation]) -> Route:
    described = functools.cache(lambda: describe(operations))

    def respond(request: Request) -> Response:
        return JSONResponse(described())

    return Route(PATH, respond)


def describe(operations: list[Operation]) -> Json:
    wanted: list[tuple[str, JsonSchemaMode, TypeAdapter[Any]]] = [
        ("failure", "serialization", TypeAdapter(Failure))
    ]
    for operation in operations:
        name, body = operation.handler.__name__, operation.types.get("body", operation.raw_body)
        wanted.append((name, "serialization", operation.answer))
        if body:
            wanted.append((name, "validation", TypeAdapter(body)))
    schemas, shared = TypeAdapter.json_schemas(wanted, ref_template="#/components/schemas/{model}")
    itself = {"operationId": "describe_api", "summary": "This description."}
    answer = _content("The description.", {"type": "object"})
    paths: Json = {PATH: {"get": itself | {"responses": {"200": answer}}}}
    for operation in operations:
        path = paths.setdefault(operation.route().path_format, {})
        path[operation.method.lower()] = _operation(operation, schemas)
    return {
        "openapi": "3.1.0",
        "info": {"title": "mlx-console", "version": importlib.metadata.version("mlx-console")},
        "paths": paths,
        "components": {"schemas": shared["$defs"], "securitySchemes": SECURITY_SCHEMES},
        # A console that was started with no key needs none.
        "security": [{}, *({name: []} for name in SECURITY_SCHEMES)],
    }


def _operation(operation: Operation, schemas: dict[tuple[str, JsonSchemaMode], Json]) -> Json:
    name, parameters = operation.handler.__name__, _parameters(operation)
    statuses = {operation.status}
    if any(parameter["name"] == "wait" for parameter in parameters):
        statuses.add(200)
    answer = schemas[name, "serialization"]
    responses = {
        str(status): _content("Done." if status == 200 else "Begun.", answer)
        for status in sorted(statuses)
    }
    responses["default"] = _content("The cause.", schemas["failure", "serialization"])
    summary, _, description = (inspect.getdoc(operation.handler) or "").partition("\n\n")
    described = {"operationId": name, "summary": summary, "parameters": parameters}
    if description:
        described["description"] = description
    if (name, "validation") in schemas:
        body = _content("JSON.", schemas[name, "validation"])
        return described | {"requestBody": body | {"required": True}, "responses": responses}
    return described | {"responses": responses}


def _parameters(operation: Operation) -> list[Json]:
    found = []
    if "id" in operation.types:
        schema = TypeAdapter(operation.types["id"]).json_schema()
        found.append({"name": "id", "in": "path", "required": True, "schema": schema})
    if "query" in operation.types:
        query = operation.types["query"].model_json_schema()
        for name, schema in query["properties"].items():
            is_required = name in query.get("required", [])
            found.append({"name": name, "in": "query", "required": is_required, "schema": schema})
    return found


def _content(description: str, schema: Json) -> Json:
    return {"description": description, "content": {"application/json": {"schema": schema}}}
