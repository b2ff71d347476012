"""Indexes the servers of the user's client configs, in a registry of the gateway's own.

The index holds pinned tool definitions only: no command, URL or secret.
"""

import asyncio
import logging
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ardor.catalog import media
from ardor.catalog.entry import compute_digest
from ardor.catalog.naming import mint_identifier
from ardor.catalog.serialization import Json
from ardor.client.files import write_json_object
from ardor.client.gate import AsyncGate
from ardor.client.lock_file import LockFile
from ardor.client.mcp_session import inspect_server
from ardor.client.resource import GateRefusal
from ardor.client.server_config import ServerConfig
from ardor.client.tool_pins import ToolPins, get_state_directory
from ardor.config import MIB
from ardor.data_directory import DataLocation, create_data_directory
from ardor.errors import ArdorError, NotFound
from ardor.gateway.bindings import is_same_server
from ardor.gateway.embedded_registry import EmbeddedRegistry
from ardor.net.fetcher import Fetcher
from ardor.settings import Settings

log = logging.getLogger("ardor")

PRIVATE_PUBLISHER = "gateway.localhost"

_STARTUP_WAIT_SECONDS = 20
"""The first search waits this long for slow servers. They are indexed once they respond."""
_MAX_CONCURRENT_STARTS = 8
_MAX_QUERY_TOOLS = 10
_MAX_ENTRY_BYTES = 32 * MIB


class PrivateServer(NamedTuple):
    config: ServerConfig
    """With its variables unexpanded."""
    pins: ToolPins


class PrivateIndex:
    """The index of `servers_by_path`, which maps a client config to its servers.

    With `company_gate`, a server that its registry has is left to that registry's governance.
    """

    def __init__(
        self,
        servers_by_path: Mapping[Path, Sequence[ServerConfig]],
        settings: Settings,
        fetcher: Fetcher,
        company_gate: AsyncGate | None = None,
    ) -> None:
        paths = [
            *map(str, sorted(servers_by_path)),
            company_gate.client.url if company_gate else "",
        ]
        key = compute_digest(os.fsencode("\n".join(paths))).partition(":")[2][:16]
        self.directory = get_state_directory() / "gateway" / key
        self.servers = _assign_identifiers(servers_by_path)
        if company_gate:  # `ardor add` installed these from the registry, which governs them.
            for identifier in _find_installed_servers(self.servers, settings.gateway.lock_file):
                del self.servers[identifier]
        self.listed_names: dict[str, frozenset[str]] = {}
        """The approved tools that each server listed at startup, by identifier."""
        self._errors: dict[str, str] = {}
        self._fetcher, self._company_gate = fetcher, company_gate
        self._catalog_path = self.directory / "catalog.json"
        self._indexed_entries: list[Json] | None = None
        self._lock = asyncio.Lock()
        self._listing_tasks: list[asyncio.Task[None]] | None = None
        create_data_directory(DataLocation(self.directory))
        if not self._catalog_path.exists():
            self._write_catalog([])
        limits = settings.limits.model_copy(update={"entry_bytes": _MAX_ENTRY_BYTES})
        overrides = {"data": self.directory, "database": None, "upstreams": (), "limits": limits}
        overrides |= {"sources": ()} if company_gate else {}
        self._registry = EmbeddedRegistry(
            Settings(**dict(settings) | overrides), self._catalog_path
        )
        self.url, self.token = self._registry.url, self._registry.token
        self._startup_task = asyncio.create_task(self._build_initial_index())

    async def wait_until_ready(self) -> None:
        """Wait until the index has been built once. Raises `ArdorError` if that fails."""
        if self._indexed_entries is None:
            await asyncio.shield(self._startup_task)
        if self._indexed_entries is None:
            await self.update_index()

    async def update_index(self) -> None:
        """Index the current pins, which a connection or `ardor lock accept` may have changed."""
        async with self._lock:
            if self._listing_tasks is None:
                await self._remove_governed_servers()
                await self._list_servers()
            await asyncio.wrap_future(self._registry.ready)
            entries = [_build_entry(*item) for item in self.servers.items()]
            if entries != self._indexed_entries:
                self._write_catalog(entries)
                await asyncio.to_thread(self._registry.reload_catalog)
                self._indexed_entries = entries

    def get_unindexed_servers(self) -> dict[str, str]:
        """Return why each server that has never been listed is missing, by identifier."""
        return {
            identifier: self._errors.get(identifier, "it is still starting")
            for identifier, server in self.servers.items()
            if identifier not in self.listed_names and not server.pins.load_definitions()
        }

    async def aclose(self) -> None:
        tasks = [self._startup_task, *(self._listing_tasks or ())]
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        await asyncio.to_thread(self._registry.close)

    async def _build_initial_index(self) -> None:
        try:
            await self.update_index()
        except ArdorError as error:
            log.warning("The client configs are not indexed yet: %s", error)
        else:
            log.info("Indexed %d servers in %s", len(self.servers), self.directory)

    async def _list_servers(self) -> None:
        semaphore = asyncio.Semaphore(_MAX_CONCURRENT_STARTS)

        async def list_server(identifier: str, server: PrivateServer) -> None:
            try:
                async with semaphore:
                    listing = await inspect_server(
                        server.config.expand_variables(os.environ), self._fetcher
                    )
                if await self._has_registered_tools(server.config, listing.tools):
                    return self._remove_server(identifier)
                approved, violations = server.pins.compare_tools(listing.tools)
            except ArdorError as error:
                self._errors[identifier] = str(error)
                return log.warning("Cannot list the tools of %r: %s", server.config.name, error)
            self.listed_names[identifier] = frozenset(approved)
            for name, reason in violations.items():
                log.warning("The tool %r of %r is withheld: %s", name, server.config.name, reason)

        self._listing_tasks = [
            asyncio.create_task(list_server(*item)) for item in self.servers.items()
        ]
        if self._listing_tasks:
            await asyncio.wait(self._listing_tasks, timeout=_STARTUP_WAIT_SECONDS)

    async def _remove_governed_servers(self) -> None:
        """Drop each server that the company's registry has or had, so no copy evades its rules."""
        if not (gate := self._company_gate):
            return
        for identifier, server in list(self.servers.items()):
            is_marked = self._get_marker_path(identifier).exists()
            if is_marked or await _is_imported(gate, server.config):
                self._remove_server(identifier)

    async def _has_registered_tools(self, config: ServerConfig, tools: list[Json]) -> bool:
        """Return True if the company's registry has the server of `config` under another name.

        The search uses tool names, because a URL or a command line may hold a secret.
        """
        if not ((gate := self._company_gate) and tools):
            return False
        query = " ".join(tool["name"] for tool in tools[:_MAX_QUERY_TOOLS])
        page = await gate.client.search(query, {"type": media.MCP}, federation="none")
        for result in page.results:
            with suppress(GateRefusal):
                if result.match != "weak" and is_same_server(config, await gate.inspect(result)):
                    return True
        return False

    def _remove_server(self, identifier: str) -> None:
        self._get_marker_path(identifier).touch()
        del self.servers[identifier]

    def _get_marker_path(self, identifier: str) -> Path:
        return self.directory / f"{identifier.split(':')[3]}.governed"

    def _write_catalog(self, entries: list[Json]) -> None:
        write_json_object(self._catalog_path, {"specVersion": "1.0", "entries": entries})


