"""Dependency wiring for the two kinds of process: the serving `Registry` and the `Worker`."""

import logging
import threading
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from itertools import batched
from typing import Self, override

from ardor import __version__
from ardor.errors import Unavailable
from ardor.policy.authorization import Caller, require_role
from ardor.registry.cleanup import StoreCleaner
from ardor.registry.concurrency import PeriodicTask, SharedCounters, share_malloc_arena
from ardor.registry.federation.coordinator import Federation
from ardor.registry.ingest import CrawlIngester
from ardor.registry.metrics import Metrics
from ardor.registry.monitoring.alerts import AlertMonitor
from ardor.registry.monitoring.health import HealthService
from ardor.registry.monitoring.webhooks import WebhookSender
from ardor.registry.replica.backfill import EmbeddingBackfill
from ardor.registry.replica.consistency import ChangeCoordinator, CrawlWaiter, StalenessGuard
from ardor.registry.replica.health_watcher import HealthWatcher
from ardor.registry.replica.indexer import Indexer
from ardor.registry.replica.inspector import ReplicaInspector
from ardor.registry.replica.mcp_servers import McpServerIndex
from ardor.registry.replica.reader import ScopedReader
from ardor.registry.replica.restrictions import RestrictionWatcher
from ardor.registry.replica.revocations import RevocationWatcher
from ardor.registry.replica.usage_watcher import UsageWatcher
from ardor.registry.replica.view import ReplicaView
from ardor.registry.scheduler import CrawlScheduler
from ardor.registry.services.artifacts import ArtifactService
from ardor.registry.services.audit import AuditService
from ardor.registry.services.browse import BrowseService
from ardor.registry.services.curation import CurationService
from ardor.registry.services.details import DetailService
from ardor.registry.services.learning import UPDATE_INTERVAL_SECONDS, LearningService
from ardor.registry.services.mcp_registry import McpRegistryService
from ardor.registry.services.page_tokens import TokenSigner
from ardor.registry.services.policy import PolicyService
from ardor.registry.services.responses import RegistryStatus, UpstreamStatus, format_optional_time
from ardor.registry.services.review import ReviewService
from ardor.registry.services.revocations import RevocationService
from ardor.registry.services.search import SearchService
from ardor.registry.services.search_recorder import SearchRecorder
from ardor.registry.services.sources import SourceService
from ardor.registry.services.submissions import SubmissionService
from ardor.registry.services.tokens import TokenService
from ardor.registry.services.tool_checks import ToolCheckService
from ardor.search.backends import create_backend
from ardor.search.embedding.model import load_model
from ardor.settings import ServerSettings, Settings
from ardor.store.changelog import read_head
from ardor.store.counters import UNSTORED_CRAWLS, PersistentCounters
from ardor.store.embeddings import EmbeddingCache
from ardor.store.schema import open_database

log = logging.getLogger("ardor")

_POLICY_FILE_POLL_SECONDS = 0.25
"""The policy file is polled, because a missed notification would leave an old policy in force.
Network file systems send none for writes by other hosts, and a Kubernetes ConfigMap update swaps
a symlink without touching the file."""
_AUDIENCE_INTERVAL_SECONDS = 10
_FAILURE_FLUSH_SECONDS = 1
_MONITORING_POLL_SECONDS = 1
_BACKLOG_INTERVAL_SECONDS = 3600
_BACKLOG_BATCH_SIZE = 4096


