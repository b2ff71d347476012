"""`ardor submit`, `withdraw` and `review`."""

from collections.abc import Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Annotated, Literal

import typer

from ardor.catalog.manifest import read_manifest
from ardor.catalog.serialization import Json
from ardor.cli.connection import LONG_TIMEOUT_SECONDS, inject_client
from ardor.cli.options import JsonOption
from ardor.cli.terminal import (
    print_json,
    print_line,
    print_table,
    print_warning,
    prompt_confirmation,
)
from ardor.client import Client
from ardor.config import DEFAULT_LIMITS
from ardor.errors import InvalidArgument
from ardor.policy.authorization import format_caller

review_app = typer.Typer(help="Approve or reject held entries.", no_args_is_help=True)

IdentifiersArgument = Annotated[list[str], typer.Argument(metavar="IDENTIFIER...")]
VersionOption = Annotated[str | None, typer.Option(help="Required if several versions are held.")]
ContentsOption = Annotated[
    list[str] | None,
    typer.Option(
        "--content",
        help="The digest that `review show` printed, once for each identifier. "
        "The decision fails if the entry has changed.",
    ),
]
OverturnsOption = Annotated[
    list[int] | None,
    typer.Option(
        "--overturn",
        metavar="ID",
        help="The id of the earlier decision that this one reverses, once for each identifier.",
    ),
]


@inject_client
def submit_entries(
    client: Client,
    manifest: Annotated[Path, typer.Argument(help="A manifest with the entries.")],
    as_json: JsonOption = False,
) -> None:
    """Submit entries without hosting them. Exits 1 if any is refused."""
    with manifest.open("rb") as file:
        parsed = read_manifest(file.read(DEFAULT_LIMITS.manifest_bytes + 1))
    if parsed.errors:
        raise InvalidArgument("\n".join(f"{manifest}: {error}" for error in parsed.errors))
    response = client.request(
        "POST", "/admin/submissions", json=parsed.root, timeout=LONG_TIMEOUT_SECONDS
    )
    if as_json:
        print_json(response)
    else:
        rows = (
            (entry["identifier"], entry["state"], "; ".join(entry["reasons"]))
            for entry in response["entries"]
        )
        print_table(("Identifier", "State", "Why"), rows)
    raise typer.Exit(any(entry["state"] in ("faulty", "rejected") for entry in response["entries"]))


@inject_client
def withdraw_submission(client: Client, identifier: str, version: str = "") -> None:
    """Withdraw a submitted entry."""
    params = {"identifier": identifier, "version": version}
    client.request("DELETE", "/admin/submissions", params=params, timeout=LONG_TIMEOUT_SECONDS)
    print_line(f"Withdrew {identifier}.")


@review_app.command("list")
@inject_client
def list_reviews(
    client: Client,
    state: Literal["held", "rejected", "faulty"] = "held",
    offset: Annotated[int, typer.Option(min=0)] = 0,
    as_json: JsonOption = False,
) -> None:
    """List the entries that await review, or those that are excluded."""
    queue = client.request("GET", "/admin/reviews", params={"state": state, "offset": offset})
    if as_json:
        return print_json(queue)
    if queue["items"]:
        rows = (
            (entry["identifier"], entry["version"], "; ".join(entry["reasons"]))
            for entry in queue["items"]
        )
        print_table(("Identifier", "Version", "Why"), rows)
    print_line(f"{len(queue['items']):,} of {queue['total']:,} {state}", "dim")


@review_app.command("show")
@inject_client
def show_review(client: Client, identifier: str, as_json: JsonOption = False) -> None:
    """Show why an entry is held, and how it differs from what was approved."""
    first_pages = client.request("GET", "/admin/review", params={"identifier": identifier})
    copies = [_fetch_remaining_pages(client, copy) for copy in first_pages]
    if as_json:
        return print_json(copies)
    for copy in copies:
        _print_copy(copy)


@review_app.command("approve")
@inject_client
def approve_entries(
    client: Client,
    identifiers: IdentifiersArgument,
    reason: str = "",
    version: VersionOption = None,
    contents: ContentsOption = None,
    overturns: OverturnsOption = None,
) -> None:
    """Approve held entries. Without --content, show each one and ask for confirmation."""
    decision_ids: Sequence[int | None] | None = overturns
    if not contents:
        copies = _show_and_confirm(client, identifiers, version)
        contents = [copy["content"] for copy in copies]
        decision_ids = overturns or [(copy["decision"] or {}).get("id") for copy in copies]
    decision = {"approve": True, "reason": reason, "version": version}
    _submit_decisions(client, identifiers, contents, decision_ids, decision)


