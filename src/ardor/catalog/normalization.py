"""Validation of one published entry, and its conversion to normal form."""

import re
from collections.abc import Callable
from typing import Any
from urllib.parse import quote, urljoin, urlsplit

import msgspec

from ardor.catalog import findings
from ardor.catalog.display_names import SELF_NAMING_TYPES, derive_display_name
from ardor.catalog.entry import RESERVED_MEMBERS, Entry
from ardor.catalog.findings import Finding, FindingType, InvalidManifestError
from ardor.catalog.identifier import Identifier, is_publisher_identity, parse_identifier
from ardor.catalog.media import canonicalize_type
from ardor.catalog.schema import find_trust_manifest_violations
from ardor.catalog.serialization import (
    CORE_MEMBERS,
    DuplicateKeyObject,
    Json,
    expand_term,
    format_time,
    has_non_finite_number,
    is_rfc3339,
    iter_containers,
    parse_term_definitions,
    parse_time,
    to_list,
)
from ardor.config import Limits
from ardor.errors import InvalidArgument, format_truncated

MAX_VERSION_LENGTH = 256
_MIN_QUERY_COUNT, _MAX_QUERY_COUNT = 2, 5
_V1_MEMBERS = ("digest", "trustManifests")

_NORMAL_URL_PATTERN = re.compile(
    r"https?://[a-zA-Z0-9][a-zA-Z0-9.:-]*(?:/[\w.~!$&'()*+,;=:@/?#%-]*)?", re.A
)


