"""Calls to MCP servers: pass-through, failures and the lifetime of connections."""

import asyncio
import os

import pytest
from mcp import MCPError
from starlette.responses import Response

from tests.support.gateway import (
    call_tool,
    get_error,
    get_text,
    open_gateway,
    wait_until_true,
    write_client_config,
)
from tests.support.resources import run_expense_server, run_resource
from tests.support.scripted_server import IMAGE_RESULT

pytestmark = pytest.mark.anyio


@pytest.fixture
def stdio(registry, server, command_card, tmp_path):
    """The entry of a stdio server, and the arguments of a gateway that may start it."""
    client_config = write_client_config(
        tmp_path, scripted=server.stdio_config | {"env": {"OWN": "1"}}
    )
    return registry.publish_entry(command_card), (registry.url, client_config)


async def get_process_id(gateway, identifier):
    return (await call_tool(gateway, identifier, "environment")).structured_content["pid"]


def is_running(process_id):
    try:
        os.kill(process_id, 0)
    except ProcessLookupError:
        return False
    return True


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_results_and_errors_pass_through(registry, remote_identifier, mode):
    async with open_gateway(registry.url, mode=mode) as gateway:
        result = await call_tool(gateway, remote_identifier, "image")
        members = result.model_dump(mode="json", by_alias=True, exclude_none=True)
        assert members["content"] == IMAGE_RESULT["content"]
        assert members["structuredContent"] == IMAGE_RESULT["structuredContent"]
        assert members["_meta"]["example.acme/trace"] == "7"
        assert "scripted" not in str(members["_meta"])
        assert get_error(await call_tool(gateway, remote_identifier, "fail")) == "no"
        with pytest.raises(MCPError, match="quota exceeded") as raised:
            await call_tool(gateway, remote_identifier, "reject")
        assert (raised.value.code, raised.value.data) == (-32050, {"limit": 3})


async def test_sse_server_is_called(registry):
    with run_expense_server("sse") as expenses:
        identifier = registry.publish_entry(expenses.card)
        async with open_gateway(registry.url) as gateway:
            arguments = {"amount": 12, "purpose": "taxi"}
            result = await call_tool(gateway, identifier, "file_expense", arguments)
    assert get_text(result) == "Filed 12 for taxi"


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_progress_and_cancellation_pass_through(registry, server, remote_identifier, mode):
    updates = []

    async def record_progress(*update):
        updates.append(update)

    async with open_gateway(registry.url, mode=mode) as gateway:
        call = call_tool(gateway, remote_identifier, "hang", progress_callback=record_progress)
        task = asyncio.create_task(call)
        await wait_until_true(lambda: updates)
        task.cancel()
        await wait_until_true(lambda: "cancelled" in server.read_events())
    assert updates == [(1, 4, "started")]


async def test_invalid_call_never_reaches_the_server(registry, server, remote_identifier):
    async with open_gateway(registry.url) as gateway:
        error = get_error(await call_tool(gateway, remote_identifier, "echo", {"text": 1}))
        assert "$.text: 1 is not of type 'string'" in error
        assert "no tool 'other'" in get_error(await call_tool(gateway, remote_identifier, "other"))
        assert "NOT_FOUND" in get_error(await call_tool(gateway, "urn:air:acme.example:no", "echo"))
        assert "urn:air" in get_error(await call_tool(gateway, "no identifier", "echo"))
        misplaced = {"identifier": remote_identifier, "name": "echo", "text": "a"}
        assert "text: unknown key" in get_error(await gateway.call_tool("call_tool", misplaced))
        with pytest.raises(MCPError, match="there is no tool 'echo'"):
            await gateway.call_tool("echo")
    assert server.read_events() == []


