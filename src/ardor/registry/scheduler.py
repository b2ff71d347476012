"""Crawls the sources that are due. Leases let any number of processes share the work."""

import asyncio
import hashlib
import logging
import sys
import threading
import time
from collections.abc import Callable
from contextlib import aclosing, suppress

import msgspec

from ardor import __version__
from ardor.crawl.crawler import Crawler
from ardor.crawl.results import CacheMetadata, CrawlResult, FetchEvent
from ardor.crawl.source import Source, SourceKind, compute_source_fingerprint
from ardor.errors import Unavailable
from ardor.net.fetcher import Fetcher
from ardor.registry.concurrency import SHUTDOWN_TIMEOUT_SECONDS, PeriodicTask
from ardor.registry.ingest import CrawlIngester
from ardor.settings import Settings, SourceSettings
from ardor.store import sources
from ardor.store.changelog import begin_change
from ardor.store.counters import PersistentCounters
from ardor.store.database import Database
from ardor.store.records import StoredSourceDetail
from ardor.trust.verifier import Verifier

if sys.platform == "win32":
    from asyncio import new_event_loop
else:
    from uvloop import new_event_loop

log = logging.getLogger("ardor")

_POLL_SECONDS = 0.25
_LEASE_BATCH_DELAY_SECONDS = 0.02
"""Delay before leasing again, so that crawls that end together are replaced in one query."""
_RENEWALS_PER_LEASE = 4
_COUNTER_FLUSH_SECONDS = 1
_FILE_POLL_SECONDS = 1
"""Local sources are polled. File system notifications (inotify) miss writes by other hosts on
network file systems, and a watch on a file does not follow a Kubernetes ConfigMap symlink swap."""


def compute_local_fingerprint(kind: SourceKind, location: str, settings: Settings) -> str | None:
    """Return a hash of a local source and the settings that parse it; None if not local."""
    fingerprint = compute_source_fingerprint(Source(kind, location))
    parser_inputs = (__version__, settings.fetch, settings.crawl, settings.trust, settings.limits)
    return fingerprint and hashlib.sha256(f"{fingerprint} {parser_inputs}".encode()).hexdigest()


