"""Opening MCP sessions from a server config, and listing tools."""

import asyncio
import sys
from itertools import count

import pytest
from mcp import Client, types
from mcp.server.lowlevel import Server

from ardor.client import mcp_session
from ardor.client.errors import BadReply
from ardor.client.mcp_session import inspect_server, list_all_tools
from ardor.client.server_config import ServerConfig
from ardor.errors import HostUnreachable, InvalidArgument
from ardor.net.fetcher import Fetcher
from ardor.net.settings import FetchSettings
from tests.support.resources import run_expense_server

pytestmark = pytest.mark.anyio

ENVIRONMENT_SERVER = """
import os
from mcp.server import MCPServer
server = MCPServer("environment", instructions=" ".join(os.environ))
server.run()
"""


async def inspect_config(timeout_seconds=60, **members):
    async with Fetcher(FetchSettings(timeout_seconds=timeout_seconds)) as fetcher:
        return await inspect_server(ServerConfig(name="test", **members), fetcher)


async def list_tool_names(get_next_cursor):
    """List a server that names the one tool of each page after the page's cursor."""

    async def list_tools(_, params):
        cursor = params.cursor if params else None
        tool = types.Tool(name=f"page-{cursor}", input_schema={"type": "object"})
        return types.ListToolsResult(tools=[tool], next_cursor=get_next_cursor(cursor))

    async with Client(Server("pages", on_list_tools=list_tools)) as client:
        return [tool["name"] for tool in await list_all_tools(client)]


@pytest.mark.parametrize("transport", ["streamable-http", "sse"])
async def test_remote_server_is_listed_with_schemas_and_gets_the_headers(transport):
    with run_expense_server(transport) as server:
        url = server.card["remotes"][0]["url"]
        listing = await inspect_config(transport=transport, url=url, headers={"X-Key": "secret"})
    assert listing.info["name"] == "expenses"
    assert listing.tools[0]["inputSchema"]["required"] == ["amount", "purpose"]
    assert {headers["x-key"] for headers in server.requests} == {"secret"}


async def test_invalid_header_value_is_not_quoted():
    with run_expense_server() as server, pytest.raises(InvalidArgument) as raised:
        await inspect_config(transport="sse", url=server.origin, headers={"X-Key": "sec\nret"})
    assert str(raised.value) == "the header 'X-Key' is not one line of ASCII"


async def test_command_gets_its_own_variables_only(monkeypatch):
    monkeypatch.setenv("PARENT_SECRET", "secret")
    listing = await inspect_config(
        transport="stdio", command=sys.executable, args=("-c", ENVIRONMENT_SERVER), env={"OWN": "1"}
    )
    names = listing.info["instructions"].split()
    assert "OWN" in names
    assert "PARENT_SECRET" not in names


@pytest.mark.parametrize(
    ("command", "message"),
    [("no-such-command", "cannot start 'no-such-command'"), ("true", "Connection closed")],
)
async def test_failed_command_is_reported(command, message):
    with pytest.raises(HostUnreachable, match=message):
        await inspect_config(transport="stdio", command=command)


async def test_unresponsive_command_times_out():
    with pytest.raises(HostUnreachable, match=r"fetch\.timeout_seconds \(0\.1\)"):
        await inspect_config(0.1, transport="stdio", command="sh", args=("-c", "cat >/dev/null"))


async def test_empty_cursor_continues_the_listing_and_repeated_cursor_ends_it():
    next_cursors = {None: "", "": "b", "b": ""}
    assert await list_tool_names(next_cursors.get) == ["page-", "page-None", "page-b"]


async def test_endless_listing_is_an_error(monkeypatch):
    monkeypatch.setattr(mcp_session, "MAX_TOOL_PAGES", 3)
    counter = count()
    with pytest.raises(BaseException) as raised:
        await asyncio.wait_for(list_tool_names(lambda _: str(next(counter))), 30)
    assert isinstance(mcp_session.convert_session_error(raised.value), BadReply)
