"""Routes that govern tool calls: the check before a call, and its outcome."""

from functools import partial

from fastapi import APIRouter, Request

from ardor.catalog.tool_calls import ToolCheckRequest, ToolCheckResponse, ToolOutcomeRequest
from ardor.registry.app import Registry
from ardor.server.middleware import CurrentCaller, run_in_thread
from ardor.server.quotas import LARGE_REQUEST_BYTES
from ardor.server.routes.ard import limit_value_count


def create_tool_call_router(registry: Registry) -> APIRouter:
    router = APIRouter(tags=["Additions for clients"], dependencies=[limit_value_count(registry)])

    @router.post("/tools/check")
    async def check_tools(
        request: Request, caller: CurrentCaller, body: ToolCheckRequest
    ) -> ToolCheckResponse:
        """Check whether you may call these tools now."""
        check = partial(registry.tool_check_service.check_tools, caller, body)
        is_large = len(request.scope["body"]) > LARGE_REQUEST_BYTES
        return await run_in_thread(request, check) if is_large else check()

    @router.post("/tools/outcomes", status_code=204)
    async def append_tool_outcomes(caller: CurrentCaller, body: ToolOutcomeRequest) -> None:
        """Append the outcomes of your tool calls to the audit trail."""
        registry.audit_service.append_tool_outcomes(caller, body.outcomes)

    return router
