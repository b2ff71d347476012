"""Reads what a user-supplied URL serves: an MCP server, an A2A agent or an artifact.

This module imports the MCP SDK, which loads slowly, so import it lazily.
"""

from contextlib import suppress
from dataclasses import dataclass, replace
from urllib.parse import urlsplit

from ardor.catalog import media
from ardor.catalog.artifacts import read_artifact
from ardor.catalog.serialization import get_first_text
from ardor.client.mcp_session import inspect_server
from ardor.client.server_config import ServerConfig, parse_transport
from ardor.config import Limits
from ardor.errors import ArdorError, HostUnreachable, InvalidArgument, Unauthenticated
from ardor.net.addresses import get_origin, get_url_host
from ardor.net.fetcher import Credential, Fetcher
from ardor.publish.importers.config_secrets import redact_config
from ardor.publish.importers.csv_inventory import DOCUMENT_SUFFIXES
from ardor.publish.importers.server_cards import add_listing, create_server_candidate
from ardor.publish.inputs import BuildInput, create_document_input, get_public_url
from ardor.publish.project import MCP_TOKEN_VARIABLE, ResourceConfig

_AGENT_CARD_PATHS = ("/.well-known/agent-card.json", "/.well-known/agent.json")
_GUESS_TIMEOUT_SECONDS = 5


async def read_url(
    resource: ResourceConfig, token: str, publisher: str, fetcher: Fetcher, limits: Limits
) -> BuildInput:
    """Return the input at `resource.mcp`, sending the bearer `token`, if any, to its origin only.

    A server's card names `resource.endpoint` if that is set, or else the URL and the header, with
    variables for their secrets. Raises `InvalidArgument` if the URL is unreachable, or is neither
    a server nor an artifact.
    """
    url = str(resource.mcp)
    if not (token.isascii() and token.isprintable()):
        raise InvalidArgument("the server's token is not valid in an HTTP header")
    config = ServerConfig(
        name=get_url_host(url),
        transport=parse_transport("", url) or "streamable-http",
        url=url,
        headers={"Authorization": f"Bearer {token}"} if token else {},
    )
    public_url = get_public_url(redact_config(config).config.url)
    reader = _DocumentReader(resource, token, fetcher, limits, public_url)
    try:
        if urlsplit(url).path.lower().endswith(DOCUMENT_SUFFIXES):
            return await reader.fetch_input(url)
        try:
            info, tools = await inspect_server(config, fetcher)
        except HostUnreachable as error:
            if item := await reader.find_input(url):
                return item
            raise HostUnreachable(f"{error}, and it has no A2A agent card") from None
    except ArdorError as error:
        hint = f"; set {MCP_TOKEN_VARIABLE} or `credential_env`"
        cause = f"{error}{hint if isinstance(error, Unauthenticated) else ''}"
        raise InvalidArgument(f"cannot list the tools of {public_url}: {cause}") from None
    config = replace(config, name=get_first_text(info.get("name"), config.name))
    display_name = resource.display_name or get_first_text(info.get("title")) or None
    resource = resource.model_copy(update={"display_name": display_name})
    candidate = create_server_candidate(config, resource, publisher, public_url)
    return add_listing(candidate, info, tools)


@dataclass(frozen=True)
class _DocumentReader:
    resource: ResourceConfig
    token: str
    fetcher: Fetcher
    limits: Limits
    origin: str
    """Names the input in messages."""

    async def find_input(self, url: str) -> BuildInput | None:
        """Return the artifact at `url`, or else the card of the A2A agent there, or else None."""
        base_url = get_public_url(url).rstrip("/")
        bases = (base_url, get_origin(url))
        card_urls = (base + path for base in bases for path in _AGENT_CARD_PATHS)
        for location in dict.fromkeys((url, *card_urls)):
            with suppress(ArdorError):
                item = await self.fetch_input(location, _GUESS_TIMEOUT_SECONDS)
                # The origin's card may describe another service on that host.
                endpoints = (endpoint.url.rstrip("/") for endpoint in item.artifact.endpoints)
                if location.startswith(base_url) or base_url in endpoints:
                    return item
        return None

    async def fetch_input(self, url: str, timeout_seconds: float | None = None) -> BuildInput:
        """Fetch the artifact at `url`. Raises `ArdorError`."""
        response = await self.fetcher.fetch_url(
            url,
            max_bytes=self.limits.artifact_bytes,
            headers={"Accept": "application/json, */*;q=0.5"},
            credential=Credential(get_origin(url), self.token) if self.token else None,
            user_supplied_url=url,
            timeout=timeout_seconds,
        )
        if response.status != 200:
            error_type = Unauthenticated if response.status == 401 else HostUnreachable
            raise error_type(f"the response has status {response.status}")
        artifact = read_artifact(response.content)
        if not artifact.name:
            raise InvalidArgument("the artifact has no name")
        if artifact.type in media.SKILL_PACKAGINGS:
            return BuildInput(self.resource, artifact, response.content, origin=self.origin)
        item = create_document_input(self.resource, artifact.document, artifact.type)
        return replace(item, origin=self.origin)
