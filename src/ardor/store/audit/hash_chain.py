"""Audit events, in a hash chain: each event's hash covers the hash of the previous one."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from itertools import starmap
from typing import Any, NamedTuple

from sqlalchemy import Connection, insert, select, update

from ardor.catalog.serialization import Json
from ardor.store.records import StoredEvent
from ardor.store.tables import audit_events, head

RESTORE_ACTION = "restore"
_READ_BATCH_SIZE = 1000


class ChainCheck(NamedTuple):
    """The result of verifying the chain. The field names are part of the API."""

    acts: int
    """Number of audit events read."""
    head: str
    """`NUMBER:HASH` of the last event. A copy stored elsewhere exposes a rewritten chain."""
    fault: str | None
    """The first error, or None if the chain is intact."""


def append_events(
    connection: Connection, timestamp: float, actor: str, action: str, details: Iterable[Json]
) -> None:
    """Append an event for each of `details`. The caller must hold the lock on the head row."""
    number, event_hash = connection.execute(select(head.c.act, head.c.act_hash)).one()
    rows = []
    for detail in details:
        number += 1
        row = {
            "number": number,
            "at": timestamp,
            "actor": actor,
            "action": action,
            "detail": _encode_detail(detail),
        }
        event_hash = _compute_hash(event_hash, *row.values())
        rows.append({**row, "hash": event_hash})
    if rows:
        connection.execute(insert(audit_events), rows)
        connection.execute(update(head).values(act=number, act_hash=event_hash))


def verify_chain(connection: Connection, earlier_head: str | None = None) -> ChainCheck:
    """Recompute the chain, and check that it includes `earlier_head`, a head exported earlier."""
    last_number, last_hash = connection.execute(select(head.c.act, head.c.act_hash)).one()
    stored_head = f"{last_number}:{last_hash}"
    count, event_hash, has_earlier_head = 0, "", earlier_head in (None, "0:")
    for event in _iter_events(connection):
        count += 1
        event_hash = _compute_hash(
            event_hash, event.number, event.created_at, event.actor, event.action, event.detail
        )
        if event.number != count:
            return ChainCheck(count, stored_head, f"event {count} is missing")
        if event.hash != event_hash:
            return ChainCheck(count, stored_head, f"event {count} was altered")
        has_earlier_head = has_earlier_head or earlier_head == f"{count}:{event_hash}"
    if f"{count}:{event_hash}" != stored_head:
        return ChainCheck(count, stored_head, f"the chain ends at event {count}, not at its head")
    error = None if has_earlier_head else f"the chain does not pass through {earlier_head}"
    return ChainCheck(count, stored_head, error)


def find_events(connection: Connection, member: Json, since: int) -> list[StoredEvent]:
    """Return the events, from number `since` on, that are a restore or have `member` as detail."""
    query = select(*StoredEvent.get_columns(audit_events)).where(
        audit_events.c.number >= since,
        audit_events.c.detail.contains(_encode_detail(member)[1:-1], autoescape=True)
        | (audit_events.c.action == RESTORE_ACTION),
    )
    return [*starmap(StoredEvent, connection.execute(query))]


def get_last_timestamp(
    connection: Connection, ignored_prefixes: Iterable[str] = ()
) -> float | None:
    """Return the time of the last event whose action has none of `ignored_prefixes`."""
    conditions = (~audit_events.c.action.startswith(prefix) for prefix in ignored_prefixes)
    query = (
        select(audit_events.c.at).where(*conditions).order_by(audit_events.c.number.desc()).limit(1)
    )
    timestamp: float | None = connection.scalar(query)
    return timestamp


def _iter_events(connection: Connection) -> Iterator[StoredEvent]:
    query = select(*StoredEvent.get_columns(audit_events)).order_by(audit_events.c.number)
    rows = connection.execute(query.execution_options(yield_per=_READ_BATCH_SIZE))
    return starmap(StoredEvent, rows)


def _encode_detail(detail: Json) -> str:
    return json.dumps(detail, sort_keys=True)


def _compute_hash(previous_hash: str, *members: Any) -> str:
    return hashlib.sha256(json.dumps([previous_hash, *members]).encode()).hexdigest()
