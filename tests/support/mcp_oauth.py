"""The MCP SDK's OAuth client, with a browser that approves each authorization request."""

from functools import partial

import httpx2
from mcp.client.oauth import BrowserAuth, RegisteredClient, ServerSettings

from tests.support.identity import CLIENT, parse_query

create_http_client = partial(httpx2.AsyncClient, trust_env=False, timeout=60)


def create_browser_auth(identity, server_url):
    """Return an auth handler for `server_url`, and a list of the authorization URLs it opens."""
    authorization_urls = []

    async def open_url(url):
        async with create_http_client() as browser:
            authorization_urls.append((await browser.get(url)).headers["location"])
            await browser.get(identity.approve_request(parse_query(authorization_urls[-1])))

    settings = ServerSettings(client=RegisteredClient(issuer=identity.issuer, client_id=CLIENT))
    auth = BrowserAuth(
        "test",
        server_settings={server_url: settings},
        http_client_factory=create_http_client,
        open_url=open_url,
    )
    return auth, authorization_urls
