"""`ardor import`."""

import asyncio
import os
from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

from ardor.cli.connection import connect_registry
from ardor.cli.interaction import TerminalInteraction
from ardor.cli.options import ConfigOption, DataOption, JsonOption, OfflineOption, RegistryOption
from ardor.cli.terminal import print_json, print_line, print_table, print_warning
from ardor.errors import ArdorError, HostUnreachable, InvalidArgument
from ardor.net.fetcher import Fetcher
from ardor.publish.importers.collection import (
    list_tools,
    read_candidates,
    remove_duplicates,
)
from ardor.publish.importers.server_cards import NOT_CONNECTED, Candidate
from ardor.publish.project import MCP_TOKEN_VARIABLE, ResourceConfig, load_project
from ardor.publish.submission import (
    HttpSubmissionApi,
    Submission,
    SubmissionApi,
    create_submission,
    preview_submissions,
    send_submissions,
)
from ardor.settings import Settings, load_settings

_MAX_TABLE_ROWS = 100
_MAX_WARNINGS = 20


def import_resources(
    targets: Annotated[
        list[str],
        typer.Argument(
            metavar="PATH_OR_URL...",
            help="MCP client configs, CSV files, cards, skills, directories, MCP or A2A URLs.",
        ),
    ],
    publisher: Annotated[
        str, typer.Option(metavar="DOMAIN", help="The publisher domain in every identifier.")
    ],
    yes: Annotated[bool, typer.Option("--yes", help="Start stdio servers without asking.")] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show the changes; start and store nothing.")
    ] = False,
    connect: Annotated[
        bool, typer.Option(help="Connect to the MCP servers in the files, to list their tools.")
    ] = True,
    as_json: JsonOption = False,
    registry: RegistryOption = None,
    config: ConfigOption = None,
    data: DataOption = None,
    offline: OfflineOption = False,
) -> None:
    """Register existing servers, agents, skills and APIs. Secrets become named variables.

    Exits 1 if a URL cannot be read or the registry refuses an entry.
    """
    settings = load_settings(config, data=data, offline=offline)
    publisher = load_project(None, publisher=publisher).publisher or ""
    interaction = TerminalInteraction(False if dry_run else yes or None)
    urls = [target for target in targets if target.startswith(("http://", "https://"))]
    paths = [Path(target) for target in targets if target not in urls]
    candidates = read_candidates(paths, publisher, settings.limits, interaction)
    url_candidates, url_errors = asyncio.run(_read_urls(urls, publisher, settings))
    candidates = remove_duplicates([*candidates, *url_candidates], publisher)
    if not candidates:
        raise InvalidArgument("\n".join(url_errors))
    with connect_registry(registry, settings) as client:
        api = HttpSubmissionApi(client)
        if not dry_run:  # a wrong token or publisher must fail before any command starts
            first = create_submission(candidates[0].item, publisher, settings.limits)
            preview_submissions(api, [first], lambda _: None)
        submissions = [
            create_submission(item, publisher, settings.limits, error)
            for item, error in list_tools(candidates, settings.fetch, interaction, connect=connect)
        ]
        _apply_submissions(api, submissions, interaction, dry_run=dry_run)
    _print_warnings(submissions)
    for error in url_errors:
        print_warning(f"error: {error}", "red")
    if as_json:
        print_json({"entries": list(map(_describe_submission, submissions)), "errors": url_errors})
    else:
        _print_summary(submissions, dry_run=dry_run)
    raise typer.Exit(any(item.is_refused for item in submissions) or bool(url_errors))


async def _read_urls(
    urls: list[str], publisher: str, settings: Settings
) -> tuple[list[Candidate], list[str]]:
    """Return the inputs at `urls`, and an error message for each URL that cannot be read."""
    if not urls:
        return [], []
    from ardor.publish.importers.urls import read_url

    token = os.environ.get(MCP_TOKEN_VARIABLE, "").strip()
    if token and len(urls) > 1:
        raise InvalidArgument(f"{MCP_TOKEN_VARIABLE} applies to one URL; import each separately")

    async def read_candidate(url: str) -> Candidate | str:
        try:
            resource = ResourceConfig.model_construct(mcp=url)
            return Candidate(await read_url(resource, token, publisher, fetcher, settings.limits))
        except ArdorError as error:
            return str(error)

    async with Fetcher(settings.fetch) as fetcher:
        results = await asyncio.gather(*map(read_candidate, urls))
    candidates = [result for result in results if isinstance(result, Candidate)]
    return candidates, [result for result in results if isinstance(result, str)]


def _apply_submissions(
    api: SubmissionApi,
    submissions: list[Submission],
    interaction: TerminalInteraction,
    *,
    dry_run: bool,
) -> None:
    """Preview every entry before storing any, so that a refused one changes nothing."""
    try:
        with interaction.track_progress("Comparing entries", len(submissions)) as advance:
            preview_submissions(api, submissions, advance)
    except HostUnreachable:
        if not dry_run:
            raise
        interaction.report_note("the registry is unreachable, so every entry is shown as added")
    changed = [item for item in submissions if item.is_changed]
    if changed and not dry_run:
        with interaction.track_progress("Submitting entries", len(changed)) as advance:
            send_submissions(api, changed, advance)


def _describe_submission(submission: Submission) -> dict[str, object]:
    return {
        "identifier": submission.entry["identifier"],
        "version": submission.entry.get("version", ""),
        "source": submission.source,
        "change": submission.change,
        "state": submission.state or None,
        "reasons": submission.reasons,
        "tools": submission.tool_count,
        "error": submission.error or None,
    }


def _print_warnings(submissions: list[Submission]) -> None:
    warnings = [
        f"error: {item.source} is {item.state}: {'; '.join(item.reasons)}"
        for item in submissions
        if item.is_refused
    ]
    warnings += (
        f"warning: {item.source}: "
        f"{'the stored entry is kept' if item.change == 'kept' else 'no tools were listed'}: "
        f"{item.error}"
        for item in submissions
        if item.error not in ("", NOT_CONNECTED)
    )
    for warning in warnings[:_MAX_WARNINGS]:
        print_warning(warning.replace("\n", " "))
    if (omitted_count := len(warnings) - _MAX_WARNINGS) > 0:
        print_warning(f"and {omitted_count:,} more, which --json lists")


def _print_summary(submissions: list[Submission], *, dry_run: bool) -> None:
    rows = submissions
    if len(rows) > _MAX_TABLE_ROWS:
        rows = [item for item in rows if item.change != "unchanged"]
    if 0 < len(rows) <= _MAX_TABLE_ROWS:
        print_table(
            ("Identifier", "Change", "State", "Tools"),
            (
                (item.entry["identifier"], item.change, item.state, item.tool_count or "")
                for item in rows
            ),
        )
    counts = Counter(item.change for item in submissions)
    summary = ", ".join(f"{count:,} {change}" for change, count in sorted(counts.items()))
    print_line(f"Dry run, so nothing was stored: {summary}." if dry_run else f"{summary}.", "bold")
    if held_count := sum(item.state == "held" for item in submissions):
        print_line(f"{held_count:,} held for review: see `ardor review list`.")
