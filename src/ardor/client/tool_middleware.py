"""MCP client middleware that passes each tool of a session through a `ToolGate`."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from mcp.client import MCPMessage, SendNext

from ardor.catalog.serialization import Json, to_object, to_objects
from ardor.catalog.tools import Tool
from ardor.client.resource import GateRefusal, Resource
from ardor.client.tool_gate import ToolGate
from ardor.client.tool_monitor import ToolMonitor, is_monitor_listing


@dataclass(frozen=True)
class ToolGateMiddleware:
    """Place it before `monitor.enforce_pins`, so that rules read approved definitions only."""

    tool_gate: ToolGate
    resource: Resource
    monitor: ToolMonitor

    async def __call__(self, message: MCPMessage[Any], call_next: SendNext) -> Json:
        if message.method == "tools/call":
            return await self._call_tool(message, call_next)
        page = await call_next(message)
        if message.method != "tools/list" or is_monitor_listing.get():
            return page
        definitions = to_objects(page.get("tools"))
        tools = list(map(_convert_definition, definitions))
        names = {tool.name for tool in await self.tool_gate.filter_permitted(self.resource, tools)}
        return page | {"tools": [item for item in definitions if item["name"] in names]}

    async def _call_tool(self, message: MCPMessage[Any], call_next: SendNext) -> Json:
        name, arguments = message.params["name"], to_object(message.params.get("arguments"))
        try:
            tool = _convert_definition(await self.monitor.get_approved_tool(name))
        except GateRefusal as refusal:
            self.tool_gate.record_refusal(self.resource.result, name, arguments, refusal)
            raise
        confirm = partial(self.tool_gate.confirm_with_report, self.resource)
        async with self.tool_gate.authorize_call(
            self.resource, tool, arguments, confirm=confirm
        ) as call:
            result = await call_next(message)
            call.is_error = result.get("isError") is True
            return result


def _convert_definition(definition: Json) -> Tool:
    return Tool(definition["name"], annotations=to_object(definition.get("annotations")))
