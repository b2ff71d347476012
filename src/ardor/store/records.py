"""Typed rows. A field has the name of its column in `tables`, unless `field(name=...)` gives it.

Timestamps are seconds since the epoch.
"""

from collections.abc import Iterable, Sequence
from itertools import starmap
from typing import Any

from msgspec import Struct, field
from sqlalchemy import Column, Table

from ardor.catalog.entry import RevocationKind
from ardor.catalog.serialization import Json


class StoredRecord(Struct, frozen=True):
    """Base class of the rows that the store returns."""

    @classmethod
    def get_columns(cls, table: Table) -> list[Column[Any]]:
        """Return the columns of `table` that this type holds, in the order of its fields."""
        return [table.c[name] for name in cls.__struct_encode_fields__]


def to_records[R: StoredRecord](record_type: type[R], rows: Iterable[Sequence[Any]]) -> list[R]:
    """Convert `rows`, which were selected with `record_type.get_columns`."""
    return list(starmap(record_type, rows))


def to_optional_record[R: StoredRecord](
    record_type: type[R], rows: Iterable[Sequence[Any]]
) -> R | None:
    """Convert the first of `rows`, or return None if there is none."""
    return next(iter(to_records(record_type, rows)), None)


class StoredSource(StoredRecord, frozen=True):
    """A source without its large columns."""

    id: int
    location: str
    kind: Any
    """A `SourceKind`. The store cannot import that type from the crawler."""
    options: Json
    """The `SourceSettings` in effect, without defaults."""
    declared_in: str | None
    """Path of the settings file that lists the source."""
    declared_options: Json | None
    """The options that the settings file last stated."""
    inherited: Json | None
    """Restrictions of overlapping sources, by route ID."""
    added_at: float
    dropped_at: float | None
    """When the settings file stopped listing the source. Only its restrictions remain."""
    next_at: float
    """When the next crawl is due; 0 if one was requested."""
    requested_crawl: int = field(name="asked")
    """Number of the last crawl that was requested."""
    stored_crawl: int = field(name="shown")
    """Number of the last crawl that stored its entries."""
    finished_crawl: int = field(name="done")
    """Number of the last crawl that finished, artifacts included."""
    failures: int
    """Count of consecutive failed crawls."""
    tried_at: float | None
    reached_at: float | None
    fingerprint: str | None
    """Fingerprint of a local source's files at its last crawl."""
    holder: str | None
    """ID of the process that holds the crawl lease."""
    leased_until: float


class StoredSourceDetail(StoredSource, frozen=True):
    """A source with the large columns that a crawl or a report needs."""

    content: bytes | None
    """The manifest of a submission."""
    cache_metadata: Json = field(name="memory")
    """Metadata of the cached documents, by cache key."""
    report: Json
    """Events and findings of the last crawl."""


class CopyFingerprint(StoredRecord, frozen=True):
    """The columns of a copy that a crawl needs to detect a change."""

    key: str
    version: str
    fingerprint: str
    first_seen: float
    review_reasons: list[Json] = field(name="concerns")
    """The serialized review reasons."""


class StoredCopy(CopyFingerprint, frozen=True):
    """One source's record of an entry."""

    source_id: int
    publisher: str
    trusted: bool
    """True if the copy has authority, and neither a failed check nor a review reason."""
    record: bytes
    """The `CrawledEntry`, as JSON."""


class StoredSignature(StoredRecord, frozen=True):
    """The strongest and newest signature that a source has presented for an entry."""

    key: str
    version: str
    strength: int
    """1 for a valid signature, and 2 if it also covers the whole entry."""
    signed_at: float


class StoredDecision(StoredRecord, frozen=True):
    """A reviewer's approval or rejection of a copy."""

    id: int
    key: str
    version: str
    source_id: int
    content: str
    """Digest of the reviewed content."""
    approved: bool
    reason: str
    actor: str
    created_at: float = field(name="at")
    record: bytes
    """The reviewed `CrawledEntry`, as JSON."""
    actor_name: str | None = None
    """The reviewer's name under single sign-on."""


class StoredRevocation(StoredRecord, frozen=True):
    """A revocation, active or undone."""

    id: int
    kind: RevocationKind
    value: str
    version: str
    reason: str
    actor: str
    revoked_at: float
    undone_at: float | None
    change: int
    """Number of the last change to the revocation, which orders the feed."""
    audience: Json | None
    """The callers who may read it; None if it was stored under schema 0001."""
    actor_name: str | None = None
    """The curator's name under single sign-on."""


class StoredToken(StoredRecord, frozen=True):
    """An API token. The token itself is not stored."""

    id: int
    digest: str
    name: str
    grants: Json
    """Its `roles`, `groups` and `publishers`."""
    created_at: float
    expires_at: float
    revoked_at: float | None
    suspended_at: float | None
    """Set by a restore, and cleared when an admin confirms the token."""


class StoredEvent(StoredRecord, frozen=True):
    """An audit event in the hash chain."""

    number: int
    created_at: float = field(name="at")
    actor: str
    action: str
    detail: str
    """JSON text, exactly as it was hashed."""
    hash: str


class StoredSearch(StoredRecord, frozen=True):
    """The audit record of a search."""

    id: str
    created_at: float = field(name="at")
    caller: str
    text: str | None
    latency_ms: float
    record: Json


class StoredOutcome(StoredRecord, frozen=True):
    """An outcome that a client appended to a search record."""

    search_id: str
    created_at: float = field(name="at")
    record: Json
