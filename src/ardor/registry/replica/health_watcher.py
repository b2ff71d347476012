"""Follows the change log for the results of health probes, which are served as `ardor.health`."""

import threading

from ardor.registry.concurrency import PeriodicTask
from ardor.registry.replica.view import ReplicaView
from ardor.store import health
from ardor.store.changelog import LogPosition, read_changes_since
from ardor.store.database import Database

_POLL_SECONDS = 1


class HealthWatcher:
    def __init__(self, database: Database, view: ReplicaView, stopping: threading.Event) -> None:
        self._database, self._view = database, view
        self._position: LogPosition | None = None
        self._lock = threading.Lock()
        self.task = PeriodicTask("reading health", self.apply_changes, _POLL_SECONDS, stopping)

    def apply_changes(self) -> None:
        """Publish the statuses that changed since the last call. Any thread may call it."""
        with self._lock, self._database.begin_read() as connection:
            position, subjects = read_changes_since(connection, self._position, ["health"])
            if subjects is None or subjects:
                keys = None if subjects is None else subjects["health"]
                statuses = {
                    subject: status
                    for subject, status in self._view.health_statuses.items()
                    if keys is not None and subject[0] not in keys
                }
                self._view.health_statuses = statuses | {
                    (key, row.record.version): row.record.status
                    for key, row in health.load_health(connection, keys).items()
                    if row.record
                }
            self._position = position
