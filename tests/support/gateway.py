"""A gateway in the test's process or as a command, and a registry whose catalog a test fills."""

import json
import os
import subprocess
import sys
import uuid
from contextlib import aclosing, asynccontextmanager, contextmanager

import anyio
import httpx2
from mcp import Client, StdioServerParameters

from ardor.catalog import media
from ardor.client.client_config import read_client_config
from ardor.gateway.caller_session import CallerSession
from ardor.gateway.process import open_context
from ardor.gateway.server import create_server
from ardor.settings import Settings
from tests.support.commands import COMMAND, find_free_port, run_server, wait_until
from tests.support.registry import write_catalog

LOOPBACK = {"allow_networks": ["127.0.0.0/8", "::1/128"]}


class CatalogRegistry:
    """A running registry. Unknown attributes are those of its `ServerProcess`."""

    def __init__(self, server, catalog_path):
        self._server, self._catalog_path, self._entries = server, catalog_path, {}

    def __getattr__(self, name):
        return getattr(self._server, name)

    def publish_entry(self, data, type=media.MCP, identifier=None, **members):
        """Add or replace an entry with the inline artifact `data`, and return its identifier."""
        identifier = identifier or f"urn:air:acme.example:{uuid.uuid4().hex[:8]}"
        entry = {"identifier": identifier, "displayName": "Test", "type": type, "data": data}
        self._entries[identifier] = {k: v for k, v in (entry | members).items() if v is not None}
        write_catalog(self._catalog_path, *self._entries.values())
        self.send_admin_request("POST", "/sources/refresh", {})
        return identifier

    def clear_entries(self):
        self._entries.clear()

    def set_policy(self, policy):
        self.send_admin_request("PUT", "/policy", {"policy": policy})

    def add_revocation(self, identifier, **members):
        body = {"value": identifier, "reason": "incident 7", **members}
        self.send_admin_request("POST", "/revocations", body)

    def issue_token(self, name, **members):
        return self.send_admin_request("POST", "/tokens", {"name": name, **members})

    def send_admin_request(self, method, path, body=None):
        response = self.admin.request(method, f"/admin{path}", json=body)
        assert response.is_success, response.text
        return response.json() if response.content else None


@contextmanager
def run_catalog_registry(directory):
    catalog_path = write_catalog(directory / "catalog.json")
    with run_server(directory, catalog_path, "--keyword-only") as server:
        yield CatalogRegistry(server, catalog_path)


def write_client_config(directory, **servers):
    path = directory / ".mcp.json"
    path.write_text(json.dumps({"mcpServers": servers}))
    return path


@asynccontextmanager
async def open_gateway(
    registry_url=None, client_config=None, *, is_indexed=False, settings=None, **client_options
):
    """Yield the SDK's client of an in-process gateway. `settings` are tables of a settings file."""
    tables = {"fetch": LOOPBACK, "search": {"keyword_only": True}} | (settings or {})
    servers = {client_config: read_client_config(client_config).servers} if client_config else {}
    async with (
        open_context(
            Settings(**tables),
            servers,
            registry_url,
            has_private_index=is_indexed or not registry_url,
        ) as context,
        aclosing(CallerSession(context, None)) as session,
        Client(create_server(lambda _: session), **client_options) as client,
    ):
        yield client


def create_gateway_command(*args, cwd=None):
    """Return what an MCP host is configured with to start `ardor gateway`."""
    arguments = [*COMMAND[1:], "gateway", *map(str, args)]
    return StdioServerParameters(
        command=sys.executable, args=arguments, env=dict(os.environ), cwd=cwd
    )


@contextmanager
def run_http_gateway(directory, *args):
    """Run `ardor gateway --port`, and yield the URL of its MCP endpoint."""
    port, log = find_free_port(), directory / "gateway.log"
    url = f"http://127.0.0.1:{port}/mcp"
    with log.open("w") as output:
        command = [*COMMAND, "gateway", *map(str, args), "--port", str(port)]
        process = subprocess.Popen(command, cwd=directory, stdout=output, stderr=output)

    def is_serving():
        assert process.poll() is None, log.read_text()
        try:
            return httpx2.get(url, trust_env=False).status_code
        except httpx2.TransportError:
            return False

    try:
        wait_until(is_serving, 120)
        yield url
    finally:
        process.terminate()
        try:
            assert process.wait(30) == 0, log.read_text()
        finally:
            process.kill()


async def call_tool(gateway, identifier, name, arguments=None, **options):
    parameters = {"identifier": identifier, "name": name, "arguments": arguments or {}}
    return await gateway.call_tool("call_tool", parameters, **options)


async def find_tools(gateway, query, limit=10):
    """Return the offered tools, by name."""
    result = await gateway.call_tool("find_tools", {"query": query, "limit": limit})
    assert not result.is_error, result.content
    return {tool["name"]: tool for tool in result.structured_content["results"]}


def get_text(result):
    assert not result.is_error, result.content
    return result.content[0].text


def get_error(result):
    assert result.is_error, result.content
    return " ".join(block.text for block in result.content)


async def wait_until_true(condition):
    with anyio.fail_after(30):
        while not condition():
            await anyio.sleep(0.02)
