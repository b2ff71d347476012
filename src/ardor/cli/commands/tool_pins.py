"""`ardor lock accept`, and the comparison of running servers for `ardor add` and `lock check`."""

import asyncio
import json
from collections.abc import Iterable, Iterator
from difflib import unified_diff
from pathlib import Path
from typing import Annotated, NamedTuple

import typer

from ardor.catalog import media
from ardor.catalog.serialization import Json
from ardor.cli.terminal import print_line, print_warning, prompt_confirmation
from ardor.client.lock_file import MAX_CONCURRENT_CHECKS, LockFile
from ardor.client.resource import Report
from ardor.client.responses import get_identifier_key
from ardor.client.tool_pins import PendingChange, ToolPins, load_pending_changes
from ardor.errors import ArdorError, format_truncated
from ardor.gateway.bindings import ResourceBindings
from ardor.net.fetcher import Fetcher
from ardor.policy.screening import screen_entry


class LiveStatus(NamedTuple):
    """The result of comparing one running server with its approved tools."""

    violations: list[str]
    unchecked_reason: str = ""


def accept_tool_changes(
    identifiers: Annotated[
        list[str] | None, typer.Argument(help="The servers. The default is all of them.")
    ] = None,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Skip the prompts.")] = False,
) -> None:
    """Review the new and changed tools that a connection has found, and pin them."""
    keys = {get_identifier_key(identifier.strip()) for identifier in identifiers or ()}
    changes = [item for item in load_pending_changes() if not keys or item.pins.identifier in keys]
    if not changes:
        return print_line("No tool change awaits review")
    declined_count = 0
    for change in changes:
        _print_change(change)
        if yes or prompt_confirmation("Accept these tools?"):
            change.accept_tools()
            print_line(f"Pinned {', '.join(change.tools)} of {change.pins.identifier}", "green")
        else:
            declined_count += 1
    if declined_count:
        print_warning("The other tools stay withheld. In a script, pass --yes.")
        raise typer.Exit(1)


async def check_running_servers(
    reports: Iterable[Report],
    lock_file: Path,
    bindings: ResourceBindings,
    fetcher: Fetcher,
    *,
    launch: bool = False,
) -> dict[str, LiveStatus]:
    """Compare the tools of each MCP server in `reports`, which `lock_file` pins, by identifier.

    The first connection pins the tools of a card that lists none. A command requires `launch`.
    """
    pins, semaphore = LockFile(lock_file).pins, asyncio.Semaphore(MAX_CONCURRENT_CHECKS)

    async def check_server(report: Report) -> LiveStatus:
        try:
            config, _ = bindings.bind_server(report, pins[report.identifier])
            if not (config.url or launch):
                return LiveStatus([], "`ardor lock check --launch` starts its command")
            from ardor.client.mcp_session import inspect_server  # The MCP SDK loads slowly.

            async with semaphore:
                listing = await inspect_server(config, fetcher, is_user_supplied=False)
        except ArdorError as error:
            return LiveStatus([], str(error))
        violations = ToolPins.from_report(report, lock_file).compare_tools(listing.tools).violations
        return LiveStatus(
            [f"tool {format_truncated(name)}: {reason}" for name, reason in violations.items()]
        )

    servers = {report.identifier: report for report in reports if report.type == media.MCP}
    return dict(
        zip(servers, await asyncio.gather(*map(check_server, servers.values())), strict=True)
    )


def _print_change(change: PendingChange) -> None:
    previous_tools = change.pins.load_definitions()
    print_line(f"{change.pins.identifier} ({change.pins.scope})", "bold")
    for name, tool in change.tools.items():
        print_line(f"  {'changed' if name in previous_tools else 'new'} tool: {name}", "bold")
        for reason in screen_entry(tool):
            print_line(f"    screening flagged it: {reason.code}", "red")
        for line in _iter_diff_lines(previous_tools.get(name), tool):
            print_line(f"    {line}", {"+": "green", "-": "red"}.get(line[0], ""))


def _iter_diff_lines(previous: Json | None, current: Json) -> Iterator[str]:
    old_lines, new_lines = (
        json.dumps(tool, indent=2, sort_keys=True, ensure_ascii=False).split("\n") if tool else []
        for tool in (previous, current)
    )
    lines = unified_diff(old_lines, new_lines, lineterm="")
    return (line for line in lines if not line.startswith(("---", "+++", "@@")))
