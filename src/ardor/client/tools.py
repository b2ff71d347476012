"""The registry's tools, defined once for MCP (over HTTP and stdio) and for A2A."""

import logging
from collections.abc import Mapping
from typing import Any, Protocol, override

from pydantic import Field, ValidationError

from ardor.catalog import wire
from ardor.catalog.serialization import Json
from ardor.client import model_output
from ardor.client.responses import Page, ToolPage
from ardor.config import format_validation_error
from ardor.errors import ArdorError, InvalidArgument, format_truncated

log = logging.getLogger("ardor")

MAX_RESULTS = 25
MAX_FIELDS = 8
MAX_BUCKETS = 25
_MAX_QUOTED_NAME_LENGTH = 60

REGISTRY_DESCRIPTION = (
    "An Agentic Resource Discovery registry: it finds MCP servers, A2A agents, skills and APIs "
    "for a task. It runs none of them, and finding one is not approval to call it."
)
_FILTER_DESCRIPTION = (
    "Dotted paths and the values that each may have; every path must match. For example "
    '{"type": ["application/mcp-server-card+json"], "ardor.signature": ["valid"]}.'
)


class RegistryReader(Protocol):
    """One caller's read access to a registry: an `AsyncClient`, or an in-process adapter."""

    async def search(
        self,
        text: str,
        filter: wire.Filter | None,
        *,
        federation: wire.FederationMode,
        page_size: int,
        page_token: str | None,
    ) -> Page: ...

    async def search_tools(
        self, text: str, filter: wire.Filter | None, *, page_size: int, page_token: str | None
    ) -> ToolPage: ...

    async def explore(
        self, fields: list[str], text: str | None, filter: wire.Filter | None, limit: int
    ) -> wire.ExploreResponse: ...

    async def lookup(self, identifier: str, version: str | None) -> Json: ...


class RegistryTool(wire.WireModel):
    """The arguments of a tool. A subclass's docstring is the description that a model reads."""

    async def query_registry(self, registry: RegistryReader) -> Json:
        raise NotImplementedError


class SearchTool(RegistryTool):
    """Find MCP servers, A2A agents, skills and APIs for a task, best first.

    Search for one task at a time. `score` is relevance from 0 to 100, never trust; `ardor` says
    what the registry has checked, names the best tools, and marks a poor fit as a weak match.
    """

    text: str = Field(description="The task, in plain words.")
    filter: wire.Filter = Field(default={}, description=_FILTER_DESCRIPTION)
    federation: wire.FederationMode = Field(
        default="auto",
        description="auto also asks the upstream registries that the operator chose, referrals "
        "only names other registries, and none stays in this one.",
    )
    page_size: int = Field(default=10, ge=1, description=f"At most {MAX_RESULTS} are returned.")
    page_token: str = Field(default="", description="From the previous page of this search.")

    @override
    async def query_registry(self, registry: RegistryReader) -> Json:
        size = min(self.page_size, MAX_RESULTS)
        page = await registry.search(
            self.text,
            self.filter or None,
            federation=self.federation,
            page_size=size,
            page_token=self.page_token or None,
        )
        return model_output.compact_page(page, size, is_first_page=not self.page_token)


class SearchToolsTool(RegistryTool):
    """Find single MCP tools, API operations and agent skills for a task, with input schemas.

    `identifier` is the resource that has the tool. A weak `match` probably does not fit the task.
    """

    text: str = Field(description="The task in plain words, or exact tool names.")
    filter: wire.Filter = Field(default={}, description="As for search; it selects resources.")
    page_size: int = Field(default=5, ge=1, description=f"At most {MAX_RESULTS} are returned.")
    page_token: str = Field(default="", description="From the previous page of this search.")

    @override
    async def query_registry(self, registry: RegistryReader) -> Json:
        size = min(self.page_size, MAX_RESULTS)
        page = await registry.search_tools(
            self.text, self.filter or None, page_size=size, page_token=self.page_token or None
        )
        return model_output.compact_tool_page(page, size, is_first_page=not self.page_token)


class ExploreTool(RegistryTool):
    """Count this registry's resources by the values of their fields.

    It shows what exists, and which values a filter can ask for.
    """

    fields: list[str] = Field(
        default=["type", "publisher", "tags"],
        min_length=1,
        max_length=MAX_FIELDS,
        description="Dotted paths, such as capabilities, metadata.region or ardor.authority.",
    )
    text: str = Field(default="", description="Count only resources that match this task.")
    filter: wire.Filter = Field(default={}, description=_FILTER_DESCRIPTION)
    limit: int = Field(default=10, ge=1, description=f"Values for each field, up to {MAX_BUCKETS}.")

    @override
    async def query_registry(self, registry: RegistryReader) -> Json:
        if not all(self.fields):
            raise InvalidArgument("fields: a path cannot be empty")
        limit = min(self.limit, MAX_BUCKETS)
        facets = await registry.explore(self.fields, self.text or None, self.filter or None, limit)
        return model_output.compact_facets(facets, MAX_FIELDS, limit)


class LookupTool(RegistryTool):
    """Get the complete entry of a resource in this registry, by its identifier."""

    identifier: str = Field(description="Such as urn:air:acme.example:mcp:pager.")
    version: str = Field(default="", description="By default the latest.")

    @override
    async def query_registry(self, registry: RegistryReader) -> Json:
        return model_output.compact_entry(
            await registry.lookup(self.identifier, self.version or None)
        )


TOOLS: dict[str, type[RegistryTool]] = {
    "search": SearchTool,
    "explore": ExploreTool,
    "lookup": LookupTool,
    "search_tools": SearchToolsTool,
}


def get_tool_description(tool: type[wire.WireModel]) -> str:
    return " ".join((tool.__doc__ or "").split())


async def call_tool(registry: RegistryReader, name: str, arguments: Mapping[str, Any]) -> Json:
    """Run the tool `name` with `arguments` against `registry`, and return its output.

    Raises only `ArdorError`, because the SDKs send the text of any exception to the caller.
    """
    if name not in TOOLS:
        quoted_name = format_truncated(name, _MAX_QUOTED_NAME_LENGTH)
        raise InvalidArgument(f"there is no {quoted_name}; use one of {', '.join(TOOLS)}")
    try:
        tool = TOOLS[name].model_validate(arguments)
    except ValidationError as error:
        raise InvalidArgument(format_validation_error(error)) from None
    try:
        return await tool.query_registry(registry)
    except ArdorError:
        raise
    except Exception:
        log.exception("the %s tool failed", name)
        raise ArdorError("the registry failed; its log has the cause") from None
