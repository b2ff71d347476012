"""Routes of the ARD API, and of Ardor's extensions for clients."""

import codecs
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Query, Request, Response
from pydantic import BaseModel, ValidationError
from starlette.datastructures import Headers
from starlette.types import Scope

from ardor.catalog import wire
from ardor.catalog.attachments import ARTIFACTS_PATH
from ardor.config import Limits, format_validation_error
from ardor.errors import InvalidArgument, format_truncated
from ardor.policy.authorization import require_role
from ardor.registry.app import Registry
from ardor.registry.federation.upstream import ForwardingContext
from ardor.registry.services.responses import RevocationCheckResult, RevocationFeedPage
from ardor.registry.services.search import SearchOutput
from ardor.server import hf_discover
from ardor.server.middleware import (
    CurrentCaller,
    check_value_count,
    get_search_runner,
    run_in_thread,
)
from ardor.server.responses import JsonResponse, create_cacheable_response
from ardor.server.routes import schemas

RAW_BODY_MODELS = (wire.SearchRequest, wire.ExploreRequest)
"""Parsed directly from bytes, whatever the content type: it is faster, and `curl -d` works."""

# A publisher's bytes must not render on the console's origin, nor be cached past a revocation.
_ARTIFACT_HEADERS = {
    "Cache-Control": "private, no-store",
    "Content-Disposition": "attachment",
    "X-Content-Type-Options": "nosniff",
}


class ArtifactResponse(Response):
    media_type = "application/octet-stream"


def create_ard_router(registry: Registry) -> APIRouter:
    """Create the routes that the ARD specification defines."""
    router, limits = APIRouter(tags=["ARD"]), registry.settings.limits

    @router.post(
        "/search",
        response_model=schemas.SearchResponse,
        openapi_extra=_describe_body(wire.SearchRequest),
        operation_id="search_search_post",
    )
    async def search_entries(request: Request) -> Response:
        """Find resources that match a task description."""
        body = _parse_body(request, wire.SearchRequest, limits)
        output = await run_search(registry, request.scope, body)
        headers = {wire.SEARCH_ID_HEADER: output.search_id}
        if output.partial:
            headers[wire.PARTIAL_HEADER] = ", ".join(output.partial)
        if request.headers.get("user-agent") == hf_discover.USER_AGENT:
            return JsonResponse(hf_discover.omit_unparsable_entries(output.body), headers=headers)
        return JsonResponse(output.body, headers=headers)

    @router.post(
        "/explore",
        openapi_extra=_describe_body(wire.ExploreRequest),
        operation_id="explore_explore_post",
    )
    async def explore_entries(request: Request, caller: CurrentCaller) -> wire.ExploreResponse:
        """Count the matching resources by the values of their fields."""
        body = _parse_body(request, wire.ExploreRequest, limits)
        return await run_in_thread(request, registry.browse_service.count_facets, caller, body)

    @router.get("/agents", response_model=schemas.ListResponse)
    async def list_agents(
        request: Request,
        caller: CurrentCaller,
        filter: str = "",
        order_by: Annotated[str, Query(alias="orderBy")] = "",
        page_size: Annotated[int, Query(alias="pageSize", ge=1)] = 20,
        page_token: Annotated[str | None, Query(alias="pageToken")] = None,
    ) -> Response:
        """List every version of this registry's local entries."""
        _check_query_parameters(request, {"filter", "orderBy", "pageSize", "pageToken"})
        page = await run_in_thread(
            request,
            registry.browse_service.list_entries,
            caller,
            filter,
            order_by,
            page_size,
            page_token,
        )
        return create_cacheable_response(request, page)

    @router.get("/agents/{identifier:path}", response_model=schemas.Entry)
    async def get_agent(request: Request, identifier: str, version: str | None = None) -> Response:
        """Get an entry at `version`, or at its latest version."""
        entry = registry.browse_service.look_up_entry(request.scope["caller"], identifier, version)
        return create_cacheable_response(request, entry)

    return router


