"""Assembles a gateway, and serves it over stdio or HTTP until it is stopped."""

import asyncio
import logging
import signal
import socket
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, suppress
from pathlib import Path

from ardor.client.api import AsyncClient
from ardor.client.gate import AsyncGate
from ardor.client.server_config import ServerConfig
from ardor.gateway.bindings import ResourceBindings
from ardor.gateway.caller_session import CallerSession, GatewayContext
from ardor.gateway.private_index import PrivateIndex
from ardor.gateway.server import create_server
from ardor.gateway.stdio import open_stdio_transport
from ardor.net.fetcher import Fetcher
from ardor.net.listener import KEEP_ALIVE_SECONDS
from ardor.settings import Settings

log = logging.getLogger("ardor")

_SHUTDOWN_TIMEOUT_SECONDS = 3


@asynccontextmanager
async def open_context(
    settings: Settings,
    servers_by_path: Mapping[Path, Sequence[ServerConfig]],
    registry_url: str | None,
    token: str | None = None,
    *,
    has_private_index: bool,
) -> AsyncIterator[GatewayContext]:
    """Yield the state that all callers share. Without `registry_url`, it needs a private index."""
    servers = [server for servers in servers_by_path.values() for server in servers]
    bindings = ResourceBindings(settings.gateway, servers)
    bindings.read_catalog_tokens()  # An unset variable is reported at startup.
    async with AsyncExitStack() as stack:
        fetcher = await stack.enter_async_context(Fetcher(settings.fetch))
        private_index = None
        if has_private_index:
            client = AsyncClient(registry_url, token, fetcher=fetcher) if registry_url else None
            gate = (
                AsyncGate(client, trust=settings.trust, limits=settings.limits) if client else None
            )
            private_index = PrivateIndex(servers_by_path, settings, fetcher, gate)
            stack.push_async_callback(private_index.aclose)
            registry_url = registry_url or private_index.url
        assert registry_url
        yield GatewayContext(settings, fetcher, registry_url, bindings, private_index)


async def serve_stdio(context: GatewayContext, token: str | None) -> None:
    """Serve one caller until stdin closes, or until SIGINT or SIGTERM."""

    async def run_server() -> None:
        async with open_stdio_transport() as (read_stream, write_stream):
            await server.run(read_stream, write_stream, server.create_initialization_options())

    async with aclosing(CallerSession(context, token)) as session:
        server, stop_event = create_server(lambda _: session), asyncio.Event()
        with suppress(NotImplementedError):  # Windows
            for signal_number in (signal.SIGINT, signal.SIGTERM):
                asyncio.get_running_loop().add_signal_handler(signal_number, stop_event.set)
        server_task = asyncio.create_task(run_server())
        server_task.add_done_callback(lambda _: stop_event.set())
        await stop_event.wait()
        if server_task.done():
            server_task.result()


async def serve_http(context: GatewayContext, listener: socket.socket) -> None:
    """Serve the callers of `listener` until SIGINT or SIGTERM."""
    import uvicorn

    from ardor.gateway.http_app import open_http_app

    async with open_http_app(context) as app:
        config = uvicorn.Config(
            app,
            log_config=None,
            access_log=False,
            server_header=False,
            ws="none",
            lifespan="off",
            interface="asgi3",
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT_SECONDS,
        )
        server = uvicorn.Server(config)
        # uvicorn re-raises the signal when it stops, which must not skip the cleanup.
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(signal_number, lambda *_: setattr(server, "should_exit", True))
        log.info("Serving MCP at /mcp on %s port %d", *listener.getsockname()[:2])
        await server.serve([listener])
