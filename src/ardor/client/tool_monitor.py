"""Keeps the comparison of an open MCP session's tools with their pins up to date."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from contextvars import ContextVar
from typing import Any

import anyio
from anyio.abc import TaskStatus
from mcp import Client
from mcp.client import MCPMessage, NotificationFilter, SendNext

from ardor.catalog.serialization import Json, to_objects
from ardor.client.mcp_session import list_all_tools
from ardor.client.resource import GateRefusal
from ardor.client.tool_definitions import PINNED_MEMBERS
from ardor.client.tool_pins import ToolComparison, ToolPins
from ardor.errors import format_truncated
from ardor.trust.verdict import Check

MAX_LISTING_AGE_SECONDS = 0.5
"""A call relies on no older listing, because many servers never send `list_changed`."""
_SUBSCRIBE_TIMEOUT_SECONDS = 2

is_monitor_listing = ContextVar("is_monitor_listing", default=False)
"""True while a monitor sends its own `tools/list`, which must not be filtered."""


class ToolMonitor:
    """Compares one session's tools with `pins` on connect, on `list_changed` and before a call.

    Pass `notification_filter` in the client's `middleware`, then enter `watch_session`.
    """

    def __init__(self, pins: ToolPins, clock: Callable[[], float] = time.monotonic) -> None:
        self.notification_filter = NotificationFilter(self._observe_notification)
        self._pins, self._clock = pins, clock
        self._client: Client
        self._lock = asyncio.Lock()
        self._comparison = ToolComparison({}, {})
        self._listed_at = -math.inf
        self._change_count = self._compared_change_count = 0

    @asynccontextmanager
    async def watch_session(self, client: Client) -> AsyncIterator[None]:
        """Subscribe to changes of the connected `client`'s tools, and run the first comparison."""
        self._client = client
        async with anyio.create_task_group() as task_group:
            if capability := client.server_capabilities.tools:
                if capability.list_changed:
                    await task_group.start(self._subscribe_to_changes)
                await self.get_comparison()
            try:
                yield
            finally:
                task_group.cancel_scope.cancel()

    async def get_comparison(self) -> ToolComparison:
        """Return the comparison, after listing the tools again if it may be out of date."""
        oldest_time, change_count = self._clock() - MAX_LISTING_AGE_SECONDS, self._change_count

        def is_current() -> bool:
            return self._listed_at >= oldest_time and self._compared_change_count >= change_count

        if not is_current():
            async with self._lock:
                if not is_current():
                    await self._compare_tools()
        return self._comparison

    async def get_approved_tool(self, name: str) -> Json:
        """Return the definition of the tool `name`. Raises `GateRefusal` unless it is approved."""
        approved, violations = await self.get_comparison()
        if name in approved:
            return approved[name]
        detail = violations.get(name, "the server does not list it")
        check = Check(f"tool {format_truncated(name)}", "failed", detail)
        raise GateRefusal(self._pins.identifier, [check])

    async def enforce_pins(self, message: MCPMessage[Any], call_next: SendNext) -> Json:
        """Client middleware that lists only approved definitions, and refuses other calls."""
        if message.method == "tools/call":
            await self.get_approved_tool(message.params["name"])
        if message.method != "tools/list" or is_monitor_listing.get():
            return await call_next(message)
        self._change_count += 1  # An explicit listing is never answered from an earlier one.
        approved = (await self.get_comparison()).approved
        page = await call_next(message)
        tools = [
            {key: tool[key] for key in tool.keys() - PINNED_MEMBERS} | approved[tool["name"]]
            for tool in to_objects(page.get("tools"))
            if tool.get("name") in approved
        ]
        return page | {"tools": tools}

    async def _compare_tools(self) -> None:
        start_time, change_count = self._clock(), self._change_count
        with is_monitor_listing.set(True):
            self._comparison = self._pins.compare_tools(await list_all_tools(self._client))
        self._listed_at, self._compared_change_count = start_time, change_count

    def _observe_notification(self, message: MCPMessage[Any]) -> MCPMessage[Any]:
        if message.method == "notifications/tools/list_changed":
            self._change_count += 1
        return message

    async def _subscribe_to_changes(self, task_status: TaskStatus[None]) -> None:
        """Hold the subscription without which a 2026-07-28 server sends no notification.

        An earlier server rejects it. If it is lost, `MAX_LISTING_AGE_SECONDS` still applies.
        """
        is_started = False
        with suppress(Exception), anyio.move_on_after(_SUBSCRIBE_TIMEOUT_SECONDS) as timeout_scope:
            async with self._client.listen(tools_list_changed=True) as subscription:
                timeout_scope.deadline, is_started = math.inf, True
                task_status.started()
                async for _ in subscription:
                    pass
        if not is_started:
            task_status.started()
