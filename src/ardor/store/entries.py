"""Queries on copies of entries, and on their signature history, review decisions and overrides."""

from collections.abc import Iterable, Iterator
from itertools import batched, starmap
from typing import Any, NamedTuple

from sqlalchemy import Connection, bindparam, delete, func, insert, select, update

from ardor.catalog.serialization import Json
from ardor.store.changelog import Change
from ardor.store.database import MAX_IN_LIST_SIZE, Database, upsert_rows
from ardor.store.records import (
    CopyFingerprint,
    StoredCopy,
    StoredDecision,
    StoredSignature,
    to_optional_record,
    to_records,
)
from ardor.store.tables import copies, decisions, overrides, signatures

_KEYS = bindparam("keys", expanding=True, type_=copies.c.key.type)
_SELECT_COPIES = select(*StoredCopy.get_columns(copies))
_COPIES_BY_KEY = _SELECT_COPIES.where(copies.c.key.in_(_KEYS)).order_by(*copies.primary_key)
_DECISIONS_BY_KEY = (
    select(*StoredDecision.get_columns(decisions))
    .where(decisions.c.key.in_(_KEYS))
    .order_by(decisions.c.id)
)
_OVERRIDES_BY_KEY = select(overrides.c.key, overrides.c.record).where(overrides.c.key.in_(_KEYS))


class EntryRecords(NamedTuple):
    """Everything that the store holds about one identifier."""

    key: str
    copies: list[StoredCopy]
    decisions: list[StoredDecision]
    """Oldest first."""
    override: Json


def iter_entry_records(connection: Connection, keys: Iterable[str]) -> Iterator[EntryRecords]:
    """Yield the records of each of `keys`. They are empty for a key that is not stored."""
    for batch in batched(keys, MAX_IN_LIST_SIZE, strict=False):
        records = {key: EntryRecords(key, [], [], {}) for key in batch}
        parameters = {"keys": batch}
        for copy in starmap(StoredCopy, connection.execute(_COPIES_BY_KEY, parameters)):
            records[copy.key].copies.append(copy)
        for decision in starmap(StoredDecision, connection.execute(_DECISIONS_BY_KEY, parameters)):
            records[decision.key].decisions.append(decision)
        for key, override in connection.execute(_OVERRIDES_BY_KEY, parameters):
            records[key].override.update(override)
        yield from records.values()


def get_copy(connection: Connection, source_id: int, key: str, version: str) -> StoredCopy | None:
    query = _SELECT_COPIES.filter_by(source_id=source_id, key=key, version=version)
    return to_optional_record(StoredCopy, connection.execute(query))


def list_keys(connection: Connection, source_ids: Iterable[int] | None = None) -> set[str]:
    """Return the identifier keys that `source_ids` have copies of; by default, all sources."""
    query = select(copies.c.key)
    if source_ids is None:
        return set(connection.scalars(query))
    return {
        key
        for batch in batched(source_ids, MAX_IN_LIST_SIZE, strict=False)
        for key in connection.scalars(query.where(copies.c.source_id.in_(batch)))
    }


def iter_servable_records(database: Database) -> Iterator[bytes]:
    """Yield the JSON of each trusted or approved copy. No transaction is open during a yield."""
    with database.begin_read() as connection:
        keys = list_keys(connection)
    for key_batch in batched(keys, MAX_IN_LIST_SIZE, strict=False):
        with database.begin_read() as connection:
            batch = list(iter_entry_records(connection, key_batch))
        for records in batch:
            yield from (copy.record for copy in records.copies if copy.trusted)
            yield from (decision.record for decision in records.decisions if decision.approved)


def count_by_source(connection: Connection) -> dict[int, int]:
    """Return the number of copies, by source ID."""
    query = select(copies.c.source_id, func.count()).group_by(copies.c.source_id)
    return dict(connection.execute(query).all())


def list_trusted_publishers(connection: Connection) -> list[str]:
    return list(connection.scalars(select(copies.c.publisher).where(copies.c.trusted).distinct()))


def get_fingerprints(
    connection: Connection, source_id: int
) -> dict[tuple[str, str], CopyFingerprint]:
    """Return the fingerprints of a source's copies, by key and version."""
    query = select(*CopyFingerprint.get_columns(copies)).where(copies.c.source_id == source_id)
    fingerprints = starmap(CopyFingerprint, connection.execute(query))
    return {(copy.key, copy.version): copy for copy in fingerprints}


def list_signature_history(connection: Connection, source_id: int) -> list[StoredSignature]:
    query = select(*StoredSignature.get_columns(signatures)).filter_by(source_id=source_id)
    return to_records(StoredSignature, connection.execute(query))


def replace_copies(
    change: Change,
    source_id: int,
    changed_rows: list[Json],
    dropped_keys: list[tuple[str, str]],
    signature_rows: list[Json],
) -> None:
    """Upsert `changed_rows` and `signature_rows`, and delete `dropped_keys` (key, version)."""
    put_copies(change, changed_rows, signature_rows)
    if dropped_keys:
        statement = delete(copies).where(
            copies.c.source_id == source_id,
            copies.c.key == bindparam("dropped_key"),
            copies.c.version == bindparam("dropped_version"),
        )
        parameters = [
            {"dropped_key": key, "dropped_version": version} for key, version in dropped_keys
        ]
        change.connection.execute(statement, parameters)
        change.append_log("entries", {key for key, _ in dropped_keys})


def put_copies(change: Change, copy_rows: list[Json], signature_rows: list[Json]) -> None:
    """Upsert `copy_rows` and `signature_rows`, which may belong to several sources."""
    upsert_rows(change.connection, copies, copy_rows)
    upsert_rows(change.connection, signatures, signature_rows)
    if copy_rows:
        change.append_log("entries", {row["key"] for row in copy_rows})


def update_copy_records(change: Change, rows: list[Json]) -> None:
    """Set `record` and `fingerprint` of the copies whose primary keys `rows` give."""
    if rows:
        conditions = (column == bindparam(f"new_{column.name}") for column in copies.primary_key)
        values: Json = {name: bindparam(f"new_{name}") for name in ("record", "fingerprint")}
        parameters = [{f"new_{name}": value for name, value in row.items()} for row in rows]
        change.connection.execute(update(copies).where(*conditions).values(values), parameters)
        change.append_log("entries", {row["key"] for row in rows})


def add_decision(change: Change, **columns: Any) -> None:
    row = {"id": change.allocate_id(), "at": change.now, **columns}
    change.connection.execute(insert(decisions), row)
    change.append_log("entries", [columns["key"]])


def set_override(change: Change, key: str, record: Json) -> None:
    upsert_rows(change.connection, overrides, [{"key": key, "record": record}])
    change.append_log("entries", [key])
