"""Lists the tools of many MCP servers concurrently. No tool is called.

This module imports the MCP SDK, which loads slowly, so import it lazily.
"""

import asyncio
import os
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from tempfile import TemporaryFile

import httpx2

from ardor.client.mcp_session import ServerListing, inspect_server
from ardor.client.server_config import MissingVariablesError, ServerConfig
from ardor.errors import ArdorError, FetchError, HostUnreachable, InvalidArgument
from ardor.net.addresses import get_origin
from ardor.net.fetcher import Fetcher
from ardor.publish.importers.server_cards import Candidate, ProbeResult, add_listing

MAX_CONNECTIONS = 64
MAX_PROCESSES = max(16, 4 * (os.process_cpu_count() or 1))
"""More processes would share the cores until each exceeds its timeout."""

_MIN_SERVERS_PER_ORIGIN_CHECK = 10
_MAX_ERROR_LENGTH = 600
_LOG_TAIL_BYTES = 65_536


async def probe_servers(
    candidates: Sequence[Candidate],
    fetcher: Fetcher,
    on_done: Callable[[], object],
    *,
    is_upload: bool = False,
) -> list[ProbeResult]:
    """Add to each of `candidates` the tools of its server, starting it if it is a command.

    `on_done` is called after each. A server that fails does not affect the others.
    With `is_upload`, `candidates` come from another machine's user: they get no environment
    variable and no exemption from the address check, and no command is started.
    """
    prober = _ServerProber(fetcher, is_upload=is_upload)

    async def probe_candidate(candidate: Candidate) -> ProbeResult:
        try:
            if not candidate.server:
                return ProbeResult(candidate.item)
            server = candidate.server.expand_variables({} if is_upload else os.environ)
            if is_upload:  # masking would compare the server's text with this process's variables
                candidate = replace(candidate, server=server)
            listing = await prober.inspect_server(server)
            return ProbeResult(add_listing(candidate, *listing))
        except MissingVariablesError as error:  # it has no value to mask
            return ProbeResult(candidate.item, str(error)[:_MAX_ERROR_LENGTH])
        except ArdorError as error:
            message = candidate.mask_secrets(str(error))
            return ProbeResult(candidate.item, message[:_MAX_ERROR_LENGTH])
        finally:
            on_done()

    return await asyncio.gather(*map(probe_candidate, candidates))


class _ServerProber:
    def __init__(self, fetcher: Fetcher, *, is_upload: bool) -> None:
        self._fetcher, self._is_upload = fetcher, is_upload
        self._connections = asyncio.Semaphore(MAX_CONNECTIONS)
        self._processes = asyncio.Semaphore(MAX_PROCESSES)
        self._server_counts = Counter[str]()
        self._origin_checks: dict[str, asyncio.Task[str]] = {}

    async def inspect_server(self, config: ServerConfig) -> ServerListing:
        if not config.url:
            if self._is_upload:
                raise InvalidArgument("an uploaded server needs a URL")
            async with self._processes:
                return await self._inspect_command(config)
        if self._fetcher.is_skipped_offline(config.url):
            raise HostUnreachable("offline mode connects to loopback addresses only")
        origin = get_origin(config.url)
        self._server_counts[origin] += 1
        if self._server_counts[origin] >= _MIN_SERVERS_PER_ORIGIN_CHECK:
            if origin not in self._origin_checks:
                self._origin_checks[origin] = asyncio.create_task(self._check_origin(config.url))
            if error := await self._origin_checks[origin]:
                raise HostUnreachable(error)
        async with self._connections:
            return await inspect_server(config, self._fetcher, is_user_supplied=not self._is_upload)

    async def _check_origin(self, url: str) -> str:
        """Return why the host of `url` does not respond, so that its servers share one timeout."""
        transport = self._fetcher.create_transport(
            user_supplied_url=None if self._is_upload else url
        )
        try:
            async with self._connections, asyncio.timeout(self._fetcher.settings.timeout_seconds):
                response = await transport.handle_async_request(httpx2.Request("OPTIONS", url))
                await response.aclose()
        except (FetchError, httpx2.TransportError, TimeoutError) as error:
            return str(error) or f"{get_origin(url)} does not respond"
        return ""

    async def _inspect_command(self, config: ServerConfig) -> ServerListing:
        """Inspect a stdio server. An error ends with the last line that the server logged."""
        with TemporaryFile("w+", encoding="utf-8", errors="replace") as log:
            try:
                return await inspect_server(config, self._fetcher, stderr=log)
            except ArdorError as error:
                log.seek(max(log.seek(0, os.SEEK_END) - _LOG_TAIL_BYTES, 0))
                last_line = log.read().strip().rpartition("\n")[2]
                if last_line:
                    raise HostUnreachable(f"{error}; it logged: {last_line}") from None
                raise
