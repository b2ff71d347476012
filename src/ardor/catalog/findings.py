"""Validation findings, and the type of each finding that manifest parsing reports."""

from enum import StrEnum
from typing import NamedTuple, override

from msgspec import Struct, field

_MAX_MESSAGE_LENGTH = 400


class Severity(StrEnum):
    ERROR = "error"
    """The manifest or the entry is rejected."""
    WARNING = "warning"
    """The input is accepted, but violates the specification."""
    ADVICE = "advice"
    """The input conforms, but could be improved."""


class Finding(Struct):
    """A problem in a manifest, with its location and a suggested fix."""

    code: str = field(name="code")
    severity: Severity = field(name="severity")
    message: str = field(name="message")
    fix: str = field(name="mend")
    pointer: str = field(name="pointer", default="")
    """An RFC 6901 pointer into the manifest."""
    line: int | None = field(name="line", default=None)
    column: int | None = field(name="column", default=None)

    @override
    def __str__(self) -> str:
        location = f"line {self.line}" if self.line else self.pointer or "file"
        return f"{location}: {self.message} ({self.code}). {self.fix}"


class FindingType(NamedTuple):
    """A category of finding. Its `code` is stable across releases."""

    code: str
    severity: Severity
    fix: str

    def create_finding(self, pointer: str, message: str) -> Finding:
        """Create a finding of this type at the JSON `pointer`, truncating a long `message`."""
        encodable_message = message[:_MAX_MESSAGE_LENGTH].encode(errors="backslashreplace").decode()
        return Finding(self.code, self.severity, encodable_message, self.fix, pointer)


class InvalidManifestError(Exception):
    """Aborts the parsing of one entry or one manifest, with `finding` as the cause."""

    def __init__(self, finding: Finding) -> None:
        self.finding = finding


_ERROR, _WARNING, _ADVICE = Severity.ERROR, Severity.WARNING, Severity.ADVICE

# The manifest is rejected.
MANIFEST_TOO_LARGE = FindingType(
    "manifest-too-large", _ERROR, "Split it into linked catalogs, or raise the limit."
)
NOT_JSON = FindingType("not-json", _ERROR, "Serve a JSON document in UTF-8.")
NO_ENTRIES = FindingType("no-entries", _ERROR, 'Write an object of the form {"entries": [...]}.')

# One entry is rejected.
ENTRY_MALFORMED = FindingType(
    "entry-malformed",
    _ERROR,
    "Write each entry as a JSON object with valid Unicode and finite numbers.",
)
ENTRY_TOO_LARGE = FindingType(
    "entry-too-large", _ERROR, "Link to the artifact with `url` instead of inlining it."
)
IDENTIFIER_MISSING = FindingType(
    "identifier-missing", _ERROR, 'Add "identifier": "urn:air:<your domain>:<name>".'
)
IDENTIFIER_INVALID = FindingType(
    "identifier-invalid", _ERROR, "Use urn:air:<your domain>:<name>, with a domain that you own."
)
TYPE_MISSING = FindingType(
    "type-missing", _ERROR, "Add `type`, such as application/mcp-server-card+json."
)
URL_OR_DATA = FindingType(
    "url-or-data", _ERROR, "Give either `url`, a link, or `data`, the artifact itself."
)
VERSION_INVALID = FindingType(
    "version-invalid", _ERROR, 'Write the version as a short string, such as "1.2.0".'
)
ENTRY_CONFLICT = FindingType(
    "entry-conflict", _ERROR, "Give each entry its own identifier or its own version."
)
NESTING_TOO_DEEP = FindingType(
    "nesting-too-deep", _ERROR, "Move these entries to a less deeply nested catalog."
)

# The input is accepted, but violates the specification.
OLD_URN_PREFIX = FindingType("old-urn-prefix", _WARNING, "Begin the identifier with urn:air:.")
MEDIA_TYPE_MEMBER = FindingType("media-type-member", _WARNING, "Rename `mediaType` to `type`.")
DISPLAY_NAME_MISSING = FindingType("display-name-missing", _WARNING, "Add a `displayName`.")
QUERY_COUNT = FindingType("query-count", _WARNING, "Give 2 to 5 representative queries.")
DATE_FORMAT = FindingType("date-format", _WARNING, "Write an RFC 3339 time: 2026-05-01T09:00:00Z.")
NESTED_METADATA = FindingType(
    "nested-metadata", _WARNING, "Keep `metadata` to strings, numbers and booleans."
)
NULL_MEMBER = FindingType("null-member", _WARNING, "Remove the member.")
WRONG_TYPE = FindingType("wrong-type", _WARNING, "Write the member with the expected JSON type.")
RELATIVE_URL = FindingType("relative-url", _WARNING, "Write an absolute URL.")
URL_FORMAT = FindingType("url-format", _WARNING, "Percent-encode spaces and other such characters.")
TRUST_MANIFEST_SHAPE = FindingType(
    "trust-manifest-shape", _WARNING, "Write the trust manifest as the ARD schema defines it."
)
CONTRIBUTOR_MISSING = FindingType(
    "contributor-missing", _WARNING, 'Add "contributor", such as "did:web:<your domain>".'
)
HOST_SHAPE = FindingType("host-shape", _WARNING, "Write `host` as the ARD schema defines it.")
REPEATED_MEMBER = FindingType("repeated-member", _WARNING, "Remove the duplicate member.")
REPEATED_MEMBER_MESSAGE = "the object has a duplicate member; the last value is used"
REPEATED_ENTRY = FindingType("repeated-entry", _WARNING, "Remove the duplicate entry.")
NESTED_NOT_CATALOG = FindingType(
    "nested-not-catalog", _WARNING, "Point at a manifest with `entries`, or correct the `type`."
)

# The input conforms.
NEWER_THAN_V09 = FindingType(
    "newer-than-v0.9", _ADVICE, "If v0.9 clients must read it, keep ai-catalog.json to v0.9."
)
EMPTY_DATA = FindingType("empty-data", _ADVICE, "Put the artifact in `data`, or link it in `url`.")
ENTRY_OVERRIDDEN = FindingType(
    "entry-overridden", _ADVICE, "Make both entries equal, or give each its own version."
)
RESERVED_MEMBER = FindingType(
    "reserved-member", _ADVICE, "Remove the member; only registries set it."
)
