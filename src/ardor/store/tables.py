"""Table definitions at the latest schema revision, for building queries.

The migrations create the tables, and `records` documents the columns that leave the store.
Timestamps are seconds since the epoch, and `record` columns hold JSON.
"""

from typing import Any, override

import msgspec
from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Dialect,
    Double,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
    TypeDecorator,
)


class JsonText(TypeDecorator[Any]):
    """JSON in a text column. PostgreSQL's JSON types reject text that catalogs may contain."""

    impl = Text
    cache_ok = True

    @override
    def process_bind_param(self, value: Any, dialect: Dialect) -> str:
        return msgspec.json.encode(value).decode()

    @override
    def process_result_value(self, value: Any, dialect: Dialect) -> Any:
        return None if value is None else msgspec.json.decode(value)


def _define_column(name: str, column_type: Any, **options: Any) -> Column[Any]:
    """Return a NOT NULL column."""
    return Column(name, column_type, nullable=False, **options)


def _define_key(name: str, column_type: Any) -> Column[Any]:
    return Column(name, column_type, primary_key=True, autoincrement=False)


metadata = MetaData()

# One row. Every change locks it first, so changes commit in the order of their numbers.
head = Table(
    "head",
    metadata,
    _define_key("id", Integer),
    _define_column("change", BigInteger),
    _define_column("compacted", BigInteger),  # the log holds only the changes after this one
    _define_column("act", BigInteger),  # the number of the last audit event
    _define_column("act_hash", Text),
    _define_column("secret", Text),  # signs page tokens, search IDs and console sessions
    _define_column("policy", JsonText),
)

changes = Table(
    "changes",
    metadata,
    _define_key("number", BigInteger),
    _define_column("at", Double),
    _define_column("topic", Text),
    _define_column("subjects", JsonText),
)

sources = Table(
    "sources",
    metadata,
    _define_key("id", BigInteger),
    _define_column("location", Text, unique=True),
    _define_column("kind", Text),
    _define_column("options", JsonText),
    Column("content", LargeBinary),
    Column("declared_in", Text),
    _define_column("added_at", Double),
    _define_column("next_at", Double, index=True),
    _define_column("asked", BigInteger),
    _define_column("shown", BigInteger),
    _define_column("done", BigInteger),
    _define_column("failures", Integer),
    Column("tried_at", Double),
    Column("reached_at", Double),
    Column("fingerprint", Text),
    Column("holder", Text),
    _define_column("leased_until", Double),
    _define_column("memory", JsonText),
    _define_column("report", JsonText),
    Column("declared_options", JsonText),
    Column("dropped_at", Double),
    Column("routes", JsonText),  # by route ID, how the last crawl reached each manifest
    Column("inherited", JsonText),
)

# The digests of the manifest locations that a source reaches, or that its restrictions cover.
source_locations = Table(
    "source_locations",
    metadata,
    _define_key("source_id", BigInteger),
    _define_key("digest", Text),
    _define_column("is_covered", Boolean),
    Index("ix_source_locations_digest", "digest", "is_covered"),
)

# Manifests, keys and artifacts, as they were published.
blobs = Table(
    "blobs",
    metadata,
    _define_key("source_id", BigInteger),
    _define_key("digest", Text),
    _define_column("content", LargeBinary),
)

# Each source's copy of an entry.
copies = Table(
    "copies",
    metadata,
    _define_key("key", Text),
    _define_key("version", Text),
    _define_key("source_id", BigInteger),
    _define_column("publisher", Text),
    _define_column("trusted", Boolean),
    _define_column("first_seen", Double),
    _define_column("fingerprint", Text),
    _define_column("concerns", JsonText),
    _define_column("record", LargeBinary),
    Index("ix_copies_source_id", "source_id"),
)

# The strongest and newest signature that a source has presented for an entry. It outlives the copy.
signatures = Table(
    "signatures",
    metadata,
    _define_key("source_id", BigInteger),
    _define_key("key", Text),
    _define_key("version", Text),
    _define_column("strength", Integer),
    _define_column("signed_at", Double),
)

