"""Formats validation reports as text, JSON and SARIF 2.1.0."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from urllib.parse import quote

from ardor import __version__
from ardor.catalog.findings import Finding, Severity
from ardor.catalog.serialization import Json
from ardor.publish.validation import ValidationReport

_MAX_LINES_PER_CODE = 20

_SARIF_LEVELS = {Severity.ERROR: "error", Severity.WARNING: "warning", Severity.ADVICE: "note"}


def format_lines(reports: Sequence[ValidationReport]) -> Iterator[tuple[str, Severity | None]]:
    """Yield each finding as a `file:line:column` line, with its severity.

    The suggested fix follows the first finding of each code. Findings other than errors are
    limited to `_MAX_LINES_PER_CODE`.
    """
    counts_by_code: Counter[str] = Counter()
    for report in reports:
        for finding in report.findings:
            counts_by_code[finding.code] += 1
            if (
                counts_by_code[finding.code] > _MAX_LINES_PER_CODE
                and finding.severity is not Severity.ERROR
            ):
                continue
            summary = f"{finding.severity}: {finding.message} [{finding.code}]"
            yield f"{_format_position(report.location, finding)}: {summary}", finding.severity
            if counts_by_code[finding.code] == 1:
                yield f"    {finding.fix}", None
    error_codes = {
        finding.code
        for report in reports
        for finding in report.findings
        if finding.severity is Severity.ERROR
    }
    for code, count in counts_by_code.items():
        if count > _MAX_LINES_PER_CODE and code not in error_codes:
            yield f"{count - _MAX_LINES_PER_CODE:,} more of [{code}]; --json lists them all", None


def count_findings(reports: Sequence[ValidationReport]) -> dict[str, int]:
    """Return the number of entries, counting one in several files once, and of findings."""
    entry_keys: Counter[tuple[str, str]] = Counter()
    for report in reports:
        entry_keys |= report.entry_keys
    counts = Counter(finding.severity for report in reports for finding in report.findings)
    return {
        "entries": entry_keys.total(),
        "errors": counts[Severity.ERROR],
        "warnings": counts[Severity.WARNING],
        "advice": counts[Severity.ADVICE],
    }


def build_json_report(reports: Sequence[ValidationReport], *, strict: bool) -> Json:
    """Build the output of `ardor validate --json`. With `strict`, a warning is a failure."""
    return {
        "valid": all(report.is_passing(strict=strict) for report in reports),
        "strict": strict,
        **count_findings(reports),
        "checked": [report.location for report in reports],
        "publisherManifests": {
            identifier: contributor
            for report in reports
            for identifier, contributor in report.publisher_contributors.items()
        },
        "findings": [
            {
                "location": report.location,
                "line": finding.line,
                "column": finding.column,
                "pointer": finding.pointer,
                "severity": finding.severity,
                "code": finding.code,
                "message": finding.message,
                "mend": finding.fix,
            }
            for report in reports
            for finding in report.findings
        ],
    }


def build_sarif_report(reports: Sequence[ValidationReport]) -> Json:
    """Build a SARIF log with one run, and one rule for each finding code."""
    findings_by_code = {finding.code: finding for report in reports for finding in report.findings}
    rules = [
        {
            "id": code,
            "shortDescription": _build_sarif_message(code.replace("-", " ").capitalize()),
            "help": _build_sarif_message(finding.fix),
            "defaultConfiguration": {"level": _SARIF_LEVELS[finding.severity]},
        }
        for code, finding in sorted(findings_by_code.items())
    ]
    run = {
        "tool": {"driver": {"name": "ardor", "version": __version__, "rules": rules}},
        "columnKind": "unicodeCodePoints",
        "results": [
            _build_sarif_result(finding, uri)
            for report in reports
            for uri in [_convert_to_uri(report.location)]
            for finding in report.findings
        ],
    }
    schema = "https://json.schemastore.org/sarif-2.1.0.json"
    return {"$schema": schema, "version": "2.1.0", "runs": [run]}


def _format_position(location: str, finding: Finding) -> str:
    if not finding.line:
        return f"{location} {finding.pointer}".rstrip()
    return f"{location}:{finding.line}:{finding.column or 1}"


def _build_sarif_result(finding: Finding, uri: str) -> Json:
    region = {"startLine": finding.line or 1, "startColumn": finding.column or 1}
    return {
        "ruleId": finding.code,
        "level": _SARIF_LEVELS[finding.severity],
        "message": _build_sarif_message(f"{finding.message}. {finding.fix}"),
        "locations": [{"physicalLocation": {"artifactLocation": {"uri": uri}, "region": region}}],
    }


def _build_sarif_message(text: str) -> Json:
    """Escape SARIF placeholders and links in `text` (sections 3.11.5 and 3.11.6)."""
    return {"text": text.replace("{", "{{").replace("}", "}}").replace("](", "] (")}


def _convert_to_uri(location: str) -> str:
    if "://" in location:
        return quote(location, safe="%/:?#[]@!$&'()*+,;=", errors="replace")
    path = Path(location)
    return path.as_uri() if path.is_absolute() else quote(path.as_posix(), errors="replace")
