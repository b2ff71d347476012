"""MCP and A2A routes, which expose the same services as the REST API."""

import asyncio
import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial

# The A2A SDK imports the ORM, which registers an inspector for `object` before the modules that
# the inspector uses are loaded. A query built by another thread in that interval raises
# AttributeError, so the ORM is imported here, before the registry starts its threads.
import sqlalchemy.orm  # noqa: F401
from fastapi import APIRouter, Request, Response
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from ardor import __version__
from ardor.catalog import wire
from ardor.catalog.serialization import Json
from ardor.client.responses import Page, ToolPage, read_page, read_tool_page
from ardor.client.tools import REGISTRY_DESCRIPTION, TOOLS, get_tool_description
from ardor.errors import PermissionDenied, format_truncated
from ardor.policy.authorization import require_role
from ardor.registry.app import Registry
from ardor.server.middleware import check_value_count
from ardor.server.quotas import Permit
from ardor.server.responses import create_cacheable_response
from ardor.server.routes import schemas
from ardor.server.routes.ard import run_search, run_tool_search

_SKILL_EXAMPLES = {
    "search": ["file an expense report", '{"text": "page the on-call engineer", "pageSize": 3}'],
    "search_tools": ['{"skill": "search_tools", "text": "merge two PDF files"}'],
    "explore": ['{"skill": "explore", "fields": ["type", "publisher"]}'],
    "lookup": ['{"skill": "lookup", "identifier": "urn:air:acme.example:mcp:pager"}'],
}


def create_agent_router(registry: Registry) -> APIRouter:
    """Create the routes `/mcp` and `/a2a`, and the A2A agent card."""
    router = APIRouter(tags=["The registry as a tool"])
    settings, load_lock = registry.settings, asyncio.Lock()

    def load_mcp_app() -> ASGIApp:
        from ardor.client.mcp_server import create_mcp_app

        return create_mcp_app(settings.limits.request_bytes)

    def load_a2a_app() -> ASGIApp:
        # The SDK's own tracing is deprecated, and warns unless it is turned off.
        os.environ.setdefault("OTEL_INSTRUMENTATION_A2A_SDK_ENABLED", "false")
        from ardor.server.routes.a2a import create_a2a_app

        return create_a2a_app()

    for path, load_app in {"/mcp": load_mcp_app, "/a2a": load_a2a_app}.items():
        app = _LazyProtocolApp(registry, load_app, load_lock)
        router.add_route(path, app, ["POST"])  # type: ignore[arg-type]

    @router.get(
        "/.well-known/agent-card.json",
        response_model=schemas.AgentCard,
        operation_id="agent_card__well_known_agent_card_json_get",
    )
    async def get_agent_card(request: Request) -> Response:
        """Get this registry's A2A agent card. No credential is required."""
        requires_token = not request.scope["authenticator"].exposure.is_search_open
        card = _build_agent_card(
            settings.server.name, request.scope["base_url"] + "a2a", requires_token
        )
        return create_cacheable_response(request, card, is_public=True)

    return router


class _LazyProtocolApp:
    """An SDK's ASGI application, which the first authorized request loads in a thread."""

    def __init__(
        self, registry: Registry, load_app: Callable[[], ASGIApp], load_lock: asyncio.Lock
    ) -> None:
        self._registry, self._load_app, self._load_lock = registry, load_app, load_lock
        self._app: ASGIApp | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        require_role(scope["caller"], "reader")
        origin = Headers(scope=scope).get("origin")
        if origin and not scope["base_url"].startswith(f"{origin.lower()}/"):
            raise PermissionDenied(
                f"cross-origin requests are not allowed (Origin: {format_truncated(origin)})"
            )
        check_value_count(scope, self._registry.settings.limits)
        if self._app is None:
            async with self._load_lock:
                self._app = self._app or await asyncio.to_thread(self._load_app)
        scope["reader"] = _LocalRegistryReader(self._registry, scope)
        await self._app(scope, receive, send)


class _LocalRegistryReader:
    """Runs tool calls against this registry, as the caller of one request."""

    def __init__(self, registry: Registry, scope: Scope) -> None:
        self._registry, self._scope, self._caller = registry, scope, scope["caller"]

    async def search(
        self,
        text: str,
        filter: wire.Filter | None,
        *,
        federation: wire.FederationMode,
        page_size: int,
        page_token: str | None,
    ) -> Page:
        query = wire.SearchQuery(text=text, filter=filter)
        request = wire.SearchRequest(
            query=query, federation=federation, page_size=page_size, page_token=page_token
        )
        output = await run_search(self._registry, self._scope, request)
        return replace(read_page(output.body), search_id=output.search_id, partial=output.partial)

    async def search_tools(
        self, text: str, filter: wire.Filter | None, *, page_size: int, page_token: str | None
    ) -> ToolPage:
        query = wire.SearchQuery(text=text, filter=filter)
        request = wire.SearchRequest(query=query, page_size=page_size, page_token=page_token)
        output = await run_tool_search(self._registry, self._scope, request)
        return replace(read_tool_page(output.body), search_id=output.search_id)

    async def explore(
        self, fields: list[str], text: str | None, filter: wire.Filter | None, limit: int
    ) -> wire.ExploreResponse:
        facets = [wire.FacetRequest(field=field, limit=limit) for field in fields]
        request = wire.ExploreRequest(
            query=wire.Query(text=text, filter=filter), result_type=wire.ResultType(facets=facets)
        )
        permit: Permit = self._scope["permit"]
        return await permit.run_in_thread(
            partial(self._registry.browse_service.count_facets, self._caller, request)
        )

    async def lookup(self, identifier: str, version: str | None) -> Json:
        return self._registry.browse_service.look_up_entry(self._caller, identifier, version)


def _build_agent_card(name: str, url: str, requires_token: bool) -> Json:
    """Build a card that is valid in A2A 1.0 and 0.3, without loading the SDK."""
    media_types = ["text/plain", "application/json"]
    card = {
        "name": name,
        "description": REGISTRY_DESCRIPTION,
        "version": __version__,
        "supportedInterfaces": [
            {"url": url, "protocolBinding": "JSONRPC", "protocolVersion": version}
            for version in ("1.0", "0.3")
        ],
        "url": url,
        "protocolVersion": "0.3.0",
        "preferredTransport": "JSONRPC",
        "capabilities": {"streaming": False, "pushNotifications": False},
        "defaultInputModes": media_types,
        "defaultOutputModes": media_types,
        "skills": [
            {
                "id": skill_id,
                "name": skill_id.replace("_", " ").capitalize(),
                "description": get_tool_description(tool),
                "tags": ["discovery", "ard"],
                "examples": _SKILL_EXAMPLES[skill_id],
            }
            for skill_id, tool in TOOLS.items()
        ],
    }
    bearer = {"scheme": "bearer"}
    security = {
        "securitySchemes": {"token": {"httpAuthSecurityScheme": bearer, "type": "http", **bearer}},
        "securityRequirements": [{"schemes": {"token": {}}}],
        "security": [{"token": []}],
    }
    return card | security if requires_token else card
