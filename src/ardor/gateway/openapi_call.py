"""Calls an OpenAPI operation: builds its HTTP request, and converts the response."""

import json
import posixpath
import re
from contextlib import suppress
from typing import Any
from urllib.parse import quote

import httpx2
import msgspec
from mcp import types

from ardor.catalog.serialization import Json, get_first_text, get_object, to_list, to_object
from ardor.catalog.tools import HttpOperation, HttpParameter, Tool
from ardor.client.operation_transport import find_operation
from ardor.errors import InvalidArgument, format_truncated
from ardor.gateway.bindings import BoundCredential
from ardor.gateway.http_client import create_binary_content

_DELIMITERS = {"spaceDelimited": "%20", "pipeDelimited": "%7C", "tabDelimited": "%09"}
_RESERVED_HEADERS = frozenset(
    {"host", "content-length", "transfer-encoding", "connection", "upgrade", "accept-encoding"}
)
_HEADER_NAME_PATTERN = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_TEXT_TYPE_PATTERN = re.compile(r"$|text/|.*(?:json|xml|yaml|urlencoded|javascript)")
_PATH_CHARACTERS = "/%:@!$&'()*+,;="


def build_request(
    client: httpx2.AsyncClient, base_url: str, operation: HttpOperation, arguments: Json
) -> httpx2.Request:
    """Return the request that calls `operation` at `base_url`.

    No argument can change the origin, leave its path segment or add a header line. Raises
    `InvalidArgument` for one that would.
    """
    query, headers, cookies = [], {}, []
    for parameter in operation.parameters:
        if (value := arguments.get(parameter.argument)) is None:
            continue
        match parameter.location:
            case "query":
                query += _serialize_pairs(parameter, value)
            case "cookie":
                cookies += _serialize_pairs(parameter, value)
            case "header":
                headers[parameter.name] = _serialize_header_value(parameter, value)
    if cookies:
        headers["Cookie"] = "; ".join(cookies)
    url = httpx2.URL(base_url)
    base_path, _, base_query = url.raw_path.decode().partition("?")
    path = f"{base_path.rstrip('/')}/{_expand_path(operation, arguments)}"
    query_text = "&".join(filter(None, [base_query, *query]))
    url = url.copy_with(raw_path=f"{path}{'?' if query_text else ''}{query_text}".encode())
    body = _encode_body(operation, arguments, headers)
    return client.build_request(operation.method, url, headers=headers, **body)


def find_other_operations(tools: tuple[Tool, ...], tool: Tool, arguments: Json) -> list[Tool]:
    """Return the other `tools` to which a server may route the call of `tool` with `arguments`.

    For example, `/users/{id}` can expand to `/users/all`. Some servers decode `%2F` before routing.
    """
    if not (operation := tool.http) or "{" not in operation.path:
        return []
    path = _expand_path(operation, arguments)
    decoded_path = posixpath.normpath("/" + path.replace("%2F", "/").lstrip("/"))
    matches = (find_operation(tools, operation.method, item) for item in (path, decoded_path))
    return list({item.name: item for item in matches if item.http and item != tool}.values())


def add_credential(request: httpx2.Request, api: Json, credential: BoundCredential) -> None:
    """Add `credential` where the operator or the API key scheme of `api` puts it."""
    definitions = get_object(get_object(api, "components"), "securitySchemes")
    definitions = definitions or get_object(api, "securityDefinitions")
    schemes = [to_object(item) for item in definitions.values()]
    is_api_key = schemes and all(scheme.get("type") == "apiKey" for scheme in schemes)
    scheme = schemes[0] if is_api_key and not credential.header else {}
    name = get_first_text(scheme.get("name"))
    if name and scheme.get("in") == "query":
        key = httpx2.QueryParams({name: credential.token})
        query = b"&".join(filter(None, [request.url.query, str(key).encode()]))
        request.url = request.url.copy_with(query=query)
    elif scheme.get("in") == "header" and _is_settable_header(name):
        request.headers.update(credential.to_headers(name))
    else:
        request.headers.update(credential.to_headers())


def convert_response(response: httpx2.Response) -> types.CallToolResult:
    """Return the body of `response` as a result, which is an error unless its status is 2xx."""
    media_type = response.headers.get("content-type", "").partition(";")[0].strip().lower()
    content: list[types.ContentBlock] = []
    if not (response.is_success and response.content):
        content.append(types.TextContent(text=f"HTTP {response.status_code}"))
    if response.content and _TEXT_TYPE_PATTERN.match(media_type):
        content.append(types.TextContent(text=response.text))
    elif response.content:
        uri = str(response.url.copy_with(query=None))  # The query may hold an API key.
        content.append(create_binary_content(response.content, media_type, uri))
    document = None
    if "json" in media_type:
        with suppress(ValueError, RecursionError):
            document = msgspec.json.decode(response.content, type=dict)
    return types.CallToolResult(
        content=content, structured_content=document, is_error=not response.is_success
    )


