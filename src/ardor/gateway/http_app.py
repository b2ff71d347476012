"""The gateway over streamable HTTP. The registry authenticates each caller's bearer token."""

import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from urllib.parse import urlsplit

from cachetools import TTLCache
from mcp.server.auth.middleware.bearer_auth import AuthenticatedUser
from mcp.server.auth.provider import AccessToken
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from ardor.auth.protected_resource import MCP_PATH, ProtectedResource
from ardor.catalog.entry import compute_digest
from ardor.client.api import AsyncClient
from ardor.client.mcp_server import McpRequestContext
from ardor.client.tool_gate import MAX_DECISION_AGE_SECONDS
from ardor.errors import (
    ArdorError,
    PermissionDenied,
    Unauthenticated,
    Unavailable,
    format_truncated,
)
from ardor.gateway.caller_session import CallerSession, GatewayContext
from ardor.gateway.pool import IdlePool
from ardor.gateway.private_index import PRIVATE_PUBLISHER
from ardor.gateway.server import create_server
from ardor.net.addresses import is_loopback

_MAX_CACHED_TOKENS = 10_000


@asynccontextmanager
async def open_http_app(context: GatewayContext) -> AsyncIterator[ASGIApp]:
    """Yield the ASGI app, which serves MCP at `/mcp`. It has no lifespan of its own."""
    settings = context.settings
    sessions = IdlePool[CallerSession](settings.gateway.idle_seconds)
    manager = StreamableHTTPSessionManager(
        create_server(_get_session), max_request_body_size=settings.limits.request_bytes
    )
    routes = [Route(MCP_PATH, _McpEndpoint(context, sessions, manager.handle_request))]
    app: ASGIApp = Starlette(routes=routes)
    if settings.oidc:
        resource = ProtectedResource(
            settings.oidc, "Ardor gateway", partial(_get_base_url, context)
        )
        app = resource.add_challenge(Starlette(routes=routes + resource.create_routes()))
    try:
        async with manager.run():
            yield app
    finally:
        await sessions.aclose()


class _McpEndpoint:
    """Authenticates a request, and passes it to `handle_request` with its caller's session."""

    def __init__(
        self, context: GatewayContext, sessions: IdlePool[CallerSession], handle_request: ASGIApp
    ) -> None:
        self._context, self._sessions, self._handle_request = context, sessions, handle_request
        self._valid_digests = TTLCache[str, bool](
            _MAX_CACHED_TOKENS, MAX_DECISION_AGE_SECONDS, time.monotonic
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        scheme, _, token = headers.get("authorization", "").partition(" ")
        digest = compute_digest((token := token.strip()).encode())
        try:
            self._check_hosts(headers)
            if not (scheme.lower() == "bearer" and token and token.isascii()):
                raise Unauthenticated(
                    "send a token of the registry as `Authorization: Bearer TOKEN`"
                )
            if digest not in self._valid_digests:
                await self._verify_token(token)
                self._valid_digests[digest] = True
        except ArdorError as error:
            challenge = {"WWW-Authenticate": "Bearer"} if isinstance(error, Unauthenticated) else {}
            body = {"errorCode": error.code, "message": str(error)}
            return await JSONResponse(body, error.status, challenge)(scope, receive, send)
        # The SDK serves an MCP session only to the `user` who opened it.
        scope["user"] = AuthenticatedUser(AccessToken(token="", client_id=digest, scopes=[]))
        create_session = partial(CallerSession, self._context, token)
        with self._sessions.lease_value(digest, create_session) as scope["caller_session"]:
            await self._handle_request(scope, receive, send)

    def _check_hosts(self, headers: Headers) -> None:
        """Refuse DNS rebinding, and a request from a web page of another site."""
        settings = self._context.settings.gateway
        public_host = urlsplit(settings.public_url or "").hostname
        host = _parse_host(f"//{headers.get('host', '')}")
        is_any_host_allowed = not (public_host or is_loopback(settings.host))
        if not (is_any_host_allowed or host == public_host or is_loopback(host)):
            raise PermissionDenied(
                f"the Host header {format_truncated(host)} is not allowed; set gateway.public_url"
            )
        if "origin" in headers and _parse_host(headers["origin"]) not in (host, public_host):
            raise PermissionDenied(
                f"the Origin {format_truncated(headers['origin'])} is not allowed"
            )

    async def _verify_token(self, token: str) -> None:
        """Send a request that requires the reader role, and that the gate depends on anyway."""
        context = self._context
        if context.private_index:
            await context.private_index.wait_until_ready()
        client = AsyncClient(context.registry_url, token, fetcher=context.fetcher, retries=0)
        params = {"identifier": f"urn:air:{PRIVATE_PUBLISHER}:gateway"}
        try:
            await client.request("GET", "/revocations/check", params=params)
        except Unauthenticated, PermissionDenied, Unavailable:
            raise
        except ArdorError as error:
            raise Unavailable(f"the registry cannot verify the token: {error}") from None


def _get_session(context: McpRequestContext) -> CallerSession:
    assert context.request
    session: CallerSession = context.request.scope["caller_session"]
    return session


def _get_base_url(context: GatewayContext, scope: Scope) -> str:
    host, port = scope["server"]
    host_header = Headers(scope=scope).get("host", "")
    is_usable = host_header.replace(":", "").replace(".", "").replace("-", "").isalnum()
    authority = (
        host_header if is_usable else f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    )
    return context.settings.gateway.public_url or f"{scope['scheme']}://{authority}"


def _parse_host(url: str) -> str:
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        return ""
