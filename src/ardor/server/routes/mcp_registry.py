"""The MCP registry API, through which VS Code and GitHub Copilot list a company's MCP servers."""

from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from pydantic import AwareDatetime
from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ardor.registry.app import Registry
from ardor.server.middleware import CurrentCaller, run_in_thread
from ardor.server.responses import create_cacheable_response
from ardor.server.routes import schemas

_PATH_PREFIX = "/v0.1/servers"
_DEFAULT_PAGE_SIZE = 30
_MAX_SEARCH_LENGTH = 1000
_CORS_HEADERS = {
    "Access-Control-Allow-Origin": "*",
    "Access-Control-Allow-Methods": "GET, OPTIONS",
    "Access-Control-Allow-Headers": "Authorization, Content-Type",
}


def create_mcp_registry_router(registry: Registry) -> APIRouter:
    """Create the routes under `/v0.1/servers`. Without a token, they serve published entries."""
    router = APIRouter(prefix=_PATH_PREFIX, tags=["MCP registry"])
    service = registry.mcp_registry_service

    @router.get("", response_model=schemas.McpServerList)
    async def list_mcp_servers(
        request: Request,
        caller: CurrentCaller,
        limit: Annotated[
            int, Query(ge=1, description="A page has at most 100.")
        ] = _DEFAULT_PAGE_SIZE,
        cursor: str = "",
        search: Annotated[
            str, Query(max_length=_MAX_SEARCH_LENGTH, description="Part of the name.")
        ] = "",
        version: Annotated[str, Query(description="An exact version, or `latest`.")] = "",
        updated_since: AwareDatetime | None = None,
        include_deleted: bool | None = None,
    ) -> Response:
        """List the versions of MCP servers, sorted by name."""
        body = await run_in_thread(
            request,
            service.list_servers,
            caller,
            limit=limit,
            cursor=cursor,
            search=search,
            version=version,
            updated_since=updated_since,
            include_deleted=include_deleted,
        )
        return create_cacheable_response(request, body)

    @router.get("/{name:path}/versions", response_model=schemas.McpServerList)
    async def list_mcp_server_versions(
        request: Request, caller: CurrentCaller, name: str, include_deleted: bool = False
    ) -> Response:
        """List the versions of one MCP server, the latest first."""
        body = await run_in_thread(
            request, service.list_server_versions, caller, name, include_deleted
        )
        return create_cacheable_response(request, body)

    @router.get("/{name:path}/versions/{version:path}", response_model=schemas.McpServerVersion)
    async def get_mcp_server_version(
        request: Request,
        caller: CurrentCaller,
        name: str,
        version: str,
        include_deleted: bool = False,
    ) -> Response:
        """Get one version of an MCP server, or `latest`."""
        body = await run_in_thread(
            request, service.get_server_version, caller, name, version or "latest", include_deleted
        )
        return create_cacheable_response(request, body)

    @router.options("", include_in_schema=False)
    @router.options("/{name:path}/versions", include_in_schema=False)
    @router.options("/{name:path}/versions/{version:path}", include_in_schema=False)
    async def answer_preflight() -> Response:
        return Response(status_code=204)

    return router


def add_cors_headers(app: ASGIApp) -> ASGIApp:
    """Wrap `app`, so that any web origin may read this API's responses, including its errors."""

    async def handle_request(scope: Scope, receive: Receive, send: Send) -> None:
        if not scope.get("path", "").startswith(_PATH_PREFIX):
            return await app(scope, receive, send)

        async def send_message(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_CORS_HEADERS)
            await send(message)

        await app(scope, receive, send_message)

    return handle_request
