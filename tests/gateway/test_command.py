"""`ardor gateway` as a process, over stdio and HTTP, driven by the official SDK's client."""

import json
import os
import subprocess
from contextlib import asynccontextmanager

import anyio
import httpx2
import pytest
from mcp import Client, types
from mcp.client.streamable_http import streamable_http_client

from tests.support.artifacts import SKILL
from tests.support.commands import COMMAND, run_ardor, run_server
from tests.support.gateway import (
    call_tool,
    create_gateway_command,
    find_tools,
    get_error,
    get_text,
    run_http_gateway,
    write_client_config,
)
from tests.support.peers import create_reference_server_configs
from tests.support.scripted_server import define_tool

pytestmark = pytest.mark.anyio

TEXT = {"text": "a"}


@pytest.fixture
def workspace(tmp_path):
    directory = tmp_path / "workspace"
    directory.mkdir()
    (directory / "notes.txt").write_text("buy milk")
    return directory


async def call_reference_servers(gateway, workspace):
    """Find and call a tool of each real server, and return the identifier of each tool."""
    identifiers = {}
    for query, name, arguments, expected in [
        ("read a text file", "read_text_file", {"path": f"{workspace}/notes.txt"}, "buy milk"),
        ("show the working tree status", "git_status", {"repo_path": str(workspace)}, "notes.txt"),
        ("current time in Tokyo", "get_current_time", {"timezone": "Asia/Tokyo"}, "+09:00"),
    ]:
        identifiers[name] = (await find_tools(gateway, query, limit=5))[name]["identifier"]
        assert expected in get_text(await call_tool(gateway, identifiers[name], name, arguments))
    return identifiers


async def test_host_with_only_the_gateway_uses_real_servers_under_the_registrys_governance(
    server, tools, workspace, tmp_path
):
    servers = create_reference_server_configs(workspace) | {"scripted": server.stdio_config}
    client_config, skill_file = (
        write_client_config(tmp_path, **servers),
        tmp_path / "pdf-forms/SKILL.md",
    )
    skill_file.parent.mkdir()
    skill_file.write_text(SKILL)
    config = "[governance]\nreview_submissions = false"
    with run_server(tmp_path / "registry", "--keyword-only", config=config) as registry:
        imported = registry.run_ardor(
            "import", client_config, skill_file.parent, "--publisher", "acme.example", "--yes"
        )
        assert imported.returncode == 0, imported.stdout + imported.stderr
        command = create_gateway_command(
            client_config, "--registry", registry.url, "--keyword-only"
        )
        async with Client(command) as gateway:
            identifiers = await call_reference_servers(gateway, workspace)
            assert all(":acme.example:" in identifier for identifier in identifiers.values())

            found = await gateway.call_tool("find_tools", {"query": "fill in PDF forms"})
            skill = found.structured_content["resources"][0]["identifier"]
            assert get_text(await gateway.call_tool("read_skill", {"identifier": skill})) == SKILL

            filesystem = identifiers["read_text_file"]
            write = {"path": f"{workspace}/notes.txt", "content": "buy tea"}
            get_text(await call_tool(gateway, filesystem, "write_file", write))
            scripted = (await find_tools(gateway, "echo"))["echo"]["identifier"]
            get_text(await call_tool(gateway, scripted, "echo", TEXT))
            registry.run_ardor("revoke", filesystem, "--tool", "write_file", "--reason", "audit")
            server.set_tools(define_tool("echo", text="string", secret="string"), *tools[1:])
            await anyio.sleep(1)
            write["content"] = "overwritten"
            assert "revoked" in get_error(await call_tool(gateway, filesystem, "write_file", write))
            assert "differs" in get_error(await call_tool(gateway, scripted, "echo", TEXT))
            read = await call_tool(gateway, filesystem, "read_text_file", {"path": write["path"]})
            assert get_text(read) == "buy tea"


async def test_client_config_alone_is_enough(workspace, tmp_path):
    """The config also names the gateway itself, which must not be started again."""
    itself = {"command": "ardor", "args": ["gateway", ".mcp.json"]}
    write_client_config(tmp_path, ardor=itself, **create_reference_server_configs(workspace))
    async with Client(create_gateway_command(".mcp.json", cwd=tmp_path), mode="legacy") as gateway:
        assert ": filesystem; git; time" in (await gateway.list_tools()).tools[0].description
        await call_reference_servers(gateway, workspace)


