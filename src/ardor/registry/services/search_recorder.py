"""Queues search records, bounded in bytes, and writes them in batches off the request path.

No record is lost silently: a truncated record is marked, a full queue rejects searches, an eviction
is an audit event, and a shutdown that cannot write the queue fails.
"""

import logging
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import msgspec

from ardor.catalog import wire
from ardor.catalog.serialization import Json, to_list
from ardor.catalog.tool_calls import ToolOutcome
from ardor.config import KIB, MIB
from ardor.errors import ArdorError, Unavailable
from ardor.policy.authorization import Caller
from ardor.registry.concurrency import PeriodicTask
from ardor.settings import AuditSettings
from ardor.store import capacity
from ardor.store.audit import searches
from ardor.store.audit.queries import DIRECT_CALL
from ardor.store.database import Database

log = logging.getLogger("ardor")

MAX_QUEUE_BYTES = 64 * MIB
"""At this queue size, searches are rejected rather than left unrecorded."""
MAX_TEXT_BYTES = 8 * KIB
MAX_FILTER_BYTES = 4 * KIB
MAX_RECORD_BYTES = 32 * KIB
"""Bound on a record's JSON, which includes the filter and excludes the text."""

_QUEUE_OVERHEAD_BYTES = 600
"""Memory of a queued row beyond its text and JSON."""
_TEXT_COLUMNS = ("text", "identifier", "tool")
_BATCH_BYTES = 512 * KIB
_FLUSH_INTERVAL_SECONDS = 0.5
_RETRY_AFTER_SECONDS = 5
_KEPT_RESULTS_PERCENT = 90
"""Share of the results that each step of truncating a record keeps."""
_DIRECT_CALL_RECORD: Json = {
    "direct": True,
    "candidates": 0,
    "removed": {},
    "results": [],
    "registries": {},
    "filter": None,
    "federation": "none",
}


class _QueuedRow(NamedTuple):
    is_search: bool
    """False for an outcome."""
    columns: Json
    size_bytes: int


class SearchRecorder:
    def __init__(
        self, database: Database, settings: AuditSettings, stopping: threading.Event
    ) -> None:
        self._database, self._settings = database, settings
        default_bytes = capacity.compute_default_audit_bytes(database)
        self._max_stored_bytes = self._settings.max_bytes or default_bytes
        self._reserve_bytes = capacity.compute_reserve_bytes(database)
        self._queue: deque[_QueuedRow] = deque()
        self._queue_bytes = 0
        self._queue_lock, self._flush_lock = threading.Lock(), threading.Lock()
        self._has_evicted = False
        self.task = PeriodicTask(
            "writing search records", self.flush_records, _FLUSH_INTERVAL_SECONDS, stopping
        )
        self.observers: list[Callable[[Json, float], None]] = []
        """Each is called with every search's record and its duration in seconds."""

    @property
    def backlog(self) -> int:
        return len(self._queue)

    def require_capacity(self) -> None:
        """Raise `Unavailable` if the queue is full."""
        if self._queue_bytes >= MAX_QUEUE_BYTES:
            raise Unavailable(
                f"{self.backlog:,} search records cannot be written to the audit trail; "
                "the registry's log has the cause",
                retry_after=_RETRY_AFTER_SECONDS,
            )

    def record_search(
        self,
        search_id: str,
        caller: Caller,
        request: wire.SearchRequest,
        record: Json,
        duration_seconds: float,
        is_unmet: bool | None,
    ) -> None:
        """Queue `record`, which holds the results of `request`, and pass it to the observers."""
        for observe in self.observers:
            observe(record, duration_seconds)
        if self._settings.searches:
            text = request.query.text if self._settings.query_text else None
            record |= {"filter": request.query.filter, "federation": request.federation}
            columns = {
                "id": search_id,
                "at": time.time(),
                "caller": caller.id,
                "returned": len(record["results"]),
                "is_unmet": None if request.page_token else is_unmet,
                "latency_ms": round(duration_seconds * 1000, 3),
            }
            columns["text"], encoded = _encode_search(text, _add_caller_name(record, caller))
            self._enqueue_record(columns, encoded, is_search=True)

    def record_direct_call(self, record_id: str, caller: Caller) -> None:
        """Queue a record without a query, for the outcome of a call that no search preceded."""
        if self._settings.searches:
            columns = {"id": record_id, "at": time.time(), "caller": caller.id, "text": None}
            columns |= {"returned": DIRECT_CALL, "is_unmet": None, "latency_ms": 0}
            encoded = msgspec.json.encode(_add_caller_name(_DIRECT_CALL_RECORD, caller))
            self._enqueue_record(columns, encoded, is_search=True)

    def record_outcome(self, search_id: str, outcome: wire.Outcome) -> None:
        if self._settings.searches:
            encoded = msgspec.json.encode(outcome.model_dump(exclude_none=True))
            columns: Json = {"search_id": search_id, "at": time.time(), "status": outcome.outcome}
            columns |= {"identifier": None, "tool": None}
            if isinstance(outcome, ToolOutcome):
                columns["identifier"] = _replace_nul(outcome.identifier)
                columns["tool"] = _replace_nul(outcome.tool)
            self._enqueue_record(columns, encoded, is_search=False)

    def flush_records(self) -> None:
        """Write the whole queue. A record leaves the queue only once it is committed."""
        with self._flush_lock:
            remaining_count = self.backlog
            while remaining_count > 0:
                remaining_count -= self._write_batch()

    def close(self) -> None:
        """Write the queue for the last time, using up to half of the disk reserve.

        Raises `ArdorError` if any record is lost.
        """
        self._reserve_bytes //= 2
        try:
            self.flush_records()
        except Unavailable as error:
            if self.backlog:
                raise ArdorError(f"{self.backlog:,} search records were lost: {error}") from None

    def _enqueue_record(self, columns: Json, encoded_record: bytes, *, is_search: bool) -> None:
        columns["record"] = msgspec.Raw(encoded_record)
        text_bytes = sum(sys.getsizeof(columns.get(name)) for name in _TEXT_COLUMNS)
        size_bytes = _QUEUE_OVERHEAD_BYTES + text_bytes + len(encoded_record)
        with self._queue_lock:
            self._queue.append(_QueuedRow(is_search, columns, size_bytes))
            self._queue_bytes += size_bytes

    def _write_batch(self) -> int:
        """Write the oldest rows in one short transaction, and return their count."""
        batch: list[_QueuedRow] = []
        batch_bytes = 0
        while len(batch) < len(self._queue) and batch_bytes < _BATCH_BYTES:
            batch.append(self._queue[len(batch)])
            batch_bytes += batch[-1].size_bytes
        stored_bytes = searches.save_searches(
            self._database,
            [row.columns for row in batch if row.is_search],
            [row.columns for row in batch if not row.is_search],
            self._reserve_bytes,
        )
        with self._queue_lock:
            for _ in batch:
                self._queue.popleft()
            self._queue_bytes -= batch_bytes
        if stored_bytes > self._max_stored_bytes:
            self._evict_records()
        return len(batch)

    def _evict_records(self) -> None:
        if not self._has_evicted:
            self._has_evicted = True
            log.warning(
                "Search records exceed audit.max_bytes (%s): deleting the oldest of the caller "
                "that stores the most. Each deletion is recorded as an audit.evict event.",
                f"{self._max_stored_bytes:,}",
            )
        searches.evict_records(self._database, self._max_stored_bytes)


