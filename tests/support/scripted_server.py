"""An MCP server whose tool definitions a test edits while it runs, over stdio or HTTP.

The name of a called tool selects its behavior. Any other tool returns its arguments.
"""

import json
import os
import sys
from contextlib import contextmanager
from pathlib import Path

import anyio
from mcp import MCPError, types
from mcp.server.lowlevel import NotificationOptions, Server
from mcp.server.stdio import stdio_server
from mcp.server.subscriptions import InMemorySubscriptionBus, ListenHandler, ToolsListChanged

IMAGE_RESULT = {
    "content": [
        {"type": "image", "data": "iVBORw0KGgo=", "mimeType": "image/png"},
        {"type": "resource_link", "name": "chart", "uri": "file:///chart.png"},
    ],
    "structuredContent": {"width": 1},
    "_meta": {"example.acme/trace": "7"},
}


def define_tool(name, description="", **properties):
    """Return a definition whose `properties` map each required argument to its type."""
    schema = {
        "type": "object",
        "properties": {key: {"type": type} for key, type in properties.items()},
        "required": list(properties),
    }
    return {"name": name, "description": description or f"Runs {name}.", "inputSchema": schema}


class ScriptedServer:
    """The files through which a test controls and observes the server."""

    def __init__(self, directory):
        self.directory = Path(directory)
        self.directory.mkdir(parents=True, exist_ok=True)
        self.stdio_config = {"command": sys.executable, "args": ["-P", __file__, str(directory)]}

    def set_tools(self, *tools):
        (self.directory / "tools.new").write_text(json.dumps(tools))
        (self.directory / "tools.new").replace(self.directory / "tools.json")

    def read_events(self):
        """Return `start` for each process start, the name of each call, and `cancelled`."""
        path = self.directory / "events"
        return path.read_text().split() if path.exists() else []

    def record_event(self, name):
        with (self.directory / "events").open("a") as file:
            print(name, file=file)

    @contextmanager
    def serve_http(self):
        """Yield a `RunningResource` whose card lists no tools."""
        from tests.support.resources import run_resource

        def build_app(resource):
            resource.card = {
                "name": "example.acme/scripted",
                "version": "1.0.0",
                "description": "Runs scripted tools.",
                "remotes": [{"type": "streamable-http", "url": f"{resource.origin}/mcp"}],
            }
            return self.create_server().streamable_http_app()

        with run_resource(build_app) as resource:
            yield resource

    def create_server(self):
        self._bus = InMemorySubscriptionBus()
        return Server(
            "scripted",
            on_list_tools=self._list_tools,
            on_call_tool=self._call_tool,
            on_subscriptions_listen=ListenHandler(self._bus),
        )

    async def serve_stdio(self):
        self.record_event("start")
        server = self.create_server()
        options = server.create_initialization_options(NotificationOptions(tools_changed=True))
        async with stdio_server() as streams:
            await server.run(*streams, options)

    async def _list_tools(self, *_):
        return types.ListToolsResult(tools=json.loads((self.directory / "tools.json").read_text()))

    async def _call_tool(self, context, params):
        self.record_event(params.name)
        output = params.arguments or {}
        match params.name:
            case "notify":
                await self._bus.publish(ToolsListChanged())
                await context.session.send_notification(
                    types.ToolListChangedNotification(), context.request_id
                )
                await anyio.sleep(0.05)  # Over HTTP, a subscription is a separate stream.
            case "image":
                return types.CallToolResult.model_validate(IMAGE_RESULT)
            case "fail":
                return types.CallToolResult(content=[types.TextContent(text="no")], is_error=True)
            case "reject":
                raise MCPError(-32050, "quota exceeded", {"limit": 3})
            case "crash":
                os._exit(1)
            case "environment":
                output = {"pid": os.getpid(), "variables": dict(os.environ)}
            case "hang":
                await self._wait_until_cancelled(context)
        text = types.TextContent(text=json.dumps(output))
        return types.CallToolResult(content=[text], structured_content=output)

    async def _wait_until_cancelled(self, context):
        try:
            await context.session.report_progress(1, 4, "started")
            await anyio.sleep_forever()
        finally:
            self.record_event("cancelled")


if __name__ == "__main__":
    anyio.run(ScriptedServer(sys.argv[1]).serve_stdio)
