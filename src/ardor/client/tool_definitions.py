"""Digests and comparison of MCP tool definitions, in their JSON form. No I/O, and no SDK import."""

import json
from collections.abc import Callable, Iterable
from typing import Any

from ardor.catalog.entry import compute_digest
from ardor.catalog.serialization import Json

type SchemaPath = tuple[str | int, ...]
"""The keys and indexes that lead from a schema's root to a subschema."""

PINNED_MEMBERS = ("name", "title", "description", "inputSchema", "outputSchema", "annotations")
"""The members of a definition that a model or a policy reads."""

_SCHEMA_MAP_KEYWORDS = frozenset(
    {"properties", "patternProperties", "dependentSchemas", "$defs", "definitions"}
)
_INSTANCE_KEYWORDS = frozenset({"const", "default", "enum", "examples"})


def compute_tool_digest(definition: Json) -> str:
    """Return the `sha256:` digest of the `PINNED_MEMBERS` of `definition`.

    Key order, empty members and the notation of a number (`1.0` or `1`) do not affect it.
    """
    members = {name: definition[name] for name in PINNED_MEMBERS if definition.get(name)}
    # Not RFC 8785, which rejects the 64-bit bounds that schemas often have.
    normalized = json.loads(json.dumps(members), parse_float=_parse_number)
    return compute_digest(json.dumps(normalized, sort_keys=True, separators=(",", ":")).encode())


def compute_tool_digests(definitions: Iterable[Json]) -> dict[str, str]:
    """Return the digest of each of `definitions`, by tool name."""
    return {definition["name"]: compute_tool_digest(definition) for definition in definitions}


def filter_schema_defaults(
    schema: Any, is_kept: Callable[[SchemaPath, Any], bool], path: SchemaPath = ()
) -> Any:
    """Return `schema` with only the `default` keywords whose path and value `is_kept` accepts."""
    if isinstance(schema, list):
        items = enumerate(schema)
        return [filter_schema_defaults(item, is_kept, (*path, index)) for index, item in items]
    if not isinstance(schema, dict):
        return schema

    def convert_value(keyword: str, value: Any) -> Any:
        if keyword in _SCHEMA_MAP_KEYWORDS and isinstance(value, dict):
            return {
                name: filter_schema_defaults(child, is_kept, (*path, keyword, name))
                for name, child in value.items()
            }
        if keyword in _INSTANCE_KEYWORDS:
            return value
        return filter_schema_defaults(value, is_kept, (*path, keyword))

    return {
        keyword: convert_value(keyword, value)
        for keyword, value in schema.items()
        if keyword != "default" or is_kept(path, value)
    }


def is_schema_match(card_schema: Any, live_schema: Any) -> bool:
    """Return whether the schemas are equal, apart from defaults that `card_schema` omits."""
    stated_paths: set[SchemaPath] = set()

    def record_path(path: SchemaPath, _: Any) -> bool:
        stated_paths.add(path)
        return True

    expected = filter_schema_defaults(card_schema, record_path)
    actual = filter_schema_defaults(live_schema, lambda path, _: path in stated_paths)
    return bool(expected == actual)


def _parse_number(text: str) -> float:
    number = float(text)
    return int(number) if number.is_integer() else number