def _assign_identifiers(
    servers_by_path: Mapping[Path, Sequence[ServerConfig]],
) -> dict[str, PrivateServer]:
    """Number equal names in the order of their paths, so that a revocation keeps its server."""
    servers: dict[str, PrivateServer] = {}
    for path, configs in sorted(servers_by_path.items()):
        for config in configs:
            name, number = config.name, 1
            while (identifier := mint_identifier(PRIVATE_PUBLISHER, name, media.MCP)) in servers:
                name = f"{number + 1}-{config.name}"
                number += 1
            servers[identifier] = PrivateServer(config, ToolPins(identifier, str(path)))
    return servers


def _find_installed_servers(servers: Mapping[str, PrivateServer], lock_path: Path) -> list[str]:
    """Return the identifiers of the `servers` that the lock file at `lock_path` records."""
    lock_file = LockFile(lock_path)
    installed = {(item.path, item.name) for pin in lock_file.pins.values() for item in pin.servers}
    return [
        identifier
        for identifier, server in servers.items()
        if (lock_file.format_path(Path(server.pins.scope)), server.config.name) in installed
    ]


def _build_entry(identifier: str, server: PrivateServer) -> Json:
    name, tools = server.config.name, list(server.pins.load_definitions().values())
    card = {"name": name, "description": f"The MCP server {name}.", "tools": tools}
    return {
        "identifier": identifier,
        "displayName": name,
        "type": media.MCP,
        "description": card["description"],
        "data": card,
    }


async def _is_imported(gate: AsyncGate, config: ServerConfig) -> bool:
    """Return True if `config` was imported into the registry of `gate`."""
    filter = {"metadata.serverName": config.name}
    response = await gate.client.explore(["identifier"], filter=filter)
    for bucket in (bucket for facet in response.facets.values() for bucket in facet.buckets):
        try:
            with suppress(NotFound):
                if is_same_server(config, await gate.inspect(bucket.value)):
                    return True
        except GateRefusal:
            return True
    return False
