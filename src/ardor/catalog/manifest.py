"""Parsing of ARD v1.0, v0.91 and v0.9 manifests, and lookup of files in a built site.

Parsing is lenient and never raises. An invalid entry is skipped without affecting the others. A
file that is not a manifest yields an unreadable `Manifest`, with a finding that says what the file
appears to be.
"""

import json
import os
import re
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from ardor.catalog import media
from ardor.catalog.entry import Entry
from ardor.catalog.findings import (
    ENTRY_CONFLICT,
    ENTRY_OVERRIDDEN,
    HOST_SHAPE,
    MANIFEST_TOO_LARGE,
    NESTED_NOT_CATALOG,
    NESTING_TOO_DEEP,
    NEWER_THAN_V09,
    NO_ENTRIES,
    NOT_JSON,
    REPEATED_ENTRY,
    WRONG_TYPE,
    Finding,
    InvalidManifestError,
    Severity,
)
from ardor.catalog.normalization import EntryReader, find_storage_violation
from ardor.catalog.schema import (
    V09_HOST_MEMBERS,
    SchemaViolation,
    find_host_violations,
    find_v09_entry_violations,
    find_v09_root_violations,
)
from ardor.catalog.serialization import (
    Json,
    PointerLocator,
    estimate_value_count,
    parse_json,
    to_list,
)
from ardor.catalog.skill_index import convert_skill_index, is_skill_index
from ardor.config import DEFAULT_LIMITS, Limits

WELL_KNOWN_PATHS = ("/.well-known/ard.json", "/.well-known/ai-catalog.json")

_INVALID_HOST_MESSAGE = (
    "`host` is ignored: it must be an object of at most 16 KiB with a `displayName`"
)
_TOO_DEEP_MESSAGE = "the JSON nests too deeply, or has a number with too many digits"
_LARGE_CONTEXT_MESSAGE = "`@context` is ignored: it is over 16 KiB, or cannot be stored"
_FIXES_BY_SYNTAX_ERROR = {
    "expecting ',' delimiter": (
        "Add a comma after the previous value, or escape a double quote inside it."
    ),
    "expecting ':' delimiter": "Add a colon after the member's name.",
    "expecting property name enclosed in double quotes": "Put the name in double quotes.",
    "expecting value": "Write a JSON value here. A string takes double quotes.",
    "invalid control character": "Close the string, or escape its line break or tab.",
    "invalid \\escape": "Write a backslash inside a string twice.",
    "extra data": "Remove the text after the end of the document.",
}
_UNTERMINATED_STRING = re.compile(r'"(?:[^"\\]|\\.)*+\\?\Z')
_MIN_BYTES_PER_VALUE = 12  # bounds memory: the two bytes of `{}` parse to over 60
_INHERITED_MEMBER_LIMITS = Limits(entry_bytes=16_384)  # each entry copies `host` and `@context`


@dataclass(slots=True)
class Manifest:
    """The result of parsing a manifest."""

    root: Json | None = None
    """The document as published; None if the manifest is rejected."""
    entries: list[Entry] = field(default_factory=list)
    """The accepted entries. Those of an inline catalog follow their parent."""
    findings: list[Finding] = field(default_factory=list)
    rejected_count: int = 0
    """The number of listed entries that an error excluded from `entries`."""
    is_skill_index: bool = False
    """True if `root` was converted from an Agent Skills index."""

    @property
    def is_readable(self) -> bool:
        return self.root is not None

    @property
    def errors(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity is Severity.ERROR]


def read_manifest(
    raw: bytes,
    location: str = "",
    limits: Limits = DEFAULT_LIMITS,
) -> Manifest:
    """Parse the manifest bytes `raw`, and give each finding its line and column.

    `location` is the manifest's URL or file name.
    """
    try:
        manifest = read_document(_parse_root(raw, limits), location, limits)
    except InvalidManifestError as error:
        return Manifest(findings=[error.finding])
    locate_findings(manifest.findings, raw)
    return manifest


def read_document(root: Any, location: str = "", limits: Limits = DEFAULT_LIMITS) -> Manifest:
    """Read the parsed manifest `root`. Its findings have pointers but no line numbers."""
    if is_skill_index(root, location):
        catalog, findings = convert_skill_index(root, location)
        manifest = read_document(catalog, location, limits)
        return replace(manifest, findings=manifest.errors + findings, is_skill_index=True)
    if not _has_entries(root):
        return Manifest(
            findings=[NO_ENTRIES.create_finding("", f"this looks like {_describe_document(root)}")]
        )
    try:
        return _ManifestReader(root, location, limits).read_catalogs()
    except InvalidManifestError as error:
        return Manifest(findings=[error.finding])
    except RecursionError:  # the encoder's recursion limit is lower than the parser's
        return Manifest(findings=[NOT_JSON.create_finding("", _TOO_DEEP_MESSAGE)])


def locate_findings(findings: list[Finding], raw: bytes) -> None:
    """Set the line and column of each of `findings` from its pointer into the JSON `raw`."""
    if findings:
        locator = PointerLocator(_decode_text(raw))
        with suppress(RecursionError):
            for finding in findings:
                finding.line, finding.column = locator.get_position(finding.pointer)


