"""Resolution of credentials to callers, and the access defaults that follow from exposure."""

import copy
import hmac
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Self
from urllib.parse import urlsplit

from ardor.auth.protected_resource import MCP_PATH, list_resource_urls
from ardor.data_directory import ADMIN_TOKEN_FILE
from ardor.errors import InvalidArgument, Unauthenticated, format_truncated
from ardor.net.addresses import is_loopback
from ardor.net.fetcher import Fetcher
from ardor.policy.authorization import ADMIN, ANONYMOUS, Caller
from ardor.registry.app import Registry
from ardor.registry.services.tokens import generate_token, hash_token
from ardor.settings import Settings
from ardor.store.changelog import begin_change

EXPOSED_REQUESTS_PER_MINUTE = 1200
"""The default of `server.requests_per_minute` for an exposed server."""
MIN_EXPOSED_TOKEN_LENGTH = 16

_ANONYMOUS_READER = ANONYMOUS._replace(roles=frozenset({"reader"}))
_GATEWAY = Caller("gateway", frozenset({"reader"}))
_PROXY_HEADERS = frozenset(
    b"forwarded via x-forwarded-for x-forwarded-host x-forwarded-proto x-forwarded-server "
    b"x-real-ip x-client-ip true-client-ip cf-connecting-ip".split()
)
_HOST_PATTERN = re.compile(r"([a-z0-9._-]{1,253}|\[[0-9a-f:.]+\])(:[0-9]{1,5})?")


class Exposure:
    """Whether callers on other machines can reach the server, and the resulting defaults.

    A server is exposed if it has a non-loopback address or host name, `oidc`, or explicit
    `server.trusted_proxies`: a proxy that adds no header cannot be detected from the request.
    With `is_proxied`, the instance describes proxied requests, to which every server is exposed.
    """

    def __init__(self, settings: Settings, *, is_proxied: bool = False) -> None:
        server = settings.server
        self._public_url = server.public_url and server.public_url.rstrip("/") + "/"
        self._allowed_hosts = {host.lower() for host in server.allowed_hosts}
        self._allows_any_host = not self._allowed_hosts and not is_loopback(server.host)
        if server.public_url:
            self._allowed_hosts.add(urlsplit(server.public_url).hostname or "")
        has_remote_host = not all(map(is_loopback, [server.host, *self._allowed_hosts]))
        has_proxies = "trusted_proxies" in server.model_fields_set and bool(server.trusted_proxies)
        self.is_exposed = is_proxied or has_remote_host or has_proxies or settings.oidc is not None
        is_public_set = "public" in server.model_fields_set
        self.is_search_open = server.public if is_public_set else not self.is_exposed
        self.requests_per_minute = server.requests_per_minute
        if self.requests_per_minute is None and self.is_exposed:
            self.requests_per_minute = EXPOSED_REQUESTS_PER_MINUTE

    def get_base_url(self, scheme: str, host_header: str) -> str:
        """Return the registry's URL, with a trailing slash.

        Raise `InvalidArgument` if `host_header` is not an allowed host.
        """
        match = _HOST_PATTERN.fullmatch(host_header.lower())
        host = match[1].strip("[]") if match else ""
        is_allowed = self._allows_any_host or host in self._allowed_hosts or is_loopback(host)
        if not (match and is_allowed):
            raise InvalidArgument(
                f"the Host header {format_truncated(host_header)} is not allowed; "
                "set server.public_url or server.allowed_hosts"
            )
        return self._public_url or f"{scheme}://{match[0]}/"


