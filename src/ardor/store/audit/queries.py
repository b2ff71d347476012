"""Reads the audit trail: audit events, search records and search statistics."""

from collections.abc import Callable
from itertools import islice
from typing import Any, Literal, NamedTuple

import msgspec
from pydantic import AwareDatetime, Field
from sqlalchemy import Column, ColumnElement, Connection, Integer, Text, cast, func, select

from ardor.catalog.wire import WireModel
from ardor.errors import InvalidArgument, format_truncated
from ardor.store.audit.matching import fold_text, get_caller_text, get_event_text, is_caller_id
from ardor.store.records import StoredEvent, StoredOutcome, StoredRecord, StoredSearch, to_records
from ardor.store.tables import audit_events, outcomes, searches

DIRECT_CALL = -1
"""The `returned` column of a record of a tool call that no search preceded."""

_MAX_EVENT_ID_DIGITS = 18
"""A longer number may overflow the column."""
_NO_NUL = r"^[^\x00]*$"
_SCAN_BATCH_SIZE = 1000


class _RecordColumns(NamedTuple):
    """The columns that filters read in a table of audit records."""

    key: Column[Any]
    caller: Column[str]
    record: Column[Any]
    """Holds `callerName`."""
    text: tuple[Column[str], ...]
    get_text: Callable[..., str]
    """Converts the values of `text` to the text that `contains` is matched against."""


_EVENTS = _RecordColumns(
    audit_events.c.number,
    audit_events.c.actor,
    audit_events.c.detail,
    (audit_events.c.action, audit_events.c.detail),
    get_event_text,
)
_SEARCHES = _RecordColumns(
    searches.c.id, searches.c.caller, searches.c.record, (searches.c.text,), lambda text: text or ""
)


class TrailQuery(WireModel):
    """Selects search records, or audit events if `kind` is `act`."""

    kind: Literal["search", "act"] = "search"
    id: str | None = Field(default=None, pattern=_NO_NUL)
    caller: str | None = Field(
        default=None,
        pattern=_NO_NUL,
        description="A whole caller ID, or else part of an ID or a user's name, in any case.",
    )
    contains: str | None = Field(
        default=None, pattern=_NO_NUL, description="Text in the query or the event, in any case."
    )
    tool: str | None = Field(
        default=None, pattern=_NO_NUL, description="Only searches that led to a call of this tool."
    )
    empty: bool = Field(default=False, description="Only searches that returned no result.")
    since: AwareDatetime | None = None
    before: str | None = Field(
        default=None, pattern=_NO_NUL, description="The last ID of the previous page."
    )
    limit: int = Field(default=50, ge=1, le=1000)


class ActivityPeriod(NamedTuple):
    """Statistics of the searches in one period."""

    start_timestamp: float
    search_count: int
    unmet_count: int
    """Number of searches that had no strong match."""
    mean_latency_ms: float
    max_latency_ms: float


class QueryCount(NamedTuple):
    text: str
    search_count: int


class ToolCallCount(NamedTuple):
    identifier: str
    tool: str
    call_count: int
    success_count: int


def list_events(connection: Connection, query: TrailQuery) -> list[StoredEvent]:
    """Return the audit events that match `query`, newest first."""
    conditions = []
    if query.id:
        conditions.append(audit_events.c.number == _parse_event_id(query.id))
    if query.before:
        conditions.append(audit_events.c.number < _parse_event_id(query.before))
    return _select_records(connection, _EVENTS, StoredEvent, query, conditions)


def list_searches(connection: Connection, query: TrailQuery) -> list[StoredSearch]:
    """Return the search records that match `query`, newest first."""
    conditions = []
    if query.id:
        conditions.append(searches.c.id == query.id)
    if query.before:
        conditions.append(searches.c.id < query.before)
    if query.empty:
        conditions.append(searches.c.returned == 0)
    if query.tool:
        # Quotes inside JSON strings are escaped, so only an outcome's own member can match.
        member = msgspec.json.encode({"tool": query.tool}).decode()[1:-1]
        is_call = cast(outcomes.c.record, Text).icontains(member, autoescape=True)
        conditions.append(searches.c.id.in_(select(outcomes.c.search_id).where(is_call)))
    return _select_records(connection, _SEARCHES, StoredSearch, query, conditions)


def list_outcomes(connection: Connection, search_ids: list[str]) -> list[StoredOutcome]:
    """Return the outcomes of `search_ids`, oldest first."""
    query = select(*StoredOutcome.get_columns(outcomes)).where(outcomes.c.search_id.in_(search_ids))
    return to_records(StoredOutcome, connection.execute(query.order_by(outcomes.c.at)))


