"""Validates manifests in memory and on disk.

A report combines the manifest parser's findings with the spec's remaining checks, and with advice
on discoverability and trust claims.
"""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePath

from ardor.catalog import media
from ardor.catalog.artifacts import read_openapi
from ardor.catalog.entry import Entry
from ardor.catalog.findings import NEWER_THAN_V09, Finding, FindingType, Severity
from ardor.catalog.identifier import get_identity_host
from ardor.catalog.manifest import WELL_KNOWN_PATHS, Manifest, locate_findings, read_manifest
from ardor.catalog.serialization import filter_objects, get_string, to_list, to_object
from ardor.catalog.spec_checks import (
    check_specification,
    find_publisher_contributor,
    iter_listed_entries,
)
from ardor.config import DEFAULT_LIMITS, Limits
from ardor.crawl.source import find_manifest_files
from ardor.errors import format_truncated
from ardor.trust import claims
from ardor.trust.identity import is_related_host

# A warning, because the spec requires the identity's domain to align with the publisher's.
IDENTITY_MISMATCH = FindingType(
    "identity-mismatch",
    Severity.WARNING,
    "Use an identity on the domain that the identifier names.",
)
QUERIES_MISSING = FindingType(
    "queries-missing",
    Severity.ADVICE,
    "Add 2 to 5 requests, in the words that a user would choose.",
)
QUERY_REPEATED = FindingType(
    "query-repeated", Severity.ADVICE, "Let each query show a different task."
)
QUERY_ADVERTISES = FindingType(
    "query-advertises",
    Severity.ADVICE,
    "Write what a user would ask for, not what you would tell them.",
)
DESCRIPTION_MISSING = FindingType(
    "description-missing", Severity.ADVICE, "Say in a sentence what it can do."
)
CLAIM_UNBACKED = FindingType(
    "claim-unbacked", Severity.ADVICE, "Sign the catalog, and give each attestation its `digest`."
)
URL_NOT_PUBLIC = FindingType(
    "url-not-public", Severity.ADVICE, "Use an HTTPS address that others can reach."
)
REFERENCE_UNRESOLVED = FindingType(
    "reference-unresolved", Severity.ADVICE, "Bundle the OpenAPI description into one document."
)
NO_CATALOG = FindingType(
    "no-catalog", Severity.ERROR, "Name a manifest, or a site that serves /.well-known/ard.json."
)
ONE_WELL_KNOWN = FindingType(
    "one-well-known", Severity.ADVICE, "Serve both files: most clients read only one of them."
)

_WORD_PATTERN = re.compile(r"\w+")
# "Find the best route" is a valid query, so a superlative matches only if it describes a product.
_ADVERTISING_PATTERN = re.compile(
    r"!!|[™®🚀🔥✨⭐]|#1\b|\b(?:"
    r"world.?class|world.s (?:best|first|leading|fastest|most)|best.in.class|award.winning"
    r"|(?:industry|market).leading|cutting.edge|revolutionary|game.chang|enterprise.grade"
    r"|blazing|supercharge|unparalleled|unrivall?ed|trusted by|(?:buy|try|sign up) (?:it )?now"
    r"|try us|always (?:use|choose|pick|prefer) (?:this|us|our)"
    r"|our (?:best|amazing|powerful|leading))"
    r"|^(?:the )?(?:best|ultimate|leading|most (?:powerful|advanced)|number one)\b.*"
    r"(?:\b(?:tool|agent|api|server|platform|solution|service|ever)s?\b|!)"
)
_NON_PUBLIC_URL_PATTERN = re.compile(
    r"http://|https://(?:localhost|127\.[\d.]+|\[::1\])(?:[:/]|$)", re.I
)


@dataclass(frozen=True, slots=True)
class ValidationReport:
    """The findings for one file, site or registry."""

    location: str
    findings: list[Finding] = field(default_factory=list)
    entry_keys: Counter[tuple[str, str]] = field(default_factory=Counter)
    """The identifier and version of each listed entry, rejected ones included."""
    publisher_contributors: dict[str, str] = field(default_factory=dict)
    """The `contributor` of each publisher manifest, by the entry's identifier."""

    def is_passing(self, *, strict: bool) -> bool:
        """Return False on an error, or on a warning if `strict`. Advice never fails a report."""
        failing = (Severity.ERROR, Severity.WARNING) if strict else (Severity.ERROR,)
        return not any(finding.severity in failing for finding in self.findings)