class RegistryProcess:
    """Owns the database, the model and the background tasks. Use it as a context manager."""

    def __init__(self, settings: Settings) -> None:
        share_malloc_arena()
        self.settings = settings
        self.stopping = threading.Event()
        self._tasks: list[PeriodicTask | CrawlScheduler] = []
        self._resources = ExitStack()
        self.database = open_database(settings)
        self._resources.callback(self.database.close)
        self.model = load_model(settings.search, settings.fetch)
        self._resources.callback(self.model.close)
        self.embedding_cache = EmbeddingCache(
            self.database,
            self.model.name,
            self.model.encode_texts,
            self.stopping,
            settings.server.lease_seconds,
        )
        self.ingester = CrawlIngester(
            self.database, settings.crawl, self.model, self.embedding_cache
        )
        self.cleaner = StoreCleaner(self.database, settings.audit, self.model, self.stopping)

    def __enter__(self) -> Self:
        for task in self._tasks:
            task.start()
        return self

    def __exit__(self, *_: object) -> None:
        """Stop the tasks, then close the resources in reverse order of creation."""
        self.stopping.set()
        with self._resources:
            for task in self._tasks:
                task.wait_until_stopped()

    def _add_task(self, name: str, step: Callable[[], object], interval_seconds: float) -> None:
        self._tasks.append(PeriodicTask(name, step, interval_seconds, self.stopping))

    def _add_crawl_tasks(
        self, on_change: Callable[[], None], on_failure: Callable[[Unavailable], None]
    ) -> CrawlScheduler:
        scheduler = CrawlScheduler(
            self.database, self.settings, self.ingester, self.stopping, on_change, on_failure
        )
        self._tasks += [scheduler, self.cleaner.task]
        return scheduler

    def _add_webhook_tasks(self) -> None:
        """Each webhook has its own thread, so that a slow receiver delays no other."""
        database, settings = self.database, self.settings
        if settings.webhooks:
            monitor = AlertMonitor(database, settings)
            self._add_task("queuing alerts", monitor.queue_messages, _MONITORING_POLL_SECONDS)
        for webhook in settings.webhooks:
            sender = WebhookSender(database, webhook, settings.fetch)
            self._add_task("calling a webhook", sender.send_messages, _MONITORING_POLL_SECONDS)


