"""Queries on sources: their crawl schedule and leases, cached documents and manifest locations."""

import hashlib
import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import batched
from typing import Any, Literal

import msgspec
from sqlalchemy import (
    ColumnElement,
    Connection,
    Text,
    bindparam,
    case,
    cast,
    delete,
    exists,
    func,
    insert,
    select,
    update,
)

from ardor.catalog.serialization import Json
from ardor.store.changelog import Change
from ardor.store.database import MAX_IN_LIST_SIZE, Database, upsert_rows
from ardor.store.records import StoredSource, StoredSourceDetail, to_optional_record, to_records
from ardor.store.tables import (
    blobs,
    copies,
    decisions,
    signatures,
    source_locations,
    sources,
)

CrawlHealth = Literal["new", "ok", "degraded", "failing"]
LOCAL_KINDS = ("file", "folder")
STATIC_FINGERPRINT = "static"
"""Marks a submission that has no signature and needs no fetch, so that a crawl finds no change."""

_SOURCE_COLUMNS = StoredSource.get_columns(sources)
_DETAIL_COLUMNS = StoredSourceDetail.get_columns(sources)
_IS_ACTIVE = sources.c.dropped_at.is_(None)
_LOCATION_DIGEST_LENGTH = 32
_reached, _covering = source_locations.alias("reached"), source_locations.alias("covering")
_OVERLAP = _reached.join(
    _covering,
    (_reached.c.digest == _covering.c.digest)
    & (_reached.c.source_id != _covering.c.source_id)
    & _covering.c.is_covered,
)


def list_sources(
    connection: Connection, source_ids: Iterable[int] | None = None
) -> list[StoredSource]:
    """Return the sources in `source_ids` that exist; by default, all sources."""
    query = select(*_SOURCE_COLUMNS).order_by(sources.c.id)
    if source_ids is None:
        return to_records(StoredSource, connection.execute(query))
    return [
        StoredSource(*row)
        for batch in batched(source_ids, MAX_IN_LIST_SIZE, strict=False)
        for row in connection.execute(query.where(sources.c.id.in_(batch)))
    ]


def get_degraded_ids(connection: Connection) -> set[int]:
    """Return the sources whose last crawl fell back to a cached copy of a document."""
    # Quotes inside JSON strings are escaped, so only an event's own member can match.
    has_fallback = cast(sources.c.report, Text).contains('"outcome":"kept"')
    return set(connection.scalars(select(sources.c.id).where(has_fallback)))


def load_reports(connection: Connection, source_ids: Iterable[int]) -> dict[int, Json]:
    """Return the report of the last crawl of each of `source_ids`."""
    query = select(sources.c.id, sources.c.report)
    return {
        source_id: report
        for batch in batched(source_ids, MAX_IN_LIST_SIZE, strict=False)
        for source_id, report in connection.execute(query.where(sources.c.id.in_(batch)))
    }


def get_health(source: StoredSource, *, is_degraded: bool) -> CrawlHealth:
    """Return the health of the last crawl of `source`."""
    if source.failures:
        return "failing"
    return "degraded" if is_degraded else "ok" if source.tried_at else "new"


def find_source(connection: Connection, location: str) -> StoredSourceDetail | None:
    query = select(*_DETAIL_COLUMNS).filter_by(location=location)
    return to_optional_record(StoredSourceDetail, connection.execute(query))


def find_sources(
    connection: Connection, locations: Iterable[str], *, for_update: bool = False
) -> dict[str, StoredSourceDetail]:
    """Return the sources at `locations` that exist, by location. `for_update` locks their rows."""
    query = select(*_DETAIL_COLUMNS).with_for_update() if for_update else select(*_DETAIL_COLUMNS)
    return {
        row.location: StoredSourceDetail(*row)
        for batch in batched(locations, MAX_IN_LIST_SIZE, strict=False)
        for row in connection.execute(query.where(sources.c.location.in_(batch)))
    }


def load_routes(connection: Connection, source_id: int) -> Json | None:
    routes: Json | None = connection.scalar(select(sources.c.routes).filter_by(id=source_id))
    return routes


def find_ids_without_routes(connection: Connection) -> list[int]:
    """Return the sources whose entries were stored by a release that recorded no routes."""
    has_copies = exists().where(copies.c.source_id == sources.c.id)
    is_unrecorded = sources.c.routes.is_(None) & (sources.c.kind != "submission")
    return list(connection.scalars(select(sources.c.id).where(is_unrecorded, has_copies)))


def add_source(change: Change, location: str, kind: str, options: Json, **columns: Any) -> int:
    """Add a source whose first crawl is due now, and return its ID."""
    row = {"location": location, "kind": kind, "options": options, **columns}
    return add_sources(change, [row])[0]


