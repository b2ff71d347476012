"""Reads and verifies the audit trail, and appends clients' outcomes to search records."""

import json
import time
from collections import defaultdict
from contextlib import suppress
from typing import NamedTuple

from sqlalchemy import Connection

from ardor.catalog import wire
from ardor.catalog.serialization import format_time
from ardor.catalog.tool_calls import ToolOutcome
from ardor.catalog.tools import MAX_TOOLS
from ardor.errors import NotFound, format_truncated
from ardor.policy.authorization import Caller, require_role
from ardor.registry.services.page_tokens import TokenSigner
from ardor.registry.services.responses import (
    AuditEventRecord,
    AuditRecord,
    ChainVerification,
    Overview,
    RecordedOutcome,
    SearchAuditRecord,
    ToolUsage,
    UnmetQuery,
)
from ardor.registry.services.search_recorder import SearchRecorder
from ardor.store.audit import hash_chain, queries
from ardor.store.audit.queries import (
    ActivityPeriod,
    QueryCount,
    ToolCallCount,
    TrailQuery,
    is_event_id,
)
from ardor.store.database import Database, StoreFailure

_REPLICA_FLUSH_WAIT_SECONDS = 1.0
"""Time allowed for another replica to write a recent search record."""
_MAX_OVERVIEW_ROWS = 25
_DAY_SECONDS = 86_400


class SearchActivity(NamedTuple):
    """Search statistics over consecutive periods of equal length."""

    start_timestamp: float
    period_seconds: int
    periods: list[ActivityPeriod]
    """The periods that had a search."""
    unmet_queries: list[QueryCount]
    """The most frequent queries that had no strong match."""
    top_tools: list[ToolCallCount]


class AuditService:
    def __init__(self, database: Database, signer: TokenSigner, recorder: SearchRecorder) -> None:
        self._database, self._signer, self._recorder = database, signer, recorder

    def append_outcome(self, caller: Caller, search_id: str, outcome: wire.Outcome) -> None:
        """Add `outcome` to a search record. Raise `NotFound` unless `caller` made the search."""
        require_role(caller, "reader")
        if not self._signer.is_search_owner(caller.id, search_id):
            raise NotFound(f"this caller made no search with the ID {format_truncated(search_id)}")
        self._recorder.require_capacity()
        self._recorder.record_outcome(search_id, outcome)

    def append_tool_outcomes(self, caller: Caller, outcomes: list[ToolOutcome]) -> None:
        """Add each outcome to its search's record, or to a new record if `caller` made none."""
        require_role(caller, "reader")
        self._recorder.require_capacity()
        for outcome in outcomes:
            search_id = outcome.search_id
            if not (search_id and self._signer.is_search_owner(caller.id, search_id)):
                search_id = self._signer.create_search_id(caller.id)
                self._recorder.record_direct_call(search_id, caller)
            self._recorder.record_outcome(search_id, outcome.model_copy(update={"search_id": None}))

    def list_records(self, caller: Caller, query: TrailQuery) -> list[AuditRecord]:
        """Return the audit events or the search records that match `query`, newest first."""
        require_role(caller, "auditor")
        with suppress(StoreFailure):  # the trail stays readable when the disk is full
            self._recorder.flush_records()
        read_records = _read_events if query.kind == "act" else _read_searches
        with self._database.begin_read() as connection:
            return read_records(connection, query)

    def get_record(self, caller: Caller, record_id: str) -> AuditRecord:
        """Return the audit event or the search record `record_id`, or raise `NotFound`."""
        query = TrailQuery(
            kind="act" if is_event_id(record_id) else "search",
            id=record_id.replace("\0", "?") or "?",
        )
        records = self.list_records(caller, query)
        if not records and self._signer.is_recent(record_id):
            time.sleep(_REPLICA_FLUSH_WAIT_SECONDS)
            records = self.list_records(caller, query)
        if not records:
            raise NotFound(f"there is no audit record {format_truncated(record_id)}")
        return records[0]

    def verify_chain(self, caller: Caller, head: str | None = None) -> ChainVerification:
        """Verify the hash chain, and that it includes `head` if one is given."""
        require_role(caller, "auditor")
        with self._database.begin_read() as connection:
            return ChainVerification(**hash_chain.verify_chain(connection, head)._asdict())

    def get_activity(self, caller: Caller, span_seconds: int, period_count: int) -> SearchActivity:
        """Return statistics for the last `span_seconds`, divided into `period_count` periods."""
        period_seconds = max(span_seconds // period_count, 1)
        start = (time.time() // period_seconds - period_count + 1) * period_seconds
        return self._read_activity(caller, start, period_seconds)

    def get_overview(self, caller: Caller, days: float) -> Overview:
        """Return the unmet demand and the most used tools of the last `days`."""
        activity = self._read_activity(caller, time.time() - days * _DAY_SECONDS, _DAY_SECONDS)
        return Overview(
            since=format_time(activity.start_timestamp),
            search_count=sum(period.search_count for period in activity.periods),
            unmet_count=sum(period.unmet_count for period in activity.periods),
            unmet_demand=[UnmetQuery(**query._asdict()) for query in activity.unmet_queries],
            top_tools=[ToolUsage(**tool._asdict()) for tool in activity.top_tools],
        )

    def get_tool_usage(
        self, caller: Caller, identifier: str, span_seconds: int
    ) -> dict[str, queries.ToolCallCount]:
        """Return the calls of each tool of `identifier` in the last `span_seconds`, by name."""
        require_role(caller, "auditor")
        with suppress(StoreFailure):
            self._recorder.flush_records()
        since = time.time() - span_seconds
        with self._database.begin_read() as connection:
            counts = queries.list_top_tools(connection, since, MAX_TOOLS, identifier)
        return {count.tool: count for count in counts}

    def _read_activity(self, caller: Caller, start: float, period_seconds: int) -> SearchActivity:
        require_role(caller, "auditor")
        self._recorder.flush_records()
        with self._database.begin_read() as connection:
            return SearchActivity(
                start,
                period_seconds,
                queries.aggregate_activity(connection, start, period_seconds),
                queries.list_unmet_queries(connection, start, _MAX_OVERVIEW_ROWS),
                queries.list_top_tools(connection, start, _MAX_OVERVIEW_ROWS),
            )


def _read_events(connection: Connection, query: TrailQuery) -> list[AuditRecord]:
    return [
        AuditEventRecord(
            kind="act",
            id=str(event.number),
            at=format_time(event.created_at),
            caller=event.actor,
            action=event.action,
            detail=json.loads(event.detail),
            hash=event.hash,
        )
        for event in queries.list_events(connection, query)
    ]


def _read_searches(connection: Connection, query: TrailQuery) -> list[AuditRecord]:
    searches = queries.list_searches(connection, query)
    outcomes: dict[str, list[RecordedOutcome]] = defaultdict(list)
    for outcome in queries.list_outcomes(connection, [search.id for search in searches]):
        outcomes[outcome.search_id].append(
            RecordedOutcome(at=format_time(outcome.created_at), **outcome.record)
        )
    return [
        SearchAuditRecord(
            kind="search",
            id=search.id,
            at=format_time(search.created_at),
            caller=search.caller,
            text=search.text,
            **search.record,
            latency_ms=search.latency_ms,
            outcomes=outcomes[search.id],
        )
        for search in searches
    ]
