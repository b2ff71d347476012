"""`ardor set`, `why`, `revoke`, `revocations` and `policy test`."""

from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Literal

import typer

from ardor.catalog.entry import INVENTORY_FIELDS, RevocationKind
from ardor.catalog.serialization import Json
from ardor.cli.commands.sources import resolve_location
from ardor.cli.connection import LONG_TIMEOUT_SECONDS, connect_registry, inject_client
from ardor.cli.options import ConfigOption, JsonOption
from ardor.cli.terminal import StyledText, print_fields, print_json, print_line, print_table
from ardor.client import Client
from ardor.config import read_text
from ardor.errors import InvalidArgument
from ardor.settings import load_settings

_TOP_LEVEL_FIELDS = ("lifecycle", "successor", "groups", "publish")


_PREVIEW_TIMEOUT_SECONDS = 600

_CASE_LABELS = {True: StyledText("ok", "green"), False: StyledText("FAILED", "red")}

revocations_app = typer.Typer(help="List and undo revocations.", no_args_is_help=True)

policy_app = typer.Typer(help="Test a policy before it takes effect.", no_args_is_help=True)


@inject_client
def set_fields(
    client: Client,
    identifier: str,
    lifecycle: Literal["testing", "stable", "deprecated", "retired"] | None = None,
    successor: Annotated[str | None, typer.Option(help="The identifier that replaces it.")] = None,
    group: Annotated[list[str] | None, typer.Option(help="Show it to these groups only.")] = None,
    publish: Annotated[
        bool | None, typer.Option(help="List it in the registry's ard.json.")
    ] = None,
    inventory: Annotated[
        list[str] | None, typer.Option(metavar="FIELD=VALUE", help=", ".join(INVENTORY_FIELDS))
    ] = None,
    unset: Annotated[
        list[str] | None, typer.Option(metavar="FIELD", help="Remove an override.")
    ] = None,
    reason: str = "",
) -> None:
    """Set an entry's lifecycle, groups or inventory fields. Crawls do not change them."""
    supplied_fields = zip(_TOP_LEVEL_FIELDS, (lifecycle, successor, group, publish), strict=True)
    body: Json = {name: value for name, value in supplied_fields if value is not None}
    for pair in inventory or ():
        if "=" not in pair:
            message = f"expected FIELD=VALUE, not {pair!r}"
            raise typer.BadParameter(message, param_hint="--inventory")
    fields: Json = dict(pair.split("=", 1) for pair in inventory or ())
    for name in unset or ():
        (body if name in _TOP_LEVEL_FIELDS else fields)[name] = None
    body |= {
        "identifier": identifier,
        "reason": reason,
        **({"inventory": fields} if fields else {}),
    }
    print_fields(
        client.request("POST", "/admin/overrides", json=body, timeout=LONG_TIMEOUT_SECONDS)
    )


