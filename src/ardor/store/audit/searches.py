"""Writes search records and their outcomes, and deletes them by age and by total size."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import Any

from sqlalchemy import (
    ColumnElement,
    Connection,
    Integer,
    LargeBinary,
    Row,
    Table,
    cast,
    delete,
    func,
    literal,
    select,
    tuple_,
)

from ardor.catalog.serialization import Json, format_time
from ardor.config import MIB
from ardor.store.capacity import require_free_space
from ardor.store.changelog import Change, begin_change
from ardor.store.database import Database, build_upsert
from ardor.store.tables import audit_usage, outcomes, searches

_ROW_OVERHEAD_BYTES = 250
"""Allowance for a row's short columns and index entries. Migration 0002 uses the same value."""
_OUTCOMES_OWNER = ""
"""Outcomes have no caller column, so `audit_usage` counts them together under this name."""
_MAX_DELETE_ROWS, _MAX_DELETE_BYTES = 2000, 4 * MIB
"""Bounds on one transaction, so that deleting never delays a revocation for long."""
_EVICTION_FRACTION = 0.05
"""Fraction of `max_bytes` that one eviction frees, so that evictions are infrequent."""


def save_searches(
    database: Database,
    search_rows: Sequence[Json],
    outcome_rows: Sequence[Json],
    reserve_bytes: int = 0,
) -> int:
    """Store `search_rows` and `outcome_rows`, and return the stored total in bytes.

    Saving a batch again changes nothing, so a commit in doubt can be retried.
    Raises `StoreFailure` if a SQLite database has less than `reserve_bytes` of free space.
    """
    with database.begin_write() as connection:
        require_free_space(connection, database, reserve_bytes)
        sizes: list[Sequence[Any]] = []
        for table, rows in ((searches, search_rows), (outcomes, outcome_rows)):
            if rows:
                insert = build_upsert(connection, table).on_conflict_do_nothing()
                returning = insert.returning(*_build_usage_columns(connection, table))
                sizes += connection.execute(returning, rows)
        _add_usage(connection, sizes, sign=1)
        return _read_stored_bytes(connection)


def delete_expired_searches(database: Database, before: float) -> None:
    """Delete the records and outcomes that are older than the timestamp `before`."""
    for table in (searches, outcomes):
        while True:
            with database.begin_read() as connection:
                rows = _select_oldest(connection, table, table.c.at < before, _MAX_DELETE_BYTES)
            if not rows:
                break
            with database.begin_write() as connection:
                _delete_rows(connection, table, rows)


def evict_records(database: Database, max_bytes: int) -> None:
    """Delete records until the stored total is within `max_bytes`.

    The caller that stores the most loses its oldest records, so that a flood of searches does not
    erase other callers' records. Each transaction appends an `audit.evict` event.
    """
    batch_bytes = min(int(max_bytes * _EVICTION_FRACTION), _MAX_DELETE_BYTES)
    is_over_limit = True
    while is_over_limit:
        with begin_change(database) as change:
            if _read_stored_bytes(change.connection) > max_bytes:
                _evict_batch(change, batch_bytes)
            is_over_limit = _read_stored_bytes(change.connection) > max_bytes


def _evict_batch(change: Change, batch_bytes: int) -> None:
    connection = change.connection
    largest = select(audit_usage.c.owner).order_by(audit_usage.c.size_bytes.desc()).limit(1)
    owner = connection.execute(largest).scalar_one()
    table = outcomes if owner == _OUTCOMES_OWNER else searches
    owner_column, _ = _build_usage_columns(connection, table)
    rows = _select_oldest(connection, table, owner_column == owner, batch_bytes)
    if not rows:  # they were deleted by other means
        connection.execute(delete(audit_usage).where(audit_usage.c.owner == owner))
        return
    _delete_rows(connection, table, rows)
    detail = {"table": table.name, "caller": owner or None, "count": len(rows)}
    detail |= {"from": format_time(rows[0].time), "to": format_time(rows[-1].time)}
    change.record_event("system", "audit.evict", detail)


def _select_oldest(
    connection: Connection, table: Table, condition: ColumnElement[bool], batch_bytes: int
) -> list[Row[Any]]:
    """Return the time, size and primary key of the oldest matching rows, up to `batch_bytes`."""
    _, size = _build_usage_columns(connection, table)
    query = select(table.c.at.label("time"), size, *table.primary_key).where(condition)
    rows = connection.execute(query.order_by(table.c.at).limit(_MAX_DELETE_ROWS)).all()
    offsets = accumulate((row.size_bytes for row in rows), initial=0)
    return [row for row, offset in zip(rows, offsets, strict=False) if offset <= batch_bytes]


def _delete_rows(connection: Connection, table: Table, rows: Iterable[Row[Any]]) -> None:
    keys = [tuple(row)[2:] for row in rows]
    id_column = next(iter(table.primary_key))  # SQLite uses no index for a list of row values
    statement = delete(table).where(
        id_column.in_({key[0] for key in keys}), tuple_(*table.primary_key).in_(keys)
    )
    sizes = connection.execute(statement.returning(*_build_usage_columns(connection, table))).all()
    _add_usage(connection, sizes, sign=-1)


def _build_usage_columns(
    connection: Connection, table: Table
) -> tuple[ColumnElement[str], ColumnElement[int]]:
    """Return the expressions for a row's owner and for its size in bytes."""

    def count_bytes(column: ColumnElement[Any]) -> ColumnElement[int]:
        if connection.dialect.name == "sqlite":
            return func.length(cast(column, LargeBinary), type_=Integer)
        return func.octet_length(column, type_=Integer)

    size = count_bytes(table.c.record) + _ROW_OVERHEAD_BYTES
    if table is outcomes:
        size += func.coalesce(count_bytes(table.c.identifier) + count_bytes(table.c.tool), 0)
        return literal(_OUTCOMES_OWNER), size.label("size_bytes")
    return table.c.caller, (size + func.coalesce(count_bytes(table.c.text), 0)).label("size_bytes")


def _add_usage(connection: Connection, sizes: Iterable[Sequence[Any]], *, sign: int) -> None:
    totals: Counter[str] = Counter()
    for owner, size_bytes in sizes:
        totals[owner] += sign * size_bytes
    if not totals:
        return
    insert = build_upsert(connection, audit_usage)
    statement = insert.on_conflict_do_update(
        index_elements=audit_usage.primary_key,
        set_={"size_bytes": audit_usage.c.size_bytes + insert.excluded.size_bytes},
    )
    # Sorted, so that concurrent transactions lock the rows in the same order.
    rows = [{"owner": owner, "size_bytes": totals[owner]} for owner in sorted(totals)]
    connection.execute(statement, rows)
    if sign < 0:
        connection.execute(delete(audit_usage).where(audit_usage.c.size_bytes <= 0))


def _read_stored_bytes(connection: Connection) -> int:
    return int(connection.scalar(select(func.sum(audit_usage.c.size_bytes))) or 0)