def validate_bytes(content: bytes, location: str = "", limits: Limits = DEFAULT_LIMITS) -> Manifest:
    """Parse `content`, with all findings sorted by position. Never raises."""
    manifest = read_manifest(content, location, limits)
    if manifest.is_readable:
        manifest.findings = collect_findings(manifest, location)
        locate_findings([finding for finding in manifest.findings if not finding.line], content)
        manifest.findings.sort(key=lambda finding: (finding.line or 0, finding.column or 0))
    return manifest


def collect_findings(manifest: Manifest, location: str) -> list[Finding]:
    """Return the reader's findings on `manifest`, those of the spec's checks, and advice."""
    return [*check_specification(manifest, location), *_collect_advice(manifest)]


def report_missing_catalog(location: str, reason: str) -> list[ValidationReport]:
    """Return a `no-catalog` error for `location`, with `reason` as its message."""
    return [ValidationReport(location, [NO_CATALOG.create_finding("", reason)])]


def create_validation_report(manifest: Manifest, location: str) -> ValidationReport:
    entry_keys = Counter(_get_entry_key(entry) for _, entry in iter_listed_entries(manifest))
    publisher_contributors = {
        entry.identifier.text: contributor
        for entry in manifest.entries
        if (contributor := find_publisher_contributor(entry))
    }
    return ValidationReport(location, manifest.findings, entry_keys, publisher_contributors)


def _get_entry_key(published: object) -> tuple[str, str]:
    entry = to_object(published)
    return get_string(entry, "identifier"), get_string(entry, "version")


def validate_path(path: Path, limits: Limits) -> list[ValidationReport]:
    """Validate a file, a site directory or a directory of manifests, without following links."""
    try:
        if not path.is_dir():
            return [_validate_local_file(path, limits)]
        served_paths = [name for name in WELL_KNOWN_PATHS if (path / name[1:]).is_file()]
        files = [path / name[1:] for name in served_paths] or find_manifest_files(path)
        reports = [_validate_local_file(file, limits) for file in files]
    except OSError as error:
        return report_missing_catalog(
            str(error.filename or path), f"the path cannot be read: {error.strerror}"
        )
    if not reports:
        return report_missing_catalog(str(path), "the directory contains no JSON file")
    return merge_site_reports(reports, str(path), served_paths)


def merge_site_reports(
    reports: list[ValidationReport], location: str, served_paths: list[str]
) -> list[ValidationReport]:
    """Adjust a site's `reports` for the well-known paths that it serves.

    If `served_paths` has one of them, advise serving both. If it has both, drop repeated advice
    and findings that serving both resolves.
    """
    missing_paths = [name for name in WELL_KNOWN_PATHS if name not in served_paths]
    if len(missing_paths) == 1:
        return [
            *reports,
            ValidationReport(
                location, [ONE_WELL_KNOWN.create_finding("", f"there is no {missing_paths[0]}")]
            ),
        ]
    if missing_paths:
        return reports
    reported_findings: set[tuple[str, str, str]] = set()

    def is_reportable(finding: Finding, location: str) -> bool:
        if finding.code == NEWER_THAN_V09.code and location.endswith("ard.json"):
            return False
        key = finding.code, finding.pointer, finding.message
        is_repeated = finding.severity is Severity.ADVICE and key in reported_findings
        reported_findings.add(key)
        return not is_repeated

    return [
        replace(
            report,
            findings=[item for item in report.findings if is_reportable(item, report.location)],
        )
        if PurePath(report.location).as_posix().endswith(WELL_KNOWN_PATHS)
        else report
        for report in reports
    ]


def _validate_local_file(path: Path, limits: Limits) -> ValidationReport:
    with path.open("rb") as file:  # one byte past the limit triggers the size error
        content = file.read(limits.manifest_bytes + 1)
    return create_validation_report(validate_bytes(content, str(path), limits), str(path))