def aggregate_activity(
    connection: Connection, since: float, period_seconds: int
) -> list[ActivityPeriod]:
    """Return the statistics of each period that had a search, from the timestamp `since` on."""
    query = select(
        func.floor((searches.c.at - since) / period_seconds).label("period"),
        func.count(),
        func.count().filter(searches.c.is_unmet),
        func.avg(searches.c.latency_ms),
        func.max(searches.c.latency_ms),
    )
    rows = connection.execute(
        query.where(searches.c.at >= since, searches.c.returned != DIRECT_CALL)
        .group_by("period")
        .order_by("period")
    )
    return [ActivityPeriod(since + index * period_seconds, *values) for index, *values in rows]


def list_unmet_queries(connection: Connection, since: float, max_count: int) -> list[QueryCount]:
    """Return the most frequent queries without a strong match, from the timestamp `since` on.

    A caller's searches do not count if it also got a strong match for the same text, as with
    another filter.
    """
    text, is_recent = searches.c.text, searches.c.at >= since
    unmet_texts = select(text).where(is_recent, searches.c.is_unmet).correlate(None)
    by_caller = (
        select(text, func.count().label("search_count"))
        .where(is_recent, text.in_(unmet_texts), searches.c.is_unmet.is_not(None))
        .group_by(text, searches.c.caller)
        .having(func.min(cast(searches.c.is_unmet, Integer)) == 1)
        .subquery()
    )
    total = cast(func.sum(by_caller.c.search_count), Integer)
    query = select(by_caller.c.text, total).group_by(by_caller.c.text)
    rows = connection.execute(query.order_by(total.desc(), by_caller.c.text).limit(max_count))
    return [QueryCount(*row) for row in rows]


def list_top_tools(
    connection: Connection, since: float, max_count: int, identifier: str | None = None
) -> list[ToolCallCount]:
    """Return the most called tools from the timestamp `since` on, of `identifier` or of all."""
    tool_columns, status = outcomes.c["identifier", "tool"], outcomes.c.status
    query = (
        select(*tool_columns, func.count(), func.count().filter(status == "succeeded"))
        .where(outcomes.c.at >= since, outcomes.c.tool.is_not(None))
        .where(status.in_(["succeeded", "failed"]))
        .group_by(*tool_columns)
        .order_by(func.count().desc(), *tool_columns)
    )
    if identifier is not None:
        query = query.where(outcomes.c.identifier == identifier)
    return list(map(ToolCallCount._make, connection.execute(query.limit(max_count))))


def is_event_id(text: str) -> bool:
    return text.isascii() and text.isdigit() and len(text) <= _MAX_EVENT_ID_DIGITS


def _parse_event_id(text: str) -> int:
    if not is_event_id(text):
        raise InvalidArgument(f"the ID of an audit event is a number, not {format_truncated(text)}")
    return int(text)


def _select_records[R: StoredRecord](
    connection: Connection,
    columns: _RecordColumns,
    record_type: type[R],
    query: TrailQuery,
    conditions: list[ColumnElement[bool]],
) -> list[R]:
    """Return the newest records that satisfy `conditions` and the common filters of `query`."""
    table, caller_ids = columns.key.table, None
    if query.since:
        conditions = [*conditions, table.c.at >= query.since.timestamp()]
    if query.caller and is_caller_id(query.caller):
        conditions = [*conditions, columns.caller == query.caller]
    elif query.caller:
        caller_ids = _find_callers(connection, columns, query.caller)
    if query.contains or caller_ids is not None:
        expected_text = fold_text(query.contains or "")
        scan = select(columns.key, columns.caller, *columns.text).where(*conditions)
        scan = scan.order_by(columns.key.desc()).execution_options(yield_per=_SCAN_BATCH_SIZE)
        with connection.execute(scan) as rows:
            keys = (
                key
                for key, caller_id, *values in rows
                if (caller_ids is None or caller_id in caller_ids)
                and expected_text in fold_text(columns.get_text(*values))
            )
            conditions = [columns.key.in_(list(islice(keys, query.limit)))]
    statement = select(*record_type.get_columns(table)).where(*conditions)
    statement = statement.order_by(columns.key.desc()).limit(query.limit)
    return to_records(record_type, connection.execute(statement))


def _find_callers(connection: Connection, columns: _RecordColumns, text: str) -> set[str]:
    """Return the callers whose ID, or whose name in their latest record, contains `text`."""
    latest_keys = select(func.max(columns.key)).group_by(columns.caller).correlate(None)
    rows = connection.execute(
        select(columns.caller, columns.record).where(columns.key.in_(latest_keys))
    )
    expected_text = fold_text(text)
    return {
        caller_id
        for caller_id, record in rows
        if expected_text in fold_text(get_caller_text(caller_id, record))
    }
