"""Queries on the results of health probes."""

from collections.abc import Iterable, Sequence
from itertools import batched
from typing import Literal

import msgspec
from msgspec import Struct, field
from sqlalchemy import Connection, select, update

from ardor.store.changelog import Change
from ardor.store.database import MAX_IN_LIST_SIZE, upsert_rows
from ardor.store.tables import health

HealthStatus = Literal["up", "down", "drifted", "unknown"]


class HealthRecord(Struct, frozen=True, omit_defaults=True):
    """The state of one entry's endpoint. The field names are stored."""

    version: str = field(name="version")
    endpoint: str = field(name="endpoint")
    """Its URL, without the query."""
    status: HealthStatus = field(name="status")
    since: float = field(name="since")
    """When `status` last changed."""
    detail: str = field(name="detail", default="")
    added: tuple[str, ...] = field(name="added", default=())
    removed: tuple[str, ...] = field(name="removed", default=())
    changed: tuple[str, ...] = field(name="changed", default=())


class ToolBaseline(Struct, frozen=True):
    """The tools that a server first listed under one card. The field names are stored."""

    card_digest: str = field(name="card_digest")
    tool_digests: dict[str, str] = field(name="tool_digests")


class StoredHealth(Struct, frozen=True):
    key: str
    record: HealthRecord | None
    """None if the entry is no longer probed."""
    baseline: ToolBaseline | None
    checked_at: float


def load_health(
    connection: Connection, keys: Iterable[str] | None = None
) -> dict[str, StoredHealth]:
    """Return the rows of `keys` that exist, by key; by default, all rows."""
    queries = [select(health)]
    if keys is not None:
        batches = batched(keys, MAX_IN_LIST_SIZE, strict=False)
        queries = [select(health).where(health.c.key.in_(batch)) for batch in batches]
    return {
        row.key: msgspec.convert(row, StoredHealth, from_attributes=True)
        for query in queries
        for row in connection.execute(query)
    }


def save_health(change: Change, rows: Sequence[StoredHealth], changed_keys: Sequence[str]) -> None:
    """Store `rows`, and log the `changed_keys`, whose records differ from the stored ones."""
    upsert_rows(change.connection, health, [msgspec.structs.asdict(row) for row in rows])
    if changed_keys:
        change.append_log("health", changed_keys)


def clear_records(change: Change, checked_before: float) -> None:
    """Remove the records of the entries that were not probed since `checked_before`."""
    is_outdated = health.c.checked_at.between(1, checked_before)
    statement = update(health).where(is_outdated).values(record=None, checked_at=0)
    if keys := list(change.connection.scalars(statement.returning(health.c.key))):
        change.append_log("health", keys)
