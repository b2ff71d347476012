"""Probes the served entries that have operator authority, and stores and reports the results.

One replica runs each round of probes. Every replica follows the change log for the results.
"""

import asyncio
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from itertools import batched

import msgspec
from msgspec.structs import replace

from ardor.catalog.identifier import parse_identifier
from ardor.catalog.serialization import Json, format_time
from ardor.client.resource import Report
from ardor.client.responses import Result
from ardor.client.tool_definitions import compute_tool_digests
from ardor.errors import InvalidArgument, NotFound, Unavailable
from ardor.net.fetcher import Fetcher
from ardor.policy.authorization import Caller, require_role
from ardor.registry.monitoring.probes import (
    ProbeResult,
    ProbeTarget,
    ToolDrift,
    build_target,
    find_drift,
    probe_endpoint,
)
from ardor.registry.replica.inspector import ReplicaInspector
from ardor.registry.services.responses import EndpointHealth
from ardor.settings import Settings
from ardor.store import health, jobs, sources
from ardor.store.changelog import begin_change
from ardor.store.database import Database
from ardor.store.health import HealthRecord, StoredHealth, ToolBaseline
from ardor.trust.verdict import Verdict

_JOB_NAME = "health"
"""Its state is the time at which a round last made progress."""
_BATCH_SIZE = 256
_STOP_POLL_SECONDS = 0.1
_MAX_LISTED_TOOLS = 50
_MAX_TOOL_NAME_LENGTH = 200
_STATUS_ORDER = ("down", "drifted", "unknown", "up")


