"""Applies revocations and token changes, on a thread that indexing never delays."""

import logging
import threading
import time
from collections.abc import Iterable

from ardor.catalog.entry import RevocationTarget
from ardor.errors import Unavailable
from ardor.policy.authorization import SYSTEM
from ardor.registry.concurrency import PeriodicTask
from ardor.registry.replica.view import ReplicaView
from ardor.store import governance
from ardor.store.changelog import LogPosition, begin_change, read_changes_since
from ardor.store.database import Database
from ardor.store.records import StoredRevocation, StoredToken

log = logging.getLogger("ardor")

POLL_SECONDS = 0.1
"""Interval between reads of the change log."""
QUERY_TIMEOUT_SECONDS = 3
"""Short enough to reconnect before the view is `MAX_REVOCATION_AGE_SECONDS` old."""
MAX_REVOCATION_AGE_SECONDS = 5
"""Maximum age of the view behind `/revocations` and `/revocations/check`."""


class RevocationWatcher:
    def __init__(
        self, database: Database, stale_seconds: float, view: ReplicaView, stopping: threading.Event
    ) -> None:
        self._database, self._stale_seconds, self._view = database, stale_seconds, view
        self.task = PeriodicTask("applying revocations", self.apply_changes, POLL_SECONDS, stopping)
        self.applied_position: LogPosition | None = None
        """The last change that is in effect."""
        self.revocations: list[StoredRevocation] = []
        self.active_revocations: dict[RevocationTarget, StoredRevocation] = {}
        self.tokens: dict[str, StoredToken] = {}
        """Every API token, by its digest."""
        self.reload_count = 0
        """How often the log was restored, rolled back or compacted past `applied_position`."""
        self._refreshed_at = float("-inf")

    def apply_changes(self) -> None:
        """Reload the revocations and tokens if the change log says that they changed."""
        started_at = time.monotonic()
        with self._database.begin_read(QUERY_TIMEOUT_SECONDS) as connection:
            position, subjects = read_changes_since(
                connection, self.applied_position, ("revocations", "tokens")
            )
            if subjects is None or "revocations" in subjects:
                rows = self.revocations = governance.list_revocations(connection)
                active = (row for row in rows if row.undone_at is None)
                self.active_revocations = {
                    (row.kind, row.value, row.version): row for row in active
                }
                self._view.set_revoked_targets(frozenset(self.active_revocations))
            if subjects is None or "tokens" in subjects:
                self._load_tokens(governance.list_tokens(connection))
        if subjects is None and self.applied_position and position.timestamp:
            self.reload_count += 1
        self.applied_position, self._refreshed_at = position, started_at

    def _load_tokens(self, rows: list[StoredToken]) -> None:
        """Replace `tokens` with `rows`, and repeat each token revocation lost in a rollback."""
        tokens = {row.digest: row for row in rows}
        for digest, cached in self.tokens.items():
            stored = tokens.get(digest)
            if cached.revoked_at and stored and not stored.revoked_at:
                log.warning("A database rollback revived token %d; revoking it again", stored.id)
                with begin_change(self._database) as change:
                    if governance.revoke_token(change, stored.id):
                        detail = {"id": stored.id, "name": stored.name}
                        change.record_event(SYSTEM.id, "token.revoke", detail)
                tokens[digest] = cached
        self.tokens = tokens

    def describe_revocations(self, targets: Iterable[RevocationTarget]) -> list[str]:
        """Return the ID, target and reason of each active revocation of one of `targets`."""
        active = self.active_revocations
        return [
            f"revocation {row.id} of {row.kind} {row.value}: {row.reason}"
            for row in filter(None, map(active.get, sorted(targets)))
        ]

    def require_fresh(self, max_age_seconds: float = float("inf")) -> None:
        """Raise `Unavailable` if the view is older than `max_age_seconds` or `stale_seconds`."""
        max_age_seconds = min(max_age_seconds, self._stale_seconds)
        if time.monotonic() - self._refreshed_at > max_age_seconds:
            raise Unavailable(
                "revocations and tokens were not refreshed from the database within "
                f"{max_age_seconds:g} seconds; check the database connection",
                retry_after=5,
            )
