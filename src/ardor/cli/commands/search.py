"""`ardor search`, `explore`, `list`, `show` and `mcp`."""

import os
import shlex
import signal
from collections import defaultdict
from collections.abc import Sequence
from typing import Annotated, Literal

import typer

from ardor.catalog import wire
from ardor.catalog.entry import RESERVED_MEMBERS
from ardor.catalog.media import get_type_label
from ardor.catalog.serialization import Json
from ardor.cli.connection import connect_registry, inject_client
from ardor.cli.options import ConfigOption, DataOption, JsonOption, RegistryOption
from ardor.cli.terminal import (
    StyledText,
    ellipsize_text,
    print_fields,
    print_json,
    print_line,
    print_table,
    print_warning,
)
from ardor.client import Client
from ardor.client.responses import Result, has_possible_match, trim_weak_results
from ardor.settings import load_settings

_MAX_DESCRIPTION_LENGTH = 100

FiltersOption = Annotated[
    list[str] | None,
    typer.Option("--filter", metavar="KEY=VALUE", help="Repeatable; one key's values are ORed."),
]
LimitOption = Annotated[
    int, typer.Option("--limit", "-n", min=1, help="The maximum number to show.")
]
_DEFAULT_SEARCH_LIMIT = 10


@inject_client
def search_entries(
    client: Client,
    text: Annotated[str, typer.Argument(help="The task, in plain words.")],
    filters: FiltersOption = None,
    max_count: Annotated[
        int | None,
        typer.Option(
            "--limit",
            "-n",
            min=1,
            help="The maximum number. By default 10, and at most 3 weak ones.",
        ),
    ] = None,
    federation: Literal["auto", "referrals", "none"] = "auto",
    tools: Annotated[bool, typer.Option("--tools", help="Find single tools, not entries.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Find resources, or their tools, by describing a task."""
    filter, limit = _parse_filters(filters), max_count or _DEFAULT_SEARCH_LIMIT
    if tools:
        tool_results = _fetch_tools(client, text, filter, limit)
        if as_json:
            response = wire.ToolSearchResponse(results=tool_results)
            return print_json(response.model_dump(exclude_none=True))
        return _print_tools(tool_results if max_count else trim_weak_results(tool_results))
    first_page = page = client.search(text, filter, federation=federation, page_size=limit)
    results = list(page.results)
    while page.page_token and page.results and len(results) < limit:
        page_size = limit - len(results)
        page = client.search(
            text, filter, federation=federation, page_size=page_size, page_token=page.page_token
        )
        results += page.results
    del results[limit:]  # a registry may ignore `pageSize`
    if first_page.partial:
        print_warning(f"Results are missing from {', '.join(first_page.partial)}.")
    if as_json:
        referrals = {"referrals": first_page.raw["referrals"]} if first_page.referrals else {}
        return print_json(page.raw | referrals | {"results": [result.entry for result in results]})
    _print_entries(results if max_count else trim_weak_results(results))
    # The suggested command must not send the token to another registry.
    token_override = "ARDOR_TOKEN= " if os.environ.get("ARDOR_TOKEN") else ""
    for referral in first_page.referrals:
        print_line(
            f"Also try: {token_override}ardor search --registry {shlex.quote(referral.url)} ..."
        )


def _fetch_tools(
    client: Client, text: str, filter: dict[str, list[str]] | None, limit: int
) -> list[wire.ToolResult]:
    page = client.search_tools(text, filter, page_size=limit)
    results = list(page.results)
    while page.page_token and page.results and len(results) < limit:
        page = client.search_tools(text, filter, page_size=limit, page_token=page.page_token)
        results += page.results
    return results[:limit]


def _print_entries(results: list[Result]) -> None:
    has_tools = any(result.tools for result in results)
    headings = ("Name", "Type", "Identifier", "Description", *["Tools"] * has_tools)
    rows = [
        (*_format_entry_cells(result.entry), *[", ".join(result.tools)] * has_tools)
        for result in results
    ]
    _print_results(results, headings, rows)


def _print_tools(results: list[wire.ToolResult]) -> None:
    rows = [
        (
            StyledText(tool.name, "bold"),
            tool.identifier,
            ellipsize_text(tool.description, _MAX_DESCRIPTION_LENGTH),
        )
        for tool in results
    ]
    _print_results(results, ("Tool", "Identifier", "Description"), rows)


def _print_results(
    results: Sequence[Result | wire.ToolResult],
    headings: tuple[str, ...],
    rows: Sequence[tuple[object, ...]],
) -> None:
    """Print `rows` after the scores of `results`, and say so if none of them fits."""
    if not results:
        return print_line("Nothing matches.")
    if not has_possible_match(results):
        print_line("Nothing fits this task. These are the closest weak matches.", "yellow")
    scores = (
        StyledText(f"{result.score} weak", "dim") if result.match == "weak" else result.score
        for result in results
    )
    print_table(
        ("Score", *headings), ((score, *row) for score, row in zip(scores, rows, strict=True))
    )


@inject_client
def explore_facets(
    client: Client,
    fields: Annotated[
        list[str] | None, typer.Argument(help="By default type, publisher, tags.")
    ] = None,
    text: Annotated[
        str | None, typer.Option("--query", help="Count only matches of this query.")
    ] = None,
    filters: FiltersOption = None,
    limit: LimitOption = 20,
    as_json: JsonOption = False,
) -> None:
    """Count resources by the values of their fields."""
    response = client.explore(
        fields or ["type", "publisher", "tags"], text, _parse_filters(filters), limit
    )
    if as_json:
        return print_json(response.model_dump())
    for field, facet in response.facets.items():
        other_buckets = [wire.Bucket(value="(others)", count=facet.other_count)] * bool(
            facet.other_count
        )
        buckets = facet.buckets + other_buckets
        # The spec lets a registry omit a count, which is then parsed as 0.
        rows = ((bucket.value, f"{bucket.count:,}" if bucket.count else "") for bucket in buckets)
        print_table((field, "Count"), rows)
        print_line("")


@inject_client
def list_entries(
    client: Client,
    filters: Annotated[
        list[str] | None,
        typer.Option(
            "--filter",
            metavar="EXPRESSION",
            help="Such as type=a/b or \"createdAfter > '2026-01-01'\".",
        ),
    ] = None,
    order_by: Annotated[str | None, typer.Option(help="Such as 'updatedAt DESC'.")] = None,
    limit: LimitOption = 50,
    as_json: JsonOption = False,
) -> None:
    """List every version of each resource."""
    filter = " AND ".join(filters or ()) or None
    page = client.list(filter, order_by, limit)
    items, total = list(page.items), page.total
    while page.page_token and page.items and len(items) < limit:
        page = client.list(filter, order_by, limit, page.page_token)
        items += page.items
    del items[limit:]
    if as_json:
        return print_json({"items": items, "total": total})
    rows = ((*_format_entry_cells(entry)[:3], entry.get("version", "")) for entry in items)
    print_table(("Name", "Type", "Identifier", "Version"), rows)
    if total is not None:
        print_line(f"{len(items):,} of {total:,}", "dim")


@inject_client
def show_entry(
    client: Client,
    identifier: str,
    version: Annotated[str | None, typer.Option(help="By default the latest.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Show one resource."""
    entry = client.lookup(identifier, version)
    if as_json:
        return print_json(entry)
    print_line("Stated by the publisher", "dim")
    print_fields({name: value for name, value in entry.items() if name not in RESERVED_MEMBERS})
    if registry_fields := {name: entry[name] for name in RESERVED_MEMBERS if name in entry}:
        print_line("Reported by the registry", "dim")
        print_fields(registry_fields)


def _parse_filters(pairs: list[str] | None) -> dict[str, list[str]] | None:
    filter = defaultdict(list)
    for pair in pairs or ():
        key, equals, value = pair.partition("=")
        if not (key.strip() and equals):
            raise typer.BadParameter(f"expected KEY=VALUE, not {pair!r}", param_hint="--filter")
        filter[key.strip()].append(value.strip())
    return dict(filter) or None


def _format_entry_cells(entry: Json) -> tuple[object, ...]:
    type_label = get_type_label(str(entry.get("type", "")))
    summary = ellipsize_text(Result(entry).description, _MAX_DESCRIPTION_LENGTH)
    return (
        StyledText(entry.get("displayName", ""), "bold"),
        type_label,
        entry["identifier"],
        summary,
    )


def serve_mcp(
    registry: RegistryOption = None, config: ConfigOption = None, data: DataOption = None
) -> None:
    """Expose a registry's searches, explore and lookup as an MCP server over stdio."""
    from ardor.client.mcp_server import serve_stdio

    signal.signal(signal.SIGINT, signal.SIG_DFL)  # a read of stdin cannot be cancelled
    # With the admin token as a fallback, a model would see the entries of every group.
    with connect_registry(registry, load_settings(config, data=data), admin=False) as client:
        client.loop.run_coroutine(serve_stdio(client.aio))
