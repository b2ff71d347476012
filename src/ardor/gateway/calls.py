"""Calls one tool through the gate. A call is sent at most once."""

from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass

import anyio
import httpx2
from mcp import types
from mcp.shared.dispatcher import ProgressFnT

from ardor.catalog import media
from ardor.catalog.serialization import Json
from ardor.catalog.tools import Tool, read_mcp_tools
from ardor.client.mcp_session import convert_session_error
from ardor.client.protocols import create_a2a_client, select_a2a_endpoint, select_api_endpoint
from ardor.client.resource import GateRefusal, Resource
from ardor.client.responses import Result
from ardor.client.tool_gate import ToolCall, ToolConfirmation
from ardor.client.tool_pins import ToolComparison
from ardor.errors import (
    HostUnreachable,
    InvalidArgument,
    NotFound,
    Unauthenticated,
    format_truncated,
)
from ardor.gateway import openapi_call
from ardor.gateway.arguments import validate_arguments
from ardor.gateway.bindings import create_credential_error
from ardor.gateway.caller_session import CallerSession
from ardor.gateway.http_client import create_http_client
from ardor.gateway.resources import VerifiedResource
from ardor.trust.verdict import Check

type Confirm = Callable[[ToolConfirmation], Awaitable[bool]]
type _Send = Callable[[ProgressFnT], Awaitable[types.CallToolResult]]


class _CallTimeout(HostUnreachable):
    """A tool did not respond in time."""


@dataclass(frozen=True)
class CallRequest:
    """A request to call the tool `name` of the entry whose key is `identifier`."""

    session: CallerSession
    identifier: str
    name: str
    arguments: Json
    confirm: Confirm

    @asynccontextmanager
    async def record_refusal(self) -> AsyncIterator[None]:
        """Audit a `GateRefusal` of the block, which precedes `authorize_call`."""
        try:
            yield
        except GateRefusal as refusal:
            result = Result({"identifier": self.identifier}, self.session.client.url)
            searches = self.session.searches.get((self.identifier, self.name), ())
            self.session.tool_gate.record_refusal(
                result, self.name, self.arguments, refusal, searches
            )
            raise

    async def require_confirmation(self, reasons: Sequence[str]) -> None:
        """Raise `GateRefusal` if there are `reasons`, and the person does not confirm the call."""
        request = ToolConfirmation(self.identifier, self.name, self.arguments, tuple(reasons))
        if reasons and not await self.confirm(request):
            detail = f"the call was not confirmed ({'; '.join(reasons)})"
            raise GateRefusal(self.identifier, [Check("confirmation", "failed", detail)], self.name)

    @asynccontextmanager
    async def authorize_call(self, resource: Resource, tool: Tool) -> AsyncIterator[ToolCall]:
        """Apply the revocations and rules to the call that the block makes, and audit it."""
        searches = self.session.searches.get((self.identifier, self.name), ())
        async with self.session.tool_gate.authorize_call(
            resource, tool, self.arguments, searches=searches, confirm=self.confirm
        ) as call:
            yield call


async def call_tool(request: CallRequest, report_progress: ProgressFnT) -> types.CallToolResult:
    """Return the result of the tool, unchanged.

    Raises `MCPError` if the server responds with one, and `ArdorError` for any other failure.
    """
    async with AsyncExitStack() as stack:
        async with request.record_refusal():
            verified = await request.session.get_resource(request.identifier)
            await request.require_confirmation(verified.resource.confirmations)
            if verified.resource.type == media.MCP:
                tool, send = await _prepare_mcp_call(request, verified, stack)
            else:
                tool, send = _prepare_http_call(request, verified.resource)
            validate_arguments(tool, request.arguments)
            await _check_other_operations(request, verified.resource, tool)
        async with request.authorize_call(verified.resource, tool) as call:
            timeout_seconds = request.session.context.settings.gateway.call_seconds
            result = await _send_with_timeout(send, report_progress, timeout_seconds)
            call.is_error = bool(result.is_error)
            return result