decisions = Table(
    "decisions",
    metadata,
    _define_key("id", BigInteger),
    _define_column("key", Text, index=True),
    _define_column("version", Text),
    _define_column("source_id", BigInteger),
    _define_column("content", Text),
    _define_column("approved", Boolean),
    _define_column("reason", Text),
    _define_column("actor", Text),
    _define_column("at", Double),
    _define_column("record", LargeBinary),
    Column("actor_name", Text),
)

overrides = Table(
    "overrides", metadata, _define_key("key", Text), _define_column("record", JsonText)
)

revocations = Table(
    "revocations",
    metadata,
    _define_key("id", BigInteger),
    _define_column("kind", Text),
    _define_column("value", Text),
    _define_column("version", Text),
    _define_column("reason", Text),
    _define_column("actor", Text),
    _define_column("revoked_at", Double),
    Column("undone_at", Double),
    _define_column("change", BigInteger),
    Column("audience", JsonText),
    Column("actor_name", Text),
)

tokens = Table(
    "tokens",
    metadata,
    _define_key("id", BigInteger),
    _define_column("digest", Text, unique=True),
    _define_column("name", Text),
    _define_column("grants", JsonText),
    _define_column("created_at", Double),
    _define_column("expires_at", Double),
    Column("revoked_at", Double),
    Column("suspended_at", Double),
)

# Embeddings. A row without a vector is a claim: a process was encoding that text at time `at`.
vectors = Table(
    "vectors",
    metadata,
    _define_key("model", Text),
    _define_key("digest", LargeBinary),
    Column("vector", LargeBinary),
    Column("checksum", BigInteger),
    _define_column("at", Double),
)

# Counters that all processes add to, including those that serve no metrics.
counters = Table(
    "tallies", metadata, _define_key("name", Text), _define_column("total", BigInteger)
)

audit_events = Table(
    "acts",
    metadata,
    _define_key("number", BigInteger),
    _define_column("at", Double),
    _define_column("actor", Text),
    _define_column("action", Text),
    _define_column("detail", Text),
    _define_column("hash", Text),
)

searches = Table(
    "searches",
    metadata,
    _define_key("id", Text),
    _define_column("at", Double, index=True),
    _define_column("caller", Text),
    Column("text", Text),
    _define_column("returned", Integer),
    _define_column("latency_ms", Double),
    _define_column("record", JsonText),
    Column("is_unmet", Boolean),  # no result was a strong match; null after the first page
    Index("ix_searches_caller_at", "caller", "at"),
)

outcomes = Table(
    "outcomes",
    metadata,
    _define_key("search_id", Text),
    _define_key("at", Double),
    _define_column("record", JsonText),
    # Copies from `record`, for queries. Only a tool call has the last two.
    Column("status", Text),
    Column("identifier", Text),
    Column("tool", Text),
    Index("ix_outcomes_at", "at"),
)

# The searches whose result `target` was called successfully, and that count for learning.
successes = Table(
    "successes",
    metadata,
    _define_key("target", Text),
    _define_key("search_id", Text),
    _define_column("searched_at", Double, index=True),
)

# The bytes that each caller's search records take, maintained by every insert and delete.
audit_usage = Table(
    "audit_usage",
    metadata,
    _define_key("owner", Text),
    _define_column("size_bytes", BigInteger),
)

# The progress of background jobs that all replicas share.
jobs = Table("jobs", metadata, _define_key("name", Text), _define_column("state", JsonText))

# The last probe of each identifier's endpoint, and the tools that later probes are compared with.
health = Table(
    "health",
    metadata,
    _define_key("key", Text),
    _define_column("record", JsonText),
    _define_column("baseline", JsonText),
    _define_column("checked_at", Double),
)

# The conditions that were announced to the webhooks and still hold.
alerts = Table(
    "alerts",
    metadata,
    _define_key("topic", Text),
    _define_key("subject", Text),
    _define_key("digest", Text),
)

# The webhook messages that their receiver has not acknowledged yet.
deliveries = Table(
    "deliveries",
    metadata,
    _define_key("id", Text),
    _define_column("webhook", Text),  # the digest of its URL, which may hold a secret
    _define_column("body", Text),
    _define_column("created_at", Double),
    _define_column("attempts", Integer),
    _define_column("next_at", Double),
    Index("ix_deliveries_webhook_next_at", "webhook", "next_at"),
)