class Registry(RegistryProcess):
    """A process that serves requests. Every service takes the caller, and checks its role."""

    def __init__(
        self,
        settings: Settings,
        sources: Iterable[str] = (),
        settings_file: str | None = None,
        counters: SharedCounters | None = None,
        *,
        gateway_token: str | None = None,
    ) -> None:
        """`sources` come from the command line. This server's processes share `counters`.

        `gateway_token` authenticates the gateway whose private index this is, as a reader.
        """
        super().__init__(settings)
        self.gateway_token = gateway_token
        with self.database.begin_read() as connection:
            self.secret = read_head(connection).secret.encode()
            """The signing secret, which is the same on every replica."""
        self._counters = counters or SharedCounters(settings)
        self._create_replica()
        self._create_services()
        self._create_monitoring()
        self._create_learning()
        self.policy_service.load_file()
        self._initial_crawls = self.source_service.declare_sources(sources, settings_file)
        if not settings.server.crawl:  # a replica can restart while no worker runs
            self._initial_crawls = dict.fromkeys(self._initial_crawls, 1)

    @override
    def __enter__(self) -> Self:
        self.revocation_watcher.apply_changes()
        return super().__enter__()

    def require_ready(self) -> None:
        """Raise `Unavailable` until every source was tried once and its entries are searchable."""
        self._staleness_guard.require_current()
        if not self.source_service.has_reached(self._initial_crawls, "stored_crawl"):
            raise Unavailable("the registry is reading its sources")
        self._initial_crawls = {}
        if not self._counters.report_ready():
            raise Unavailable("the registry's other processes are starting")

    def is_ready(self) -> bool:
        try:
            self.require_ready()
        except Unavailable:
            return False
        return True

    def get_status(self, caller: Caller) -> RegistryStatus:
        """Return the state of this process. `caller` must be a curator."""
        require_role(caller, "curator")
        entry_counts = self.inspector.count_entries_by_state()
        return RegistryStatus(
            version=__version__,
            ready=self.is_ready(),
            model=self.model.name,
            entries=entry_counts["served"],
            held=entry_counts["held"],
            faulty=entry_counts["faulty"],
            sources=len(self.inspector.sources),
            revocations=len(self.revocation_watcher.active_revocations),
            encoded=self.embedding_cache.encoded_count,
            policy_rules=[rule.name for rule in self.inspector.policy.rules],
            policy_fault=self.policy_service.file_error,
            upstreams=[
                UpstreamStatus(
                    url=upstream.client.url,
                    name=upstream.settings.name,
                    forward=upstream.settings.forward,
                    quarantined=self.federation.is_quarantined(upstream.client.url),
                    failures=upstream.failure_count,
                    last_error=upstream.last_error,
                    answered_at=format_optional_time(upstream.last_response_at),
                )
                for upstream in self.federation.upstreams
            ],
        )

    def _create_replica(self) -> None:
        """Create the in-memory view, the tasks that update it, and the ways to read it."""
        settings, database, stopping = self.settings, self.database, self.stopping
        stale_seconds = settings.server.stale_seconds
        view = self.view = ReplicaView(create_backend(self.model, settings.search))
        self._resources.callback(view.index.close)
        revocations = RevocationWatcher(database, stale_seconds, view, stopping)
        self.backfill = EmbeddingBackfill(
            self.model,
            self.embedding_cache,
            settings.data / "models",
            stopping,
            fetches_model=self._counters.process_index == 0,
        )
        self._tasks += self.backfill.tasks
        indexer = Indexer(database, settings.governance, self.model, self.backfill, view, stopping)
        restrictions = RestrictionWatcher(database, settings, view, indexer, stopping)
        self.revocation_watcher, self.indexer = revocations, indexer
        self.restriction_watcher = restrictions
        self._tasks += [revocations.task, indexer.task, restrictions.task]
        self._staleness_guard = StalenessGuard(stale_seconds, revocations, indexer, restrictions)
        self.changes = ChangeCoordinator(
            database, stale_seconds, revocations, indexer, self._counters, stopping
        )
        self.crawl_waiter = CrawlWaiter(database, settings.server, self.changes, self._counters)
        self.inspector = ReplicaInspector(view, indexer)
        self.open_reader = partial(
            ScopedReader,
            view,
            indexer,
            self._staleness_guard,
            settings.limits.catalog_depth,
            _get_base_url(settings.server),
        )

    def _create_services(self) -> None:
        settings, database, limits = self.settings, self.database, self.settings.limits
        changes, inspector, open_reader = self.changes, self.inspector, self.open_reader
        revocations, signer = self.revocation_watcher, TokenSigner(self.secret)
        is_first_process = self._counters.process_index == 0
        on_change, on_failure = self.indexer.task.request_run, self.crawl_waiter.record_failure
        is_crawling = is_first_process and settings.server.crawl
        scheduler = self._add_crawl_tasks(on_change, on_failure) if is_crawling else None
        wake_crawler = scheduler.request_poll if scheduler else lambda: None  # other processes poll
        self.recorder = SearchRecorder(database, settings.audit, self.stopping)
        self._resources.callback(self.recorder.close)
        self.federation = Federation(settings, self.secret, open_reader, revocations)
        self.search_service = SearchService(
            limits, open_reader, signer, self.recorder, self.federation, self.view.index.is_slow
        )
        self.browse_service = BrowseService(limits, open_reader, signer)
        self.mcp_registry_service = McpRegistryService(
            database, McpServerIndex(self.view, self._staleness_guard, database)
        )
        self.artifact_service = ArtifactService(database, open_reader)
        self.detail_service = DetailService(database, settings, open_reader, self.browse_service)
        self.source_service = SourceService(
            database, settings, changes, inspector, self.crawl_waiter, wake_crawler
        )
        self.submission_service = SubmissionService(
            database, settings, changes, inspector, open_reader, self.source_service, self.ingester
        )
        self.review_service = ReviewService(database, settings, changes, inspector, revocations)
        self.revocation_service = RevocationService(
            database, settings, changes, inspector, open_reader, revocations, self._staleness_guard
        )
        self.tool_check_service = ToolCheckService(open_reader, self.revocation_service)
        self.curation_service = CurationService(
            database, settings, changes, inspector, open_reader, revocations
        )
        self.policy_service = PolicyService(
            database, settings.governance.policy_file, changes, inspector, revocations
        )
        self.token_service = TokenService(changes, revocations)
        self.audit_service = AuditService(database, signer, self.recorder)
        self.metrics = Metrics(
            database=database,
            breaker_failures=settings.federation.breaker_failures,
            counters=self._counters,
            changes=changes,
            inspector=inspector,
            backfill=self.backfill,
            recorder=self.recorder,
            federation=self.federation,
            stopping=self.stopping,
        )
        self._tasks += [self.recorder.task, self.metrics.task]
        self._add_task(
            "watching the policy", self.policy_service.watch_file, _POLICY_FILE_POLL_SECONDS
        )
        if is_first_process:
            record_audiences = self.revocation_service.record_audiences
            self._add_task("recording audiences", record_audiences, _AUDIENCE_INTERVAL_SECONDS)

    def _create_learning(self) -> None:
        database, settings = self.database, self.settings
        watcher = UsageWatcher(database, self.model, self.view.usage_profiles, self.stopping)
        service = LearningService(database, settings, self.recorder, watcher)
        self.usage_watcher, self.learning_service = watcher, service
        if service.is_enabled:
            self._tasks.append(watcher.task)
        if self._counters.process_index == 0:
            self._add_task(
                "collecting successes", service.update_successes, UPDATE_INTERVAL_SECONDS
            )

    def _create_monitoring(self) -> None:
        watcher = HealthWatcher(self.database, self.view, self.stopping)
        self.health_service = HealthService(
            self.database, self.settings, self.inspector, self.stopping, watcher.apply_changes
        )
        if self.settings.health.enabled:
            self._tasks.append(watcher.task)
        if self._counters.process_index == 0:
            self._add_webhook_tasks()
            if self.settings.health.enabled:
                self._add_task("probing endpoints", self._probe_when_due, _MONITORING_POLL_SECONDS)

    def _probe_when_due(self) -> None:
        if self.is_ready():
            self.health_service.run_due_round()