def add_sources(change: Change, rows: Sequence[Json]) -> Sequence[int]:
    """Add a source for each of `rows`, which set the same columns, and return their IDs."""
    if not rows:
        return []
    source_ids = change.allocate_ids(len(rows))
    defaults = {
        **dict.fromkeys(("next_at", "shown", "done", "failures", "leased_until"), 0),
        "added_at": change.now,
        "asked": 1,
        "memory": {},
        "report": {},
    }
    parameters = [
        defaults | row | {"id": source_id} for source_id, row in zip(source_ids, rows, strict=True)
    ]
    change.connection.execute(insert(sources), parameters)
    change.append_log("sources", source_ids)
    return source_ids


def update_source(change: Change, source_id: int, **columns: Any) -> None:
    change.connection.execute(update(sources).where(sources.c.id == source_id).values(columns))
    change.append_log("sources", [source_id])


def update_sources(change: Change, columns_by_id: Mapping[int, Json]) -> None:
    """Update many sources in one statement. Each value of `columns_by_id` sets the same columns."""
    if columns_by_id:
        statement = update(sources).where(sources.c.id == bindparam("source_id"))
        rows = [columns | {"source_id": source_id} for source_id, columns in columns_by_id.items()]
        change.connection.execute(statement, rows)
        change.append_log("sources", list(columns_by_id))


def remove_source(change: Change, source_id: int) -> None:
    """Delete a source with its copies, cached documents and signature history."""
    _delete_content(change, source_id)
    change.connection.execute(delete(sources).where(sources.c.id == source_id))
    change.append_log("sources", [source_id])


def deactivate_source(change: Change, source_id: int, options: Json) -> None:
    """Delete a source's content and stop crawling it, but keep its row with `options`."""
    _delete_content(change, source_id)
    schedule = {"shown": sources.c.asked, "done": sources.c.asked, "failures": 0}
    lease = {"holder": None, "leased_until": 0}
    cleared: Json = {"memory": {}, "report": {}, "declared_in": None, "declared_options": None}
    update_source(
        change, source_id, options=options, dropped_at=change.now, **schedule, **lease, **cleared
    )


def _delete_content(change: Change, source_id: int) -> None:
    statement = delete(copies).where(copies.c.source_id == source_id).returning(copies.c.key)
    change.append_log("entries", set(change.connection.scalars(statement)))
    for table in (blobs, signatures):
        change.connection.execute(delete(table).where(table.c.source_id == source_id))


def request_crawl(change: Change, source_ids: Iterable[int]) -> dict[int, int]:
    """Make `source_ids` due despite any back-off. Return the crawl number to wait for, by ID."""
    statement = (
        update(sources)
        .where(_IS_ACTIVE)
        .values(asked=sources.c.asked + 1, next_at=0)
        .returning(sources.c.id, sources.c.asked)
    )
    return {
        source_id: crawl_number
        for batch in batched(source_ids, MAX_IN_LIST_SIZE, strict=False)
        for source_id, crawl_number in change.connection.execute(
            statement.where(sources.c.id.in_(batch))
        )
    }


def lease_due_sources(
    database: Database,
    holder: str,
    max_count: int,
    excluded_ids: Collection[int],
    lease_seconds: float,
) -> list[StoredSourceDetail]:
    """Lease to `holder` up to `max_count` sources that are due and have no unexpired lease."""
    is_available = _build_due_condition(time.time()) & sources.c.id.not_in(excluded_ids)
    due_ids = (
        select(sources.c.id)
        .where(is_available)
        .order_by(sources.c.next_at, sources.c.id)
        .limit(max_count)
    )
    with database.begin_read() as connection:
        if connection.execute(due_ids).first() is None:
            return []
    is_locked = sources.c.id.in_(due_ids.with_for_update(skip_locked=True))
    statement = update(sources).where(is_locked, is_available).returning(*_DETAIL_COLUMNS)
    with database.begin_write() as connection:
        statement = statement.values(holder=holder, leased_until=time.time() + lease_seconds)
        return to_records(StoredSourceDetail, connection.execute(statement))


def _build_due_condition(now: float) -> ColumnElement[bool]:
    return (sources.c.next_at <= now) & (sources.c.leased_until < now) & _IS_ACTIVE


def set_leases(database: Database, holder: str, source_ids: Collection[int], until: float) -> None:
    """Set the expiry of the leases that `holder` has on `source_ids`. A past time releases them."""
    leased_ids = select(sources.c.id).where(
        sources.c.holder == holder, sources.c.id.in_(source_ids)
    )
    is_locked = sources.c.id.in_(leased_ids.with_for_update(skip_locked=True))
    with database.begin_write() as connection:
        connection.execute(update(sources).where(is_locked).values(leased_until=until))


def get_leased_source(change: Change, source_id: int, holder: str) -> StoredSource | None:
    """Lock and return a source, or return None if `holder` no longer has its lease."""
    query = select(*_SOURCE_COLUMNS).filter_by(id=source_id, holder=holder).with_for_update()
    return to_optional_record(StoredSource, change.connection.execute(query))


def load_blob(database: Database, source_id: int, digest: str) -> bytes | None:
    query = select(blobs.c.content).filter_by(source_id=source_id, digest=digest)
    with database.begin_read() as connection:
        content: bytes | None = connection.scalar(query)
    return content


