"""The checks of ARD v1.0 §D.2 that reading a manifest does not need.

They run on entries as published, so that a rejected entry is checked too. A warning of §D.2 is
advice here if v0.91 allowed the input, so that such a catalog still passes `--strict`.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from difflib import get_close_matches
from typing import Any
from urllib.parse import urlsplit

import rfc8785
from msgspec import structs

from ardor.catalog import media
from ardor.catalog.entry import Entry
from ardor.catalog.findings import (
    CONTRIBUTOR_MISSING,
    ENTRY_CONFLICT,
    REPEATED_ENTRY,
    REPEATED_MEMBER,
    REPEATED_MEMBER_MESSAGE,
    Finding,
    FindingType,
    Severity,
)
from ardor.catalog.identifier import is_publisher_identity
from ardor.catalog.manifest import WELL_KNOWN_PATHS, Manifest
from ardor.catalog.schema import find_v1_entry_violations
from ardor.catalog.serialization import (
    DuplicateKeyObject,
    Json,
    get_object,
    get_string,
    is_rfc3339,
    parse_time,
)
from ardor.catalog.versions import is_semver
from ardor.errors import format_truncated

TYPE_INVALID = FindingType(
    "type-invalid", Severity.ERROR, "Write a media type, such as application/mcp-server-card+json."
)
URL_INVALID = FindingType("url-invalid", Severity.ERROR, "Write a URL such as https://host/path.")
SPEC_VERSION = FindingType("spec-version", Severity.ADVICE, 'Write "specVersion": "1.0".')
IDENTIFIER_NOT_URN = FindingType(
    "identifier-not-urn", Severity.WARNING, "Use urn:air:<your domain>:<name>[:<kind>]."
)
IDENTIFIER_FORM = FindingType(
    "identifier-form",
    Severity.ADVICE,
    "Give new entries the form urn:air:<lowercase domain>:<name>[:<kind>].",
)
NOT_CANONICALIZABLE = FindingType(
    "not-canonicalizable", Severity.ADVICE, "Write valid Unicode, and large numbers as strings."
)
NOT_V1_SCHEMA = FindingType(
    "not-v1.0", Severity.ADVICE, "Write the member as the ARD v1.0 schema defines it."
)
SINGULAR_TRUST_MANIFEST = FindingType(
    "singular-trust-manifest",
    Severity.ADVICE,
    "Also put its claims in `trustManifests`. Keep it if it has the entry's signature.",
)
PUBLISHER_MANIFEST_MISSING = FindingType(
    "publisher-manifest-missing",
    Severity.ADVICE,
    "Add a trust manifest whose `contributor` is exactly the publisher's domain.",
)
VERSION_MISMATCH = FindingType(
    "version-mismatch", Severity.ADVICE, "Give the entry the version of its artifact."
)
VERSIONS_UNORDERED = FindingType(
    "versions-unordered",
    Severity.ADVICE,
    "Use distinct SemVer versions, or give each entry a distinct `updatedAt`.",
)
VERSIONS_MIXED = FindingType("versions-mixed", Severity.ADVICE, "Use SemVer for every version.")

SPEC_ERROR_CODES = frozenset({CONTRIBUTOR_MISSING.code, REPEATED_ENTRY.code, REPEATED_MEMBER.code})
"""What the reader tolerates with a warning, and §D.2 lists as an error."""

_MEDIA_TYPE_NAME = r"[a-z0-9][a-z0-9!#$&^_.+-]{0,126}"  # RFC 6838
_MEDIA_TYPE_PATTERN = re.compile(
    rf"{_MEDIA_TYPE_NAME}/{_MEDIA_TYPE_NAME}\s*(?:;.*)?", re.IGNORECASE | re.ASCII
)
_HOST_AND_PORT_PATTERN = re.compile(r"(?:localhost|[\w-]+(?:\.[\w-]+)+):\d+(?:/.*)?")
_HTTP_SCHEMES = ("https", "http")
_MIN_SCHEME_SIMILARITY = 0.75
_HTTP_LIKE_SCHEME_PATTERN = re.compile(r"tftp|shttp|.+\+.+")  # valid, such as hg+https
_HIGHER_MAJOR_VERSION_PATTERN = re.compile(r"(?:[2-9]|[1-9][0-9]+)\.[0-9]+")


def check_specification(manifest: Manifest, location: str) -> list[Finding]:
    """Return the findings of `manifest`, at the severities of §D.2, and the remaining checks'."""
    if manifest.root is None:
        return manifest.findings
    findings = [
        *manifest.findings,
        *_check_spec_version(manifest.root, location),
        *_check_canonicalization(manifest.root),
        *_check_versions(manifest.entries),
    ]
    for pointer, published in iter_listed_entries(manifest):
        if isinstance(published, dict):
            findings += [*_check_type(published, pointer), *_check_url(published, pointer)]
    for entry in manifest.entries:
        findings += [*_check_identifier(entry), *_check_members(entry)]
    findings_by_key = {(item.code, item.pointer, item.message): item for item in findings}
    return [
        structs.replace(item, severity=Severity.ERROR) if item.code in SPEC_ERROR_CODES else item
        for item in findings_by_key.values()
    ]