def create_client_router(registry: Registry) -> APIRouter:
    """Create the routes for tool search, hosted artifacts, usage outcomes and revocation checks."""
    router = APIRouter(tags=["Additions for clients"])

    @router.post(
        "/tools/search",
        response_model=wire.ToolSearchResponse,
        openapi_extra=_describe_body(wire.SearchRequest),
    )
    async def search_tools(request: Request) -> Response:
        """Find the MCP tools, API operations and agent skills that match a task description."""
        body = _parse_body(request, wire.SearchRequest, registry.settings.limits)
        output = await run_tool_search(registry, request.scope, body)
        return JsonResponse(output.body, headers={wire.SEARCH_ID_HEADER: output.search_id})

    @router.get(f"{ARTIFACTS_PATH}/{{digest}}", response_class=ArtifactResponse)
    async def get_artifact(request: Request, caller: CurrentCaller, digest: str) -> Response:
        """Get the hosted artifact of an entry that you may see, by its `ardor.artifactDigest`."""
        load_artifact = registry.artifact_service.load_artifact
        content = await run_in_thread(request, load_artifact, caller, digest)
        return ArtifactResponse(content, headers=_ARTIFACT_HEADERS)

    @router.post(
        "/searches/{search_id}/outcomes",
        status_code=204,
        dependencies=[limit_value_count(registry)],
    )
    async def append_outcome(caller: CurrentCaller, search_id: str, outcome: wire.Outcome) -> None:
        """Append the chosen result and its outcome to the audit record of your search."""
        registry.audit_service.append_outcome(caller, search_id, outcome)

    @router.get("/revocations", operation_id="revocation_feed_revocations_get")
    async def get_revocation_feed(
        request: Request, caller: CurrentCaller, after: Annotated[int, Query(ge=0)] = 0
    ) -> RevocationFeedPage:
        """List the revocations that were added or undone since the cursor `after`."""
        return await run_in_thread(request, registry.revocation_service.get_feed, caller, after)

    @router.get("/revocations/check")
    async def check_revocation(
        caller: CurrentCaller,
        identifier: str,
        version: str = "",
        digest: Annotated[tuple[str, ...], Query()] = (),
        key: Annotated[tuple[str, ...], Query()] = (),
    ) -> RevocationCheckResult:
        """Check whether an entry is revoked."""
        return registry.revocation_service.check_revocation(
            caller, identifier, version, digest, key
        )

    return router


async def run_search(registry: Registry, scope: Scope, request: wire.SearchRequest) -> SearchOutput:
    """Run `request` with the caller, quota and forwarding headers of the HTTP request `scope`."""
    forwarding = (
        ForwardingContext.from_headers(Headers(scope=scope))
        if registry.federation.has_forwarding_upstreams
        else None
    )
    return await registry.search_service.search_entries(
        scope["caller"], request, scope["base_url"], forwarding, get_search_runner(scope)
    )


async def run_tool_search(
    registry: Registry, scope: Scope, request: wire.SearchRequest
) -> SearchOutput:
    """Run `request` over tools, with the caller and quota of the HTTP request `scope`."""
    return await registry.search_service.search_tools(
        scope["caller"], request, scope["base_url"], get_search_runner(scope)
    )


def limit_value_count(registry: Registry) -> Any:
    """Return a dependency that applies `check_value_count` before FastAPI validates the body."""

    async def check_request(request: Request) -> None:
        check_value_count(request.scope, registry.settings.limits)

    return Depends(check_request)


def _parse_body[M: BaseModel](request: Request, model: type[M], limits: Limits) -> M:
    require_role(request.scope["caller"], "reader")
    check_value_count(request.scope, limits)
    try:
        return model.model_validate_json(request.scope["body"].removeprefix(codecs.BOM_UTF8))
    except ValidationError as error:
        raise InvalidArgument(format_validation_error(error)) from None


def _describe_body(model: type[BaseModel]) -> dict[str, Any]:
    schema = {"$ref": f"#/components/schemas/{model.__name__}"}
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}


def _check_query_parameters(request: Request, allowed_names: set[str]) -> None:
    """Reject unknown and repeated parameters, which would be filters that are silently ignored."""
    names = [name for name, _ in request.query_params.multi_items()]
    if unknown_names := set(names) - allowed_names:
        raise InvalidArgument(
            f"{format_truncated(min(unknown_names))} is not a parameter; "
            "write filters as ?filter=type = 'a/b'"
        )
    for name in sorted(allowed_names):
        if names.count(name) > 1:
            raise InvalidArgument(f"the parameter `{name}` is repeated; join filters with AND")
