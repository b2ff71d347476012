"""Opens an MCP session over stdio, streamable HTTP or SSE, and lists the server's tools.

This module imports the MCP SDK, which loads slowly, so import it lazily.
"""

import asyncio
import sys
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any, NamedTuple, TextIO

import httpx2
from mcp import Client, StdioServerParameters
from mcp.client import Transport
from mcp.client.sse import sse_client
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client

from ardor.catalog.serialization import Json
from ardor.client.errors import BadReply
from ardor.client.server_config import ServerConfig
from ardor.client.tool_definitions import PINNED_MEMBERS
from ardor.errors import (
    ArdorError,
    FetchRefused,
    HostUnreachable,
    InvalidArgument,
    Unauthenticated,
    format_truncated,
)
from ardor.net.addresses import get_origin, parse_url
from ardor.net.fetcher import Fetcher

MAX_TOOL_PAGES = 1_000
_MAX_ERROR_LENGTH = 300


class ServerListing(NamedTuple):
    """What a running server reports about itself."""

    info: Json
    """Its `name`, `title`, `version`, `description` and `instructions`, where it has them."""
    tools: list[Json]


@asynccontextmanager
async def open_session(
    config: ServerConfig,
    fetcher: Fetcher,
    *,
    is_user_supplied: bool = True,
    stderr: TextIO | None = None,
    **options: Any,
) -> AsyncIterator[Client]:
    """Yield a connected client for `config`, whose variables are expanded.

    With `is_user_supplied`, the origin of its URL is exempt from the address check.
    A command inherits only basic variables, such as `PATH` and `HOME`, besides `config.env`, and
    writes its log to `stderr`. `options` are passed to `mcp.Client`. `convert_session_error`
    converts the SDK's exceptions.
    """
    async with AsyncExitStack() as stack:
        if config.url:
            _validate_url(config)
            http_client = httpx2.AsyncClient(
                transport=fetcher.create_transport(
                    user_supplied_url=config.url if is_user_supplied else None
                ),
                headers=_validate_headers(config.headers),
                event_hooks={"response": [raise_if_unauthenticated]},
                trust_env=False,
                timeout=None,
            )
            stack.push_async_callback(http_client.aclose)
            transport = create_http_transport(config.url, config.transport, http_client)
        else:
            parameters = StdioServerParameters(
                command=config.command,
                args=[*config.args],
                env={**config.env},
                cwd=config.cwd or None,
            )
            transport = stdio_client(parameters, stderr or sys.stderr)
        yield await stack.enter_async_context(Client(transport, **options))


def _validate_url(config: ServerConfig) -> None:
    """Reject an invalid URL without quoting it, as it may hold a secret."""
    try:
        parse_url(config.url)
    except FetchRefused:
        name = format_truncated(config.name)
        raise FetchRefused(f"the URL of the server {name} is not an HTTP or HTTPS URL") from None


def _validate_headers(headers: Mapping[str, str]) -> dict[str, str]:
    """Reject a value that the HTTP library would quote in its own error, as it may be a secret."""
    values = {name: value.strip() for name, value in headers.items()}
    for name, value in values.items():
        if not (value.isascii() and value.isprintable()):
            raise InvalidArgument(f"the header {format_truncated(name)} is not one line of ASCII")
    return values


def create_http_transport(url: str, transport: str, http_client: httpx2.AsyncClient) -> Transport:
    """Return the SDK's transport for `url`: SSE if `transport` is `sse`, else streamable HTTP."""
    if transport == "sse":
        return sse_client(url, httpx_client_factory=lambda *_, **__: http_client)
    return streamable_http_client(url, http_client=http_client)


async def raise_if_unauthenticated(response: httpx2.Response) -> None:
    """Raise `Unauthenticated` for a 401, because the SDK's error does not include the status."""
    if response.status_code == 401:
        raise Unauthenticated(f"{get_origin(response.url)} returned 401")


async def list_all_tools(client: Client) -> list[Json]:
    """Return the `PINNED_MEMBERS` of every tool of `client`'s server, sorted by name.

    An empty cursor continues the listing, and a repeated one ends it. Raises `BadReply` after
    `MAX_TOOL_PAGES` pages.
    """
    definitions: dict[str, Json] = {}
    cursor, seen_cursors = None, set[str | None]([None])
    while len(seen_cursors) <= MAX_TOOL_PAGES:
        page = await client.list_tools(cursor=cursor, cache_mode="bypass")
        for tool in page.tools:
            members = tool.model_dump(mode="json", by_alias=True, exclude_none=True)
            definitions[tool.name] = {key: members[key] for key in PINNED_MEMBERS if key in members}
        if (cursor := page.next_cursor) in seen_cursors:
            return [definitions[name] for name in sorted(definitions)]
        seen_cursors.add(cursor)
    raise BadReply(f"the tool list exceeds {MAX_TOOL_PAGES:,} pages")


async def inspect_server(config: ServerConfig, fetcher: Fetcher, **options: Any) -> ServerListing:
    """Connect with the `options` of `open_session`, list the tools, and disconnect.

    Raises only `ArdorError`, at the latest after `fetch.timeout_seconds`.
    """
    timeout_seconds = fetcher.settings.timeout_seconds
    try:
        async with (
            asyncio.timeout(timeout_seconds),
            open_session(config, fetcher, **options) as client,
        ):
            info = client.server_info.model_dump(exclude_none=True) if client.server_info else {}
            if client.instructions:
                info["instructions"] = client.instructions
            has_tools = client.server_capabilities.tools is not None
            return ServerListing(info, await list_all_tools(client) if has_tools else [])
    except TimeoutError:
        message = f"no response within fetch.timeout_seconds ({timeout_seconds:g})"
        raise HostUnreachable(message) from None
    except Exception as error:
        raise convert_session_error(error) from None


def convert_session_error(error: BaseException) -> ArdorError:
    """Convert an SDK error, a transport error or a group of them. The result has no URL query."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, ArdorError):
        return error
    if isinstance(error, httpx2.HTTPStatusError):
        return HostUnreachable(f"the server returned status {error.response.status_code}")
    if isinstance(error, OSError) and error.filename:
        return HostUnreachable(f"cannot start {format_truncated(error.filename)}: {error.strerror}")
    reason = format_truncated(str(error), _MAX_ERROR_LENGTH) if str(error) else ""
    return HostUnreachable(reason or "the connection failed")
