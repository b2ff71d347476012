"""Finds the conditions that need a person, and queues one webhook message for each new one.

It follows the change log from a stored position. That position, the announced alerts and their
messages are written in one transaction, so no crash or second replica loses or repeats a message.
"""

import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from datetime import UTC, datetime
from itertools import batched
from typing import Any, NamedTuple

import msgspec
from sqlalchemy import Connection

from ardor.catalog.entry import compute_digest
from ardor.catalog.serialization import Json, format_time
from ardor.policy.reasons import format_reasons
from ardor.registry.copy_admission import SourceState, admit_entry
from ardor.registry.monitoring.health import describe_health
from ardor.registry.monitoring.webhooks import compute_webhook_key
from ardor.registry.replica.indexer import load_source_states
from ardor.registry.services.revocations import describe_revocation
from ardor.settings import Settings, WebhookEvent
from ardor.store import entries, governance, health, jobs, sources, webhooks
from ardor.store.changelog import Change, LogPosition, Topic, begin_change, read_changes_since
from ardor.store.database import Database
from ardor.store.webhooks import AlertKey

MIN_SOURCE_FAILURES = 2
"""Consecutive failed crawls that raise an alert. A single failure is usually transient."""
MAX_ITEMS_PER_MESSAGE = 100

_JOB_NAME = "alerts"
_TOPICS: tuple[Topic, ...] = ("entries", "sources", "revocations", "health")
_SUMMARIES: dict[WebhookEvent, str] = {
    "entry.held": "Entries held for review: {}. See `ardor review list`.",
    "entry.drifted": "Servers whose tools have drifted: {}. See `ardor health list`.",
    "entry.down": "Endpoints that are down: {}. See `ardor health list`.",
    "source.failing": "Sources that cannot be read: {}. See `ardor sources list`.",
    "revocation.created": "New revocations: {}. See `ardor revocations list`.",
}

type _Subjects = set[Any] | None
"""The changed subjects of one topic, or None for all."""


class Alert(NamedTuple):
    subject: str
    identity: Any
    """A JSON value. The alert is announced again when it changes."""
    event: WebhookEvent | None
    """None if the alert is recorded without a message."""
    item: Json


class AlertMonitor:
    def __init__(self, database: Database, settings: Settings) -> None:
        self._database, self._settings = database, settings
        self._started_at = time.time()
        self._is_first_run = False

    def queue_messages(self) -> None:
        """Queue a message for each condition that began since any replica last called this."""
        with self._database.begin_read() as connection:
            state = jobs.read_job_state(connection, _JOB_NAME)
            previous = LogPosition(*state) if state else None
            position, subjects = read_changes_since(connection, previous, _TOPICS)
            if position == previous:
                return
            self._is_first_run = previous is None
            opened, closed = self._compare_alerts(connection, subjects)
        with begin_change(self._database) as change:
            if jobs.read_job_state(change.connection, _JOB_NAME) == state:
                jobs.write_job_state(change, _JOB_NAME, list(position))
                webhooks.update_alerts(change, opened.keys(), closed)
                self._add_deliveries(change, opened.values())

    def _compare_alerts(
        self, connection: Connection, subjects: dict[Topic, set[Any]] | None
    ) -> tuple[dict[AlertKey, Alert], set[AlertKey]]:
        """Return the alerts of `subjects` that are not announced yet, and those that ended."""
        finders: dict[Topic, Callable[[Connection, _Subjects], Iterable[Alert]]] = {
            "entries": self._find_held_entries,
            "sources": _find_failing_sources,
            "revocations": self._find_revocations,
            "health": _find_unhealthy_entries,
        }
        current: dict[AlertKey, Alert] = {}
        announced: set[AlertKey] = set()
        for topic, find_alerts in finders.items():
            if subjects is None or topic in subjects:
                # A change of revocations names no subjects.
                changed = None if subjects is None or topic == "revocations" else subjects[topic]
                names = None if changed is None else map(str, changed)
                announced |= webhooks.list_alerts(connection, topic, names)
                for alert in find_alerts(connection, changed):
                    digest = compute_digest(msgspec.json.encode(alert.identity))
                    current[AlertKey(topic, alert.subject, digest)] = alert
        opened = {key: alert for key, alert in current.items() if key not in announced}
        return opened, announced - current.keys()

    def _find_held_entries(self, connection: Connection, keys: _Subjects) -> Iterator[Alert]:
        states: dict[int, SourceState] = {}
        keys = entries.list_keys(connection) if keys is None else keys
        now = datetime.now(UTC)
        for records in entries.iter_entry_records(connection, sorted(keys)):
            if source_ids := {
                row.source_id for row in records.copies if row.source_id not in states
            }:
                rows = sources.list_sources(connection, source_ids)
                states |= load_source_states(rows, connection, self._settings.governance)
            for copy in admit_entry(records, states, now):
                if copy.state == "held":
                    version = copy.entry.version
                    decision_count = sum(item.version == version for item in records.decisions)
                    source = _format_location(states[copy.source_id].options.location)
                    item = {"identifier": records.key, "version": version, "source": source}
                    identity = version, copy.source_id, decision_count
                    item |= format_reasons(copy.reasons)
                    yield Alert(records.key, identity, "entry.held", item)

    def _find_revocations(self, connection: Connection, _: _Subjects) -> Iterator[Alert]:
        for row in governance.list_revocations(connection):
            is_history = self._is_first_run and row.revoked_at < self._started_at
            item = describe_revocation(row).model_dump() | {"by": row.actor}
            yield Alert(
                str(row.id), row.revoked_at, None if is_history else "revocation.created", item
            )

    def _add_deliveries(self, change: Change, alerts: Iterable[Alert]) -> None:
        items_by_event: dict[WebhookEvent, list[Json]] = {}
        for alert in alerts:
            if alert.event:
                items_by_event.setdefault(alert.event, []).append(alert.item)
        for event, all_items in items_by_event.items():
            for items in batched(all_items, MAX_ITEMS_PER_MESSAGE, strict=False):
                message = {
                    "type": event,
                    "timestamp": format_time(change.now),
                    "text": _SUMMARIES[event].format(len(items)),
                    "data": {"items": items},
                }
                body = msgspec.json.encode(message).decode()
                for webhook in self._settings.webhooks:
                    if event in webhook.events:
                        delivery_id = f"msg_{uuid.uuid4().hex}"
                        webhooks.add_delivery(
                            change, delivery_id, compute_webhook_key(webhook), body
                        )


def _find_failing_sources(connection: Connection, source_ids: _Subjects) -> Iterator[Alert]:
    for row in sources.list_sources(connection, source_ids):
        if row.failures >= MIN_SOURCE_FAILURES:
            item = {"source": _format_location(row.location), "failures": row.failures}
            item["reachedAt"] = format_time(row.reached_at) if row.reached_at else None
            yield Alert(str(row.id), row.reached_at, "source.failing", item)


def _find_unhealthy_entries(connection: Connection, keys: _Subjects) -> Iterator[Alert]:
    for key, row in health.load_health(connection, keys).items():
        if (record := row.record) and record.status in ("down", "drifted"):
            identity = record.since, record.added, record.removed, record.changed
            item = describe_health(key, record, row.checked_at).model_dump()
            yield Alert(
                key, identity, "entry.down" if record.status == "down" else "entry.drifted", item
            )


def _format_location(location: str) -> str:
    """Return a source's location without its query, which may hold a secret."""
    return location.partition("?")[0]
