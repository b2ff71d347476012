"""`ardor gateway`."""

import asyncio
import logging
import os
import re
from pathlib import Path
from typing import Annotated, override

import typer

from ardor.catalog.serialization import to_list
from ardor.cli.connection import get_local_registry_url, get_user_token
from ardor.cli.options import ConfigOption, DataOption, OfflineOption, RegistryOption
from ardor.cli.terminal import print_warning
from ardor.client.client_config import read_client_config
from ardor.client.responses import normalize_base_url
from ardor.client.server_config import ServerConfig
from ardor.errors import InvalidArgument
from ardor.extras import MissingExtra, require_extra
from ardor.net.listener import bind_socket
from ardor.settings import Settings, load_settings


def serve_gateway(
    client_configs: Annotated[
        list[Path] | None,
        typer.Argument(
            metavar="CLIENT_CONFIG", help="An MCP client config, whose servers may be started."
        ),
    ] = None,
    registry: RegistryOption = None,
    config: ConfigOption = None,
    data: DataOption = None,
    host: Annotated[str | None, typer.Option(help="With --port; loopback by default.")] = None,
    port: Annotated[
        int | None, typer.Option(min=1, max=65535, help="Serve over HTTP instead of stdio.")
    ] = None,
    keyword_only: Annotated[
        bool, typer.Option("--keyword-only", help="Index the configs with no embedding model.")
    ] = False,
    offline: OfflineOption = False,
) -> None:
    """Run an MCP server through which an agent finds tools, calls them and reads skills."""
    if host and not port:
        raise typer.BadParameter("it requires --port", param_hint="--host")
    settings = load_settings(
        config,
        offline=offline,
        locate_data=not (registry or client_configs),
        data=data,
        gateway={"host": host},
        search={"keyword_only": keyword_only or None},
    )
    _configure_logging()
    servers_by_path = {path.resolve(): _read_servers(path) for path in client_configs or ()}
    if not (registry or servers_by_path):
        registry = get_local_registry_url(settings)
    registry_url = normalize_base_url(registry) if registry else None
    asyncio.run(_run_gateway(settings, servers_by_path, registry_url, port))


async def _run_gateway(
    settings: Settings,
    servers_by_path: dict[Path, list[ServerConfig]],
    registry_url: str | None,
    port: int | None,
) -> None:
    # A team's catalog is its registry alone: a private copy would ignore who may see a server.
    has_private_index = (
        bool(servers_by_path) and not (registry_url and port) and _can_index(registry_url)
    )
    from ardor.gateway.process import open_context, serve_http, serve_stdio  # the SDK loads slowly

    if port:
        settings = _add_gateway_audience(settings, port)
        with bind_socket(settings.gateway.host, port) as listener:
            async with open_context(
                settings, servers_by_path, registry_url, has_private_index=has_private_index
            ) as context:
                return await serve_http(context, listener)
    # With the admin token as a fallback, a model would see the entries of every group.
    token = get_user_token(registry_url) if registry_url else None
    settings = settings.model_copy(update={"oidc": None})  # Only HTTP callers sign in.
    async with open_context(
        settings, servers_by_path, registry_url, token, has_private_index=has_private_index
    ) as context:
        await serve_stdio(context, token)
    os._exit(0)  # Neither a read of stdin nor the loading of a model can be cancelled.


def _add_gateway_audience(settings: Settings, port: int) -> Settings:
    """Make the private index accept the tokens that a provider issues for the gateway's URL."""
    from ardor.auth.protected_resource import list_resource_urls

    if not (oidc := settings.oidc):
        return settings
    urls = list_resource_urls(settings.gateway.public_url, settings.gateway.host, port)
    oidc = oidc.model_copy(update={"audience": [*to_list(oidc.audience), *urls]})
    return settings.model_copy(update={"oidc": oidc})


def _can_index(registry_url: str | None) -> bool:
    """Return True if the `server` extra is installed. It is required without a registry."""
    try:
        require_extra("server", "indexing a client config")
    except MissingExtra as error:
        if not registry_url:
            raise
        print_warning(f"Only servers that the registry has are offered: {error}")
        return False
    return True


def _read_servers(path: Path) -> list[ServerConfig]:
    """Return the usable servers in `path`, except gateways, which would start one another."""
    client_config = read_client_config(path)
    for name, message in client_config.errors.items():
        print_warning(f"{path}: the server {name} is skipped: {message}")
    servers = [server for server in client_config.servers if not _is_gateway(server)]
    if not servers:
        raise InvalidArgument(f"{path} has no usable MCP server")
    return servers


def _is_gateway(server: ServerConfig) -> bool:
    return bool(re.search(r"\bardor\b\S* gateway\b", server.target))


def _configure_logging() -> None:
    class WarningHandler(logging.Handler):
        @override
        def emit(self, record: logging.LogRecord) -> None:
            print_warning(self.format(record), "")

    # The SDKs log URLs, which may hold credentials, so only Ardor's own records are written.
    logging.getLogger().addHandler(logging.NullHandler())
    logging.getLogger("ardor").addHandler(WarningHandler())
    logging.getLogger("ardor").setLevel(logging.INFO)
