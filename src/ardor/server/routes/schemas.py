"""OpenAPI schemas of the responses outside the admin API. Class names are schema names.

Most routes serialize their response themselves, so these schemas add no work to a request.
"""

from typing import Any, Literal

from pydantic import ConfigDict, Field

from ardor.catalog import wire
from ardor.catalog.entry import Lifecycle
from ardor.catalog.serialization import Json
from ardor.store.health import HealthStatus


class OpenModel(wire.WireModel):
    model_config = ConfigDict(extra="allow")


class EntryAnnotations(OpenModel):
    """The results of this registry's checks. A publisher cannot set them."""

    authority: Literal["operator", "origin", "signed", "imported", "upstream", "unproven"]
    signature: Literal["valid", "absent", "unverifiable"]
    digest: Literal["matches", "unchecked", "absent"]
    lifecycle: Lifecycle
    artifact_digest: str | None = Field(None, description="Of the bytes that the registry read.")
    attestations: list[str] | None = Field(None, description="The types with a verified issuer.")
    successor: str | None = Field(None, description="The entry that replaces a deprecated one.")
    hosted: bool | None = Field(None, description="True if `/artifacts/{digest}` serves it.")
    manifest: str | None = Field(None, description="The URL of the manifest that lists it.")
    checked_at: str | None = Field(None, description="When its source was last read.")
    confirm: list[str] | None = Field(None, description="Rules that require a confirmation.")
    health: HealthStatus | None = Field(None, description="The result of the last probe.")
    match: wire.Match | None = Field(None, description="In a result: `weak` if it fits poorly.")
    tools: list[str] | None = Field(None, description="In a result: its best tools for the query.")
    upstream: str | None = Field(None, description="The registry that returned the result.")


class Entry(OpenModel):
    """A resource in a catalog. It has `url` or `data`, and may have further members."""

    identifier: str = Field(description="Such as `urn:air:acme.example:mcp:invoices`.")
    type: str = Field(description="The media type of its artifact.")
    display_name: str | None = None
    version: str | None = None
    description: str | None = None
    url: str | None = Field(None, description="The location of its artifact.")
    data: Any = Field(None, description="The artifact itself.")
    tags: list[str] | None = None
    capabilities: list[str] | None = None
    representative_queries: list[str] | None = None
    updated_at: str | None = None
    metadata: Json | None = None
    ardor: EntryAnnotations | None = Field(None, description="Absent from a manifest.")


class SearchResult(Entry):
    """An entry, with its relevance to the query."""

    score: float = Field(description="Relevance from 0 to 100. Trust does not affect it.")
    source: str = Field(description="The URL of the registry that holds the entry.")


class SearchResponse(OpenModel):
    results: list[SearchResult]
    referrals: list[Entry] | None = Field(None, description="Other registries to search.")
    page_token: str | None = Field(None, description="Send it to get the next page.")


class ListResponse(OpenModel):
    items: list[Entry]
    total: int | None = None
    page_token: str | None = Field(None, description="Send it to get the next page.")


class Manifest(OpenModel):
    spec_version: str
    host: Json
    entries: list[Entry]


class ProbeStatus(OpenModel):
    status: Literal["ok", "ready"]


class AgentCard(OpenModel):
    """An agent card of A2A 1.0, with the further members of 0.3."""

    name: str
    description: str
    version: str
    supported_interfaces: list[Json]
    skills: list[Json]


class McpServer(OpenModel):
    """The `server.json` of the MCP registry API."""

    name: str
    description: str
    version: str
    remotes: list[Json] | None = None
    packages: list[Json] | None = None


class McpServerVersion(OpenModel):
    server: McpServer
    meta: Json = Field(alias="_meta", description="Its status and dates.")


class McpServerListMetadata(OpenModel):
    count: int
    next_cursor: str | None = Field(None, description="Send it as `cursor` to get the next page.")


class McpServerList(OpenModel):
    servers: list[McpServerVersion]
    metadata: McpServerListMetadata
