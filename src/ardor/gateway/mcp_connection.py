"""A connection to one MCP server, which concurrent calls share."""

import asyncio
import math
from contextvars import Context

import anyio
from mcp import Client, types
from mcp.shared.dispatcher import ProgressFnT
from mcp.shared.exceptions import ConnectionClosedError, MCPError, SessionNotFoundError

from ardor.catalog.serialization import Json
from ardor.client.errors import BadReply
from ardor.client.mcp_session import convert_session_error, open_session
from ardor.client.tool_monitor import ToolMonitor
from ardor.client.tool_pins import ToolComparison, ToolPins
from ardor.errors import ArdorError, HostUnreachable, Unauthenticated
from ardor.gateway.bindings import BoundServer, create_credential_error
from ardor.net.fetcher import Fetcher

_ERROR_WAIT_SECONDS = 0.1
"""Time for a failed transport to report its cause, after it has closed the pending requests."""
_HTTP_ERROR = "Server returned an error response"
"""The SDK's message for an HTTP error without a JSON-RPC body, such as a proxy's 502."""


class McpConnection:
    """Connects to `server` in a task of its own, because the SDK's contexts belong to one task."""

    def __init__(self, server: BoundServer, pins: ToolPins, fetcher: Fetcher) -> None:
        self._server, self._identifier, self._fetcher = server, pins.identifier, fetcher
        self._monitor = ToolMonitor(pins)
        self.has_failed = False
        """Set if a call found the server broken or unresponsive."""
        self._client: Client | None = None
        self._error: ArdorError | None = None
        self._has_settled = asyncio.Event()
        self._cancel_scope = anyio.CancelScope()
        self._task = asyncio.create_task(self._run_session(), context=Context())

    @property
    def has_connected(self) -> bool:
        return self._client is not None

    async def compare_tools(self) -> ToolComparison:
        """Wait for the connection, and return the current comparison. Raises only `ArdorError`."""
        await self._has_settled.wait()
        if self._error:
            raise self._error
        try:
            async with asyncio.timeout(self._fetcher.settings.timeout_seconds):
                return await self._monitor.get_comparison()
        except Exception as error:
            raise await self._describe_failure(error) from None

    async def call_tool(
        self, name: str, arguments: Json, report_progress: ProgressFnT
    ) -> types.CallToolResult:
        """Send one call, after `compare_tools`.

        Raises `MCPError` for the server's own protocol error, and `ArdorError` for any other.
        """
        assert self._client
        try:
            # Unlike `Client.call_tool`, this never sends the request a second time.
            result = await self._client.session.call_tool(
                name, arguments, progress_callback=report_progress, allow_input_required=True
            )
        except Exception as error:
            if _is_server_error(error):
                raise
            self.has_failed = True
            raise await self._describe_failure(error) from None
        if not isinstance(result, types.CallToolResult):
            raise BadReply("the server asked for user input, which the gateway does not relay")
        meta = dict(result.meta or {})
        meta.pop(types.SERVER_INFO_META_KEY, None)  # It would identify the gateway as that server.
        result.meta = meta or None
        return result

    async def aclose(self) -> None:
        self._cancel_scope.cancel()
        await self._task

    async def _run_session(self) -> None:
        config, is_user_supplied = self._server
        try:
            with (
                self._cancel_scope,
                anyio.fail_after(self._fetcher.settings.timeout_seconds) as timeout_scope,
            ):
                async with (
                    open_session(
                        config,
                        self._fetcher,
                        is_user_supplied=is_user_supplied,
                        middleware=[self._monitor.notification_filter],
                        validate_tool_results=False,
                    ) as client,
                    self._monitor.watch_session(client),
                ):
                    timeout_scope.deadline, self._client = math.inf, client
                    self._has_settled.set()
                    await anyio.sleep_forever()
        except Exception as error:
            self._error = self._convert_error(error)
        finally:
            self._error = self._error or HostUnreachable("the connection was closed")
            self._has_settled.set()

    async def _describe_failure(self, error: Exception) -> ArdorError:
        if isinstance(error, ConnectionClosedError):
            await asyncio.wait([self._task], timeout=_ERROR_WAIT_SECONDS)
        return self._error or self._convert_error(error)

    def _convert_error(self, error: Exception) -> ArdorError:
        config, is_user_supplied = self._server
        if isinstance(error, TimeoutError):
            timeout_seconds = self._fetcher.settings.timeout_seconds
            reason = f"no response within fetch.timeout_seconds ({timeout_seconds:g})"
            return HostUnreachable(f"the server of {self._identifier} failed: {reason}")
        converted = convert_session_error(error)
        if isinstance(converted, Unauthenticated) and is_user_supplied:
            return Unauthenticated(f"{converted}; check the headers of {config.name} in its config")
        if isinstance(converted, Unauthenticated):
            return create_credential_error(self._identifier, config.url, str(converted))
        if isinstance(converted, HostUnreachable):
            return HostUnreachable(f"the server of {self._identifier} failed: {converted}")
        return converted


def _is_server_error(error: Exception) -> bool:
    """Return True if `error` is a JSON-RPC error response, and not a failure of the transport."""
    is_transport_error = isinstance(error, ConnectionClosedError | SessionNotFoundError)
    return isinstance(error, MCPError) and not is_transport_error and error.message != _HTTP_ERROR