def iter_listed_entries(manifest: Manifest) -> Iterator[tuple[str, Any]]:
    """Yield the pointer and value of each entry, rejected ones and inline catalogs' included."""
    catalogs = [("", manifest.root or {})]
    catalogs += [
        (f"{entry.pointer}/data", get_object(entry.published, "data"))
        for entry in manifest.entries
        if entry.type == media.CATALOG
    ]
    for pointer, catalog in catalogs:
        if isinstance(entries := catalog.get("entries"), list):
            yield from ((f"{pointer}/entries/{index}", item) for index, item in enumerate(entries))


def find_publisher_contributor(entry: Entry) -> str | None:
    """Return the `contributor` of the publisher manifest of `entry` (§4.5.1), if it has one."""
    contributors = (item["contributor"] for item in entry.document.get("trustManifests", ()))
    return next((uri for uri in contributors if is_publisher_identity(uri, entry.identifier)), None)


def _check_spec_version(root: Json, location: str) -> Iterator[Finding]:
    version = root.get("specVersion")
    if not isinstance(version, str):
        message = "there is no `specVersion` string"
    elif _HIGHER_MAJOR_VERSION_PATTERN.fullmatch(version):
        message = f"consumers of version 1 may reject the `specVersion` {format_truncated(version)}"
    else:
        return
    finding = SPEC_VERSION.create_finding("/specVersion", message)
    if location.endswith(WELL_KNOWN_PATHS[1].rpartition("/")[2]):  # AI Catalog's rules apply
        finding.severity = Severity.WARNING
    yield finding


def _check_canonicalization(root: Json) -> Iterator[Finding]:
    """Report each value that makes the manifest invalid RFC 8785 input."""
    pending: list[tuple[str, Any]] = [("", root)]
    for pointer, value in pending:  # breadth first: the loop appends to `pending`
        if isinstance(value, DuplicateKeyObject):
            yield REPEATED_MEMBER.create_finding(pointer, REPEATED_MEMBER_MESSAGE)
        for key, child in value.items() if isinstance(value, dict) else enumerate(value):
            name, is_container = str(key), isinstance(child, dict | list)
            if not (_is_canonicalizable(name) and (is_container or _is_canonicalizable(child))):
                message = f"RFC 8785 cannot represent the member {format_truncated(name)}"
                yield NOT_CANONICALIZABLE.create_finding(pointer, message)
            elif is_container:
                token = name.replace("~", "~0").replace("/", "~1")
                pending.append((f"{pointer}/{token}", child))


def _is_canonicalizable(scalar: Any) -> bool:
    try:
        scalar.encode() if isinstance(scalar, str) else rfc8785.dumps(scalar)
    except ValueError:
        return False
    return True


def _check_type(published: Json, pointer: str) -> Iterator[Finding]:
    media_type = get_string(published, "type", "mediaType").strip()
    if media_type and not _MEDIA_TYPE_PATTERN.fullmatch(media_type):
        message = f"{format_truncated(media_type)} is not a media type of the form type/subtype"
        yield TYPE_INVALID.create_finding(f"{pointer}/type", message)


