"""Probes one remote endpoint. No tool is called, no command runs and no credential is sent."""

import asyncio
from contextlib import suppress
from typing import NamedTuple

from ardor.catalog import media
from ardor.catalog.serialization import Json
from ardor.client.resource import A2A_TRANSPORTS, MCP_TRANSPORTS, Report, select_endpoint
from ardor.client.server_config import ServerConfig
from ardor.client.tool_definitions import compute_tool_digests
from ardor.client.tool_pins import iter_card_mismatches, read_card_tools
from ardor.errors import ArdorError, FetchRefused, HostUnreachable, InvalidArgument, Unauthenticated
from ardor.net.fetcher import Fetcher
from ardor.store.health import HealthStatus, ToolBaseline

RETRY_DELAY_SECONDS = 1
"""A failed probe is repeated once, so that one lost connection does not count as an outage."""

_TRANSPORTS_BY_TYPE = {media.MCP: MCP_TRANSPORTS, media.A2A: A2A_TRANSPORTS, media.OPENAPI: ("",)}
_AUTHENTICATION_STATUSES = (401, 403)
_NOT_IMPLEMENTED_STATUS = 501
_AUTHENTICATION_DETAIL = "it requires a credential, so its tools were not compared"


class ProbeTarget(NamedTuple):
    """The endpoint that a client would use for an entry."""

    key: str
    version: str
    url: str
    mcp_transport: str
    """Empty unless it is an MCP server."""
    card_digest: str
    card_tools: dict[str, Json]


class ProbeResult(NamedTuple):
    status: HealthStatus
    detail: str = ""
    tools: list[Json] | None = None
    """The definitions that an MCP server listed."""


class ToolDrift(NamedTuple):
    """The sorted names of the tools that differ from the approved ones."""

    added: tuple[str, ...] = ()
    removed: tuple[str, ...] = ()
    changed: tuple[str, ...] = ()


def build_target(report: Report) -> ProbeTarget | None:
    """Return the target for `report`, or None if its artifact has no complete remote URL."""
    try:
        artifact_type = report.artifact.type
        endpoint = select_endpoint(report, _TRANSPORTS_BY_TYPE.get(artifact_type, ()))
    except InvalidArgument, FetchRefused:
        return None
    if endpoint is None:
        return None
    is_mcp = artifact_type == media.MCP
    return ProbeTarget(
        report.identifier,
        report.version,
        endpoint.url,
        endpoint.transport if is_mcp else "",
        report.digest,
        read_card_tools(report) if is_mcp else {},
    )


async def probe_endpoint(target: ProbeTarget, fetcher: Fetcher) -> ProbeResult:
    """Return the state of `target`. It is `unknown` if the fetch settings forbid its address."""
    if fetcher.is_skipped_offline(target.url):
        return ProbeResult("unknown", "the registry is offline")
    probe = _probe_mcp_server if target.mcp_transport else _probe_http_server
    try:
        with suppress(HostUnreachable):
            return await probe(target, fetcher)
        await asyncio.sleep(RETRY_DELAY_SECONDS)
        return await probe(target, fetcher)
    except FetchRefused as error:
        return ProbeResult("unknown", str(error))
    except ArdorError as error:
        return ProbeResult("down", str(error))


def find_drift(target: ProbeTarget, tools: list[Json], baseline: ToolBaseline) -> ToolDrift:
    """Compare the live `tools` with the card, and with `baseline` where the card is silent."""
    digests, card_tools = compute_tool_digests(tools), target.card_tools
    expected_names = (card_tools or baseline.tool_digests).keys()

    def has_changed(tool: Json) -> bool:
        name, card_tool = tool["name"], card_tools.get(tool["name"], {})
        has_new_digest = baseline.tool_digests.get(name, digests[name]) != digests[name]
        is_card_complete = "inputSchema" in card_tool
        return any(iter_card_mismatches(card_tool, tool)) or (
            has_new_digest and not is_card_complete
        )

    changed = (
        tool["name"] for tool in tools if tool["name"] in expected_names and has_changed(tool)
    )
    return ToolDrift(
        tuple(sorted(digests.keys() - expected_names)),
        tuple(sorted(expected_names - digests.keys())),
        tuple(sorted(changed)),
    )


async def _probe_mcp_server(target: ProbeTarget, fetcher: Fetcher) -> ProbeResult:
    from ardor.client.mcp_session import inspect_server

    is_sse = target.mcp_transport == "sse"
    config = ServerConfig(
        name=target.key, transport="sse" if is_sse else "streamable-http", url=target.url
    )
    try:
        listing = await inspect_server(config, fetcher, is_user_supplied=False)
    except Unauthenticated:
        return ProbeResult("up", _AUTHENTICATION_DETAIL)
    except HostUnreachable:
        with suppress(ArdorError):  # the SDK's error does not include the status
            if await fetcher.fetch_status("HEAD", target.url) in _AUTHENTICATION_STATUSES:
                return ProbeResult("up", _AUTHENTICATION_DETAIL)
        raise
    return ProbeResult("up", tools=listing.tools)


async def _probe_http_server(target: ProbeTarget, fetcher: Fetcher) -> ProbeResult:
    """Any status but a server error counts, because a base URL need not accept HEAD."""
    status = await fetcher.fetch_status("HEAD", target.url)
    if status >= 500 and status != _NOT_IMPLEMENTED_STATUS:
        raise HostUnreachable(f"the server returned status {status}")
    return ProbeResult("up")