def test_sigterm_stops_the_gateway_and_its_servers(registry, server, command_card, tmp_path):
    identifier = registry.publish_entry(command_card)
    client_config = write_client_config(tmp_path, scripted=server.stdio_config)
    client_info = {"name": "test", "version": "1"}
    requests = {
        "initialize": {
            "protocolVersion": "2025-11-25",
            "capabilities": {},
            "clientInfo": client_info,
        },
        "tools/call": {
            "name": "call_tool",
            "arguments": {"identifier": identifier, "name": "environment"},
        },
    }
    command = [*COMMAND, "gateway", client_config, "--registry", registry.url, "--keyword-only"]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as process:
        for method, params in requests.items():
            request = {"jsonrpc": "2.0", "id": method, "method": method, "params": params}
            print(json.dumps(request), file=process.stdin, flush=True)
            result = json.loads(process.stdout.readline())["result"]
        process.terminate()
        assert process.wait(60) == 0
    with pytest.raises(ProcessLookupError):
        os.kill(result["structuredContent"]["pid"], 0)


@pytest.mark.parametrize(
    ("content", "message"), [("{", "config.json"), ('{"mcpServers": {}}', "no usable MCP server")]
)
def test_unusable_client_config_is_an_error(tmp_path, content, message):
    (tmp_path / "config.json").write_text(content)
    result = run_ardor("gateway", "config.json", cwd=tmp_path)
    assert (result.returncode, result.stdout) == (1, "")
    assert message in result.stderr


@asynccontextmanager
async def connect_as(url, token, **options):
    headers = {"Authorization": f"Bearer {token['token']}"}
    async with (
        httpx2.AsyncClient(headers=headers, timeout=60, trust_env=False) as http_client,
        Client(streamable_http_client(url, http_client=http_client), **options) as client,
    ):
        yield client


async def test_http_callers_authenticate_and_share_nothing(
    registry, server, remote, tools, command_card, tmp_path
):
    stdio, restricted = (
        registry.publish_entry(command_card),
        registry.publish_entry(remote.card | {"tools": tools}),
    )
    registry.send_admin_request("POST", "/overrides", {"identifier": restricted, "groups": ["hr"]})
    registry.set_policy(
        "[[rules]]\nname = 'ask'\neffect = 'confirm'\nwhen = 'tool.name == \"echo\"'"
    )
    member, other = registry.issue_token("member", groups=["hr"]), registry.issue_token("other")
    client_config = write_client_config(tmp_path, scripted=server.stdio_config)
    (tmp_path / "gateway.toml").write_text('fetch.allow_networks = ["127.0.0.0/8"]')
    arguments = (client_config, "--registry", registry.url, "--config", "gateway.toml")

    async def accept_prompt(*_):
        return types.ElicitResult(action="accept")

    with run_http_gateway(tmp_path, *arguments) as url:
        async with (
            connect_as(url, member, mode="legacy", elicitation_callback=accept_prompt) as first,
            connect_as(url, other, elicitation_callback=accept_prompt) as second,
        ):
            process_ids = set()
            for caller in (first, second, first):
                result = await call_tool(caller, stdio, "environment")
                process_ids.add(result.structured_content["pid"])
                get_text(await call_tool(caller, stdio, "echo", TEXT))
            assert len(process_ids) == 2
            get_text(await call_tool(first, restricted, "environment"))
            assert "NOT_FOUND" in get_error(await call_tool(second, restricted, "environment"))
            found = await second.call_tool("find_tools", {"query": "echo"})
            assert restricted not in get_text(found)
        assert not any("authorization" in headers for headers in remote.requests)
        await check_http_refusals(url, registry, member, other)


async def check_http_refusals(url, registry, member, other):
    client_info = {"name": "test", "version": "1"}
    params = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": client_info}
    body = {"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": params}

    def send_request(token, **headers):
        headers["Accept"] = "application/json, text/event-stream"
        headers |= {"Authorization": f"Bearer {token['token']}"} if token else {}
        return httpx2.post(url, json=body, headers=headers, trust_env=False)

    session = {"Mcp-Session-Id": send_request(member).headers["mcp-session-id"]}
    assert send_request(other, **session).status_code == 404
    assert send_request(None).headers["www-authenticate"] == "Bearer"
    assert send_request({"token": "unknown"}).status_code == 401
    assert send_request(member, Host="other.example").status_code == 403
    assert send_request(member, Origin="https://other.example").status_code == 403
    registry.send_admin_request("DELETE", f"/tokens/{member['id']}")
    await anyio.sleep(1)
    assert send_request(member).status_code == 401
