"""The registry tools as an MCP server, built on the official SDK, which is slow to import."""

from collections.abc import Callable
from typing import Any

from mcp import types
from mcp.server.context import ServerRequestContext
from mcp.server.lowlevel import Server
from mcp.server.stdio import stdio_server
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from mcp.shared.exceptions import MCPError
from starlette.types import ASGIApp, Receive, Scope, Send

from ardor import __version__
from ardor.catalog.serialization import Json
from ardor.catalog.wire import WireModel
from ardor.client import model_output
from ardor.client.tools import (
    REGISTRY_DESCRIPTION,
    TOOLS,
    RegistryReader,
    call_tool,
    get_tool_description,
)
from ardor.errors import ArdorError

McpRequestContext = ServerRequestContext[Any]


async def serve_stdio(registry: RegistryReader) -> None:
    """Serve the tools of `registry` on stdin and stdout until stdin closes."""
    server = _create_server(lambda _: registry)
    async with stdio_server() as (read_stream, write_stream):
        await server.run(read_stream, write_stream, server.create_initialization_options())


def create_mcp_app(max_bytes: int) -> ASGIApp:
    """Return a stateless streamable HTTP app, so that any replica can handle any request.

    The app reads the caller's `RegistryReader` from the ASGI scope, and relies on the server's
    middleware for the `Host` check. `max_bytes` limits the request body.
    """
    server = _create_server(lambda context: context.request.scope["reader"])  # type: ignore[union-attr]

    async def handle_request(scope: Scope, receive: Receive, send: Send) -> None:
        manager = StreamableHTTPSessionManager(
            server, json_response=True, stateless=True, max_request_body_size=max_bytes
        )
        async with manager.run():
            await manager.handle_request(scope, receive, send)

    return handle_request


def _create_server(get_registry: Callable[[McpRequestContext], RegistryReader]) -> Server[Any]:
    annotations = types.ToolAnnotations(read_only_hint=True, destructive_hint=False)
    tools = [
        types.Tool(
            name=name,
            description=get_tool_description(tool),
            input_schema=build_input_schema(tool),
            annotations=annotations,
        )
        for name, tool in TOOLS.items()
    ]

    async def list_tools(*_: object) -> types.ListToolsResult:
        return types.ListToolsResult(tools=tools)

    async def handle_tool_call(
        context: McpRequestContext, params: types.CallToolRequestParams
    ) -> types.CallToolResult:
        try:
            output = await call_tool(get_registry(context), params.name, params.arguments or {})
        except ArdorError as error:
            message = model_output.format_error(error)
            if params.name not in TOOLS:  # the specification makes this a protocol error
                raise MCPError(types.INVALID_PARAMS, message) from None
            return types.CallToolResult(content=[types.TextContent(text=message)], is_error=True)
        text = types.TextContent(text=model_output.format_output(output))
        return types.CallToolResult(content=[text], structured_content=output)

    return Server(
        "ardor",
        version=__version__,
        instructions=REGISTRY_DESCRIPTION,
        # No argument maps to a header, so skip the per-call schema check.
        get_tool_input_schema=lambda _: None,
        on_list_tools=list_tools,
        on_call_tool=handle_tool_call,
    )


def build_input_schema(tool: type[WireModel]) -> Json:
    """Omit the titles and the duplicate description, which cost a model tokens on every turn."""
    schema = tool.model_json_schema()
    del schema["description"]
    for subschema in (schema, *schema["properties"].values()):
        del subschema["title"]
    return schema
