"""OAuth discovery for an MCP endpoint: RFC 9728 metadata and the `WWW-Authenticate` challenge.

The MCP SDK's routes and middleware fix the resource URL at start and replace the error body. Here
the URL may depend on the request's `Host`, and a 401 body names its cause.
"""

from collections.abc import Callable
from dataclasses import dataclass

from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ardor.errors import Unauthenticated
from ardor.net.addresses import is_loopback
from ardor.settings import OidcSettings

MCP_PATH = "/mcp"
METADATA_PATHS = (
    f"/.well-known/oauth-protected-resource{MCP_PATH}",
    "/.well-known/oauth-protected-resource",
)
"""The paths at which an MCP client looks for the metadata, in its order."""


@dataclass(frozen=True)
class ProtectedResource:
    """An MCP endpoint that accepts the access tokens of the provider in `settings`."""

    settings: OidcSettings
    name: str
    """The name that a client displays during sign-in."""
    get_base_url: Callable[[Scope], str]
    """Returns the server's external URL for a request."""

    def create_routes(self) -> list[Route]:
        """Create the metadata routes, which must be served without authentication."""
        return [Route(path, self._get_metadata) for path in METADATA_PATHS]

    def add_challenge(self, app: ASGIApp) -> ASGIApp:
        """Wrap `app`, so that each 401 response of its MCP endpoint points to the metadata."""

        async def handle_request(scope: Scope, receive: Receive, send: Send) -> None:
            async def send_message(message: Message) -> None:
                if message.get("status") == Unauthenticated.status:
                    headers = MutableHeaders(scope=message)
                    headers["WWW-Authenticate"] = self._format_challenge(scope)
                await send(message)

            await app(scope, receive, send_message if scope.get("path") == MCP_PATH else send)

        return handle_request

    async def _get_metadata(self, request: Request) -> Response:
        metadata = {
            "resource": _join_path(self.get_base_url(request.scope), MCP_PATH),
            "resource_name": self.name,
            "authorization_servers": [self.settings.issuer],
            "bearer_methods_supported": ["header"],
        }
        if self.settings.scopes:
            metadata["scopes_supported"] = self.settings.scopes
        return JSONResponse(metadata, headers={"Access-Control-Allow-Origin": "*"})

    def _format_challenge(self, scope: Scope) -> str:
        parameters = {
            "error": "invalid_token" if "authorization" in Headers(scope=scope) else "",
            "resource_metadata": _join_path(self.get_base_url(scope), METADATA_PATHS[0]),
            "scope": " ".join(self.settings.scopes),
        }
        pairs = (f'{name}="{value}"' for name, value in parameters.items() if value)
        return f"Bearer {', '.join(pairs)}"


def list_resource_urls(public_url: str | None, host: str, port: int) -> list[str]:
    """Return the MCP endpoint's URLs, which a provider uses as a token's audience (RFC 8707).

    They never derive from the `Host` header, or a caller could present another server's token.
    """
    if public_url:
        return [_join_path(public_url, MCP_PATH)]
    hosts = ("127.0.0.1", "localhost", "[::1]") if is_loopback(host) else ()
    return [f"http://{name}:{port}{MCP_PATH}" for name in hosts]


def _join_path(base_url: str, path: str) -> str:
    return base_url.rstrip("/") + path
