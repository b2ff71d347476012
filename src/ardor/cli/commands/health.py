"""`ardor health`."""

from typing import Annotated

import typer

from ardor.catalog.serialization import Json
from ardor.cli.connection import LONG_TIMEOUT_SECONDS, inject_client
from ardor.cli.options import JsonOption
from ardor.cli.terminal import StyledText, print_json, print_line, print_table
from ardor.client import Client

_STATUS_STYLES = {"up": "green", "down": "red", "drifted": "red", "unknown": "yellow"}

health_app = typer.Typer(help="Show which endpoints are down or drifted.", no_args_is_help=True)


@health_app.command("list")
@inject_client
def list_health(client: Client, as_json: JsonOption = False) -> None:
    """List the last probe of each endpoint, problems first."""
    _print_results(client.request("GET", "/admin/health"), as_json)


@health_app.command("probe")
@inject_client
def probe_endpoints(
    client: Client,
    identifiers: Annotated[list[str] | None, typer.Argument(help="By default, all.")] = None,
    accept: Annotated[
        bool, typer.Option("--accept", help="Make the listed tools the new baseline.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Probe endpoints now. Exits 1 if one is down or has drifted."""
    body = {"identifiers": identifiers or [], "accept": accept}
    results = client.request("POST", "/admin/health/probe", json=body, timeout=LONG_TIMEOUT_SECONDS)
    _print_results(results, as_json)
    raise typer.Exit(int(any(result["status"] in ("down", "drifted") for result in results)))


def _print_results(results: list[Json], as_json: bool) -> None:
    if as_json:
        return print_json(results)
    if not results:
        return print_line("No endpoint of an entry with operator authority has been probed.")
    rows = (
        (
            StyledText(result["status"], _STATUS_STYLES.get(result["status"], "")),
            result["identifier"],
            result["since"],
            _format_detail(result),
        )
        for result in results
    )
    print_table(("Status", "Identifier", "Since", "Detail"), rows)


def _format_detail(result: Json) -> str:
    changes = (change for change in ("added", "removed", "changed") if result[change])
    drift = "; ".join(f"{change}: {', '.join(result[change])}" for change in changes)
    return drift or str(result["detail"])
