"""The API reference page, rendered from the application's OpenAPI document."""

import json
import shlex
from collections import defaultdict
from typing import Any, NamedTuple

from markupsafe import Markup
from starlette.responses import Response

from ardor.catalog import media
from ardor.catalog.serialization import Json
from ardor.server.console.api_examples import ApiExample, build_example
from ardor.server.console.request import ConsoleRequest

_CONSTRAINT_FORMATS = {
    "minimum": "at least {}",
    "exclusiveMinimum": "over {}",
    "maximum": "at most {}",
    "maxLength": "up to {} characters",
    "default": "default {}",
}


class ApiField(NamedTuple):
    name: str
    type: Markup
    is_required: bool
    notes: str


class ApiOperation(NamedTuple):
    id: str
    method: str
    path: str
    description: str
    parameters: list[ApiField]
    body: Markup | None
    responses: dict[str, Markup | None]
    example: ApiExample


def show_api_reference(request: ConsoleRequest) -> Response:
    document = request.http_request.app.openapi()
    groups: dict[str, list[ApiOperation]] = defaultdict(list)
    for path, methods in document["paths"].items():
        for method, operation in methods.items():
            groups[operation.get("tags", ["Other"])[0]].append(
                _describe_operation(request, method.upper(), path, operation)
            )
    schemas = [
        (name, schema.get("description", ""), _describe_properties(schema) or _render_type(schema))
        for name, schema in sorted(document["components"]["schemas"].items())
    ]
    short_names = {  # the first name of each type
        media_type: name for name, media_type in reversed(media.TYPES_BY_SHORT_NAME.items())
    }
    return request.render_page(
        "docs",
        groups=groups,
        schemas=schemas,
        short_names=short_names,
        quoted_base_url=shlex.quote(request.base_url),
    )


def _describe_operation(
    request: ConsoleRequest, method: str, path: str, operation: Json
) -> ApiOperation:
    is_search_open = request.authenticator.exposure.is_search_open
    return ApiOperation(
        operation["operationId"],
        method,
        path,
        operation.get("description") or operation.get("summary", ""),
        [
            _describe_field(
                parameter["name"], parameter["schema"], parameter.get("required", False)
            )
            for parameter in operation.get("parameters", ())
        ],
        _render_body_type(operation.get("requestBody", {})),
        {
            status: _render_body_type(response)
            for status, response in operation["responses"].items()
        },
        build_example(method, path, request.base_url, is_search_open=is_search_open),
    )


def _render_body_type(message: Json) -> Markup | None:
    return next(
        (_render_type(content.get("schema")) for content in message.get("content", {}).values()),
        None,
    )


def _describe_properties(schema: Json) -> list[ApiField]:
    required_names = schema.get("required", ())
    return [
        _describe_field(name, member, name in required_names)
        for name, member in schema.get("properties", {}).items()
    ]


def _describe_field(name: str, schema: Json, is_required: bool) -> ApiField:
    constraints = [
        template.format(json.dumps(value).removesuffix(".0"))
        for part in (schema, *schema.get("anyOf", ()))
        for key, template in _CONSTRAINT_FORMATS.items()
        if (value := part.get(key)) not in (None, "", [])
    ]
    notes = filter(None, [schema.get("description"), ", ".join(constraints)])
    return ApiField(name, _render_type(schema), is_required, " ".join(notes))


def _render_type(schema: Any) -> Markup:
    """Summarize `schema` as a type expression, with links to the schemas that it references."""
    match schema:
        case {"$ref": reference}:
            return Markup('<a href="#schema-{0}">{0}</a>').format(reference.rpartition("/")[2])
        case {"anyOf": options}:
            return Markup(" | ").join(
                _render_type(option) for option in options if option != {"type": "null"}
            )
        case {"enum": values}:
            return Markup(" | ").join(map(json.dumps, values))
        case {"const": value}:
            return Markup.escape(json.dumps(value))
        case {"type": "array", "items": items}:
            return Markup("[{}]").format(_render_type(items))
        case {"additionalProperties": dict(values)} if values:
            return Markup("{{name: {}}}").format(_render_type(values))
        case {"type": name}:
            return Markup.escape(name)
    return Markup("any")
