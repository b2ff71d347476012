"""Prometheus metrics. Counters are shared, so any process of a server reports for all of them.

They use `SharedCounters`, which the server needs anyway, and not prometheus-client's multiprocess
mode. That mode is chosen for the whole interpreter by an environment variable at import, needs a
directory to be cleared between runs, and cannot aggregate values computed at scrape time, such as
the lag of a stalled process.
"""

import threading
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import accumulate, chain
from typing import Any, NamedTuple

from ardor import __version__
from ardor.catalog.serialization import Json
from ardor.registry.concurrency import PeriodicTask, SharedCounter, SharedCounters
from ardor.registry.federation.coordinator import Federation
from ardor.registry.federation.upstream import ANSWERED
from ardor.registry.replica.backfill import EmbeddingBackfill
from ardor.registry.replica.consistency import ChangeCoordinator
from ardor.registry.replica.inspector import ReplicaInspector
from ardor.registry.services.search_recorder import SearchRecorder
from ardor.store import sources
from ardor.store.counters import read_totals
from ardor.store.database import Database, StoreFailure

_GAUGE_INTERVAL_SECONDS = 1
_LATENCY_BUCKET_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10)
_RESPONSE_STATUSES = ("2xx", "3xx", "400", "401", "403", "404", "429", "4xx", "503", "5xx")
_DENIAL_CAUSES = ("policy", "groups", "revocation")
_SOURCE_HEALTH_STATES = ("ok", "degraded", "failing", "new")
_CRAWL_OUTCOMES = ("reached", "failed")
_DOCUMENT_OUTCOMES = ("fetched", "unchanged", "kept", "absent", "refused", "failed")


class _MetricSample(NamedTuple):
    name: str
    """Without the `ardor_` prefix. It is a counter if it ends in `_total`, and else a gauge."""
    description: str
    value: float | Mapping[str, float]
    """A number, or a number for each value of `label`."""
    label: str = ""