def has_too_many_values(raw: bytes, limits: Limits) -> bool:
    """Return True if `raw` has so many JSON values that parsing it could take gigabytes."""
    max_value_count = (
        max(limits.manifest_bytes, DEFAULT_LIMITS.manifest_bytes) // _MIN_BYTES_PER_VALUE
    )
    return len(raw) > max_value_count and estimate_value_count(raw) > max_value_count


def _decode_text(raw: bytes) -> str:
    return raw.decode(json.detect_encoding(raw))


def _parse_root(raw: bytes, limits: Limits) -> Any:
    if len(raw) > limits.manifest_bytes:
        message = f"the file is over limits.manifest_bytes ({limits.manifest_bytes:,})"
        raise InvalidManifestError(MANIFEST_TOO_LARGE.create_finding("", message))
    if has_too_many_values(raw, limits):
        message = "the file has more values than limits.manifest_bytes allows"
        raise InvalidManifestError(MANIFEST_TOO_LARGE.create_finding("", message))
    try:
        return parse_json(_decode_text(raw))
    except json.JSONDecodeError as error:
        message, fix = _diagnose_syntax_error(error)
        finding = NOT_JSON._replace(fix=fix).create_finding("", message)
        finding.line, finding.column = error.lineno, error.colno
    except UnicodeDecodeError as error:
        finding = NOT_JSON.create_finding("", f"the file is not UTF-8 text (byte {error.start})")
        finding.line = raw.count(b"\n", 0, error.start) + 1
    except RecursionError, ValueError:
        finding = NOT_JSON.create_finding("", _TOO_DEEP_MESSAGE)
    raise InvalidManifestError(finding)


def _diagnose_syntax_error(error: json.JSONDecodeError) -> tuple[str, str]:
    """Return the message and the fix for `error`."""
    text = error.doc.strip()
    nearby = error.doc[max(error.pos - 1, 0) : error.pos + 2]
    if not text:
        return "the file is empty", NO_ENTRIES.fix
    if text.startswith("---") or any(
        delimiter in nearby for delimiter in ("{{", "{%", "<%", "<?", "${")
    ):
        return "this looks like the source of a template, not its output", "Render the template."
    if text.startswith("<"):
        return "this looks like an HTML page", NOT_JSON.fix
    if text.startswith("```"):
        return "this looks like a Markdown code fence", "Remove the first and the last line."
    if error.pos >= len(error.doc.rstrip()) or _UNTERMINATED_STRING.match(error.doc, error.pos):
        return "the JSON is truncated", "Add the missing end, with every closing bracket."
    if nearby[1:] in ("//", "/*") or text.startswith(("//", "/*")):
        return "JSON does not allow comments", "Remove the comment."
    if error.doc[: error.pos + 1].rstrip("]}").rstrip().endswith(",") and nearby[1:2] in ",]}":
        return "JSON does not allow a comma before a closing bracket", "Remove the comma."
    cause = error.msg.removesuffix(" at").lower()
    if "','" in cause and error.doc[error.pos] in "]}":
        return "the closing bracket does not match the opening one", "Correct the brackets."
    fix = _FIXES_BY_SYNTAX_ERROR.get(cause, "Correct the JSON syntax at this position.")
    return f"the JSON is malformed: {cause}", fix


def _has_entries(root: Any) -> bool:
    return isinstance(root, dict) and isinstance(root.get("entries"), list)


def _describe_document(root: Any) -> str:
    if not isinstance(root, dict):
        return "a bare array" if isinstance(root, list) else "a single JSON value"
    if "entries" in root:
        return "a manifest whose `entries` is not an array"
    if "identifier" in root and "type" in root:
        return "a single entry"
    if root.keys() & {"openapi", "remotes", "packages", "defaultInputModes"}:
        return "an artifact (a card or an API description), not a catalog of them"
    array_names = [name for name, value in root.items() if isinstance(value, list)]
    return (
        f"a list under `{array_names[0]}`, not `entries`"
        if array_names
        else "an object without `entries`"
    )