def _expand_path(operation: HttpOperation, arguments: Json) -> str:
    values = {
        parameter.name: _serialize_path_value(parameter, value)
        for parameter in operation.parameters
        if parameter.location == "path" and (value := arguments.get(parameter.argument)) is not None
    }

    def expand_segment(segment: str) -> str:
        parts = re.split(r"\{([^{}]*)\}", segment)
        if missing_names := [name for name in parts[1::2] if not values.get(name)]:
            raise InvalidArgument(
                f"the path needs a value for {format_truncated(missing_names[0])}"
            )
        parts[::2] = (quote(text, safe=_PATH_CHARACTERS) for text in parts[::2])
        parts[1::2] = (values[name] for name in parts[1::2])
        if (expanded := "".join(parts)) in (".", ".."):
            raise InvalidArgument(f"a path segment cannot be {expanded!r}")
        return expanded

    # Some descriptions add a fragment to distinguish operations that share a path.
    template = operation.path.partition("#")[0]
    return "/".join(map(expand_segment, template.removeprefix("/").split("/")))


def _format_scalar(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))


def _encode_scalar(value: Any) -> str:
    return quote(_format_scalar(value), safe="", errors="replace")


def _list_items(parameter: HttpParameter, value: Any, encode: Any = _encode_scalar) -> list[str]:
    """Return the items of `value`. An object gives `key=value` if exploded, else key and value."""
    if parameter.style == "json":
        return [encode(json.dumps(value, separators=(",", ":")))]
    if not isinstance(value, dict):
        return [encode(item) for item in (value if isinstance(value, list) else [value])]
    if parameter.explode:
        return [f"{encode(key)}={encode(item)}" for key, item in value.items()]
    return [encode(item) for pair in value.items() for item in pair]


def _serialize_pairs(parameter: HttpParameter, value: Any) -> list[str]:
    name = _encode_scalar(parameter.name)
    if parameter.style == "deepObject" and isinstance(value, dict):
        return [
            f"{name}%5B{_encode_scalar(key)}%5D={_encode_scalar(item)}"
            for key, item in value.items()
        ]
    items = _list_items(parameter, value)
    if not parameter.explode:
        return [f"{name}={_DELIMITERS.get(parameter.style, ',').join(items)}"]
    return items if isinstance(value, dict) else [f"{name}={item}" for item in items]


def _serialize_path_value(parameter: HttpParameter, value: Any) -> str:
    if parameter.style == "matrix":
        return "".join(f";{pair}" for pair in _serialize_pairs(parameter, value))
    items = _list_items(parameter, value)
    if parameter.style == "label":
        return "." + ("." if parameter.explode else ",").join(items)
    return _DELIMITERS.get(parameter.style, ",").join(items)


def _serialize_header_value(parameter: HttpParameter, value: Any) -> str:
    text = ",".join(_list_items(parameter, value, _format_scalar)).strip()
    if not _is_settable_header(parameter.name):
        raise InvalidArgument(f"the header {format_truncated(parameter.name)} cannot be set")
    if not (text.isascii() and text.isprintable()):
        raise InvalidArgument(f"{format_truncated(parameter.argument)} must be one line of ASCII")
    return text


def _is_settable_header(name: str) -> bool:
    return bool(_HEADER_NAME_PATTERN.fullmatch(name)) and name.lower() not in _RESERVED_HEADERS


def _encode_body(operation: HttpOperation, arguments: Json, headers: dict[str, str]) -> Json:
    """Return the body's keyword argument for `build_request`, and add its type to `headers`."""
    if not operation.body_argument or operation.body_argument not in arguments:
        return {}
    body, content_type = arguments[operation.body_argument], operation.content_type
    fields = [
        (name, _format_scalar(item))
        for name, value in to_object(body).items()
        for item in to_list(value)
    ]
    if content_type.startswith("multipart/form-data"):
        return {"files": [(name, (None, text)) for name, text in fields]}
    is_concrete = content_type.isascii() and content_type.isprintable() and "*" not in content_type
    headers["Content-Type"] = content_type = content_type if is_concrete else "application/json"
    if "urlencoded" in content_type and isinstance(body, dict):
        return {"content": str(httpx2.QueryParams(tuple(fields)))}
    return {"content": json.dumps(body) if "json" in content_type else _format_scalar(body)}