def _add_caller_name(record: Json, caller: Caller) -> Json:
    return record | {"callerName": caller.name} if caller.name else record


def _replace_nul(text: str) -> str:
    """PostgreSQL rejects NUL in a text column."""
    return text.replace("\0", "\ufffd")


def _encode_search(text: str | None, record: Json) -> tuple[str | None, bytes]:
    """Return the text and the JSON to store, each within its bound.

    The record's `truncated` member gives the original size of each truncated value: bytes for
    `text` and `filter`, and a count for `results`.
    """
    original_sizes = {}
    if text is not None:
        text = _replace_nul(text)
        if len(encoded_text := text.encode(errors="replace")) > MAX_TEXT_BYTES:
            original_sizes["text"] = len(encoded_text)
            half_bytes = (MAX_TEXT_BYTES - len(" … ".encode())) // 2
            ends = encoded_text[:half_bytes], encoded_text[-half_bytes:]
            text = " … ".join(end.decode(errors="ignore") for end in ends)
    filter = record["filter"]
    if filter and (filter_bytes := len(msgspec.json.encode(filter))) > MAX_FILTER_BYTES:
        original_sizes["filter"] = filter_bytes
        record["filter"] = _truncate_filter(filter)
    if original_sizes:
        record["truncated"] = original_sizes
    encoded = msgspec.json.encode(record)
    if len(encoded) > MAX_RECORD_BYTES:
        record["truncated"] = original_sizes | {"results": len(record["results"])}
        removed = record["removed"].items()
        record["removed"] = {cause: {"count": summary["count"]} for cause, summary in removed}
        while len(encoded := msgspec.json.encode(record)) > MAX_RECORD_BYTES and record["results"]:
            record["results"] = record["results"][
                : len(record["results"]) * _KEPT_RESULTS_PERCENT // 100
            ]
    return text, encoded


def _truncate_filter(filter: wire.Filter) -> Json:
    """Return the leading values of `filter` that fit in `MAX_FILTER_BYTES`."""
    truncated: Json = {}
    remaining_bytes = MAX_FILTER_BYTES
    for path, values in filter.items():
        for value in to_list(values):
            remaining_bytes -= len(msgspec.json.encode({path: [value]}))
            if remaining_bytes < 0:
                return truncated
            truncated.setdefault(path, []).append(value)
    return truncated