class CrawlScheduler:
    """Crawls on a separate event loop, so that crawling never blocks a request."""

    def __init__(
        self,
        database: Database,
        settings: Settings,
        ingester: CrawlIngester,
        stopping: threading.Event,
        on_change: Callable[[], None],
        on_failure: Callable[[Unavailable], None],
    ) -> None:
        """`on_change` follows each stored result; `on_failure`, each failure to lease or store."""
        self._database, self._settings, self._stopping = database, settings, stopping
        self._on_change, self._on_failure = on_change, on_failure
        self._ingester, self._holder = ingester, ingester.holder
        self._verifier = Verifier(settings.trust)
        self._fetcher = Fetcher(settings.fetch)
        self._running: dict[int, asyncio.Task[None]] = {}
        self._last_fingerprints: dict[int, str | None] = {}
        self._is_leasing_failing = False
        self._loop = new_event_loop()
        self._wakeup = asyncio.Event()
        self._thread = threading.Thread(target=self._run_loop, name="crawling", daemon=True)
        self._lease_seconds = settings.server.lease_seconds
        self._counters = PersistentCounters(database)
        self._tasks = [
            PeriodicTask(
                "renewing leases",
                self._renew_leases,
                self._lease_seconds / _RENEWALS_PER_LEASE,
                stopping,
            ),
            PeriodicTask(
                "counting crawls", self._counters.flush_counts, _COUNTER_FLUSH_SECONDS, stopping
            ),
            PeriodicTask("watching files", self._poll_local_sources, _FILE_POLL_SECONDS, stopping),
        ]

    def start(self) -> None:
        for thread in (self._thread, *self._tasks):
            thread.start()

    def request_poll(self) -> None:
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._wakeup.set)

    def wait_until_stopped(self) -> None:
        """Wait for the crawls to be canceled and their leases released. Set `stopping` first."""
        self.request_poll()
        for task in self._tasks:
            task.wait_until_stopped()
        if self._thread.is_alive():
            self._thread.join(SHUTDOWN_TIMEOUT_SECONDS)
        with suppress(Unavailable):
            self._counters.flush_counts()

    def _run_loop(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._schedule_crawls())

    async def _schedule_crawls(self) -> None:
        settings = self._settings
        async with self._fetcher:
            crawler = Crawler(self._fetcher, self._verifier, settings.crawl, settings.limits)
            while not self._stopping.is_set():
                self._wakeup.clear()
                for row in await asyncio.to_thread(self._lease_sources, list(self._running)):
                    self._running[row.id] = asyncio.create_task(self._run_crawl(crawler, row))
                await asyncio.sleep(_LEASE_BATCH_DELAY_SECONDS)
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._wakeup.wait(), _POLL_SECONDS)
            unfinished = dict(self._running)
            for task in unfinished.values():
                task.cancel()
            await asyncio.gather(*unfinished.values(), return_exceptions=True)
            with suppress(Unavailable):
                sources.set_leases(self._database, self._holder, list(unfinished), 0)

    def _lease_sources(self, running_ids: list[int]) -> list[StoredSourceDetail]:
        capacity = self._settings.crawl.concurrency - len(running_ids)
        if not capacity:
            return []
        try:
            leased = sources.lease_due_sources(
                self._database, self._holder, capacity, running_ids, self._lease_seconds
            )
        except Exception as error:
            if not self._is_leasing_failing:
                self._log_failure("leasing a source failed", error)
            self._is_leasing_failing = True
            self._on_failure(_convert_to_unavailable(error))
            return []
        self._is_leasing_failing = False
        return leased

    def _log_failure(self, description: str, error: Exception) -> None:
        if not self._stopping.is_set():
            exc_info = None if isinstance(error, Unavailable) else error
            log.error("%s, and will be retried: %s", description, error, exc_info=exc_info)

    async def _run_crawl(self, crawler: Crawler, row: StoredSourceDetail) -> None:
        try:
            try:
                await self._crawl_and_store(crawler, row)
            except Unavailable:
                raise
            except Exception as error:
                log.exception("crawling %s failed", row.location)
                failure = FetchEvent(row.location, "failed", f"the crawl failed: {error}")
                await self._store_result(
                    row, CrawlResult(None, is_reachable=False, events=[failure]), None
                )
        except Exception as error:  # the lease expires, and the crawl is retried
            self._log_failure(f"{row.location} was not stored", error)
            self._on_failure(_convert_to_unavailable(error))
        finally:
            del self._running[row.id]
            self._wakeup.set()

    async def _crawl_and_store(self, crawler: Crawler, row: StoredSourceDetail) -> None:
        options = SourceSettings.model_validate(row.options)
        source = Source(
            row.kind,
            row.location,
            vouched=options.vouch,
            allow_hosts=options.allow_hosts,
            credential_env=options.credential_env,
            content=row.content,
            publisher=options.publisher,
        )
        fingerprint = compute_local_fingerprint(row.kind, row.location, self._settings)
        cache_metadata = msgspec.convert(row.cache_metadata, dict[str, CacheMetadata])

        async def load_blob(digest: str) -> bytes | None:
            return await asyncio.to_thread(sources.load_blob, self._database, row.id, digest)

        async with aclosing(crawler.crawl_source(source, cache_metadata, load_blob)) as results:
            async for result in results:
                if not await self._store_result(row, result, fingerprint):
                    return
                if result.is_final and not result.is_reachable:
                    log.warning(
                        "%s could not be read: %s", row.location, _get_failure_cause(result)
                    )

    async def _store_result(
        self, row: StoredSourceDetail, result: CrawlResult, fingerprint: str | None
    ) -> bool:
        is_stored = await asyncio.to_thread(self._ingester.store_result, row, result, fingerprint)
        self._on_change()
        if is_stored and result.is_final:
            self._counters.add_count([f"crawl:{'reached' if result.is_reachable else 'failed'}"])
            self._counters.add_count(f"document:{event.outcome}" for event in result.events)
        return is_stored

    def _renew_leases(self) -> None:
        if running := list(self._running):
            leased_until = time.time() + self._lease_seconds
            sources.set_leases(self._database, self._holder, running, leased_until)

    def _poll_local_sources(self) -> None:
        """Request one crawl for each edit. The stored fingerprint may come from another host."""
        with self._database.begin_read() as connection:
            idle_sources = [
                row
                for row in sources.list_local_sources(connection)
                if row.finished_crawl == row.requested_crawl
            ]
        for row in idle_sources:
            fingerprint = compute_local_fingerprint(row.kind, row.location, self._settings)
            if fingerprint not in (row.fingerprint, self._last_fingerprints.get(row.id)):
                with begin_change(self._database) as change:
                    sources.request_crawl(change, [row.id])
                self.request_poll()
            self._last_fingerprints[row.id] = fingerprint


def _convert_to_unavailable(error: Exception) -> Unavailable:
    return error if isinstance(error, Unavailable) else Unavailable("the log has the cause")


def _get_failure_cause(result: CrawlResult) -> str:
    failures = (event for event in result.events if event.outcome in ("failed", "refused", "kept"))
    causes = [event.detail for event in failures] + [str(finding) for _, finding in result.findings]
    return next(filter(None, causes), "no catalog was found")
