"""Converts the operations of an OpenAPI 3 or Swagger 2 description to tools.

References within the description are inlined. Other files are never fetched. A schema that is
recursive, or too large when expanded, accepts any value from the depth at which it is cut off.
"""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any
from urllib.parse import unquote

from ardor.catalog.serialization import (
    Json,
    filter_objects,
    get_distinct_texts,
    get_first_text,
    get_object,
    get_string,
    to_list,
    to_object,
)
from ardor.catalog.tools import (
    MAX_TOOLS,
    HttpOperation,
    HttpParameter,
    Tool,
    select_distinct_tools,
    to_storable_object,
)

_READ_ONLY = {"readOnlyHint": True}
_DESTRUCTIVE = {"readOnlyHint": False, "destructiveHint": True}
ANNOTATIONS_BY_METHOD = {
    **dict.fromkeys(("get", "head", "options", "trace", "query"), _READ_ONLY),
    **dict.fromkeys(("post", "patch"), _DESTRUCTIVE),
    **dict.fromkeys(("put", "delete"), _DESTRUCTIVE | {"idempotentHint": True}),
}
_DEFAULT_STYLES = {"path": "simple", "header": "simple", "query": "form", "cookie": "form"}
_SWAGGER_STYLES = {"ssv": "spaceDelimited", "pipes": "pipeDelimited", "tsv": "tabDelimited"}
_IGNORED_HEADERS = frozenset({"accept", "content-type", "authorization"})
"""OpenAPI requires that parameters with these names are ignored."""
_JSON_TYPE = "application/json"
_FORM_TYPE = "application/x-www-form-urlencoded"
_MULTIPART_TYPE = "multipart/form-data"

