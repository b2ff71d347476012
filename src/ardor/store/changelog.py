"""The change log. Every change appends to it in the same transaction, and replicas read it.

A change locks the head row before it does anything else. Changes therefore commit in the order of
their numbers on any database, and a replica that has read number N has missed nothing below it.

A restore or a failover reuses numbers, so a log position also holds its record's timestamp.
"""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple, Protocol

from sqlalchemy import Connection, delete, func, insert, literal_column, null, select, update

from ardor.catalog.serialization import Json
from ardor.store.audit import hash_chain
from ardor.store.database import Database, StoreFailure
from ardor.store.tables import changes, head, metadata

Topic = Literal["entries", "sources", "revocations", "tokens", "policy", "health", "usage"]

_LAST_NUMBER = select(func.max(changes.c.number)).correlate(None).scalar_subquery()
_POSITION_QUERY = select(head.c.compacted, changes.c.number, changes.c.at).select_from(
    head.outerjoin(changes, changes.c.number == _LAST_NUMBER)
)
_KEYED_TABLES = [f"to_regclass('{table}')" for table in metadata.sorted_tables if table.primary_key]
# A dump is loaded table by table, and its primary keys are created after their data.
_POSTGRES_ERROR = f"""CASE
    WHEN pg_is_in_recovery() THEN 'the database is a standby; connect to the primary or promote it'
    WHEN {len(_KEYED_TABLES)} > (
        SELECT count(*) FROM pg_index
        WHERE indisprimary AND indrelid IN ({", ".join(_KEYED_TABLES)})
    ) THEN 'the database is incomplete; wait for its restore to finish'
END"""
_POSITION_QUERY_BY_DIALECT = {
    "sqlite": _POSITION_QUERY.add_columns(null()),
    "postgresql": _POSITION_QUERY.add_columns(literal_column(_POSTGRES_ERROR).label("error")),
}


class Actor(Protocol):
    """The caller who makes a change."""

    @property
    def id(self) -> str: ...

    @property
    def name(self) -> str:
        """The user's name under single sign-on, or else empty."""


class Change:
    """A transaction that holds the lock on the head row and can append to the change log."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.now = time.time()
        self.number = 0
        """The last number allocated. The change is in effect on a replica that has read it."""
        self.allocate_id()

    def allocate_id(self) -> int:
        """Return a number that is unique within this database's history."""
        return self.allocate_ids(1)[0]

    def allocate_ids(self, count: int) -> range:
        """Return `count` consecutive numbers, each as `allocate_id` would."""
        increment = update(head).values(change=head.c.change + count).returning(head.c.change)
        self.number = int(self.connection.execute(increment).scalar_one())
        return range(self.number - count + 1, self.number + 1)

    def append_log(self, topic: Topic, subjects: Iterable[str | int] = ()) -> None:
        """Append a record that tells replicas to reload `subjects` of `topic`."""
        row = {
            "number": self.allocate_id(),
            "at": self.now,
            "topic": topic,
            "subjects": [*subjects],
        }
        self.connection.execute(insert(changes), row)

    def record_event(self, actor: Actor | str, action: str, detail: Json) -> None:
        """Append the audit event for this change to the audit chain."""
        self.record_events(actor, action, [detail])

    def record_events(self, actor: Actor | str, action: str, details: Iterable[Json]) -> None:
        """Append one audit event for each of `details`."""
        actor_id, name = (actor, "") if isinstance(actor, str) else (actor.id, actor.name)
        if name:
            details = [detail | {"callerName": name} for detail in details]
        hash_chain.append_events(self.connection, self.now, actor_id, action, details)


@contextmanager
def begin_change(database: Database) -> Iterator[Change]:
    """Yield a `Change`, and commit it unless the block raises."""
    with database.begin_write(serialized=True) as connection:
        yield Change(connection)


class LogPosition(NamedTuple):
    """The last record of the change log, which identifies the history up to it."""

    number: int
    timestamp: float | None
    """None if the log is empty."""


class LogRecord(NamedTuple):
    number: int
    topic: Topic
    subjects: list[Any]


class ChangeSet(NamedTuple):
    position: LogPosition
    subjects: dict[Topic, set[Any]] | None
    """The changed subjects by topic; None if the log lacks them and all must be reloaded."""


class HeadRow(NamedTuple):
    """The only row of the `head` table."""

    id: int
    change: int
    """The last number allocated."""
    compacted: int
    """The log holds only the changes after this number."""
    act: int
    """Number of the last audit event."""
    act_hash: str
    secret: str
    policy: str


def read_head(connection: Connection) -> HeadRow:
    return HeadRow(**connection.execute(select(head)).mappings().one())


def read_log(
    connection: Connection, after: LogPosition | None, topics: Iterable[Topic]
) -> tuple[LogPosition, list[LogRecord] | None]:
    """Return the current position, and the records of `topics` past `after`, oldest first.

    The records are None if `after` is not in the log, because it was compacted or rolled back.
    Raise `StoreFailure` on a standby, which may be stale, and while a dump is being loaded.
    """
    query = _POSITION_QUERY_BY_DIALECT[connection.dialect.name]
    compacted, number, timestamp, error_message = connection.execute(query).one()
    if error_message:
        raise StoreFailure(error_message)
    position = LogPosition(number or compacted, timestamp)
    if position == after:
        return position, []
    if after is None or not _is_in_log(connection, after, compacted):
        return position, None
    records = (
        select(changes.c.number, changes.c.topic, changes.c.subjects)
        .where(changes.c.number > after.number, changes.c.topic.in_(list(topics)))
        .order_by(changes.c.number)
    )
    return position, [LogRecord(*row) for row in connection.execute(records)]


def read_changes_since(
    connection: Connection, after: LogPosition | None, topics: Iterable[Topic]
) -> ChangeSet:
    """Return the subjects of `topics` that changed past `after`. Raise as `read_log` does."""
    position, records = read_log(connection, after, topics)
    if records is None:
        return ChangeSet(position, None)
    subjects: dict[Topic, set[Any]] = {}
    for _, topic, record_subjects in records:
        subjects.setdefault(topic, set()).update(record_subjects)
    return ChangeSet(position, subjects)


def read_keys_changed_after(connection: Connection, timestamp: float) -> set[str] | None:
    """Return the keys of the entries changed after `timestamp`; None if the log begins later."""
    oldest_timestamp = connection.scalar(select(changes.c.at).order_by(changes.c.number).limit(1))
    if oldest_timestamp is None or oldest_timestamp > timestamp:
        return None
    query = select(changes.c.subjects).where(changes.c.topic == "entries", changes.c.at > timestamp)
    return {key for subjects in connection.scalars(query) for key in subjects}


def _is_in_log(connection: Connection, position: LogPosition, compacted: int) -> bool:
    if position.timestamp is None:
        return position.number == compacted
    query = select(changes.c.at).where(changes.c.number == position.number)
    return bool(connection.scalar(query) == position.timestamp)


def compact_log(database: Database, before: float) -> None:
    """Delete the records older than `before`, except the last: a replica may be at it."""
    with begin_change(database) as change:
        last_number = change.connection.scalar(
            select(func.max(changes.c.number)).where(changes.c.at < before)
        )
        if last_number is not None:
            change.connection.execute(delete(changes).where(changes.c.number < last_number))
            change.connection.execute(update(head).values(compacted=last_number))
