"""A real MCP server and a real A2A agent on loopback, on the official SDKs.

    with run_expense_server() as expenses, run_travel_agent() as travel:
        site.put_page("/expenses.json", expenses.card)

Each is at `http://localhost:PORT`, which the address guard allows with `allow_networks`.
"""

import socket
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field

import uvicorn
from a2a.client.card_resolver import parse_agent_card
from a2a.helpers import get_stream_response_text, new_text_message
from a2a.server.agent_execution import AgentExecutor
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.routes import create_agent_card_routes, create_jsonrpc_routes
from a2a.server.tasks import InMemoryTaskStore
from a2a.types import Role, SendMessageRequest
from mcp.server import MCPServer
from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.responses import Response

from tests.support.commands import wait_until


@dataclass
class RunningResource:
    origin: str
    card: dict = field(default_factory=dict)
    calls: list = field(default_factory=list)
    """The arguments of each call to its tool or skill."""
    requests: list = field(default_factory=list)
    """The headers of each HTTP request."""


@contextmanager
def run_resource(build_app):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        resource = RunningResource(f"http://localhost:{listener.getsockname()[1]}")
        app = build_app(resource)

        async def record_request(scope, receive, send):
            if scope["type"] == "http":
                resource.requests.append(Headers(scope=scope))
            await app(scope, receive, send)

        config = uvicorn.Config(
            record_request, log_config=None, ws="none", timeout_graceful_shutdown=1
        )
        server = uvicorn.Server(config)
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            wait_until(lambda: server.started)
            yield resource
        finally:
            server.should_exit = True
            thread.join()


def create_expense_server(calls):
    server = MCPServer("expenses", log_level="WARNING")

    @server.tool()
    def file_expense(amount: float, purpose: str) -> str:
        """File an expense report."""
        calls.append((amount, purpose))
        return f"Filed {amount:g} for {purpose}"

    return server


def run_expense_server(transport="streamable-http", token=None):
    """Run an MCP server with the tool `file_expense(amount, purpose)`, behind `token` if set."""

    def build_app(resource):
        path = "/sse" if transport == "sse" else "/mcp"
        resource.card = {
            "name": "example.acme/expenses",
            "version": "1.0.0",
            "description": "Files expense reports.",
            "remotes": [{"type": transport, "url": resource.origin + path}],
        }
        server = create_expense_server(resource.calls)
        app = server.sse_app() if transport == "sse" else server.streamable_http_app()

        async def require_token(scope, receive, send):
            is_http = scope["type"] == "http"
            if is_http and Headers(scope=scope).get("authorization") != f"Bearer {token}":
                return await Response(status_code=401)(scope, receive, send)
            return await app(scope, receive, send)

        return require_token if token else app

    return run_resource(build_app)


class _BookingExecutor(AgentExecutor):
    def __init__(self, calls):
        self._calls = calls

    async def execute(self, context, event_queue):
        self._calls.append(context.get_user_input())
        await event_queue.enqueue_event(new_text_message(f"Booked: {context.get_user_input()}"))

    async def cancel(self, context, event_queue):
        raise NotImplementedError


def run_travel_agent(executor_type=_BookingExecutor, **capabilities):
    """Run an A2A agent, which by default responds to a message with `Booked: ` and its text."""

    def build_app(resource):
        interface = {"protocolBinding": "JSONRPC", "protocolVersion": "1.0"}
        resource.card = {
            "name": "Flights",
            "description": "Books flights.",
            "version": "1.0.0",
            "supportedInterfaces": [{"url": f"{resource.origin}/a2a", **interface}],
            "capabilities": capabilities,
            "defaultInputModes": ["text/plain"],
            "defaultOutputModes": ["text/plain"],
            "skills": [
                {"id": "book", "name": "Book", "description": "Book a flight.", "tags": ["travel"]}
            ],
        }
        card = parse_agent_card(dict(resource.card))
        handler = DefaultRequestHandler(executor_type(resource.calls), InMemoryTaskStore(), card)
        routes = [*create_agent_card_routes(card), *create_jsonrpc_routes(handler, "/a2a")]
        return Starlette(routes=routes)

    return run_resource(build_app)


async def send_agent_message(agent, text):
    """Send `text` through the A2A client `agent`, and return the response text."""
    request = SendMessageRequest(message=new_text_message(text, role=Role.ROLE_USER))
    return "".join([get_stream_response_text(event) async for event in agent.send_message(request)])
