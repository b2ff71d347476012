"""`ardor overview` and `ardor learning`."""

from typing import Annotated

import typer

from ardor.cli.connection import LONG_TIMEOUT_SECONDS, inject_client
from ardor.cli.options import JsonOption
from ardor.cli.terminal import ellipsize_text, print_json, print_line, print_table
from ardor.client import Client

_MAX_QUERY_LENGTH = 160

learning_app = typer.Typer(help="Reset what search has learned from use.", no_args_is_help=True)


@inject_client
def show_overview(
    client: Client,
    days: Annotated[float, typer.Option(help="How far back to count.")] = 7,
    as_json: JsonOption = False,
) -> None:
    """Show the searches that nothing served, and the most used tools."""
    overview = client.request(
        "GET", "/admin/overview", params={"days": days}, timeout=LONG_TIMEOUT_SECONDS
    )
    if as_json:
        return print_json(overview)
    search_count, unmet_count = overview["searchCount"], overview["unmetCount"]
    print_line(f"Searches: {search_count:,}. Without a strong match: {unmet_count:,}.", "bold")
    if queries := overview["unmetDemand"]:
        print_line("")
        query_rows = (
            (query["searchCount"], ellipsize_text(query["text"], _MAX_QUERY_LENGTH))
            for query in queries
        )
        print_table(("Searches", "Unmet demand"), query_rows)
    if tools := overview["topTools"]:
        print_line("")
        columns = "callCount", "successCount", "tool", "identifier"
        tool_rows = ([tool[name] for name in columns] for tool in tools)
        print_table(("Calls", "Succeeded", "Tool", "Identifier"), tool_rows)


@learning_app.command("reset")
@inject_client
def reset_learning(
    client: Client,
    identifier: Annotated[
        str | None, typer.Argument(help="Only this entry and its tools. By default, all.")
    ] = None,
    caller: Annotated[
        str | None, typer.Option(help="Only this caller, as `ardor audit list` shows it.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Discard what search has learned from successful calls. The audit trail is unchanged."""
    body = {"identifier": identifier, "caller": caller}
    result = client.request(
        "POST", "/admin/learning/reset", json=body, timeout=LONG_TIMEOUT_SECONDS
    )
    if as_json:
        return print_json(result)
    print_line(f"Successes discarded: {result['deletedCount']:,}.")
