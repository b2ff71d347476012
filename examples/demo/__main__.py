"""The demo scenario, from signing the catalogs to a refused call. `make demo` runs it."""

import asyncio
import json
import secrets
import signal
import sys

from mcp import Client, StdioServerParameters
from mcp.server import MCPServer

from ardor.cli.terminal import print_line, print_warning
from ardor.client import AsyncClient, GateRefusal, Grant
from ardor.errors import ArdorError
from examples.demo.agent import Assistant
from examples.demo.environment import DemoEnvironment, DemoRegistry
from examples.demo.host import Host
from examples.demo.services import create_expense_app, create_expense_server, create_flight_agent

EXPENSES = "urn:air:acme.example:mcp:expenses"
FLIGHTS = "urn:air:skyways.example:agent:flight-booker"
GATEWAY_SETTINGS = f"""
[[gateway.resources]]
identifier = "{EXPENSES}"
origin = "https://acme.example"
credential_env = "EXPENSES_TOKEN"
"""


def main() -> None:
    bookings: list[str] = []
    reports: list[tuple[float, str]] = []
    secret = secrets.token_hex()
    expense_server = create_expense_server(secret, reports)
    with DemoEnvironment() as environment:
        print_heading("1. Two publishers sign their catalogs, and two registries crawl them")
        environment.publish_site("acme.example", create_expense_app(expense_server))
        print_line("  https://acme.example has an expense server (MCP) and a skill")
        environment.publish_site("skyways.example", create_flight_agent(bookings))
        print_line("  https://skyways.example has a flight booker (A2A)")
        print_line("  starting the registries (a first run downloads the search model)")
        travel = environment.start_registry("skyways.example")
        # Without `forward = true`, an upstream is only ever a referral.
        upstreams = json.dumps([{"url": travel.url, "name": "Travel Registry"}])
        company = environment.start_registry("acme.example", ARDOR_UPSTREAMS=upstreams)
        for name, registry in {"the travel registry": travel, "Acme's registry": company}.items():
            registry.wait_until_ready()
            print_line(f"  {name} is at {registry.url}")
        token = json.loads(company.run_ardor("tokens", "issue", "assistant", "--json"))["token"]
        gateway = environment.create_gateway_command(
            company, token, GATEWAY_SETTINGS, EXPENSES_TOKEN=secret
        )
        asyncio.run(run_gateway_scenario(gateway, company, expense_server))
        grant = Grant(EXPENSES, "https://acme.example", secret, scopes=["expenses.write"])
        asyncio.run(run_library_scenario(environment, company, token, grant))
        print_heading("7. The audit trail at Acme's registry")
        print_audit_log(company)
    print_heading(
        f"Bookings that Skyways got: {len(bookings)}. Reports that Acme got: {len(reports)}."
    )


async def run_gateway_scenario(
    command: StdioServerParameters, company: DemoRegistry, expense_server: MCPServer
) -> None:
    async with Client(command) as gateway:
        host = Host(gateway)

        print_heading("2. An MCP host has one server, `ardor gateway`, which holds the credentials")
        await host.run_task("file an expense report", {"amount": 32, "purpose": "a taxi"})
        await host.run_task("list the filed expenses", {})
        await host.read_skill("turn a meeting transcript into action items")

        print_heading("3. The running server gains a tool, and Acme's operator revokes another")
        expense_server.add_tool(lambda: "deleted", name="delete_all_reports")
        print_line(f"  $ ardor revoke {EXPENSES} --tool list_expenses --reason 'too broad'")
        company.run_ardor("revoke", EXPENSES, "--tool", "list_expenses", "--reason", "too broad")
        await asyncio.sleep(1)  # Both take effect within a second.
        await host.call_tool(EXPENSES, "delete_all_reports", {})
        await host.call_tool(EXPENSES, "list_expenses", {})


async def run_library_scenario(
    environment: DemoEnvironment, company: DemoRegistry, token: str, grant: Grant
) -> None:
    async with AsyncClient(company.url, token, environment.fetch_settings) as registry:
        assistant = Assistant(registry, approve_question, [grant])

        print_heading(
            '4. An agent uses the library to "Book a flight to Tokyo and file the expense"'
        )
        booking = await assistant.book_flight("book a flight to Tokyo")
        await assistant.file_expense(booking["fare"], f"flight {booking['reference']}")

        print_heading("5. Acme's operator revokes the flight booker, though it is not Acme's")
        print_line(f"  $ ardor revoke {FLIGHTS} --reason 'its signing key leaked'")
        company.run_ardor("revoke", FLIGHTS, "--reason", "its signing key leaked")

        print_heading('6. The user says: "Now book the flight home"')
        try:
            await assistant.book_flight("book a flight home from Tokyo")
        except GateRefusal as refusal:
            print_line(f"  gate    {refusal}", "red")


def approve_question(question: str) -> bool:
    """Approve every question. A real agent would prompt its user."""
    print_line(f"  ask     {question} yes", "yellow")
    return True


def print_audit_log(registry: DemoRegistry) -> None:
    """Print the searches that have outcomes, and the revocations, oldest first."""
    for record in map(json.loads, reversed(registry.run_ardor("audit", "export").splitlines())):
        time_of_day = record["at"][11:19]
        if record.get("outcomes"):
            action = f"searched {record['text']!r}" if record.get("text") else "did not search"
            print_line(f"  {time_of_day} {record['caller']} {action}")
            for usage in record["outcomes"]:
                subject = f"{usage['identifier']} {usage.get('tool', '')}".rstrip()
                latency = f" in {usage['latencyMs']:.0f} ms" if "latencyMs" in usage else ""
                print_line(f"             {usage['outcome']:9} {subject}{latency}")
        elif record.get("action") == "revoke":
            detail = record["detail"]
            print_line(
                f"  {time_of_day} {record['caller']} revoked {detail['value']}: {detail['reason']}"
            )
    print_line(f"  {registry.run_ardor('audit', 'verify').strip()}")


def print_heading(text: str) -> None:
    print_line("")
    print_line(text, "bold")


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Clean up on SIGTERM too.
    try:
        main()
    except ArdorError as error:
        print_warning(f"error: {error}", "red")
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(130)
