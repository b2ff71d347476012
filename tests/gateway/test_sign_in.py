"""The MCP SDK's OAuth client signs in to the HTTP gateway through a simulated provider."""

from contextlib import ExitStack

import mcp
import pytest
from mcp.client.streamable_http import streamable_http_client

from tests.server.catalogs import KEYWORD_ONLY_CONFIG
from tests.support.commands import run_server
from tests.support.gateway import find_tools, run_http_gateway, write_client_config
from tests.support.identity import AUDIENCE, IdentityProvider, parse_query
from tests.support.mcp_oauth import create_browser_auth, create_http_client
from tests.support.peers import create_reference_server_configs
from tests.support.registry import write_catalog
from tests.support.web import create_entry

pytestmark = pytest.mark.anyio

TOOL = {
    "name": "get_current_time",
    "description": "Get the time.",
    "inputSchema": {"type": "object"},
}


@pytest.mark.parametrize("has_registry", [True, False])
async def test_sdk_client_signs_in_and_finds_tools(tmp_path, web, has_registry):
    identity = IdentityProvider(web.add_http_site())
    config = KEYWORD_ONLY_CONFIG + identity.format_config()
    (config_path := tmp_path / "gateway.toml").write_text(config)
    with ExitStack() as stack:
        if has_registry:
            identity.fixed_audience = AUDIENCE
            remote = {"type": "streamable-http", "url": "https://acme.example/mcp"}
            card = {"name": "example.acme/clock", "remotes": [remote], "tools": [TOOL]}
            entry = create_entry("acme.example", "clock", data=card)
            catalog = write_catalog(tmp_path / "catalog.json", entry)
            registry = stack.enter_context(
                run_server(tmp_path / "registry", catalog, config=config)
            )
            args = ["--registry", registry.url]
        else:
            time_server = create_reference_server_configs(tmp_path)["time"]
            args = [write_client_config(tmp_path, time=time_server), "--data", tmp_path / "data"]
        url = stack.enter_context(run_http_gateway(tmp_path, *args, "--config", config_path))
        auth, authorization_urls = create_browser_auth(identity, url)
        async with (
            create_http_client(auth=auth) as http,
            mcp.Client(streamable_http_client(url, http_client=http)) as client,
        ):
            assert TOOL["name"] in await find_tools(client, "get the current time")
    assert [parse_query(item)["resource"] for item in authorization_urls] == [url]