class EntryReader:
    """Normalizes the entry at `pointer`, passing each recoverable violation to `report_finding`."""

    def __init__(self, pointer: str, report_finding: Callable[[Finding], None]) -> None:
        self._pointer = pointer
        self._report_finding = report_finding
        self._document: Json = {}

    def read_entry(self, published: Any, *, base_url: str, context: list[Any]) -> Entry:
        """Return the entry `published` in normal form.

        A relative `url` is resolved against `base_url`, and `context` is the `@context` that the
        entry inherits. If the entry must be rejected, its last error is raised as an
        `InvalidManifestError`, and the others are reported.
        """
        if not isinstance(published, dict):
            raise self._create_error(findings.ENTRY_MALFORMED, "", "the entry is not an object")
        self._copy_members(published, context)
        errors: list[Finding] = []

        def run_step[T](step: Callable[..., T], *arguments: Any) -> T | None:
            try:
                return step(*arguments)
            except InvalidManifestError as error:
                errors.append(error.finding)
                return None

        identifier = run_step(self._normalize_identifier)
        run_step(self._normalize_type)
        if identifier and identifier.publisher and not base_url:
            base_url = f"https://{identifier.publisher}/.well-known/"
        run_step(self._normalize_artifact, base_url)
        if identifier and not errors:
            self._normalize_display_name(identifier)
        for name, normalize in _OPTIONAL_MEMBER_NORMALIZERS.items():
            if name in self._document:
                run_step(normalize, self, name)
        if identifier and not errors:
            return Entry(identifier, self._document, published, self._pointer)
        for finding in errors[:-1]:
            self._report_finding(finding)
        raise InvalidManifestError(errors[-1])

    def check_size(self, identifier: Identifier, limits: Limits) -> None:
        """Raise `InvalidManifestError` if the entry exceeds `limits` or cannot be stored.

        If third parties' trust manifests are the cause, they are dropped instead.
        """
        violation = find_storage_violation(self._document, limits)
        if violation and (manifests := self._document.get("trustManifests")):
            self._document["trustManifests"] = [
                manifest
                for manifest in manifests
                if is_publisher_identity(manifest["contributor"], identifier)
            ]
            message = f"third parties' manifests are ignored: with them, the entry {violation[1]}"
            if not (violation := find_storage_violation(self._document, limits)):
                self._add_finding(findings.TRUST_MANIFEST_SHAPE, "trustManifests", message)
        if violation:
            finding_type, cause = violation
            raise self._create_error(finding_type, "", f"the entry {cause}")

    def _add_finding(self, finding_type: FindingType, member: str, message: str) -> None:
        self._report_finding(finding_type.create_finding(self._get_pointer(member), message))

    def _add_type_finding(self, finding_type: FindingType, member: str, message: str) -> None:
        """Report that `member` has the wrong JSON type, as advice if v0.91 allowed any value."""
        if member in _V1_MEMBERS:
            finding_type = finding_type._replace(severity=findings.Severity.ADVICE)
        self._add_finding(finding_type, member, message)

    def _create_error(
        self, finding_type: FindingType, member: str, message: str
    ) -> InvalidManifestError:
        return InvalidManifestError(finding_type.create_finding(self._get_pointer(member), message))

    def _get_pointer(self, member: str) -> str:
        return f"{self._pointer}/{member}" if member else self._pointer

    def _copy_members(self, published: Json, context: list[Any]) -> None:
        if isinstance(published, DuplicateKeyObject):
            self._add_finding(
                findings.REPEATED_MEMBER,
                "",
                findings.REPEATED_MEMBER_MESSAGE,
            )
        contexts = [*context, *to_list(published.get("@context"))]
        terms = parse_term_definitions(contexts) if contexts else {}
        for name, value in published.items():
            if terms or ":" in name:
                expanded = expand_term(name, terms)
                name = expanded if expanded in CORE_MEMBERS and expanded not in published else name
            if name in RESERVED_MEMBERS:
                self._add_finding(
                    findings.RESERVED_MEMBER, name, f"`{name}` is reserved, and is dropped"
                )
            elif value is None and name in CORE_MEMBERS and (name != "data" or "url" in published):
                self._add_type_finding(findings.NULL_MEMBER, name, f"`{name}` is null")
            else:
                self._document[name] = value
        if context and terms:  # the entry is served without its manifest's prefixes
            self._document["@context"] = contexts

    def _normalize_identifier(self) -> Identifier:
        value = self._document.get("identifier")
        if not isinstance(value, str):
            similar_names = [name for name in ("urn", "id", "@id") if name in self._document]
            hint = f", only `{similar_names[0]}`" if similar_names else ""
            raise self._create_error(
                findings.IDENTIFIER_MISSING, "", f"the entry has no `identifier`{hint}"
            )
        try:
            identifier = parse_identifier(value.strip())
        except InvalidArgument as error:
            raise self._create_error(
                findings.IDENTIFIER_INVALID, "identifier", str(error)
            ) from None
        if identifier.text != value:
            self._add_finding(findings.OLD_URN_PREFIX, "identifier", f"read as {identifier.text}")
        self._document["identifier"] = identifier.text
        return identifier

    def _normalize_type(self) -> None:
        legacy_type = self._document.pop("mediaType", None)
        if legacy_type is not None:
            self._add_finding(
                findings.MEDIA_TYPE_MEMBER, "mediaType", "`mediaType` is the legacy name of `type`"
            )
        value = self._document.get("type") or legacy_type
        if not _is_nonblank_string(value):
            raise self._create_error(findings.TYPE_MISSING, "type", "the entry has no media type")
        self._document["type"] = str(value).strip()

    def _normalize_artifact(self, base_url: str) -> None:
        url = self._document.get("url")
        if (url is None) != ("data" in self._document):
            members = "neither `url` nor `data`" if url is None else "both `url` and `data`"
            raise self._create_error(findings.URL_OR_DATA, "", f"the entry has {members}")
        if url is None:
            if self._document["data"] in (None, "", [], {}):
                self._add_finding(findings.EMPTY_DATA, "data", "`data` is empty")
        elif not _is_nonblank_string(url):
            raise self._create_error(findings.URL_OR_DATA, "url", "`url` is empty or not a string")
        elif not _NORMAL_URL_PATTERN.fullmatch(url):
            self._document["url"] = self._resolve_url(url.strip(), base_url)

    def _resolve_url(self, url: str, base_url: str) -> str:
        try:
            if not urlsplit(url).scheme:
                if not base_url:
                    message = "`url` is relative, and there is no manifest URL or publisher"
                    raise self._create_error(findings.URL_OR_DATA, "url", message)
                url = urljoin(base_url, url)
                self._add_finding(findings.RELATIVE_URL, "url", f"read as {url}")
            parts = urlsplit(url)
            origin = url[: url.index(parts.netloc) + len(parts.netloc)] if parts.netloc else ""
            escaped = origin + quote(url.removeprefix(origin), safe="%/:?#[]@!$&'()*+,;=")
        except ValueError:
            raise self._create_error(
                findings.URL_OR_DATA, "url", f"{format_truncated(url)} is not a URL"
            ) from None
        if escaped != url:
            self._add_finding(findings.URL_FORMAT, "url", f"read as {escaped}")
        return escaped

    def _normalize_display_name(self, identifier: Identifier) -> None:
        if _is_nonblank_string(self._document.get("displayName")):
            return
        media_type = canonicalize_type(self._document["type"])
        name = derive_display_name(identifier, media_type, self._document.get("data"))
        self._document["displayName"] = name
        finding_type = findings.DISPLAY_NAME_MISSING
        if media_type in SELF_NAMING_TYPES:
            finding_type = finding_type._replace(severity=findings.Severity.ADVICE)
        self._add_finding(finding_type, "displayName", f"shown as {name!r}")

    def _discard_member(self, name: str, expected: str) -> None:
        del self._document[name]
        self._add_finding(findings.WRONG_TYPE, name, f"`{name}` is not {expected}, and is ignored")

    def _normalize_string(self, name: str) -> None:
        if not isinstance(self._document[name], str):
            self._discard_member(name, "a string")

    def _normalize_string_list(self, name: str) -> None:
        value = self._document[name]
        texts = self._document[name] = [item for item in to_list(value) if isinstance(item, str)]
        if texts != value:
            self._add_finding(findings.WRONG_TYPE, name, f"`{name}` is not an array of strings")

    def _normalize_queries(self, name: str) -> None:
        self._normalize_string_list(name)
        count = len(self._document[name])
        if not _MIN_QUERY_COUNT <= count <= _MAX_QUERY_COUNT:
            self._add_finding(
                findings.QUERY_COUNT, name, f"the number of representative queries is {count}"
            )
        if not count:
            del self._document[name]

    def _normalize_version(self, name: str) -> None:
        value = self._document[name]
        if type(value) in (int, float):
            value = self._document[name] = str(value)
            self._add_finding(
                findings.WRONG_TYPE, name, f"`version` is not a string; read as {value!r}"
            )
        if not (isinstance(value, str) and value.isprintable()):
            raise self._create_error(
                findings.VERSION_INVALID, name, "`version` is not printable text"
            )
        if len(value) > MAX_VERSION_LENGTH:
            message = f"`version` is over {MAX_VERSION_LENGTH} characters"
            raise self._create_error(findings.VERSION_INVALID, name, message)

    def _normalize_timestamp(self, name: str) -> None:
        value = self._document[name]
        if is_rfc3339(value):
            return
        if instant := parse_time(value):
            self._document[name] = format_time(instant)
            self._add_finding(
                findings.DATE_FORMAT,
                name,
                f"{format_truncated(value)} is read as {self._document[name]}",
            )
        else:
            del self._document[name]
            self._add_finding(
                findings.DATE_FORMAT,
                name,
                f"{format_truncated(value)} is not an ISO 8601 time, and is ignored",
            )

    def _normalize_metadata(self, name: str) -> None:
        value = self._document[name]
        if not isinstance(value, dict):
            self._discard_member(name, "an object")
        elif any(isinstance(value, dict | list) for value in value.values()):
            self._add_finding(
                findings.NESTED_METADATA, name, "`metadata` contains an object or an array"
            )

    def _normalize_trust_manifest(self, name: str) -> None:
        value = self._document[name]
        if not isinstance(value, dict):
            del self._document[name]
            self._add_finding(
                findings.TRUST_MANIFEST_SHAPE,
                name,
                "`trustManifest` is not an object, and is ignored",
            )
            return
        for path, message in find_trust_manifest_violations(value):
            self._add_finding(findings.TRUST_MANIFEST_SHAPE, f"{name}{path}", message)

    def _normalize_trust_manifests(self, name: str) -> None:
        value = self._document[name]
        if not isinstance(value, list):
            self._add_type_finding(findings.TRUST_MANIFEST_SHAPE, name, f"`{name}` is not an array")
        manifests = self._document[name] = []
        for index, manifest in enumerate(to_list(value)):
            if isinstance(manifest, dict) and _is_nonblank_string(manifest.get("contributor")):
                manifests.append(manifest)
            else:
                message = "the trust manifest has no `contributor`, and is ignored"
                self._add_finding(findings.CONTRIBUTOR_MISSING, f"{name}/{index}", message)


