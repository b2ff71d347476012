"""`ardor validate` and `ardor verify`. Validating a local file loads no HTTP client or crawler."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Literal

import typer

from ardor.catalog.findings import Severity
from ardor.catalog.serialization import Json
from ardor.cli.options import ConfigOption, JsonOption, OfflineOption
from ardor.cli.terminal import (
    StyledText,
    escape_control_characters,
    print_json,
    print_line,
    print_lines,
    print_warning,
)
from ardor.crawl.source import Source, parse_source_location
from ardor.errors import InvalidArgument
from ardor.publish import reports
from ardor.publish.validation import ValidationReport, report_missing_catalog, validate_path
from ardor.settings import Settings, load_settings

TargetKind = Literal["registry", "catalog"]

_OUTCOME_STYLES = {
    **dict.fromkeys(("passed", "issuer verified"), "green"),
    **dict.fromkeys(("failed", "expired"), "red"),
    **dict.fromkeys(("incomplete", "claimed"), "yellow"),
}

_SEVERITY_STYLES = {
    Severity.ERROR: "red",
    Severity.WARNING: "yellow",
    Severity.ADVICE: "",
    None: "dim",
}


def validate_targets(
    targets: Annotated[
        list[str],
        typer.Argument(metavar="TARGET", help="A file, directory, URL, domain or registry."),
    ],
    strict: Annotated[
        bool, typer.Option("--strict", help="Also fail on departures from the spec.")
    ] = False,
    as_json: JsonOption = False,
    format: Annotated[
        Literal["text", "json", "sarif"] | None, typer.Option(help="By default, text.")
    ] = None,
    role: Annotated[
        TargetKind | None, typer.Option("--as", help="The kind of a URL; probed by default.")
    ] = None,
    config: ConfigOption = None,
    offline: OfflineOption = False,
) -> None:
    """Check a catalog or a registry against the spec, and give advice on discovery."""
    if as_json and format not in (None, "json"):
        raise typer.BadParameter("pass --json or --format, not both")
    settings = load_settings(config, offline=offline, locate_data=False)
    validation_reports = [
        report for target in targets for report in _validate_target(target, role, settings)
    ]
    passed = all(report.is_passing(strict=strict) for report in validation_reports)
    if format == "sarif":
        print_json(reports.build_sarif_report(validation_reports))
    elif as_json or format == "json":
        print_json(reports.build_json_report(validation_reports, strict=strict))
    else:
        for line, severity in reports.format_lines(validation_reports):
            print_line(line, _SEVERITY_STYLES[severity])
        totals = ", ".join(
            f"{name}: {count:,}"
            for name, count in reports.count_findings(validation_reports).items()
        )
        print_line(f"{'Passed' if passed else 'Failed'} ({totals})", "bold")
    raise typer.Exit(0 if passed else 1)


def _validate_target(
    target: str, role: TargetKind | None, settings: Settings
) -> list[ValidationReport]:
    if role == "registry" and "://" in target and "@" not in target:
        return _check_registry(target, settings, is_explicit=True)
    try:
        kind, location = parse_source_location(target)
    except InvalidArgument as error:
        return report_missing_catalog("TARGET" if "@" in target else target, str(error))
    if kind == "mcp-registry" or (role == "registry" and kind in ("file", "folder")):
        raise typer.BadParameter(f"{target} is not the URL of an ARD registry")
    if kind in ("file", "folder"):
        return validate_path(Path(target.strip()).expanduser(), settings.limits)

    import asyncio

    from ardor.publish.remote_validation import is_registry, validate_remote

    url = f"https://{location}/" if kind == "domain" else location
    if role == "registry" or (role is None and asyncio.run(is_registry(url, settings))):
        return _check_registry(url, settings, is_explicit=role == "registry")
    return asyncio.run(validate_remote(Source(kind, location), settings))


def _check_registry(url: str, settings: Settings, *, is_explicit: bool) -> list[ValidationReport]:
    """Run the conformance checks against `url`.

    `ARDOR_TOKEN` is sent only to `ARDOR_REGISTRY` or, if that is unset, if `is_explicit`
    (`--as registry`).
    """
    from ardor.cli.connection import get_user_token
    from ardor.errors import FetchError
    from ardor.evaluate.conformance import check_registry
    from ardor.evaluate.conformance.findings import NO_SEARCH

    token = get_user_token(url) if is_explicit or os.environ.get("ARDOR_REGISTRY") else None
    try:
        return [ValidationReport(url, check_registry(url, token, settings.fetch))]
    except FetchError as error:
        return [ValidationReport(url, [NO_SEARCH.create_finding("", str(error))])]


def verify_catalog(
    target: Annotated[str, typer.Argument(help="A file, a built site, a URL or a domain.")],
    as_json: JsonOption = False,
    config: ConfigOption = None,
    offline: OfflineOption = False,
) -> None:
    """Show each entry's authority, and check its identity, signatures, digest and attestations.

    Exits with 1 if a check fails, or if no entry could be read.
    """
    from ardor.publish.verification import verify_target

    report = verify_target(target, load_settings(config, offline=offline, locate_data=False))
    if as_json:
        print_json(report)
    else:
        _print_verification(report)
    raise typer.Exit(0 if report["ok"] else 1)


def _print_verification(report: Json) -> None:
    entries = report["entries"]
    print_lines(_format_entry_lines(entries))
    for problem in report["problems"]:
        print_warning(escape_control_characters(problem))
    if local_urls := report["takenFromFolder"]:
        key_urls = [url for url in local_urls if url.endswith("/did.json")]
        artifact_summary = (
            [f"{len(local_urls) - len(key_urls)} artifact(s)"]
            if len(local_urls) > len(key_urls)
            else []
        )
        print_line(
            f"Read from the directory, not the web: {', '.join([*key_urls, *artifact_summary])}."
        )
        print_line("Verify the domain too, once the directory is hosted.")
    if not entries:
        print_warning("error: no entry could be read", "red")
        return
    failed_count = sum(bool(entry["faults"]) for entry in entries)
    signed_count = sum(entry["signature"] == "valid" for entry in entries)
    summary = f"Entries: {len(entries)}. Validly signed: {signed_count}. Failed: {failed_count}."
    print_line(summary, "" if report["ok"] else "red")


def _format_entry_lines(entries: list[Json]) -> Iterator[list[object]]:
    manifest = None
    for entry in entries:
        if entry["manifest"] != manifest:
            manifest = entry["manifest"]
            yield [StyledText(f"In {manifest}:", "dim")]
        yield [StyledText(f"{entry['identifier']} {entry['version']}".rstrip(), "bold")]
        states = (f"{name} {entry[name]}" for name in ("authority", "signature", "digest"))
        yield [f"  {', '.join(states)}"]
        for check in entry["checks"]:
            outcome = StyledText(
                f"  {check['outcome']:<15}", _OUTCOME_STYLES.get(check["outcome"], "")
            )
            yield [outcome, f"  {check['name']}: {check['detail']}"]
