"""The services that the agent calls. They use the official SDKs and do not depend on Ardor."""

import json
import secrets
from pathlib import Path

from a2a.client.card_resolver import parse_agent_card
from a2a.helpers import new_data_message
from a2a.server.agent_execution import AgentExecutor, RequestContext
from a2a.server.events import EventQueue
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.routes import create_jsonrpc_routes
from a2a.server.tasks import InMemoryTaskStore
from a2a.utils.errors import TaskNotCancelableError
from mcp.server import MCPServer
from mcp.server.mcpserver import Context
from mcp.server.transport_security import TransportSecuritySettings
from starlette.applications import Starlette

FARE = 1240.00


def create_expense_server(token: str, reports: list[tuple[float, str]]) -> MCPServer:
    """Return Acme's MCP server, which requires `token` and appends to `reports`."""
    server = MCPServer("expenses", log_level="WARNING")

    def require_token(context: Context) -> None:
        authorization = context.request_context.request.headers.get("authorization", "")
        if not secrets.compare_digest(authorization, f"Bearer {token}"):
            raise PermissionError("the token is wrong")

    @server.tool()
    def file_expense(amount: float, purpose: str, context: Context) -> str:
        """File an expense report."""
        require_token(context)
        reports.append((amount, purpose))
        return f"report {len(reports)} filed: {amount:.2f} for {purpose}"

    @server.tool()
    def list_expenses(context: Context) -> str:
        """List all filed expenses."""
        require_token(context)
        return ", ".join(f"{amount:.2f} for {purpose}" for amount, purpose in reports)

    return server


def create_expense_app(server: MCPServer) -> Starlette:
    security = TransportSecuritySettings(allowed_hosts=["acme.example"])
    return server.streamable_http_app(
        stateless_http=True, json_response=True, transport_security=security
    )


def create_flight_agent(bookings: list[str]) -> Starlette:
    """Return Skyways' A2A agent, which appends each request to `bookings`."""

    class BookingExecutor(AgentExecutor):
        async def execute(self, context: RequestContext, event_queue: EventQueue) -> None:
            bookings.append(context.get_user_input())
            booking = {"reference": f"SKY-{len(bookings):04}", "fare": FARE}
            await event_queue.enqueue_event(new_data_message(booking))

        async def cancel(self, context: RequestContext, event_queue: EventQueue) -> None:
            raise TaskNotCancelableError

    card = json.loads((Path(__file__).parent / "skyways.example/flights.json").read_bytes())
    handler = DefaultRequestHandler(BookingExecutor(), InMemoryTaskStore(), parse_agent_card(card))
    return Starlette(routes=create_jsonrpc_routes(handler, "/a2a"))