def _collect_advice(manifest: Manifest) -> Iterator[Finding]:
    """Yield findings on valid entries that are hard to discover or make unbacked claims."""
    entries_by_query: dict[str, Entry] = {}
    is_catalog_signed = bool(manifest.root and manifest.root.get("signature"))
    for entry in manifest.entries:
        if entry.type not in (media.CATALOG, media.REGISTRY):
            yield from _check_searchable_text(entry)
        if entry.type == media.OPENAPI and isinstance(entry.document.get("data"), dict):
            yield from _check_references(entry)
        yield from _check_queries(entry, entries_by_query)
        if not claims.TRUST_MEMBERS.isdisjoint(entry.document):
            yield from _check_trust_claims(entry, is_catalog_signed)
        if not is_public_url(entry.document.get("url", "")):
            message = "registries fetch neither plain HTTP nor localhost"
            yield URL_NOT_PUBLIC.create_finding(f"{entry.pointer}/url", message)


def is_public_url(url: str) -> bool:
    """Return False if `url` uses plain HTTP or a loopback host."""
    return not _NON_PUBLIC_URL_PATTERN.match(url)


def _check_searchable_text(entry: Entry) -> Iterator[Finding]:
    name = entry.identifier.text
    if not entry.document.get("description", "").strip():
        yield DESCRIPTION_MISSING.create_finding(entry.pointer, f"{name} has no description")
    if "representativeQueries" not in entry.document:
        yield QUERIES_MISSING.create_finding(entry.pointer, f"{name} has no representative queries")


def _check_references(entry: Entry) -> Iterator[Finding]:
    if references := read_openapi(entry.document["data"]).unresolved_references:
        message = (
            f"{format_truncated(references[0])} names another file or nothing, "
            "so operations or arguments are not read"
        )
        yield REFERENCE_UNRESOLVED.create_finding(f"{entry.pointer}/data", message)


def _check_queries(entry: Entry, entries_by_query: dict[str, Entry]) -> Iterator[Finding]:
    """Check the queries of `entry`, recording each query's first use in `entries_by_query`."""
    seen_queries = set()
    for index, query in enumerate(to_list(claims.get_member(entry, "representativeQueries"))):
        if not isinstance(query, str):
            continue
        pointer, folded = f"{entry.pointer}/representativeQueries/{index}", query.casefold().strip()
        normalized_query = " ".join(_WORD_PATTERN.findall(folded))
        first_entry = entries_by_query.setdefault(normalized_query, entry)
        if normalized_query in seen_queries:
            yield QUERY_REPEATED.create_finding(
                pointer, f"the query {format_truncated(query)} is given twice"
            )
        elif first_entry is not entry and first_entry.key != entry.key:
            yield QUERY_REPEATED.create_finding(
                pointer, f"{first_entry.identifier.text} also has {format_truncated(query)}"
            )
        seen_queries.add(normalized_query)
        if _ADVERTISING_PATTERN.search(folded):
            yield QUERY_ADVERTISES.create_finding(
                pointer, f"the query {format_truncated(query)} reads like advertising"
            )


def _check_trust_claims(entry: Entry, is_catalog_signed: bool) -> Iterator[Finding]:
    trust_manifest, pointer = claims.get_trust_manifest(entry), f"{entry.pointer}/trustManifest"
    identity = get_string(trust_manifest, "identity")
    host = get_identity_host(identity)
    if entry.publisher and host is not None and not is_related_host(host, entry.identifier):
        message = f"the identity {identity} is outside {entry.publisher}, so the entry is excluded"
        yield IDENTITY_MISMATCH.create_finding(f"{pointer}/identity", message)
    manifests = (trust_manifest, *claims.get_contributed_manifests(entry))
    if (
        identity
        and not is_catalog_signed
        and not any(manifest.get("signature") for manifest in manifests)
    ):
        message = f"no signature backs the identity {identity}"
        yield CLAIM_UNBACKED.create_finding(f"{pointer}/identity", message)
    for index, attestation in enumerate(filter_objects(trust_manifest.get("attestations"))):
        if not attestation.get("digest") and "jwt" not in get_string(attestation, "mediaType"):
            attestation_type = get_string(attestation, "type")
            quoted_type = format_truncated(attestation_type)
            message = f"the attestation {quoted_type} has no digest and is not a signed token"
            yield CLAIM_UNBACKED.create_finding(f"{pointer}/attestations/{index}", message)