def add_blobs(change: Change, blobs_by_source: Mapping[int, Mapping[str, bytes]]) -> None:
    """Store the blobs of each source ID in `blobs_by_source`, by their digests."""
    rows = [
        {"source_id": source_id, "digest": digest, "content": content}
        for source_id, contents in blobs_by_source.items()
        for digest, content in contents.items()
    ]
    upsert_rows(change.connection, blobs, rows)


def load_blobs(
    database: Database, keys: Collection[tuple[int, str]]
) -> dict[tuple[int, str], bytes]:
    """Return the stored blobs among `keys`, which are pairs of source ID and digest."""
    if not keys:
        return {}
    source_ids, digests = map(set, zip(*keys, strict=True))
    query = select(blobs.c.source_id, blobs.c.digest, blobs.c.content).where(
        blobs.c.source_id.in_(source_ids), blobs.c.digest.in_(digests)
    )
    with database.begin_read() as connection:
        rows = connection.execute(query)
        return {
            (source_id, digest): content
            for source_id, digest, content in rows
            if (source_id, digest) in keys
        }


def replace_blobs(
    change: Change, source_id: int, new_blobs: Mapping[str, bytes], used_digests: set[str]
) -> None:
    """Store the `new_blobs` that are in `used_digests`, and delete the source's unused blobs.

    Reviewed artifacts are retained, so that a review can compare a change with them.
    """
    connection, is_of_source = change.connection, blobs.c.source_id == source_id
    stored_digests = set(connection.scalars(select(blobs.c.digest).where(is_of_source)))
    if unused_digests := stored_digests - used_digests:
        unused_digests -= _get_reviewed_digests(connection, source_id)
    for batch in batched(unused_digests, MAX_IN_LIST_SIZE, strict=False):
        connection.execute(delete(blobs).where(is_of_source, blobs.c.digest.in_(batch)))
    new_digests = (used_digests - stored_digests) & new_blobs.keys()
    add_blobs(change, {source_id: {digest: new_blobs[digest] for digest in new_digests}})


def _get_reviewed_digests(connection: Connection, source_id: int) -> set[str]:
    query = select(decisions.c.record).where(decisions.c.source_id == source_id)
    verdicts = (
        msgspec.json.decode(record).get("verdict", {}) for record in connection.scalars(query)
    )
    return {verdict["artifact_digest"] for verdict in verdicts if verdict.get("artifact_digest")}


def list_local_sources(connection: Connection) -> list[StoredSource]:
    """Return the active sources that are a file or a directory."""
    query = select(*_SOURCE_COLUMNS).where(sources.c.kind.in_(LOCAL_KINDS), _IS_ACTIVE)
    return to_records(StoredSource, connection.execute(query))


def get_overdue_seconds(connection: Connection) -> float:
    """Return the longest time that a due source has been waiting for a crawler."""
    now = time.time()
    due_at = case(
        (sources.c.next_at > 0, sources.c.next_at), (sources.c.asked == 1, sources.c.added_at)
    )
    query = select(func.min(due_at)).where(_build_due_condition(now))
    return now - (connection.scalar(query) or now)


def is_unattended_since(connection: Connection, timestamp: float) -> bool:
    """Return True if a crawl is pending and no process has crawled since `timestamp`."""
    is_pending = exists().where(sources.c.done < sources.c.asked)
    has_activity = exists().where(
        (sources.c.tried_at > timestamp) | (sources.c.leased_until > timestamp)
    )
    return bool(connection.scalar(select(is_pending & ~has_activity)))


def compute_location_digest(location: str) -> str:
    return hashlib.sha256(location.encode()).hexdigest()[:_LOCATION_DIGEST_LENGTH]


def replace_locations(
    connection: Connection, source_id: int, reached: Collection[str], covered: Collection[str]
) -> None:
    """Store the locations that a source reaches, and those that its restrictions cover."""
    connection.execute(delete(source_locations).where(source_locations.c.source_id == source_id))
    rows = [
        {
            "source_id": source_id,
            "digest": compute_location_digest(location),
            "is_covered": location in covered,
        }
        for location in {*reached, *covered}
    ]
    upsert_rows(connection, source_locations, rows)


def find_dependent_sources(connection: Connection, source_id: int) -> set[int]:
    """Return the IDs of the sources that reach a location which `source_id` covers."""
    query = select(_reached.c.source_id).select_from(_OVERLAP)
    return set(connection.scalars(query.where(_covering.c.source_id == source_id)))


def find_covering_sources(connection: Connection, source_id: int) -> dict[int, set[str]]:
    """Return, by source ID, the digests that `source_id` reaches and another source covers."""
    query = select(_covering.c.source_id, _covering.c.digest).select_from(_OVERLAP)
    digests: dict[int, set[str]] = {}
    for covering_id, digest in connection.execute(query.where(_reached.c.source_id == source_id)):
        digests.setdefault(covering_id, set()).add(digest)
    return digests
