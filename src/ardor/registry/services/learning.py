"""Copies the successes that count from the audit trail, and deletes those that no longer do."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress

from sqlalchemy import ColumnElement

from ardor.catalog.identifier import parse_identifier
from ardor.errors import InvalidArgument
from ardor.policy.authorization import ANONYMOUS, Caller, require_role
from ardor.registry.replica.usage_watcher import UsageWatcher
from ardor.registry.services.requests import ResetLearning
from ardor.registry.services.responses import LearningResetResult
from ardor.registry.services.search_recorder import SearchRecorder
from ardor.search.usage import Success, format_usage_target, select_counted_successes
from ardor.settings import Settings
from ardor.store import usage
from ardor.store.changelog import Change, begin_change, read_head
from ardor.store.database import Database
from ardor.store.jobs import read_job_state, write_job_state

UPDATE_INTERVAL_SECONDS = 5

_JOB_NAME = "learning"
"""Its state is the timestamp of the last outcome that was read."""
_BATCH_SIZE = 500
_DAY_SECONDS = 86_400
_MAX_TARGET_BYTES = 2000
"""PostgreSQL rejects a much longer primary key."""


class LearningService:
    def __init__(
        self,
        database: Database,
        settings: Settings,
        recorder: SearchRecorder,
        watcher: UsageWatcher,
    ) -> None:
        self._database, self._settings = database, settings
        self._recorder, self._watcher = recorder, watcher
        search, audit = settings.search, settings.audit
        self.is_enabled = search.learning and audit.query_text and not search.keyword_only
        self._previous_update_at = 0.0
        self._checked_event_number = -1

    def update_successes(self) -> None:
        """Delete the successes that ended, and add those reported before the previous call.

        The delay lets every replica write its queued records first, also after a database outage.
        """
        now = time.time()
        self.delete_ended_successes(now)
        if self.is_enabled:
            self.collect_successes(until=self._previous_update_at)
        self._previous_update_at = now

    def collect_successes(self, until: float) -> None:
        """Store the successes that were reported up to the timestamp `until`."""
        while True:
            with self._database.begin_read() as connection:
                cursor = read_job_state(connection, _JOB_NAME)
                outcomes = usage.list_succeeded_outcomes(
                    connection, cursor or 0, until, _BATCH_SIZE
                )
            if not outcomes:
                return
            with begin_change(self._database) as change:
                if read_job_state(change.connection, _JOB_NAME) == cursor:  # else a replica did
                    self._store_successes(change, outcomes)
                    write_job_state(change, _JOB_NAME, outcomes[-1].reported_at)

    def delete_ended_successes(self, now: float) -> None:
        """Delete the successes whose search expired or was evicted, or whose token was revoked."""
        retention_seconds = self._settings.audit.retention_days * _DAY_SECONDS
        self._delete_successes(usage.build_expired_condition(now - retention_seconds))
        with self._database.begin_read() as connection:
            event_number = read_head(connection).act
        # This scan reads every row. Evictions and revocations are audit events.
        if event_number != self._checked_event_number:
            self._delete_successes(usage.build_invalid_condition())
            self._checked_event_number = event_number

    def reset_learning(self, caller: Caller, request: ResetLearning) -> LearningResetResult:
        """Delete the successes so far that `request` selects. Their audit records remain."""
        require_role(caller, "admin")
        key = request.identifier and parse_identifier(request.identifier).key
        self._recorder.flush_records()
        self.collect_successes(until=time.time())  # so that none is collected after the reset
        with begin_change(self._database) as change:
            count = usage.delete_successes(change, usage.build_reset_condition(key, request.caller))
            detail = {"identifier": key, "caller": request.caller, "count": count}
            change.record_event(caller, "learning.reset", detail)
        self._watcher.task.request_run()
        return LearningResetResult(deleted_count=count)

    def _store_successes(self, change: Change, outcomes: list[usage.SucceededOutcome]) -> None:
        added: defaultdict[str, list[Success]] = defaultdict(list)
        for outcome in outcomes:
            if outcome.caller != ANONYMOUS.id and (target := _find_returned_target(outcome)):
                added[target].append(
                    Success(outcome.searched_at, outcome.search_id, outcome.caller, outcome.text)
                )
        stored = usage.load_successes(change.connection, added)
        rows = (
            (target, success.search_id, success.searched_at)
            for target, successes in added.items()
            for success in select_counted_successes(
                [*successes, *map(Success._make, stored[target])]
            )
        )
        usage.replace_successes(change, added, rows)

    def _delete_successes(self, condition: ColumnElement[bool]) -> None:
        with self._database.begin_read() as connection:
            has_successes = usage.has_successes(connection, condition)
        if has_successes:
            with begin_change(self._database) as change:
                usage.delete_successes(change, condition)


def _find_returned_target(outcome: usage.SucceededOutcome) -> str | None:
    """Return the local tool or else entry that `outcome` names, if its search returned that."""
    tool_name = outcome.outcome.get("tool")
    with suppress(InvalidArgument):
        key = parse_identifier(outcome.outcome["identifier"]).key
        for returned_name in _iter_returned_names(outcome, key):
            if None in (tool_name, returned_name) or tool_name == returned_name:
                target = format_usage_target(key, tool_name and returned_name)
                is_storable = "\0" not in target and len(target.encode()) <= _MAX_TARGET_BYTES
                return target if is_storable else None
    return None


def _iter_returned_names(outcome: usage.SucceededOutcome, key: str) -> Iterator[str | None]:
    """Yield the tool name of each local result of the entry `key`, or None for the entry."""
    local_url = next(iter(outcome.search_record["registries"]))
    for result in outcome.search_record["results"]:
        is_local = result.get("source", local_url) == local_url
        if is_local and parse_identifier(result["identifier"]).key == key:
            yield result.get("name")