class Authenticator:
    """Resolves the admin token, API tokens and the identity provider's JWTs to callers."""

    def __init__(self, registry: Registry, exposure: Exposure) -> None:
        settings = registry.settings
        # The transaction serves as a lock, so that all processes generate the same token file.
        with begin_change(registry.database):
            admin_token = load_admin_token(settings.data)
        check_admin_token_length(admin_token, exposure)
        self._admin_digest = hash_token(admin_token)
        self._gateway_digest = registry.gateway_token and hash_token(registry.gateway_token)
        self._is_admin_token_short = len(admin_token) < MIN_EXPOSED_TOKEN_LENGTH
        self._token_service = registry.token_service
        server = settings.server
        self._mcp_urls = list_resource_urls(server.public_url, server.host, server.port)
        self.exposure = exposure
        self.provider = None
        if settings.oidc:
            from ardor.server.auth.oidc import OidcProvider

            self.provider = OidcProvider(settings.oidc, Fetcher(settings.fetch))

    @property
    def anonymous_caller(self) -> Caller:
        return _ANONYMOUS_READER if self.exposure.is_search_open else ANONYMOUS

    def copy_with_exposure(self, exposure: Exposure) -> Self:
        """Return an authenticator for the same credentials that applies `exposure`."""
        authenticator = copy.copy(self)
        authenticator.exposure = exposure
        return authenticator

    async def authenticate_header(self, authorization: str, path: str) -> Caller:
        """Return the caller for an `Authorization` header, which is anonymous if it is empty.

        Raise `Unauthenticated` for an invalid credential, even where none is required. A JWT whose
        audience is the MCP endpoint's URL is valid only if `path` is that endpoint.
        """
        if not authorization:
            return self.anonymous_caller
        scheme, _, token = authorization.partition(" ")
        if scheme.lower() != "bearer":
            raise Unauthenticated("send the credential as `Authorization: Bearer TOKEN`")
        token = token.strip()
        if caller := self.authenticate_digest(hash_token(token)):
            return caller
        if self.provider and is_jwt(token):
            resource_urls = self._mcp_urls if path == MCP_PATH else ()
            return await self.provider.authenticate_token(token, resource_urls)
        raise Unauthenticated("the token is unknown, expired, revoked or suspended by a restore")

    def authenticate_digest(self, digest: str) -> Caller | None:
        """Return the caller whose admin token or API token has `digest`, or None."""
        if hmac.compare_digest(digest, self._admin_digest):
            return None if self.exposure.is_exposed and self._is_admin_token_short else ADMIN
        if self._gateway_digest and hmac.compare_digest(digest, self._gateway_digest):
            return _GATEWAY
        caller = self._token_service.get_caller(digest)
        return caller and caller._replace(roles=caller.roles | self.anonymous_caller.roles)


def is_jwt(token: str) -> bool:
    """Return True if `token` has the three segments of a signed JWT."""
    return token.count(".") == 2


def is_proxied_request(header_names: Iterable[bytes], http_version: str) -> bool:
    """Return True if a request came through a proxy, regardless of its `Host` header.

    Many nginx configurations add no header but use HTTP/1.0, which few clients do.
    """
    return http_version == "1.0" or not _PROXY_HEADERS.isdisjoint(header_names)


def check_admin_token_length(token: str, exposure: Exposure) -> None:
    """Raise `InvalidArgument` if the server is exposed and `token` is too short."""
    if exposure.is_exposed and len(token) < MIN_EXPOSED_TOKEN_LENGTH:
        raise InvalidArgument(
            f"the server is reachable beyond loopback, so ARDOR_ADMIN_TOKEN needs "
            f"{MIN_EXPOSED_TOKEN_LENGTH} characters or more; set a longer token"
        )


def load_admin_token(data_directory: Path) -> str:
    """Return `ARDOR_ADMIN_TOKEN`, or else the token file in `data_directory`.

    The file is generated if it is missing or empty. Local commands read it.
    """
    if token := os.environ.get("ARDOR_ADMIN_TOKEN", "").strip():
        return token
    token_file = data_directory / ADMIN_TOKEN_FILE
    token_file.touch(mode=0o600)
    if not token_file.read_text().strip():
        token_file.write_text(generate_token() + "\n")
    return token_file.read_text().strip()