_SUBSCHEMA_KEYWORDS = frozenset(
    {"items", "additionalProperties", "allOf", "anyOf", "oneOf", "prefixItems"}
)
_VALUE_KEYWORDS = frozenset(
    {"type", "enum", "const", "default", "format", "pattern", "title", "description", "required"}
    | {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf", "uniqueItems"}
    | {"minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"}
)

_MAX_REFERENCE_HOPS = 16
_MAX_PARAMETERS = 256
_MAX_TEXT_CHARACTERS = 2_000
_SCHEMA_DEPTHS = (24, 6, 3, 2, 1)
"""The nesting limits that are tried in turn, until an input schema is within its size limit."""
_MAX_SCHEMA_CHARACTERS = 64_000
_MAX_TOTAL_SCHEMA_CHARACTERS = 16_000_000
_MAX_WORK_CHARACTERS = 64_000_000
"""Bounds the work on one description, whose references can repeat a large value many times."""
_MAX_NAME_CHARACTERS = 200
_MAX_MEDIA_TYPES = 16
_NODE_CHARACTERS = 16
"""The size counted for each schema, in addition to its keywords."""


class _SchemaTooLargeError(Exception):
    """The expanded schema exceeds its size limit."""


class OperationReader:
    """Reads the operations of the description `api`."""

    def __init__(self, api: Json) -> None:
        self._api = api
        self._is_swagger = "swagger" in api
        self.remaining_work = _MAX_WORK_CHARACTERS
        """Once it is negative, every further reference and parameter is read as empty."""
        self.unresolved_references: dict[str, None] = {}
        """Each `$ref` met so far that names another file or nothing, in order."""

    def read_tools(self) -> tuple[Tool, ...]:
        """Return a tool for each operation, named by a unique `operationId` or its route."""
        operations = list(islice(self._iter_operations(), MAX_TOOLS))
        max_size = min(
            _MAX_SCHEMA_CHARACTERS, _MAX_TOTAL_SCHEMA_CHARACTERS // (len(operations) or 1)
        )
        tools: dict[str, Tool] = {}
        for path, method, path_item in operations:
            name = _get_name(path_item[method], "operationId")
            if not name or name in tools:
                name = get_first_text(f"{method.upper()} {path}")
            tools[name] = self._build_tool(name, path, method, path_item, max_size)
        return select_distinct_tools(tools.values())

    def resolve_reference(self, node: Any) -> Json:
        """Return the object that `node` is or references. Members beside `$ref` take precedence."""
        members = to_object(node)
        for _ in range(_MAX_REFERENCE_HOPS):
            self.remaining_work -= _NODE_CHARACTERS * len(members) + len(
                get_string(members, "$ref")
            )
            if self.remaining_work < 0:
                return {}
            if not isinstance(reference := members.get("$ref"), str):
                break
            target = self._find_target(reference)
            siblings = {name: value for name, value in members.items() if name != "$ref"}
            members = target | siblings if siblings else target
        return members

    def _find_target(self, reference: str) -> Json:
        target: Any = self._api if reference.startswith("#/") else None
        for token in unquote(reference).split("/")[1:]:
            if isinstance(target, list):
                self.remaining_work -= _NODE_CHARACTERS * len(target)
                target = {str(index): item for index, item in enumerate(target)}
            target = to_object(target).get(token.replace("~1", "/").replace("~0", "~"))
        if target is None:
            self.unresolved_references[get_first_text(reference)] = None
        return to_object(target)

    def _iter_operations(self) -> Iterator[tuple[str, str, Json]]:
        for path, item in get_object(self._api, "paths").items():
            path_item = self.resolve_reference(item)
            for method, operation in path_item.items():
                if method in ANNOTATIONS_BY_METHOD and isinstance(operation, dict):
                    yield get_first_text(path), method, path_item

    def _build_tool(
        self, name: str, path: str, method: str, path_item: Json, max_size: int
    ) -> Tool:
        operation = path_item[method]
        declared = self._read_parameters(path_item, operation)
        arguments: dict[str, Json] = {}
        parameters = []
        for (location, parameter_name), parameter in declared.items():
            is_ignored = location == "header" and parameter_name.lower() in _IGNORED_HEADERS
            if location in _DEFAULT_STYLES and not is_ignored:
                argument = _add_argument(arguments, parameter_name, location, parameter)
                self.remaining_work -= len(argument) + len(parameter_name)
                style, explode = self._get_style(parameter, location)
                parameters.append(HttpParameter(argument, parameter_name, location, style, explode))
        content_type, body = self._read_body(operation, declared)
        body_argument = _add_argument(arguments, "body", "request", body) if content_type else ""
        texts = (get_string(operation, member) for member in ("summary", "description"))
        return Tool(
            name,
            " ".join(get_distinct_texts(text[:_MAX_TEXT_CHARACTERS] for text in texts)),
            self._build_input_schema(arguments, max_size),
            dict(ANNOTATIONS_BY_METHOD[method]),
            http=HttpOperation(
                method.upper(), path, tuple(parameters), body_argument, content_type
            ),
        )

    def _read_parameters(self, path_item: Json, operation: Json) -> dict[tuple[str, str], Json]:
        """Return the parameters by location and name. The operation's override its path's."""
        parameters = (
            self.resolve_reference(item)
            for owner in (path_item, operation)
            for item in to_list(owner.get("parameters"))[:_MAX_PARAMETERS]
        )
        return {
            (_get_name(parameter, "in"), name): parameter
            for parameter in parameters
            if (name := _get_name(parameter, "name"))
        }

    def _get_style(self, parameter: Json, location: str) -> tuple[str, bool]:
        default_style = _DEFAULT_STYLES[location]
        if self._is_swagger:
            collection_format = _get_name(parameter, "collectionFormat")
            style = _SWAGGER_STYLES.get(collection_format, default_style)
            return style, collection_format == "multi"
        if "content" in parameter:
            return "json", False
        style = _get_name(parameter, "style") or default_style
        return style, parameter.get("explode", style == "form") is True

    def _read_body(
        self, operation: Json, parameters: dict[tuple[str, str], Json]
    ) -> tuple[str, Json]:
        """Return the media type and the description of the request body, or an empty type."""
        if not self._is_swagger:
            body = self.resolve_reference(operation.get("requestBody"))
            return _select_media_type(get_object(body, "content")), body
        media_types = to_list(operation.get("consumes", self._api.get("consumes")))[
            :_MAX_MEDIA_TYPES
        ]
        for (location, _), parameter in parameters.items():
            if location == "body":
                return _select_media_type(media_types) or _JSON_TYPE, parameter
        fields = {
            name: item for (location, name), item in parameters.items() if location == "formData"
        }
        if not fields:
            return "", {}
        is_multipart = _MULTIPART_TYPE in media_types and _FORM_TYPE not in media_types
        schema = _build_object_schema(fields)
        body = {"schema": schema, "required": bool(schema["required"])}
        return _MULTIPART_TYPE if is_multipart else _FORM_TYPE, body

    def _build_input_schema(self, arguments: dict[str, Json], max_size: int) -> Json:
        schema = _build_object_schema(arguments)
        for max_depth in _SCHEMA_DEPTHS:
            try:
                expanded = _SchemaExpander(self, max_size).expand_schema(schema, max_depth)
            except _SchemaTooLargeError:
                continue
            return to_storable_object(expanded) or {"type": "object"}
        return {"type": "object"}


class _SchemaExpander:
    """Converts one OpenAPI schema to a JSON Schema of about `max_size` characters at most."""

    def __init__(self, reader: OperationReader, max_size: int) -> None:
        self._reader = reader
        self._remaining_size = max_size

    def expand_schema(self, node: Any, depth: int, ancestors: tuple[str, ...] = ()) -> Json:
        """Return `node` with `depth` levels of subschemas. `ancestors` are the open references."""
        source = self._reader.resolve_reference(node)
        schema = _convert_value_keywords(source)
        size = _NODE_CHARACTERS + len(str(schema))
        self._remaining_size -= size
        self._reader.remaining_work -= size
        if self._remaining_size < 0:
            raise _SchemaTooLargeError
        if isinstance(reference := to_object(node).get("$ref"), str):
            depth = 0 if reference in ancestors else depth
            ancestors = (*ancestors, reference)
        if not depth:
            schema.pop("required", None)
            return schema
        for keyword in (keyword for keyword in source if keyword in _SUBSCHEMA_KEYWORDS):
            value = source[keyword]
            # Alternatives that were cut off can overlap, which `oneOf` would reject.
            target = "anyOf" if keyword == "oneOf" else keyword
            if isinstance(value, dict):
                schema[target] = self.expand_schema(value, depth - 1, ancestors)
            elif items := filter_objects(value):
                schema[target] = [self.expand_schema(item, depth - 1, ancestors) for item in items]
            elif value is False and "patternProperties" not in source:
                schema[target] = False
        if isinstance(source.get("properties"), dict):
            self._add_properties(schema, source["properties"], depth - 1, ancestors)
        return schema

    def _add_properties(
        self, schema: Json, properties: Json, depth: int, ancestors: tuple[str, ...]
    ) -> None:
        """Add `properties` to `schema`, except read-only ones, which a request does not send."""
        schema["properties"] = {}
        for name, node in properties.items():
            self._remaining_size -= len(name)
            if self._reader.resolve_reference(node).get("readOnly") is not True:
                schema["properties"][name] = self.expand_schema(node, depth, ancestors)
            elif name in schema.get("required", ()):
                schema["required"].remove(name)
        if not schema.get("required"):
            schema.pop("required", None)


def _convert_value_keywords(source: Json) -> Json:
    """Return the keywords of `source` that have no subschema, in JSON Schema 2020-12 form."""
    schema = {keyword: value for keyword, value in source.items() if keyword in _VALUE_KEYWORDS}
    if isinstance(required := schema.pop("required", None), list):
        schema["required"] = [name for name in required if isinstance(name, str)]
    if isinstance(description := schema.pop("description", None), str):
        schema["description"] = description[:_MAX_TEXT_CHARACTERS]
    if schema.get("type") == "file":
        schema |= {"type": "string", "format": "binary"}
    if source.get("nullable") is True and isinstance(schema.get("type"), str):
        schema["type"] = [schema["type"], "null"]
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(schema.get(exclusive), bool) and schema.pop(exclusive) and bound in schema:
            schema[exclusive] = schema.pop(bound)
    return schema


def _get_name(parent: Json, member: str) -> str:
    """Return the string `member` of `parent`, truncated and on one line."""
    return get_first_text(get_string(parent, member)[:_MAX_NAME_CHARACTERS])


def _select_media_type(media_types: Iterable[Any]) -> str:
    """Return the first JSON type in `media_types`, or else the first form type, or the first."""
    names = (
        get_first_text(name[:_MAX_NAME_CHARACTERS])
        for name in islice(media_types, _MAX_MEDIA_TYPES)
        if isinstance(name, str)
    )
    return min(names, key=lambda name: ("json" not in name, _FORM_TYPE not in name), default="")


def _add_argument(arguments: dict[str, Json], name: str, location: str, parameter: Json) -> str:
    """Add `parameter` under `name`, with `location` appended if it is taken. Return the name."""
    while name in arguments:
        name = f"{name}_{location}"
    arguments[name] = parameter | {"required": True} if location == "path" else parameter
    return name


def _build_object_schema(parameters: dict[str, Json]) -> Json:
    """Return the schema of an object with one property for each parameter or request body."""
    properties = {}
    for name, parameter in parameters.items():
        content = get_object(parameter, "content")
        owner = to_object(content.get(_select_media_type(content))) or parameter
        # A Swagger 2 parameter has its schema's keywords itself.
        schema = get_object(owner, "schema") or owner
        description = parameter.get("description")
        properties[name] = schema | {"description": description} if description else schema
    required = [name for name, parameter in parameters.items() if parameter.get("required") is True]
    return {"type": "object", "properties": properties, "required": required}