def _get_base_url(server: ServerSettings) -> str:
    """Return the URL under which served entries refer to this registry, with no trailing slash."""
    host = server.host
    if host in ("0.0.0.0", "::"):
        host = next(iter(server.allowed_hosts), "localhost")
    netloc = f"[{host}]" if ":" in host else host
    return (server.public_url or f"http://{netloc}:{server.port}").rstrip("/")


class Worker(RegistryProcess):
    """A process that crawls and encodes. It keeps no index, and serves no requests."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._has_backlog = bool(self.model.encoder)
        failures = PersistentCounters(self.database)
        self._add_crawl_tasks(lambda: None, lambda _: failures.add_count([UNSTORED_CRAWLS]))
        self._add_webhook_tasks()
        self._add_task("counting failures", failures.flush_counts, _FAILURE_FLUSH_SECONDS)
        self._add_task("encoding stored entries", self._encode_backlog, _BACKLOG_INTERVAL_SECONDS)

    def _encode_backlog(self) -> None:
        """Encode every stored entry once, so that replicas can switch to a new model quickly."""
        if self._has_backlog:
            texts = self.cleaner.iter_referenced_texts()
            for batch in batched(texts, _BACKLOG_BATCH_SIZE, strict=False):
                self.embedding_cache.get_or_encode(batch)
            self._has_backlog = False
            log.info(
                "Every stored entry has its embeddings (%s texts encoded here)",
                f"{self.embedding_cache.encoded_count:,}",
            )