async def _check_other_operations(request: CallRequest, resource: Resource, tool: Tool) -> None:
    """Apply the revocations and rules of each other API operation that the arguments select."""
    if tool.http:
        tools = resource.artifact.tools
        for other in openapi_call.find_other_operations(tools, tool, request.arguments):
            reasons = await request.session.tool_gate.check_tool(resource, other)
            await request.require_confirmation(reasons)


async def _send_with_timeout(
    send: _Send, report_progress: ProgressFnT, timeout_seconds: float
) -> types.CallToolResult:
    async def relay_progress(progress: float, total: float | None, message: str | None) -> None:
        timeout_scope.deadline = anyio.current_time() + timeout_seconds
        await report_progress(progress, total, message)

    with anyio.move_on_after(timeout_seconds) as timeout_scope:
        return await send(relay_progress)
    raise _CallTimeout(
        f"the tool sent no result or progress within gateway.call_seconds ({timeout_seconds:g}); "
        "the call was cancelled, but may have taken effect"
    )


async def _prepare_mcp_call(
    request: CallRequest, verified: VerifiedResource, stack: AsyncExitStack
) -> tuple[Tool, _Send]:
    server = await stack.enter_async_context(request.session.open_server(verified))
    tool = _get_approved_tool(request, server.comparison)

    async def send_call(report_progress: ProgressFnT) -> types.CallToolResult:
        # The definition may have changed during a confirmation prompt.
        _get_approved_tool(request, await server.connection.compare_tools())
        return await server.connection.call_tool(request.name, request.arguments, report_progress)

    def discard_if_unresponsive(error_type: type[BaseException] | None, *_: object) -> None:
        server.connection.has_failed |= error_type is _CallTimeout

    stack.push(discard_if_unresponsive)
    return tool, send_call


def _get_approved_tool(request: CallRequest, comparison: ToolComparison) -> Tool:
    if reason := comparison.violations.get(request.name):
        raise GateRefusal(request.identifier, [Check("pin", "failed", reason)], request.name)
    if not (tools := read_mcp_tools(comparison.approved.get(request.name))):
        raise _create_unknown_tool_error(request)
    return tools[0]


def _prepare_http_call(request: CallRequest, resource: Resource) -> tuple[Tool, _Send]:
    """Prepare the call to an OpenAPI operation or an A2A skill."""
    if resource.type in media.SKILL_PACKAGINGS:
        raise InvalidArgument(f"{request.identifier} is a skill; use read_skill")
    tool = next((item for item in resource.artifact.tools if item.name == request.name), None)
    if not tool:
        raise _create_unknown_tool_error(request)
    context = request.session.context
    endpoint = select_api_endpoint(resource) if tool.http else select_a2a_endpoint(resource)
    credential = context.bindings.find_credential(resource, endpoint.url)

    async def send_request(
        client: httpx2.AsyncClient, report_progress: ProgressFnT
    ) -> types.CallToolResult:
        if not tool.http:
            from ardor.gateway.a2a_call import send_message

            client.headers.update(credential.to_headers() if credential else {})
            agent = create_a2a_client(resource, endpoint, client)
            return await send_message(agent, request.arguments, report_progress)
        message = openapi_call.build_request(client, endpoint.url, tool.http, request.arguments)
        if credential:
            openapi_call.add_credential(message, resource.artifact.document, credential)
        return openapi_call.convert_response(await client.send(message))

    async def send_call(report_progress: ProgressFnT) -> types.CallToolResult:
        max_bytes = context.settings.limits.artifact_bytes
        try:
            async with create_http_client(context.fetcher, max_bytes) as client:
                return await send_request(client, report_progress)
        except Unauthenticated as error:
            raise create_credential_error(request.identifier, endpoint.url, str(error)) from None
        except Exception as error:
            raise convert_session_error(error) from None

    return tool, send_call


def _create_unknown_tool_error(request: CallRequest) -> NotFound:
    return NotFound(
        f"{request.identifier} has no tool {format_truncated(request.name)}; "
        "pass that identifier to find_tools to list its tools"
    )
