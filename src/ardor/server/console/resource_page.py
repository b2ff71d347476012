"""The page of one resource: its tools, health, trust checks, provenance and usage snippets."""

from typing import NamedTuple
from urllib.parse import parse_qs

from starlette.responses import Response

from ardor.catalog import media
from ardor.catalog.identifier import parse_identifier
from ardor.catalog.serialization import Json, to_object, to_objects
from ardor.catalog.tools import Tool
from ardor.registry.services.responses import EndpointHealth
from ardor.server.console.request import ConsoleRequest
from ardor.server.console.snippets import build_snippets

_TOOL_PAGE_SIZE = 50
_USAGE_DAYS = 30


class ToolsPage(NamedTuple):
    tools: list[Tool]
    offset: int
    previous_url: str | None
    next_url: str | None


def show_resource(request: ConsoleRequest) -> Response:
    """Show the resource `id`. The parameter `search` is the query string that led to it."""
    details = request.registry.detail_service.get_details(
        request.caller, request.get_param("id"), request.query.get("version") or None
    )
    entry, identifier = details.entry, parse_identifier(details.entry["identifier"])
    usage = None
    if details.tools and request.has_any_role("auditor"):
        audit_service = request.registry.audit_service
        usage = audit_service.get_tool_usage(request.caller, identifier.key, _USAGE_DAYS * 86_400)
    is_catalog = media.canonicalize_type(entry["type"]) == media.CATALOG
    members = to_objects(to_object(entry.get("data")).get("entries")) if is_catalog else []
    return request.render_page(
        "resource",
        **details._asdict(),
        publisher=identifier.publisher,
        members=[member for member in members if "identifier" in member],
        inventory=to_object(entry.get("metadata")) | entry["ardor"].get("inventory", {}),
        tools_page=_select_tools_page(request, details.tools),
        probe=_find_probe(request, entry),
        usage=usage,
        usage_days=_USAGE_DAYS,
        snippets=build_snippets(request, details),
        search_url=request.build_url(**parse_qs(request.get_param("search"))),
    )


def _select_tools_page(request: ConsoleRequest, tools: list[Tool]) -> ToolsPage:
    """Return the page that has the tool in the parameter `tool`, or else the page at `offset`."""
    name = request.query.get("tool")
    index = next((index for index, tool in enumerate(tools) if tool.name == name), None)
    start = request.get_offset() if index is None else index - index % _TOOL_PAGE_SIZE
    end = start + _TOOL_PAGE_SIZE

    def build_page_url(offset: int) -> str:
        return request.build_current_url(offset=max(offset, 0), tool="") + "#parts"

    return ToolsPage(
        tools[start:end],
        start,
        build_page_url(start - _TOOL_PAGE_SIZE) if start else None,
        build_page_url(end) if end < len(tools) else None,
    )


def _find_probe(request: ConsoleRequest, entry: Json) -> EndpointHealth | None:
    """Return the last probe of `entry` to a curator. Other callers see only `ardor.health`."""
    if "health" not in entry["ardor"] or not request.has_any_role("curator"):
        return None
    key = parse_identifier(entry["identifier"]).key
    probes = request.registry.health_service.list_health(request.caller)
    return next((probe for probe in probes if probe.identifier == key), None)
