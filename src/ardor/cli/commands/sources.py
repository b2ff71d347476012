"""`ardor sources`."""

from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from ardor.catalog.serialization import Json
from ardor.cli.connection import LONG_TIMEOUT_SECONDS, inject_client
from ardor.cli.options import JsonOption
from ardor.cli.terminal import StyledText, print_fields, print_json, print_line, print_table
from ardor.client import Client

sources_app = typer.Typer(help="Manage what the registry crawls.", no_args_is_help=True)

SourceArgument = Annotated[str, typer.Argument(metavar="SOURCE", help="Its location, or its id.")]

_MAX_LISTED_SUBMISSIONS = 10
_HEALTH_STYLES = {"ok": "green", "degraded": "yellow", "failing": "red", "hidden": "yellow"}


@sources_app.command("add")
@inject_client
def add_source(
    client: Client,
    source: Annotated[str, typer.Argument(help="A path, URL, domain, or mcp-registry.")],
    vouch: Annotated[bool | None, typer.Option(help="Trust it for any publisher.")] = None,
    review: Annotated[bool | None, typer.Option(help="Hold its entries for review.")] = None,
    publish: Annotated[bool | None, typer.Option(help="List them in ard.json.")] = None,
    group: Annotated[list[str] | None, typer.Option(help="Show them to these groups only.")] = None,
    allow_host: Annotated[
        list[str] | None, typer.Option(help="Follow links to these hosts only.")
    ] = None,
    credential_env: Annotated[
        str | None, typer.Option(help="The server's environment variable that holds its token.")
    ] = None,
    publisher: Annotated[
        str | None, typer.Option(metavar="DOMAIN", help="The publisher of a directory's skills.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Add a source, or change its options, and crawl it.

    An omitted option keeps its value. An empty value clears one: --allow-host ''.
    """
    supplied_options = {
        "location": resolve_location(source),
        "vouch": vouch,
        "review": review,
        "publish": publish,
        "groups": group and [name for name in group if name],
        "allow_hosts": allow_host and [host for host in allow_host if host],
    }
    options: Json = {name: value for name, value in supplied_options.items() if value is not None}
    for name, value in (("credential_env", credential_env), ("publisher", publisher)):
        if value is not None:
            options[name] = value or None
    added_source = client.request(
        "POST", "/admin/sources", json=options, timeout=LONG_TIMEOUT_SECONDS
    )
    (print_json if as_json else _print_source)(added_source)


@sources_app.command("list")
@inject_client
def list_sources(client: Client, as_json: JsonOption = False) -> None:
    """List the sources and their health."""
    (print_json if as_json else _print_sources)(client.request("GET", "/admin/sources"))


@sources_app.command("show")
@inject_client
def show_source(client: Client, source: SourceArgument, as_json: JsonOption = False) -> None:
    """Show what was fetched, refused or held, and why."""
    details = client.request("GET", "/admin/source", params={"location": resolve_location(source)})
    (print_json if as_json else _print_source)(details)


@sources_app.command("remove")
@inject_client
def remove_source(client: Client, source: SourceArgument) -> None:
    """Remove a source and its entries."""
    params = {"location": resolve_location(source)}
    client.request("DELETE", "/admin/source", params=params, timeout=LONG_TIMEOUT_SECONDS)
    print_line(f"Removed {source}.")


@sources_app.command("refresh")
@inject_client
def refresh_sources(
    client: Client,
    sources: Annotated[list[str] | None, typer.Argument(help="By default all.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Crawl now, ignoring back-off, and wait until the crawl finishes."""
    body = {"locations": [resolve_location(source) for source in sources or ()]}
    refreshed_sources = client.request(
        "POST", "/admin/sources/refresh", json=body, timeout=LONG_TIMEOUT_SECONDS
    )
    (print_json if as_json else _print_sources)(refreshed_sources)


def resolve_location(text: str) -> str:
    """Make `text` absolute if it is an existing path, since the server may run elsewhere."""
    with suppress(OSError, RuntimeError):  # too long for a path, or `~` has no home directory
        if text and "://" not in text and (path := Path(text).expanduser()).exists():
            return str(path.absolute())
    return text


def _print_sources(sources: list[Json]) -> None:
    if not sources:
        return print_line("There are no sources. Add one with `ardor sources add`.")
    # Each submitted or imported entry is a source, so thousands could hide the others.
    submissions = [
        item for item in sources if (item["kind"], item["health"]) == ("submission", "ok")
    ]
    omitted_ids = {item["id"] for item in submissions if len(submissions) > _MAX_LISTED_SUBMISSIONS}
    rows = (
        (
            source["id"],
            source["location"],
            StyledText(source["health"], _HEALTH_STYLES.get(source["health"], "")),
            f"{source['entries']:,}",
            source["triedAt"] or "",
        )
        for source in sources
        if source["id"] not in omitted_ids
    )
    print_table(("Id", "Source", "Health", "Entries", "Last tried"), rows)
    if omitted_ids:
        print_line(f"{len(omitted_ids):,} healthy submissions are omitted; --json lists them.")
    for source in sources:
        if source.get("error"):
            print_line(f"Source {source['id']}: {source['error']}", "yellow")


def _print_source(source: Json) -> None:
    _print_sources([source])
    print_fields({name: value for name, value in source["options"].items() if name != "location"})
    if source["hidden"]:
        print_line(f"Hidden: {source['hidden']}", "yellow")
    tables = {
        ("Fetch", "URL", "Detail"): [
            (event["outcome"], event["url"], event.get("detail", "")) for event in source["events"]
        ],
        ("Finding", "Where", "Message"): [
            (
                finding["severity"],
                f"{finding['manifest']}:{finding['line'] or ''}",
                f"{finding['message']}. {finding['mend']}",
            )
            for finding in source["findings"]
            if finding["severity"] != "advice"
        ],
        ("Not served", "Identifier", "Why"): [
            (entry["state"], entry["identifier"], "; ".join(entry["reasons"]))
            for entry in source["withheld"]
        ],
    }
    for headings, rows in tables.items():
        if rows:
            print_line("")
            print_table(headings, rows)
