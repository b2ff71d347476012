"""`ardor audit`."""

import json
from typing import Annotated, Literal
from urllib.parse import quote

import typer

from ardor.catalog.serialization import Json, parse_time
from ardor.cli.connection import LONG_TIMEOUT_SECONDS, inject_client
from ardor.cli.options import JsonOption
from ardor.cli.terminal import (
    ellipsize_text,
    print_fields,
    print_json,
    print_line,
    print_table,
)
from ardor.client import Client
from ardor.errors import ArdorError
from ardor.policy.authorization import format_caller

_EXPORT_PAGE_SIZE = 1000
_MAX_SUMMARY_LENGTH = 160

audit_app = typer.Typer(help="Read, export and verify the audit trail.", no_args_is_help=True)

SinceOption = Annotated[
    str | None, typer.Option(metavar="TIME", help="Such as 2027-01-31, in UTC.")
]


@audit_app.command("list")
@inject_client
def list_records(
    client: Client,
    kind: Literal["search", "act"] = "search",
    caller: Annotated[str | None, typer.Option(help="An ID, or part of an ID or a name.")] = None,
    contains: Annotated[str | None, typer.Option(help="Text in the query or the event.")] = None,
    tool: Annotated[str | None, typer.Option(help="Searches that led to a call of it.")] = None,
    empty: Annotated[bool, typer.Option("--empty", help="Searches that found nothing.")] = False,
    since: SinceOption = None,
    limit: Annotated[int, typer.Option("--limit", "-n")] = 50,
    as_json: JsonOption = False,
) -> None:
    """List searches or audit events (--kind act), newest first."""
    params = {"kind": kind, "caller": caller, "contains": contains, "empty": empty, "limit": limit}
    records = client.request(
        "GET", "/admin/audit", params=params | {"tool": tool, "since": _parse_since_option(since)}
    )
    if as_json:
        return print_json(records)
    rows = (
        (record["id"], record["at"], _format_record_caller(record), _summarize_record(record))
        for record in records
    )
    print_table(("Id", "At", "Caller", "What"), rows)


@audit_app.command("show")
@inject_client
def show_record(client: Client, id: str, as_json: JsonOption = False) -> None:
    """Show one audit event, or one search from its query to its outcome."""
    record = client.request("GET", f"/admin/audit/{quote(id, safe='')}")
    if as_json:
        return print_json(record)
    results, outcomes = record.pop("results", []), record.pop("outcomes", [])
    print_fields(record)
    if results:
        print_line("")
        rows = (
            (
                result["score"],
                f"{result['identifier']} {result.get('name', '')}".rstrip(),
                result.get("source", ""),
            )
            for result in results
        )
        print_table(("Score", "Returned", "Source"), rows)
    if outcomes:
        print_line("")
        columns = {"at": "At", "outcome": "Outcome", "identifier": "Identifier"}
        if any("tool" in outcome for outcome in outcomes):
            columns |= {"tool": "Tool", "argumentsDigest": "Arguments"}
        columns |= {"latencyMs": "ms", "detail": "Detail"}
        cells = ([outcome.get(name, "") for name in columns] for outcome in outcomes)
        print_table(tuple(columns.values()), cells)


@audit_app.command("export")
@inject_client
def export_records(
    client: Client, kind: Literal["search", "act"] | None = None, since: SinceOption = None
) -> None:
    """Write the records as JSON Lines: audit events, then searches, each newest first."""
    for record_kind in [kind] if kind else ["act", "search"]:
        params = {
            "kind": record_kind,
            "since": _parse_since_option(since),
            "limit": _EXPORT_PAGE_SIZE,
        }
        while records := client.request("GET", "/admin/audit", params=params):
            for record in records:
                print_json(record, indent=None)
            params["before"] = records[-1]["id"]


@audit_app.command("verify")
@inject_client
def verify_chain(
    client: Client,
    head: Annotated[str | None, typer.Option(help="A head exported earlier.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Check the hash chain of audit events. Exits 1 if it is broken."""
    check = client.request(
        "GET", "/admin/audit/verify", params={"head": head}, timeout=LONG_TIMEOUT_SECONDS
    )
    if as_json:
        print_json(check)
    if check["fault"]:
        raise ArdorError(f"the audit chain is broken: {check['fault']}")
    if not as_json:
        print_line(
            f"The chain of {check['acts']:,} audit events is intact. Its head is {check['head']}",
            "green",
        )


@audit_app.command("head")
@inject_client
def print_chain_head(client: Client) -> None:
    """Print the chain's head, to store elsewhere and pass to `verify --head`."""
    print_line(client.request("GET", "/admin/audit/verify", timeout=LONG_TIMEOUT_SECONDS)["head"])


def _parse_since_option(text: str | None) -> str | None:
    timestamp = parse_time(text)
    if text and timestamp is None:
        raise typer.BadParameter(
            f"expected a time like 2027-01-31 or 2027-01-31T09:00Z, not {text!r}",
            param_hint="--since",
        )
    return timestamp.isoformat() if timestamp else None


def _format_record_caller(record: Json) -> str:
    return format_caller(record["caller"], record.get("detail", record).get("callerName"))


def _summarize_record(record: Json) -> str:
    if record["kind"] == "act":
        detail = json.dumps(record["detail"], ensure_ascii=False)
        return f"{record['action']} {ellipsize_text(detail, _MAX_SUMMARY_LENGTH)}"
    if record.get("direct"):
        return "a tool call without a search"
    query = ellipsize_text(record["text"] or "(not recorded)", _MAX_SUMMARY_LENGTH)
    return f"{len(record['results'])} results for {query}"
