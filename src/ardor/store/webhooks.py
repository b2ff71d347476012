"""Queries on announced alerts, and on the outbox of webhook messages."""

from collections.abc import Collection, Iterable
from itertools import batched
from typing import NamedTuple

from sqlalchemy import Connection, delete, func, insert, select, update

from ardor.store.changelog import Change
from ardor.store.database import MAX_IN_LIST_SIZE, Database, upsert_rows
from ardor.store.records import StoredRecord, to_records
from ardor.store.tables import alerts, deliveries


class AlertKey(NamedTuple):
    """Identifies one condition of one subject of the change log."""

    topic: str
    subject: str
    digest: str


class StoredDelivery(StoredRecord, frozen=True):
    """One message for one webhook."""

    id: str
    webhook: str
    body: str
    created_at: float
    attempts: int
    next_at: float


def list_alerts(
    connection: Connection, topic: str, subjects: Iterable[str] | None
) -> set[AlertKey]:
    """Return the announced alerts of `subjects` of `topic`, or of all subjects if it is None."""
    query = select(alerts).filter_by(topic=topic)
    queries = [query]
    if subjects is not None:
        batches = batched(subjects, MAX_IN_LIST_SIZE, strict=False)
        queries = [query.where(alerts.c.subject.in_(batch)) for batch in batches]
    return {AlertKey(*row) for query in queries for row in connection.execute(query)}


def update_alerts(change: Change, opened: Collection[AlertKey], closed: Iterable[AlertKey]) -> None:
    if opened:
        change.connection.execute(insert(alerts), [key._asdict() for key in opened])
    for key in closed:
        change.connection.execute(delete(alerts).filter_by(**key._asdict()))


def add_delivery(change: Change, delivery_id: str, webhook: str, body: str) -> None:
    row = {"id": delivery_id, "webhook": webhook, "body": body, "created_at": change.now}
    upsert_rows(change.connection, deliveries, [row | {"attempts": 0, "next_at": 0}])


def lease_deliveries(
    database: Database, webhook: str, max_count: int, now: float, lease_seconds: float
) -> list[StoredDelivery]:
    """Return up to `max_count` due messages, which no process gets again for `lease_seconds`."""
    is_due = (deliveries.c.webhook == webhook) & (deliveries.c.next_at <= now)
    due_ids = select(deliveries.c.id).where(is_due).order_by(deliveries.c.created_at)
    due_ids = due_ids.limit(max_count)
    with database.begin_read() as connection:
        if connection.execute(due_ids).first() is None:
            return []
    statement = (
        update(deliveries)
        .where(deliveries.c.id.in_(due_ids.with_for_update(skip_locked=True)), is_due)
        .values(next_at=now + lease_seconds, attempts=deliveries.c.attempts + 1)
        .returning(*StoredDelivery.get_columns(deliveries))
    )
    with database.begin_write() as connection:
        return to_records(StoredDelivery, connection.execute(statement))


def finish_attempt(database: Database, delivery_id: str, retry_at: float | None) -> None:
    """Schedule the message for `retry_at`, or delete it if that is None."""
    with database.begin_write() as connection:
        if retry_at is None:
            connection.execute(delete(deliveries).filter_by(id=delivery_id))
        else:
            statement = update(deliveries).filter_by(id=delivery_id).values(next_at=retry_at)
            connection.execute(statement)


def delete_expired_deliveries(change: Change, created_before: float) -> int:
    """Delete the messages that are older than `created_before`, and return their count."""
    statement = delete(deliveries).where(deliveries.c.created_at < created_before)
    return change.connection.execute(statement).rowcount


def count_deliveries(connection: Connection, created_before: float | None = None) -> int:
    query = select(func.count()).select_from(deliveries)
    if created_before is not None:
        query = query.where(deliveries.c.created_at < created_before)
    return connection.scalar(query) or 0