def find_storage_violation(document: Json, limits: Limits) -> tuple[FindingType, str] | None:
    """Return the finding type and cause if `document` cannot be stored as JSON within `limits`."""
    try:
        encoded = msgspec.json.encode(document)
    except UnicodeEncodeError:
        return findings.ENTRY_MALFORMED, "contains an unpaired surrogate"
    if len(encoded) > limits.entry_bytes:
        return findings.ENTRY_TOO_LARGE, f"is over limits.entry_bytes ({limits.entry_bytes:,})"
    may_exceed_depth = encoded.count(b"{") + encoded.count(b"[") > limits.entry_depth
    if may_exceed_depth and any(
        depth > limits.entry_depth for depth, _ in iter_containers(document)
    ):
        return (
            findings.ENTRY_TOO_LARGE,
            f"nests deeper than limits.entry_depth ({limits.entry_depth})",
        )
    if b"null" in encoded and has_non_finite_number(document):  # msgspec encodes these as null
        return findings.ENTRY_MALFORMED, "contains NaN or an infinity, which JSON does not allow"
    return None


_OPTIONAL_MEMBER_NORMALIZERS: dict[str, Callable[[EntryReader, str], None]] = {
    "description": EntryReader._normalize_string,
    "tags": EntryReader._normalize_string_list,
    "capabilities": EntryReader._normalize_string_list,
    "representativeQueries": EntryReader._normalize_queries,
    "version": EntryReader._normalize_version,
    "updatedAt": EntryReader._normalize_timestamp,
    "metadata": EntryReader._normalize_metadata,
    "trustManifest": EntryReader._normalize_trust_manifest,
    "trustManifests": EntryReader._normalize_trust_manifests,
}


def _is_nonblank_string(value: object) -> bool:
    return isinstance(value, str) and bool(value.strip())
