"""OAuth discovery on `/mcp`, with the MCP SDK's client and a simulated identity provider."""

import httpx2
import mcp
import pytest
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.auth import ProtectedResourceMetadata
from pydantic import ValidationError
from starlette.testclient import TestClient

from ardor.auth.protected_resource import METADATA_PATHS, list_resource_urls
from ardor.server.app import create_app
from ardor.settings import OidcSettings
from tests.server.catalogs import KEYWORD_ONLY_CONFIG
from tests.support.api import build_auth_headers
from tests.support.commands import run_server
from tests.support.identity import AUDIENCE, IdentityProvider, parse_query
from tests.support.mcp_oauth import create_browser_auth
from tests.support.registry import RegistryDriver, write_catalog
from tests.support.web import SimulatedWeb, create_entry

SCOPE = "api://ardor/search"


@pytest.fixture(scope="module")
def identity():
    with SimulatedWeb() as web:
        yield IdentityProvider(web.add_http_site())


@pytest.fixture(scope="module")
def server(identity, tmp_path_factory):
    directory = tmp_path_factory.mktemp("sign-in")
    catalog = write_catalog(directory / "catalog.json", create_entry("acme.example", "ledger"))
    config = f"{KEYWORD_ONLY_CONFIG}\n" + identity.format_config(f'scopes = ["{SCOPE}"]')
    with run_server(directory, catalog, config=config) as server:
        yield server


@pytest.mark.anyio
async def test_sdk_client_discovers_the_provider_signs_in_and_searches(server, identity):
    url = f"{server.url}/mcp"
    auth, authorization_urls = create_browser_auth(identity, url)
    async with (
        httpx2.AsyncClient(auth=auth, trust_env=False, timeout=60) as http,
        mcp.Client(streamable_http_client(url, http_client=http)) as client,
    ):
        result = await client.call_tool("search", {"text": "ledger"})
    assert len(result.structured_content["results"]) == 1
    [query] = map(parse_query, authorization_urls)
    assert (query["resource"], query["scope"]) == (url, SCOPE)


@pytest.mark.parametrize(("token", "error"), [(None, ""), ("a.b.c", 'error="invalid_token", ')])
def test_challenge_names_the_metadata_and_scope(server, token, error):
    response = server.http.post("/mcp", json={}, headers=token and build_auth_headers(token))
    assert (response.status_code, response.json()["errorCode"]) == (401, "UNAUTHENTICATED")
    assert response.headers["WWW-Authenticate"] == (
        f'Bearer {error}resource_metadata="{server.url}{METADATA_PATHS[0]}", scope="{SCOPE}"'
    )


def test_token_for_the_mcp_url_is_valid_only_there(server, identity):
    def get_status(path, audience):
        headers = build_auth_headers(identity.create_token(aud=audience))
        body = {"jsonrpc": "2.0", "id": 1, "method": "ping"}
        return server.http.post(path, json=body, headers=headers).status_code

    assert get_status("/mcp", f"{server.url}/mcp") == get_status("/mcp", AUDIENCE) == 200
    assert get_status("/a2a", f"{server.url}/mcp") == 401
    assert get_status("/mcp", "http://127.0.0.1:1/mcp") == 401


def test_server_on_all_interfaces_has_no_resource_url_without_public_url():
    assert list_resource_urls(None, "0.0.0.0", 8700) == []
    assert list_resource_urls("https://a.example/x/", "0.0.0.0", 1) == ["https://a.example/x/mcp"]


def test_metadata_uses_public_url_and_the_exact_issuer(tmp_path):
    oidc = {"issuer": "https://login.example", "audience": AUDIENCE}
    server_settings = {"public_url": "https://corp.example/ard"}
    with RegistryDriver(tmp_path, oidc=oidc, server=server_settings) as driver:
        client = TestClient(create_app(driver.registry), "http://localhost")
        for path in METADATA_PATHS:
            metadata = ProtectedResourceMetadata.model_validate_json(client.get(path).content)
            assert str(metadata.resource) == "https://corp.example/ard/mcp"
            assert [*map(str, metadata.authorization_servers)] == ["https://login.example"]
        assert client.post("/mcp").headers["WWW-Authenticate"] == (
            f'Bearer resource_metadata="https://corp.example/ard{METADATA_PATHS[0]}"'
        )


def test_registry_without_a_provider_offers_no_sign_in(tmp_path):
    with RegistryDriver(tmp_path, server={"public": False}) as driver:
        client = TestClient(create_app(driver.registry), "http://localhost")
        assert client.get(METADATA_PATHS[0]).status_code == 404
        assert client.post("/mcp").headers["WWW-Authenticate"] == "Bearer"


@pytest.mark.parametrize("scope", ['a"b', "a b", "a\\", "a\n", ""])
def test_scope_that_would_break_the_challenge_is_rejected(scope):
    with pytest.raises(ValidationError):
        OidcSettings(issuer="https://login.example", audience=AUDIENCE, scopes=[scope])