class HealthService:
    def __init__(
        self,
        database: Database,
        settings: Settings,
        inspector: ReplicaInspector,
        stopping: threading.Event,
        on_change: Callable[[], None],
    ) -> None:
        """`on_change` follows each batch of stored results."""
        self._database, self._settings, self._inspector = database, settings, inspector
        self._stopping, self._on_change = stopping, on_change

    def list_health(self, caller: Caller) -> list[EndpointHealth]:
        """Return the last result for each probed entry, those that need attention first."""
        self._require_access(caller)
        with self._database.begin_read() as connection:
            return _describe_rows(health.load_health(connection).values())

    def probe_entries(
        self, caller: Caller, identifiers: list[str], *, accept: bool = False
    ) -> list[EndpointHealth]:
        """Probe `identifiers` now, or every entry if it is empty, and return the results.

        With `accept`, the tools that each server lists now become its baseline.
        """
        self._require_access(caller)
        if accept and not identifiers:
            raise InvalidArgument("`accept` needs the identifiers whose tools to accept")
        if not identifiers:
            self._run_round()
            return self.list_health(caller)
        keys = {parse_identifier(identifier).key for identifier in identifiers}
        targets = list(self._iter_targets(keys))
        if missing_keys := keys - {target.key for target in targets}:
            raise NotFound(
                f"{min(missing_keys)} is not a served entry with operator authority and a remote "
                "endpoint, so it is not probed"
            )
        return _describe_rows(self._probe_targets(targets, caller if accept else None))

    def run_due_round(self, now: float | None = None) -> None:
        """Run a round, unless any replica has probed within `health.interval_seconds` of `now`."""
        now, interval_seconds = now or time.time(), self._settings.health.interval_seconds
        with self._database.begin_read() as connection:
            probed_at = jobs.read_job_state(connection, _JOB_NAME)
        if abs(now - (probed_at or 0)) < interval_seconds:
            return
        with begin_change(self._database) as change:
            if jobs.read_job_state(change.connection, _JOB_NAME) != probed_at:
                return  # another replica has begun this round
            jobs.write_job_state(change, _JOB_NAME, now)
        self._run_round()

    def _require_access(self, caller: Caller) -> None:
        require_role(caller, "curator")
        if not self._settings.health.enabled:
            raise InvalidArgument("this registry probes no endpoints; set health.enabled = true")
        if not self._inspector.is_loaded:
            raise Unavailable("the registry is loading its index")

    def _run_round(self) -> None:
        started_at = time.time()
        for targets in batched(self._iter_targets(), _BATCH_SIZE, strict=False):
            self._probe_targets(targets)
            with begin_change(self._database) as change:
                jobs.write_job_state(change, _JOB_NAME, change.now)
        with begin_change(self._database) as change:
            health.clear_records(change, started_at)
        self._on_change()

    def _iter_targets(self, keys: Iterable[str] | None = None) -> Iterator[ProbeTarget]:
        for source_id, entry in self._inspector.iter_operator_entries(keys):
            if "data" in entry:
                content: bytes | None = msgspec.json.encode(entry["data"])
            else:
                digest = entry["ardor"].get("artifactDigest")
                content = sources.load_blob(self._database, source_id, digest) if digest else None
            report = content and Report(Result(entry), entry, content, Verdict(), ())
            if report and (target := build_target(report)):
                yield target

    def _probe_targets(
        self, targets: Iterable[ProbeTarget], accepted_by: Caller | None = None
    ) -> list[StoredHealth]:
        results = asyncio.run(self._probe_concurrently(list(targets)))
        with begin_change(self._database) as change:
            stored = health.load_health(change.connection, (target.key for target, _ in results))
            rows, changed_keys = [], []
            for target, result in results:
                previous = stored.get(target.key) or StoredHealth(target.key, None, None, 0)
                if accepted_by and result.tools is not None:
                    previous = replace(previous, baseline=None)
                    change.record_event(accepted_by, "health.accept", {"identifier": target.key})
                rows.append(apply_result(previous, target, result, change.now))
                if rows[-1].record != previous.record:
                    changed_keys.append(target.key)
            health.save_health(change, rows, changed_keys)
        self._on_change()
        return rows

    async def _probe_concurrently(
        self, targets: list[ProbeTarget]
    ) -> list[tuple[ProbeTarget, ProbeResult]]:
        semaphore = asyncio.Semaphore(self._settings.health.concurrency)
        async with Fetcher(self._settings.fetch) as fetcher:

            async def probe_target(target: ProbeTarget) -> tuple[ProbeTarget, ProbeResult]:
                async with semaphore:
                    return target, await probe_endpoint(target, fetcher)

            probes = asyncio.gather(*map(probe_target, targets))
            while not probes.done():
                if self._stopping.is_set():
                    probes.cancel()
                await asyncio.wait([probes], timeout=_STOP_POLL_SECONDS)
            if self._stopping.is_set():
                probes.exception()
                raise Unavailable("the registry is shutting down")
            return probes.result()


def apply_result(
    previous: StoredHealth, target: ProbeTarget, result: ProbeResult, now: float
) -> StoredHealth:
    """Return the row that follows `previous`. A new card starts a new baseline."""
    baseline, drift = previous.baseline, ToolDrift()
    if result.tools is not None:
        if baseline is None or baseline.card_digest != target.card_digest:
            baseline = ToolBaseline(target.card_digest, compute_tool_digests(result.tools))
        drift = find_drift(target, result.tools, baseline)
    status = "drifted" if any(drift) else result.status
    since = previous.record.since if previous.record and previous.record.status == status else now
    names = (
        tuple(name[:_MAX_TOOL_NAME_LENGTH] for name in names[:_MAX_LISTED_TOOLS]) for names in drift
    )
    endpoint = target.url.partition("?")[0]
    record = HealthRecord(target.version, endpoint, status, since, result.detail, *names)
    return StoredHealth(target.key, record, baseline, now)


def describe_health(key: str, record: HealthRecord, checked_at: float) -> EndpointHealth:
    members: Json = msgspec.structs.asdict(record) | {"since": format_time(record.since)}
    return EndpointHealth(identifier=key, checked_at=format_time(checked_at), **members)


def _describe_rows(rows: Iterable[StoredHealth]) -> list[EndpointHealth]:
    items = (describe_health(row.key, row.record, row.checked_at) for row in rows if row.record)
    return sorted(items, key=lambda item: (_STATUS_ORDER.index(item.status), item.identifier))
