"""One caller's access to resources: the gate, and the connections that it guards."""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial

from cachetools import LRUCache

from ardor.catalog.tools import Tool, read_mcp_tools
from ardor.client.api import AsyncClient
from ardor.client.gate import AsyncGate
from ardor.client.responses import SearchReference, get_identifier_key
from ardor.client.tool_gate import ToolGate
from ardor.client.tool_pins import ToolComparison, ToolPins
from ardor.errors import ArdorError
from ardor.gateway.bindings import BoundServer, ResourceBindings
from ardor.gateway.confirmation import PendingPrompts
from ardor.gateway.mcp_connection import McpConnection
from ardor.gateway.pool import IdlePool
from ardor.gateway.private_index import PrivateIndex
from ardor.gateway.resources import ResourceCache, VerifiedResource
from ardor.net.fetcher import Fetcher
from ardor.settings import Settings

_MAX_REMEMBERED_ITEMS = 4096


@dataclass(frozen=True)
class GatewayContext:
    """What all callers share."""

    settings: Settings
    fetcher: Fetcher
    registry_url: str
    """The company's registry, or else the private index."""
    bindings: ResourceBindings
    private_index: PrivateIndex | None


@dataclass(frozen=True, slots=True)
class OpenServer:
    """A leased connection, and the comparison of its tools."""

    connection: McpConnection
    comparison: ToolComparison

    @property
    def tools(self) -> tuple[Tool, ...]:
        return read_mcp_tools(list(self.comparison.approved.values()))


class CallerSession:
    """The state of the caller who has `token`. No connection is shared with another caller."""

    def __init__(self, context: GatewayContext, token: str | None) -> None:
        settings, private_index = context.settings, context.private_index
        self.context = context
        if private_index and private_index.url == context.registry_url:
            token = token or private_index.token  # A caller over HTTP always has its own.
        self.client = AsyncClient(context.registry_url, token, fetcher=context.fetcher)
        self.registries = [self.client]
        """The registries to search. The last is the private index, if there is one."""
        if private_index and private_index.url != self.client.url:
            # As a peer, its entries are subject to the company's revocations and policy too.
            peer = self.client.add_trusted_peer(private_index.url, private_index.token)
            self.registries.append(peer)
        gate = AsyncGate(
            self.client,
            trust=settings.trust,
            limits=settings.limits,
            credentials=context.bindings.read_catalog_tokens(),
            confirm=lambda _: True,  # `resource.confirmations` are asked for on every call instead.
        )
        self.tool_gate = ToolGate(gate)
        self.pending_prompts = PendingPrompts()
        self.searches = LRUCache[tuple[str, str], tuple[SearchReference, ...]](
            _MAX_REMEMBERED_ITEMS
        )
        """The search that offered each (identifier, tool name), as `record_offer` stores it."""
        self._listed_names = LRUCache[str, frozenset[str]](_MAX_REMEMBERED_ITEMS)
        self._resources = ResourceCache(gate, settings.gateway.lock_file)
        self._connections = IdlePool[McpConnection](settings.gateway.idle_seconds)

    async def aclose(self) -> None:
        await self._connections.aclose()
        await self.tool_gate.aclose()

    async def get_resource(self, identifier: str) -> VerifiedResource:
        """Return the verified entry of the key `identifier`. Raises `GateRefusal` or `NotFound`."""
        registry, private_index = self.client, self.context.private_index
        if private_index and (identifier in private_index.servers or len(self.registries) == 1):
            await private_index.wait_until_ready()
            registry = self.registries[-1]
        return await self._resources.get_resource(registry, identifier)

    def get_listed_names(self, identifier: str) -> frozenset[str] | None:
        """Return the approved tools in the last listing of `identifier`, if it has been listed."""
        private_index = self.context.private_index
        initial_names = private_index.listed_names.get(identifier) if private_index else None
        return self._listed_names.get(identifier, initial_names)

    def record_offer(
        self, identifier: str, name: str, searches: tuple[SearchReference, ...], *, is_weak: bool
    ) -> None:
        """Attribute calls of the tool to `searches`. A weak match replaces no earlier search."""
        key = get_identifier_key(identifier), name
        if not (is_weak and key in self.searches):
            self.searches[key] = searches

    def is_connected(self, verified: VerifiedResource) -> bool:
        return self._get_connection_key(verified) in self._connections

    @asynccontextmanager
    async def open_server(self, verified: VerifiedResource) -> AsyncIterator[OpenServer]:
        """Yield a connection to the MCP server `verified`. A broken one is replaced first.

        Raises `ArdorError` if the server is not permitted to start, or does not respond.
        """
        key = self._get_connection_key(verified)
        while True:
            with self._connections.lease_value(
                key, partial(self._create_connection, verified)
            ) as connection:
                is_reused = connection.has_connected
                try:
                    comparison = await connection.compare_tools()
                except ArdorError:
                    self._connections.discard_value(key, connection)
                    if is_reused:
                        continue
                    raise
                self._listed_names[key[0]] = frozenset(comparison.approved)
                try:
                    yield OpenServer(connection, comparison)
                finally:
                    if connection.has_failed:
                        self._connections.discard_value(key, connection)
                return

    def _get_connection_key(self, verified: VerifiedResource) -> tuple[str, str]:
        """A changed card needs a new connection, unless the private index generated it."""
        resource, private_index = verified.resource, self.context.private_index
        is_private = private_index and resource.identifier in private_index.servers
        return resource.identifier, "" if is_private else resource.digest

    def _create_connection(self, verified: VerifiedResource) -> McpConnection:
        context, (resource, pin) = self.context, verified
        private_servers = context.private_index.servers if context.private_index else {}
        if private_server := private_servers.get(resource.identifier):
            server = BoundServer(
                private_server.config.expand_variables(os.environ), is_user_supplied=True
            )
            return McpConnection(server, private_server.pins, context.fetcher)
        pins = ToolPins.from_report(resource, context.settings.gateway.lock_file if pin else None)
        return McpConnection(context.bindings.bind_server(resource, pin), pins, context.fetcher)