async def test_concurrent_calls_share_one_process_that_has_only_its_own_variables(
    server, stdio, monkeypatch
):
    identifier, arguments = stdio
    monkeypatch.setenv("GATEWAY_SECRET", "secret")
    async with open_gateway(*arguments) as gateway:
        await gateway.list_tools()
        assert server.read_events() == []
        texts = [{"text": str(index)} for index in range(100)]
        results = await asyncio.gather(
            *(call_tool(gateway, identifier, "echo", text) for text in texts)
        )
        assert [result.structured_content for result in results] == texts
        process = (await call_tool(gateway, identifier, "environment")).structured_content
    assert server.read_events().count("start") == 1
    assert process["variables"]["OWN"] == "1"
    assert "GATEWAY_SECRET" not in process["variables"]
    assert not is_running(process["pid"])


async def test_idle_server_is_stopped_and_restarted_on_demand(stdio):
    identifier, arguments = stdio
    async with open_gateway(*arguments, settings={"gateway": {"idle_seconds": 0.05}}) as gateway:
        process_id = await get_process_id(gateway, identifier)
        await wait_until_true(lambda: not is_running(process_id))
        assert await get_process_id(gateway, identifier) != process_id


@pytest.mark.parametrize(
    ("name", "message"), [("crash", "failed: 'Connection closed'"), ("hang", "call_seconds (2)")]
)
async def test_failed_server_costs_one_call_which_is_not_retried(server, stdio, name, message):
    identifier, arguments = stdio
    async with open_gateway(*arguments, settings={"gateway": {"call_seconds": 2}}) as gateway:
        process_id = await get_process_id(gateway, identifier)
        assert message in get_error(await call_tool(gateway, identifier, name))
        assert await get_process_id(gateway, identifier) != process_id
        await wait_until_true(lambda: not is_running(process_id))
    assert server.read_events().count(name) == 1


async def test_server_that_exited_while_idle_costs_no_call(stdio, monkeypatch):
    identifier, arguments = stdio
    monkeypatch.setattr("ardor.client.tool_monitor.MAX_LISTING_AGE_SECONDS", 0)
    async with open_gateway(*arguments) as gateway:
        process_id = await get_process_id(gateway, identifier)
        os.kill(process_id, 9)
        assert await get_process_id(gateway, identifier) != process_id


async def test_remote_server_that_stops_gives_a_tool_error(registry, server):
    async with open_gateway(registry.url) as gateway:
        with server.serve_http() as remote:
            identifier = registry.publish_entry(remote.card)
            get_text(await call_tool(gateway, identifier, "environment"))
        for _ in range(2):
            error = get_error(await call_tool(gateway, identifier, "environment"))
            assert f"the server of {identifier} failed" in error


async def test_http_error_page_gives_a_tool_error(registry, server):
    def build_app(_):
        app = server.create_server().streamable_http_app()

        async def fail_calls(scope, receive, send):
            is_call = (b"mcp-method", b"tools/call") in scope.get("headers", ())
            await (Response("Bad Gateway", 502) if is_call else app)(scope, receive, send)

        return fail_calls

    with run_resource(build_app) as proxy:
        remote = {"type": "streamable-http", "url": f"{proxy.origin}/mcp"}
        identifier = registry.publish_entry({"remotes": [remote]})
        async with open_gateway(registry.url) as gateway:
            error = get_error(await call_tool(gateway, identifier, "environment"))
    assert f"the server of {identifier} failed" in error


async def test_server_that_never_responds_gives_a_tool_error(registry, tmp_path):
    package = {"registryType": "command", "identifier": "sleep", "packageArguments": ["600"]}
    identifier = registry.publish_entry({"name": "example.acme/silent", "packages": [package]})
    client_config = write_client_config(tmp_path, silent={"command": "sleep", "args": ["600"]})
    settings = {"fetch": {"timeout_seconds": 0.2}}
    async with open_gateway(registry.url, client_config, settings=settings) as gateway:
        assert "timeout_seconds (0.2)" in get_error(await call_tool(gateway, identifier, "echo"))