@inject_client
def explain_entry(
    client: Client,
    identifier: str,
    query: Annotated[str | None, typer.Option(help="Also explain its rank for this text.")] = None,
    group: Annotated[list[str] | None, typer.Option(help="As a reader in these groups.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Explain an entry's visibility and rank."""
    params = {"identifier": identifier, "query": query, "group": group}
    explanation = client.request("GET", "/admin/why", params=params)
    if as_json:
        return print_json(explanation)
    if not explanation["copies"]:
        print_line(
            "No source lists it. `ardor sources show` has the entries that could not be read."
        )
        for revocation in explanation["revocations"]:
            print_line(f"  {revocation}")
    for copy in explanation["copies"]:
        _print_copy(copy)
    for decision in explanation["decisions"]:
        verb = "Approved" if decision["approved"] else "Rejected"
        print_line(f"{verb} by {decision['by']} at {decision['at']} {decision['reason']}")
    if explanation["override"]:
        print_fields({"set by an operator": explanation["override"]})
    if "ranking" in explanation:
        _print_ranking(explanation["ranking"])


def _print_copy(copy: Json) -> None:
    version = f"version {copy['version']} " if copy["version"] else ""
    print_line(
        f"{copy['state']}: {version}from {copy['source']}",
        "green" if copy["state"] == "served" else "yellow",
    )
    check_summary = ", ".join(
        f"{name} {copy['ardor'][name]}" for name in ("authority", "signature", "digest")
    )
    notes = copy["verdict"].get("notes", ())
    claims = [
        f"claimed {note['name']}: {note['detail']}"
        for note in notes
        if note["outcome"] == "claimed"
    ]
    for line in (*copy["reasons"], check_summary, *claims):
        print_line(f"  {line}")


def _print_ranking(ranking: Json) -> None:
    if ranking["rank"]:
        print_line(f"Rank {ranking['rank']}, with a score of {ranking['score']}.", "bold")
        if match := ranking.get("match"):
            print_line(f"It is a {match} match.")
    elif ranking["searchable"]:
        print_line("The entry is below the relevance cutoff, or ranks after 1,000.", "bold")
    else:
        print_line("The entry is excluded from this caller's searches.", "bold")
    print_fields({name: round(value, 3) for name, value in ranking["parts"].items()})
    if learned := ranking.get("learned"):
        print_line(f"Learned from use: {_format_learned(learned)}.")
    if ranking["ahead"]:
        print_table(
            ("Ahead of it", "Score"),
            ((entry["identifier"], entry["score"]) for entry in ranking["ahead"]),
        )
    if tools := ranking.get("tools"):
        rows = (
            (
                tool["name"],
                tool["rank"],
                tool["score"],
                tool["match"],
                _format_learned(tool.get("learned")),
            )
            for tool in tools
        )
        print_table(("Its tools", "Rank among tools", "Score", "Match", "Learned"), rows)


def _format_learned(learned: Json | None) -> str:
    return "successes {successCount}, callers {callerCount}".format_map(learned) if learned else ""


@inject_client
def create_revocation(
    client: Client,
    target: Annotated[str, typer.Argument(metavar="IDENTIFIER", help="Or a value of --kind.")],
    reason: Annotated[str, typer.Option(help="Recorded, and sent to clients.")],
    kind: Annotated[
        RevocationKind, typer.Option(help="`source` and `upstream` quarantine.")
    ] = "identifier",
    version: Annotated[str, typer.Option(help="Revoke this version only.")] = "",
    tool: Annotated[str | None, typer.Option(metavar="NAME", help="Revoke this tool only.")] = None,
    public: Annotated[
        bool, typer.Option("--public", help="Show it to every reader, whatever it covers.")
    ] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show what it would hide.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Revoke a resource or one tool. It is no longer served once this command returns."""
    selector = {
        "kind": kind,
        "value": resolve_location(target) if kind == "source" else target,
        "version": version,
        **({} if tool is None else {"tool": tool}),
    }
    if dry_run:
        response = client.request("GET", "/admin/revocations/preview", params=selector)
    else:
        body = selector | {"reason": reason} | ({"public": True} if public else {})
        response = client.request(
            "POST", "/admin/revocations", json=body, timeout=LONG_TIMEOUT_SECONDS
        )
    if as_json:
        return print_json(response)
    for entry in response["entries"]:
        print_line(f"{entry['identifier']} {entry['version']}".rstrip(), "dim")
    count = f"{response['count']:,}"
    if dry_run:
        print_line(f"Entries that this would {'affect' if tool else 'hide'}: {count}.")
    else:
        effect = "affected" if tool else "hidden"
        print_line(f"Revoked {_format_target(response)}. Entries {effect}: {count}.")
    for note in response.get("notes", ()):
        print_line(note, "yellow")
    if not dry_run:
        print_line(f"To undo it: ardor revocations undo {response['id']}")


def _format_target(revocation: Json) -> str:
    tool = f"{revocation['tool']} of " if "tool" in revocation else ""
    return f"{revocation['kind']} {tool}{revocation['value']}"


@revocations_app.command("list")
@inject_client
def list_revocations(client: Client, as_json: JsonOption = False) -> None:
    """List every revocation, the latest first."""
    revocations = client.request("GET", "/admin/revocations")
    if as_json:
        return print_json(revocations)
    columns = ("id", "kind", "value", "version", "tool", "reason", "by", "revokedAt", "undoneAt")
    rows = ([revocation.get(name, "") for name in columns] for revocation in revocations)
    headers = ("Id", "Kind", "Value", "Version", "Tool", "Reason", "By", "Revoked", "Undone")
    print_table(headers, rows)


@revocations_app.command("undo")
@inject_client
def undo_revocation(client: Client, id: int) -> None:
    """Undo a revocation or a quarantine."""
    revocation = client.request("DELETE", f"/admin/revocations/{id}", timeout=LONG_TIMEOUT_SECONDS)
    print_line(f"The {_format_target(revocation)} is no longer revoked.")
    for note in revocation.get("notes", ()):
        print_line(note, "yellow")


@policy_app.command("test")
def run_policy_tests(
    file: Annotated[Path, typer.Argument(help="A policy file, with its example cases.")],
    registry: Annotated[
        str | None,
        typer.Option(
            envvar="ARDOR_REGISTRY",
            metavar="URL",
            help="Also show what the policy would hide in this registry.",
        ),
    ] = None,
    config: ConfigOption = None,
    as_json: JsonOption = False,
) -> None:
    """Compile the rules and run the example cases. Exits 1 if a case fails."""
    from ardor.policy.rules import run_cases

    text = read_text(file)
    try:
        results = run_cases(text, datetime.now(UTC))
    except InvalidArgument as error:
        raise InvalidArgument(f"{file}: {error}") from None
    cases: list[Json] = [result.to_json() for result in results]
    report: Json = {"passed": all(result.passed for result in results), "cases": cases}
    if registry:
        report["preview"] = _fetch_preview(registry, config, text)
    if as_json:
        print_json(report)
    else:
        _print_cases(cases)
        if registry:
            _print_preview(report["preview"])
    raise typer.Exit(0 if report["passed"] else 1)


def _fetch_preview(registry: str, config: Path | None, text: str) -> Json:
    with connect_registry(registry, load_settings(config)) as client:
        preview: Json = client.request(
            "POST", "/admin/policy/preview", json={"policy": text}, timeout=_PREVIEW_TIMEOUT_SECONDS
        )
    return preview


def _print_cases(cases: list[Json]) -> None:
    if not cases:
        print_line("The rules compile. The file has no [[cases]].")
        return
    print_table(
        ("", "Case", "Outcome"),
        (
            (_CASE_LABELS[case["passed"]], case["name"], _format_case_outcome(case))
            for case in cases
        ),
    )
    print_line(f"{sum(case['passed'] for case in cases)} of {len(cases)} cases pass.")
    for case in cases:
        if passes := case["passesOnEmptyFields"]:
            print_line(
                f"Case {case['name']!r} passes only on empty fields: {_format_passes(passes)}"
            )


def _format_passes(passes: list[Json]) -> str:
    return "; ".join(f"{item['rule']} ({', '.join(item['fields'])})" for item in passes)


def _format_case_outcome(case: Json) -> str:
    if case["passed"]:
        return " ".join([case["outcome"], *(f"({reason['rule']})" for reason in case["reasons"])])
    reasons = "".join(f" ({reason['rule']}: {reason['message']})" for reason in case["reasons"])
    expected_rules = f" by {', '.join(case['expectedRules'])}" if case["expectedRules"] else ""
    return f"expected {case['expected']}{expected_rules}, got {case['outcome']}{reasons}"


def _print_preview(preview: Json) -> None:
    print_line(
        f"Of {preview['total']:,} entries, this policy would hide {preview['hiddenCount']:,} "
        f"and reveal {preview['revealedCount']:,}."
    )
    if hidden := preview["hidden"]:
        rows = ((item["identifier"], item["version"], ", ".join(item["rules"])) for item in hidden)
        print_table(("Identifier", "Version", "Rules"), rows)
    if (omitted_count := preview["hiddenCount"] - len(hidden)) > 0:
        print_line(f"and {omitted_count:,} more")
    if tools := preview.get("hiddenTools"):
        print_line(
            f"Tools that it would hide in the other entries: {preview['hiddenToolCount']:,}."
        )
        print_table(
            ("Identifier", "Version", "Tool", "Rules"),
            (
                (item["identifier"], item["version"], item["tool"], ", ".join(item["rules"]))
                for item in tools
            ),
        )
    if passing := preview.get("passesOnEmptyFields"):
        count = preview["passesOnEmptyFieldsCount"]
        print_line(f"Entries that pass a rule only because a field is empty: {count:,}.", "yellow")
        print_table(
            ("Identifier", "Version", "Rules (empty fields)"),
            (
                (item["identifier"], item["version"], _format_passes(item["rules"]))
                for item in passing
            ),
        )
        if count > len(passing):
            print_line(f"and {count - len(passing):,} more")