@review_app.command("reject")
@inject_client
def reject_entries(
    client: Client,
    identifiers: IdentifiersArgument,
    reason: Annotated[str, typer.Option()],
    version: VersionOption = None,
    contents: ContentsOption = None,
    overturns: OverturnsOption = None,
) -> None:
    """Reject held entries. An entry returns to the queue if its content changes."""
    decision = {"approve": False, "reason": reason, "version": version}
    _submit_decisions(client, identifiers, contents, overturns, decision)


def _fetch_remaining_pages(client: Client, copy: Json) -> Json:
    """Extend `copy` with every remaining page of its diff, and return it."""
    while copy["nextOffset"] is not None:
        params = {name: copy[name] for name in ("identifier", "content")}
        pages = client.request(
            "GET", "/admin/review", params=params | {"offset": copy["nextOffset"]}
        )
        page = next((page for page in pages if page["sourceId"] == copy["sourceId"]), pages[0])
        copy["sections"] += page["sections"]
        copy["diff"] += page["diff"]
        copy["notices"], copy["nextOffset"] = page["notices"], page["nextOffset"]
    return copy


def _print_copy(copy: Json) -> None:
    print_line(f"{copy['identifier']} {copy['version']} from {copy['source']}", "bold")
    print_line(f"{copy['state']}: {'; '.join(copy['reasons'])}", "yellow")
    print_line(f"content: {copy['content']}")
    if copy["decision"]:
        print_line(f"decision: {copy['decision']['id']}")
    for revocation in copy.get("revocations", ()):
        print_line(f"hidden even if approved, by {revocation}", "yellow")
    if rejection := copy.get("lastRejection"):
        actor = format_caller(rejection["actor"], rejection.get("actorName"))
        print_line(f"earlier content was rejected by {actor}: {rejection['reason']}", "yellow")
    if rejection_diff := copy.get("sinceRejection"):
        print_line("Changes since the rejection", "bold")
        _print_diff(rejection_diff)
        print_line("What an approval covers", "bold")
    _print_diff(copy)


def _print_diff(diff: Json) -> None:
    for notice in diff["notices"]:
        print_line(notice, "yellow")
    for section in diff["sections"]:
        print_line(f"== {section['title']}", "bold")
        for line in section["diff"][2:]:  # skip the `---` and `+++` header
            print_line(line, {"+": "green", "-": "red"}.get(line[:1], ""))


def _show_and_confirm(client: Client, identifiers: list[str], version: str | None) -> list[Json]:
    """Print the pending copy of each of `identifiers`, and return the copies once confirmed."""
    copies = [_fetch_pending_copy(client, identifier, version) for identifier in identifiers]
    for copy in copies:
        _print_copy(_fetch_remaining_pages(client, copy))
    if not prompt_confirmation("Approve what is shown?"):
        print_warning(
            "Nothing was approved. In a script, pass --content with the digest that was reviewed."
        )
        raise typer.Exit(1)
    return copies


def _fetch_pending_copy(client: Client, identifier: str, version: str | None) -> Json:
    """Return the held copy of `identifier`, or else the rejected one."""
    all_copies: list[Json] = client.request(
        "GET", "/admin/review", params={"identifier": identifier}
    )
    copies = [copy for copy in all_copies if version in (None, copy["version"])]
    for state in ("held", "rejected"):
        copies_by_digest = {copy["content"]: copy for copy in copies if copy["state"] == state}
        if len(copies_by_digest) > 1:
            raise InvalidArgument(f"{identifier} has several copies; pass --version or --content")
        if copies_by_digest:
            return copies_by_digest.popitem()[1]
    if reasons := [reason for copy in copies for reason in copy["reasons"]]:
        raise InvalidArgument(
            f"{identifier} has an error that no review can override: {reasons[0]}"
        )
    raise InvalidArgument(f"{identifier} is not held in that version; see `ardor review list`")


def _submit_decisions(
    client: Client,
    identifiers: list[str],
    contents: list[str] | None,
    decision_ids: Sequence[int | None] | None,
    decision: Json,
) -> None:
    for option, values in (("--content", contents), ("--overturn", decision_ids)):
        if values and len(values) != len(identifiers):
            raise InvalidArgument(f"pass {option} once for each identifier, in the same order")
    body = [
        {"identifier": identifier, "content": content, "overturns": decision_id, **decision}
        for identifier, content, decision_id in zip_longest(
            identifiers, contents or (), decision_ids or ()
        )
    ]
    for result in client.request("POST", "/admin/reviews", json=body, timeout=LONG_TIMEOUT_SECONDS):
        verb = "Approved" if decision["approve"] else "Rejected"
        print_line(f"{verb} {result['identifier']} {result['version']}".rstrip())
        for note in result.get("notes", ()):
            print_line(note, "yellow")
