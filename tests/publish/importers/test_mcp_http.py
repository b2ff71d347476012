"""Building a card from a running MCP server."""

import json
import threading

import jsonschema
import pytest
import uvicorn
from mcp.server import MCPServer

from tests.support.commands import find_free_port, wait_until

PROJECT = 'publisher = "acme.example"\nout = "site"\n'
SECRET = "s3cr3t-value"


@pytest.fixture(scope="module")
def mcp_server():
    return MCPServer("Weather", instructions="Always call forecast first.", version="1.4.0")


@pytest.fixture(scope="module")
def mcp_url(mcp_server):
    @mcp_server.tool()
    def forecast(town: str, key: str = SECRET) -> str:
        """Tomorrow's weather."""
        raise AssertionError("a build calls no tool")

    app = mcp_server.streamable_http_app()

    async def require_token(scope, receive, send):
        if scope["type"] != "http" or (b"authorization", b"Bearer open") in scope["headers"]:
            return await app(scope, receive, send)
        await send({"type": "http.response.start", "status": 401})
        return await send({"type": "http.response.body"})

    port = find_free_port()
    server = uvicorn.Server(uvicorn.Config(require_token, port=port, log_config=None))
    thread = threading.Thread(target=server.run)
    thread.start()
    wait_until(lambda: server.started)
    yield f"http://127.0.0.1:{port}/mcp"
    server.should_exit = True
    thread.join()


def test_running_server_becomes_a_card_with_its_tools(repo, mcp_url, monkeypatch, shared):
    monkeypatch.setenv("ARDOR_MCP_TOKEN", "open")
    assert "others cannot call" in repo.build_site(paths=[f"{mcp_url}?x={SECRET}"]).err
    entry = repo.read_entries()["mcp:weather"]
    assert (entry["version"], entry["capabilities"]) == ("1.4.0", ["forecast"])
    assert b"Always call" not in b"".join(repo.read_output().values())
    assert SECRET.encode() not in b"".join(repo.read_output().values())
    schema = json.loads((shared / "spec/schemas/mcp-server-card.schema.json").read_bytes())
    card = json.loads(repo.read_artifact("mcp:weather").read_bytes())
    jsonschema.validate(card, {**schema, "$ref": "#/$defs/ServerCard"})
    assert list(card["tools"][0]["inputSchema"]["properties"]) == ["town", "key"]


def test_check_fails_when_only_the_parameters_of_a_tool_change(
    repo, mcp_server, mcp_url, monkeypatch
):
    def old_function(text: str): ...
    def new_function(body: str, account_key: str): ...

    monkeypatch.setenv("ARDOR_MCP_TOKEN", "open")
    mcp_server.add_tool(old_function, "save")
    try:
        repo.build_site(paths=[mcp_url])
        repo.build_site("--check", paths=[mcp_url])
        mcp_server.remove_tool("save")
        mcp_server.add_tool(new_function, "save")
        assert "ard.json is out of date" in repo.build_site("--check", paths=[mcp_url], code=1).err
    finally:
        mcp_server.remove_tool("save")


def test_running_server_adds_tools_to_an_existing_card(repo, mcp_url, monkeypatch):
    monkeypatch.setenv("WEATHER", "open")
    table = f'[[resources]]\nmcp = "{mcp_url}"\ncredential_env = "WEATHER"\n'
    tables = f'{table}path = "pager/server.json"\n{table}endpoint = "https://acme.example/mcp"\n'
    repo.write_files({"ardor-catalog.toml": PROJECT + tables})
    assert repo.run_ardor("build").code == 0
    assert repo.read_entries()["mcp:pager"]["capabilities"] == ["forecast"]
    assert b"127.0.0.1" not in b"".join(repo.read_output().values())


def test_server_error_names_the_url_without_its_query(repo, mcp_url):
    for url in (mcp_url, f"http://127.0.0.1:{find_free_port()}/mcp"):
        error = repo.build_site(paths=[f"{url}?key={SECRET}"], code=1).err
        assert f"cannot list the tools of {url}" in error
        assert SECRET not in error
    assert "401" in repo.build_site(paths=[mcp_url], code=1).err