class _ManifestReader:
    """Reads a manifest and its inline catalogs breadth first, so that parents take precedence."""

    def __init__(self, root: Json, location: str, limits: Limits) -> None:
        self._manifest = Manifest(root)
        self._report_finding = self._manifest.findings.append
        self._limits = limits
        self._base_url = location if location.startswith(("https://", "http://")) else ""
        self._entries: dict[tuple[str, str], Entry] = {}
        self._entry_count = 0
        self._pending: deque[tuple[Json, Entry | None]] = deque([(root, None)])
        self._report_v09_violations("", find_v09_root_violations(root))

    def read_catalogs(self) -> Manifest:
        while self._pending:
            self._read_catalog(*self._pending.popleft())
        self._manifest.entries = list(self._entries.values())
        return self._manifest

    def _read_catalog(self, catalog: Json, parent: Entry | None) -> None:
        self._entry_count += len(catalog["entries"])
        if self._entry_count > self._limits.manifest_entries:
            limit = self._limits.manifest_entries
            message = f"the entry count is over limits.manifest_entries ({limit:,})"
            raise InvalidManifestError(MANIFEST_TOO_LARGE.create_finding("/entries", message))
        pointer = f"{parent.pointer}/data" if parent else ""
        host = self._read_host(catalog, pointer) or (parent.host if parent else None)
        context = self._read_context(catalog, parent, pointer)
        members = []
        for index, published in enumerate(catalog["entries"]):
            reader = EntryReader(f"{pointer}/entries/{index}", self._report_finding)
            try:
                entry = reader.read_entry(published, base_url=self._base_url, context=context)
                entry.host, entry.depth = host, parent.depth + 1 if parent else 0
                nested = self._detach_catalog(entry)
                reader.check_size(entry.identifier, self._limits)
                self._add_entry(entry, nested)
            except InvalidManifestError as error:
                self._report_finding(error.finding)
                self._manifest.rejected_count += 1
            else:
                members.append((entry.key, entry.version))
        if parent:
            parent.members = tuple(members)

    def _read_context(self, catalog: Json, parent: Entry | None, pointer: str) -> list[Any]:
        inherited = to_list(parent.document.get("@context")) if parent else []
        context = [*inherited, *to_list(catalog.get("@context"))]
        if context and find_storage_violation({"@context": context}, _INHERITED_MEMBER_LIMITS):
            finding_type = WRONG_TYPE._replace(fix="Define only the terms that are in use.")
            self._report_finding(
                finding_type.create_finding(f"{pointer}/@context", _LARGE_CONTEXT_MESSAGE)
            )
            return []
        return context

    def _read_host(self, catalog: Json, pointer: str) -> Json | None:
        host = catalog.get("host")
        if isinstance(host, dict) and isinstance(host.get("displayName"), str):
            known_members = {
                name: value for name, value in host.items() if name in V09_HOST_MEMBERS
            }
            if not find_storage_violation(known_members, _INHERITED_MEMBER_LIMITS):
                for path, message in find_host_violations(known_members):
                    self._report_finding(
                        HOST_SHAPE.create_finding(f"{pointer}/host{path}", message)
                    )
                return known_members
        if "host" in catalog:
            self._report_finding(
                HOST_SHAPE.create_finding(f"{pointer}/host", _INVALID_HOST_MESSAGE)
            )
        return None

    def _detach_catalog(self, entry: Entry) -> Json | None:
        """Remove the entries from an inline catalog's normal form, and return the full catalog."""
        if "data" not in entry.document or entry.type != media.CATALOG:
            return None
        data: Json = entry.document["data"]
        pointer = f"{entry.pointer}/data"
        if not _has_entries(data):
            self._report_finding(
                NESTED_NOT_CATALOG.create_finding(pointer, f"`data` is {_describe_document(data)}")
            )
            return None
        entry.document["data"] = {**data, "entries": []}
        if entry.depth >= self._limits.catalog_depth:
            message = f"catalogs nest deeper than limits.catalog_depth ({entry.depth})"
            self._report_finding(NESTING_TOO_DEEP.create_finding(pointer, message))
            return None
        return data

    def _add_entry(self, entry: Entry, nested: Json | None) -> None:
        first = self._entries.setdefault((entry.key, entry.version), entry)
        if first is entry:
            self._report_v09_violations(entry.pointer, find_v09_entry_violations(entry.document))
            if nested:
                self._pending.append((nested, entry))
            return
        message = (
            f"{entry.identifier.text} is already listed at {first.pointer}, which takes precedence"
        )
        is_equal = first.document == entry.document
        if first.pointer.rpartition("/")[0] != entry.pointer.rpartition("/")[0]:
            if not is_equal:  # uniqueness applies within each catalog (ARD §5.2)
                self._report_finding(ENTRY_OVERRIDDEN.create_finding(entry.pointer, message))
        elif is_equal:
            self._report_finding(REPEATED_ENTRY.create_finding(entry.pointer, message))
        else:
            raise InvalidManifestError(ENTRY_CONFLICT.create_finding(entry.pointer, message))

    def _report_v09_violations(self, pointer: str, violations: Iterable[SchemaViolation]) -> None:
        for path, message in violations:
            self._report_finding(NEWER_THAN_V09.create_finding(pointer + path, message))


def find_catalog_files(site: Path) -> list[Path]:
    """Return the well-known manifests in the directory `site`. A built site has at least one."""
    files = (site / path.lstrip("/") for path in WELL_KNOWN_PATHS)
    return [file for file in files if file.is_file()]


def find_site_file(site: Path, url: str, *, by_name: bool = False) -> Path | None:
    """Return the file in the directory `site` that `url` refers to, or None.

    The site may be served under a path prefix, so the longest matching suffix of the URL's path is
    used. A match on the file name alone is weak evidence, and counts only with `by_name`.
    """
    segments = unquote(url).split("/")[3:]
    for start in range(len(segments) if by_name else max(len(segments) - 1, 1)):
        file = site.joinpath(*segments[start:])
        is_file = os.path.isfile(file)  # noqa: PTH113  (does not raise for an invalid path)
        if is_file and file.resolve().is_relative_to(site.resolve()):
            return file
    return None