def _check_url(published: Json, pointer: str) -> Iterator[Finding]:
    url = get_string(published, "url").strip()
    if cause := _find_url_error(url):
        yield URL_INVALID.create_finding(f"{pointer}/url", f"{format_truncated(url)} {cause}")


def _find_url_error(url: str) -> str | None:
    """Return why `url` is unusable. The spec allows any scheme, so only misspellings count."""
    try:
        parts = urlsplit(url)
    except ValueError:
        return None  # the reader reports it
    if parts.scheme in _HTTP_SCHEMES:
        try:
            has_address = parts.hostname and " " not in parts.hostname and parts.port != 0
        except ValueError:
            return "has an invalid port"
        return None if has_address else "has no valid host"
    if _HTTP_LIKE_SCHEME_PATTERN.fullmatch(parts.scheme):
        return None
    if schemes := get_close_matches(parts.scheme, _HTTP_SCHEMES, 1, _MIN_SCHEME_SIMILARITY):
        return f"has the scheme {parts.scheme!r}, not {schemes[0]!r}"
    return "has no scheme" if _HOST_AND_PORT_PATTERN.fullmatch(url) else None


def _check_identifier(entry: Entry) -> Iterator[Finding]:
    identifier, pointer = entry.identifier, f"{entry.pointer}/identifier"
    if not identifier.publisher:
        message = f"{identifier.text} has no publisher, so no domain is authoritative for it"
        yield IDENTIFIER_NOT_URN.create_finding(pointer, message)
    elif not identifier.components:
        message = f"{identifier.text} has more components than a name and a kind, or an empty one"
        yield IDENTIFIER_FORM.create_finding(pointer, message)
    elif identifier.text != re.sub("%..", lambda match: match[0].upper(), identifier.key):
        message = f"{identifier.text} needs a lowercase publisher and uppercase percent-encodings"
        yield IDENTIFIER_FORM.create_finding(pointer, message)


def _check_members(entry: Entry) -> Iterator[Finding]:
    document, pointer = entry.document, entry.pointer
    for path, message in find_v1_entry_violations(entry.published):
        yield NOT_V1_SCHEMA.create_finding(pointer + path, message)
    if "trustManifest" in document:
        message = "v1.0 consumers read `trustManifests`, and do not verify `trustManifest`"
        yield SINGULAR_TRUST_MANIFEST.create_finding(f"{pointer}/trustManifest", message)
    if document.get("trustManifests") and not find_publisher_contributor(entry):
        message = f"no `contributor` is the publisher of {entry.identifier.text}"
        yield PUBLISHER_MANIFEST_MISSING.create_finding(f"{pointer}/trustManifests", message)
    if entry.version and entry.type in (media.MCP, media.A2A, media.OPENAPI):
        data = get_object(document, "data")
        version = get_string(get_object(data, "info") or data, "version")
        if version and version != entry.version:
            message = f"the inline artifact has the version {format_truncated(version)}"
            yield VERSION_MISMATCH.create_finding(f"{pointer}/version", message)


def _check_versions(entries: list[Entry]) -> Iterator[Finding]:
    """Check the versions of each identifier within each catalog (§4.6)."""
    groups = defaultdict(list)
    for entry in entries:
        groups[entry.pointer.rpartition("/")[0], entry.identifier.text].append(entry)
    for (_, identifier), group in groups.items():
        if len(group) == 1:
            continue
        if unversioned := next((entry for entry in group if not entry.version), None):
            message = f"{identifier} is listed {len(group)} times, here without a `version`"
            yield ENTRY_CONFLICT.create_finding(unversioned.pointer, message)
            continue
        pointer = f"{group[-1].pointer}/version"
        semver_count = sum(is_semver(entry.version) for entry in group)
        if semver_count == len(group):
            order_keys: set[object] = {entry.version.partition("+")[0] for entry in group}
        else:
            times = (entry.published.get("updatedAt") for entry in group)
            order_keys = {parse_time(time) for time in times if is_rfc3339(time)}
            if semver_count:
                message = f"only some versions of {identifier} are SemVer, so `updatedAt` decides"
                yield VERSIONS_MIXED.create_finding(pointer, message)
        if len(order_keys) < len(group):
            message = f"a registry cannot determine the latest version of {identifier}"
            yield VERSIONS_UNORDERED.create_finding(pointer, message)