class Metrics:
    """A Prometheus collector."""

    def __init__(
        self,
        *,
        database: Database,
        breaker_failures: int,
        counters: SharedCounters,
        changes: ChangeCoordinator,
        inspector: ReplicaInspector,
        backfill: EmbeddingBackfill,
        recorder: SearchRecorder,
        federation: Federation,
        stopping: threading.Event,
    ) -> None:
        self._database, self._breaker_failures = database, breaker_failures
        self._changes, self._inspector = changes, inspector
        self._backfill, self._recorder = backfill, recorder
        self._counters = counters
        self._upstreams = {
            upstream.client.url: upstream
            for upstream in federation.upstreams
            if upstream.settings.forward
        }
        allocate = counters.allocate_counter
        self._latency_buckets = [allocate() for _ in range(len(_LATENCY_BUCKET_SECONDS) + 1)]
        self._search_seconds, self._empty_searches = allocate(), allocate()
        self._audit_backlog, self._encoding_backlog = allocate(), allocate()
        self.shed_requests = allocate()
        self._responses = {status: allocate() for status in _RESPONSE_STATUSES}
        self._denials = {cause: allocate() for cause in _DENIAL_CAUSES}
        self._upstream_searches = {url: allocate() for url in self._upstreams}
        self._upstream_misses = {url: allocate() for url in self._upstreams}
        self._upstream_failures = {url: allocate() for url in self._upstreams}
        self.task = PeriodicTask(
            "sharing metrics", self._update_gauges, _GAUGE_INTERVAL_SECONDS, stopping
        )
        recorder.observers.append(self._count_search)

    def count_response(self, status: int) -> None:
        status_class = f"{max(status // 100, 2)}xx"
        (self._responses.get(str(status)) or self._responses[status_class]).add_amount()

    def render_text(self) -> bytes:
        """Return all metrics in the Prometheus text format."""
        from prometheus_client import generate_latest

        self._update_gauges()
        return generate_latest(self)

    def collect(self) -> Iterator[Any]:
        from prometheus_client import ProcessCollector
        from prometheus_client.core import HistogramMetricFamily

        counts = accumulate(bucket.get_total() for bucket in self._latency_buckets)
        yield HistogramMetricFamily(
            "ardor_search_seconds",
            "Duration of searches, on any interface.",
            list(zip([*map(str, _LATENCY_BUCKET_SECONDS), "+Inf"], counts, strict=True)),
            self._search_seconds.get_total(),
        )
        samples = chain(
            self._iter_request_samples(),
            self._iter_index_samples(),
            self._iter_upstream_samples(),
            self._iter_crawl_samples(),
        )
        yield from map(_build_metric_family, samples)
        if self._counters.process_count == 1:
            yield from ProcessCollector(registry=None).collect()

    def _count_search(self, record: Json, duration_seconds: float) -> None:
        self._latency_buckets[bisect_left(_LATENCY_BUCKET_SECONDS, duration_seconds)].add_amount()
        self._search_seconds.add_amount(duration_seconds)
        if not record["results"]:
            self._empty_searches.add_amount()
        if removed := record["removed"]:
            for cause in {name.partition(":")[0] for name in removed} & self._denials.keys():
                self._denials[cause].add_amount()
        for url, outcome in record["registries"].items():
            if url in self._upstreams:
                self._upstream_searches[url].add_amount()
                self._upstream_misses[url].add_amount(not outcome.startswith(ANSWERED))

    def _update_gauges(self) -> None:
        self._audit_backlog.set_value(self._recorder.backlog)
        # Before readiness, a source may have texts that are not counted yet. It is read first,
        # because the count is complete only afterwards.
        is_starting = not self._counters.has_every_process_been_ready()
        self._encoding_backlog.set_value(max(self._backfill.count_pending_texts(), is_starting))
        for url, upstream in self._upstreams.items():
            self._upstream_failures[url].set_value(upstream.failure_count)

    def _iter_request_samples(self) -> Iterator[_MetricSample]:
        backlogs = self._audit_backlog.get_values()
        yield _MetricSample("build_info", "The Ardor version.", {__version__: 1}, "version")
        yield _MetricSample("processes", "Running processes of this server.", len(backlogs))
        yield _MetricSample(
            "responses_total",
            "HTTP responses, excluding probes.",
            _get_totals(self._responses),
            "status",
        )
        yield _MetricSample(
            "shed_requests_total", "Requests refused for overload.", self.shed_requests.get_total()
        )
        yield _MetricSample(
            "empty_searches_total", "Searches without results.", self._empty_searches.get_total()
        )
        yield _MetricSample(
            "denials_total", "Searches with hidden entries.", _get_totals(self._denials), "cause"
        )
        yield _MetricSample("audit_backlog", "Search records not yet written.", sum(backlogs))

    def _iter_index_samples(self) -> Iterator[_MetricSample]:
        for name, progress in (
            ("index_lag_seconds", self._changes.index_progress),
            ("revocation_lag_seconds", self._changes.revocation_progress),
        ):
            yield _MetricSample(
                name, "Age of the oldest view of the database.", progress.get_lag_seconds()
            )
        entry_counts = self._inspector.count_entries_by_state()
        yield _MetricSample("entries", "Entries, by state.", entry_counts, "state")
        backlog = sum(self._encoding_backlog.get_values())
        yield _MetricSample(
            "encoding_backlog", "Texts that this server has yet to encode.", backlog
        )

    def _iter_upstream_samples(self) -> Iterator[_MetricSample]:
        searches, misses = _get_totals(self._upstream_searches), _get_totals(self._upstream_misses)
        availability = {
            url: max(failures.get_values()) < self._breaker_failures
            for url, failures in self._upstream_failures.items()
        }
        for name, description, values in (
            ("upstream_searches_total", "Searches eligible for forwarding.", searches),
            ("upstream_misses_total", "Searches without the upstream's results.", misses),
            ("upstream_up", "0 while the upstream is skipped after failures.", availability),
        ):
            yield _MetricSample(name, description, values, "upstream")

    def _iter_crawl_samples(self) -> Iterator[_MetricSample]:
        """Yield the registry-wide crawl metrics, or nothing while the database is failing."""
        if self._changes.revocation_progress.task.failing_since:
            return
        with suppress(StoreFailure):
            with self._database.begin_read() as connection:
                totals = read_totals(connection)
                overdue_seconds = sources.get_overdue_seconds(connection)
                degraded_ids = sources.get_degraded_ids(connection)
            health = Counter(dict.fromkeys(_SOURCE_HEALTH_STATES, 0))
            health.update(
                sources.get_health(source, is_degraded=source.id in degraded_ids)
                for source in self._inspector.sources.values()
            )
            crawls = {outcome: totals[f"crawl:{outcome}"] for outcome in _CRAWL_OUTCOMES}
            documents = {outcome: totals[f"document:{outcome}"] for outcome in _DOCUMENT_OUTCOMES}
            yield _MetricSample("sources", "Sources, by their last crawl.", health, "health")
            yield _MetricSample("crawls_total", "Crawls of a source.", crawls, "outcome")
            yield _MetricSample(
                "crawled_documents_total", "Documents in crawl reports.", documents, "outcome"
            )
            yield _MetricSample(
                "crawl_overdue_seconds", "Longest wait of a source that is due.", overdue_seconds
            )


def _get_totals(counters: Mapping[str, SharedCounter]) -> dict[str, float]:
    return {label: counter.get_total() for label, counter in counters.items()}


def _build_metric_family(sample: _MetricSample) -> Any:
    from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

    family_class = CounterMetricFamily if sample.name.endswith("_total") else GaugeMetricFamily
    name = f"ardor_{sample.name}"
    if not isinstance(sample.value, Mapping):
        return family_class(name, sample.description, sample.value)
    family = family_class(name, sample.description, labels=[sample.label])
    for label_value, value in sample.value.items():
        family.add_metric([label_value], value)
    return family
