"""The record of one callable tool: an MCP tool, an OpenAPI operation or an A2A skill.

Tools are stored, so names passed to `field` are part of the storage format.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import msgspec
from msgspec import Struct, field

from ardor.catalog.serialization import (
    Json,
    get_distinct_texts,
    get_first_text,
    get_string,
    iter_containers,
    to_list,
    to_object,
)

MAX_TOOLS = 10_000
"""Maximum number of tools read from one artifact. It bounds the cost of embedding them."""
MAX_SCHEMA_DEPTH = 64
A2A_MESSAGE_ARGUMENT = "message"


class HttpParameter(Struct, frozen=True, omit_defaults=True):
    """The position of one tool argument in an HTTP request."""

    argument: str = field(name="argument")
    """The property of the tool's input schema."""
    name: str = field(name="name")
    """The parameter's name in the request."""
    location: str = field(name="location")
    """`path`, `query`, `header` or `cookie`."""
    style: str = field(name="style")
    """An OpenAPI 3 serialization style, `tabDelimited`, or `json` for a JSON-encoded value."""
    explode: bool = field(name="explode")


class HttpOperation(Struct, frozen=True, omit_defaults=True):
    """The HTTP request that calls an OpenAPI operation."""

    method: str = field(name="method")
    """In uppercase."""
    path: str = field(name="path")
    """A template, such as `/pets/{petId}`, to append to a server URL."""
    parameters: tuple[HttpParameter, ...] = field(name="parameters", default=())
    body_argument: str = field(name="bodyArgument", default="")
    """The property of the input schema that holds the request body, if there is one."""
    content_type: str = field(name="contentType", default="")
    """The media type of the request body."""


class Tool(Struct, frozen=True, omit_defaults=True):
    """A tool as its publisher describes it. All of its text is untrusted."""

    name: str = field(name="name")
    """Unique within its artifact."""
    description: str = field(name="description", default="")
    input_schema: Json = field(name="inputSchema", default_factory=lambda: {"type": "object"})
    """A JSON Schema for the object of arguments."""
    annotations: Json = field(name="annotations", default_factory=dict)
    """MCP tool annotations, such as `readOnlyHint`. An operation's follow from its method."""
    examples: tuple[str, ...] = field(name="examples", default=())
    """The author's example requests."""
    http: HttpOperation | None = field(name="http", default=None)
    """Set only for an OpenAPI operation."""


def get_example_requests(examples: Any) -> tuple[str, ...]:
    """Return the natural-language requests in `examples`, omitting JSON payloads."""
    return tuple(
        line for line in get_distinct_texts(to_list(examples)) if not line.startswith(("{", "["))
    )


def read_mcp_tools(items: object) -> tuple[Tool, ...]:
    """Read the `tools` of an MCP server card or of a `tools/list` result."""
    return select_distinct_tools(
        _build_tool(
            members,
            to_storable_object(members.get("inputSchema") or members.get("input_schema")),
            to_storable_object(members.get("annotations")),
        )
        for members in _iter_members(items)
    )


def read_a2a_skills(items: object) -> tuple[Tool, ...]:
    """Read the `skills` of an A2A agent card. Each takes one text message."""
    message = {"type": "string", "description": "The request to the agent, in plain words."}
    input_schema = {
        "type": "object",
        "properties": {A2A_MESSAGE_ARGUMENT: message},
        "required": [A2A_MESSAGE_ARGUMENT],
    }
    return select_distinct_tools(
        _build_tool(members, input_schema, {}) for members in _iter_members(items)
    )


def select_distinct_tools(tools: Iterable[Tool]) -> tuple[Tool, ...]:
    """Return the first of `tools` with each non-empty name, up to `MAX_TOOLS`."""
    tools_by_name: dict[str, Tool] = {}
    for tool in tools:
        if tool.name:
            tools_by_name.setdefault(tool.name, tool)
        if len(tools_by_name) == MAX_TOOLS:
            break
    return tuple(tools_by_name.values())


def to_storable_object(value: Any) -> Json:
    """Return a copy of `value` if it is a JSON object that can be stored, or an empty object."""
    if not (value and isinstance(value, dict)):
        return {}
    if any(depth > MAX_SCHEMA_DEPTH for depth, _ in iter_containers(value)):
        return {}
    try:
        return to_object(msgspec.json.decode(msgspec.json.encode(value)))
    except ValueError, TypeError, OverflowError:  # such as an unpaired surrogate
        return {}


def _iter_members(items: object) -> Iterator[Json]:
    return ({"name": item} if isinstance(item, str) else to_object(item) for item in to_list(items))


def _build_tool(members: Json, input_schema: Json, annotations: Json) -> Tool:
    return Tool(
        get_first_text(members.get("name"), members.get("id")),
        get_string(members, "description", "title").encode(errors="replace").decode(),
        input_schema or {"type": "object"},
        annotations,
        get_example_requests(members.get("examples")),
    )
