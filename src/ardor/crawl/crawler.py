"""Orchestrates the crawl of one source.

A crawl discovers manifests, follows their links, fetches keys, fetches artifacts and verifies the
entries. It stores and schedules nothing: the caller passes in the previous crawl's cache.
"""

import asyncio
import logging
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing, closing
from datetime import UTC, datetime
from types import MappingProxyType

from msgspec.structs import replace

from ardor.config import Limits
from ardor.crawl.cache import BlobLoader, DocumentCache
from ardor.crawl.concurrency import (
    HostRateLimiter,
    LargeCrawlLimiter,
    LargeCrawlPermit,
    run_cpu_bound,
)
from ardor.crawl.discovery import ManifestDiscovery
from ardor.crawl.local import read_local_source
from ardor.crawl.log import CrawlLog
from ardor.crawl.manifest_routes import build_routes
from ardor.crawl.manifests import FetchedManifest
from ardor.crawl.mcp_registry import read_mcp_registry
from ardor.crawl.origin import get_source_origin
from ardor.crawl.results import CacheMetadata, CrawlResult
from ardor.crawl.session import CrawlSession
from ardor.crawl.source import Source
from ardor.crawl.traversal import CatalogTraversal
from ardor.crawl.verification import (
    EvidenceCollector,
    EvidenceRequest,
    collect_card_key_requests,
    collect_evidence_claims,
    verify_entries,
)
from ardor.errors import ArdorError
from ardor.net.fetcher import Fetcher
from ardor.settings import CrawlSettings
from ardor.trust.verifier import Verifier

logger = logging.getLogger(__name__)


class Crawler:
    """Crawls any number of sources concurrently, with rate limits shared between them."""

    def __init__(
        self, fetcher: Fetcher, verifier: Verifier, settings: CrawlSettings, limits: Limits
    ) -> None:
        self._fetcher = fetcher
        self._verifier = verifier
        self._settings = settings
        self._limits = limits
        self._rate_limiter = HostRateLimiter(settings)
        self._large_crawl_limiter = LargeCrawlLimiter()

    async def crawl_source(
        self,
        source: Source,
        cache_metadata: Mapping[str, CacheMetadata] = MappingProxyType({}),
        load_blob: BlobLoader | None = None,
    ) -> AsyncGenerator[CrawlResult]:
        """Yield the final result for `source`, preceded by a partial one if artifacts are slow.

        `cache_metadata` comes from the previous result, and `load_blob` reads the blobs that it
        references. Errors are reported as events in the result and never raised. A large crawl
        blocks other large crawls until this generator is exhausted or closed.
        """
        log, settings, permit = (
            CrawlLog(),
            self._settings,
            LargeCrawlPermit(self._large_crawl_limiter),
        )
        retry_after = None
        try:
            cache = DocumentCache(cache_metadata, load_blob, settings.remember_days)
            session = CrawlSession(
                get_source_origin(source),
                self._fetcher,
                self._rate_limiter,
                settings,
                cache,
                log,
                permit,
            )
            with closing(session):
                fetched_manifests = await self._read_manifests(source, session)
                if fetched_manifests is not None:
                    routes = await asyncio.to_thread(build_routes, source, fetched_manifests)
                    async with aclosing(
                        self._generate_results(fetched_manifests, session)
                    ) as results:
                        async for result in results:
                            cache_metadata = result.cache_metadata
                            yield replace(result, routes=routes)
                    return
            retry_after = session.retry_after
        except ArdorError as error:
            log.add_event(source.location, "failed", str(error))
        except Exception as error:
            logger.exception("the crawl of %r failed", source.location)
            log.add_event(source.location, "failed", f"internal error: {error!r}")
        yield CrawlResult(
            None, False, True, dict(cache_metadata), {}, log.events, log.findings, retry_after
        )

    async def _read_manifests(
        self, source: Source, session: CrawlSession
    ) -> list[FetchedManifest] | None:
        """Return the manifests of `source`, or None if the source itself could not be read."""
        if source.kind == "mcp-registry":
            return await read_mcp_registry(session, self._limits)
        traversal = CatalogTraversal(session, self._limits)
        if session.source_origin.url:
            await ManifestDiscovery(source, session, traversal, self._limits).discover_manifests()
            if not any(fetched.is_fresh for fetched in traversal.manifests):
                return None
        else:
            fetched_manifests = await read_local_source(source, session, self._limits)
            if fetched_manifests is None:
                return None
            for fetched in fetched_manifests:
                traversal.add_manifest(fetched)
        if source.kind != "submission":
            await traversal.follow_links()
        return traversal.manifests

    async def _generate_results(
        self, fetched_manifests: list[FetchedManifest], session: CrawlSession
    ) -> AsyncGenerator[CrawlResult]:
        total_bytes = sum(fetched.size for fetched in fetched_manifests)
        evidence_claims = await run_cpu_bound(
            total_bytes,
            collect_evidence_claims,
            fetched_manifests,
            self._verifier,
            session.source_origin,
        )
        evidence = EvidenceCollector(session, evidence_claims, self._limits)

        async def add_card_keys() -> list[EvidenceRequest]:
            """Add the keys that the agent cards read so far refer to, and load cached copies."""
            requests = await run_cpu_bound(
                total_bytes + evidence.size,
                collect_card_key_requests,
                fetched_manifests,
                evidence,
                self._verifier,
                session.source_origin,
            )
            new_requests = evidence.add_optional_keys(requests)
            await evidence.load_cached_documents(new_requests)
            return new_requests

        key_candidates = list(evidence_claims)
        await evidence.load_cached_documents(key_candidates)
        key_candidates += await add_card_keys()
        wait_seconds = self._settings.artifacts_wait_seconds
        yield_timer = asyncio.get_running_loop().call_later(wait_seconds, session.permit.yield_lock)
        await evidence.fetch_keys(key_candidates)
        yield_timer.cancel()
        if requests := evidence.plan_bulk_requests():
            fetch_task = asyncio.create_task(evidence.fetch_bulk(requests))
            try:
                await asyncio.wait([fetch_task], timeout=wait_seconds)
                if not fetch_task.done():
                    yield await self._build_result(
                        fetched_manifests, evidence, session, is_final=False
                    )
                    session.permit.yield_lock()
                await fetch_task
            finally:
                fetch_task.cancel()
            await evidence.fetch_keys(await add_card_keys())
        yield await self._build_result(fetched_manifests, evidence, session, is_final=True)

    async def _build_result(
        self,
        fetched_manifests: list[FetchedManifest],
        evidence: EvidenceCollector,
        session: CrawlSession,
        *,
        is_final: bool,
    ) -> CrawlResult:
        origin_scopes = {fetched.authority_context.is_same_origin for fetched in fetched_manifests}
        documents = {
            is_same_origin: evidence.get_documents(is_same_origin=is_same_origin)
            for is_same_origin in origin_scopes
        }
        cache_metadata, blobs = session.cache.export_state()
        total_bytes = sum(fetched.size for fetched in fetched_manifests) + evidence.size
        entries = await run_cpu_bound(
            total_bytes,
            verify_entries,
            fetched_manifests,
            documents,
            self._verifier,
            datetime.now(UTC),
        )
        is_reachable = not fetched_manifests or any(
            fetched.is_fresh and not fetched.depth for fetched in fetched_manifests
        )
        events, findings = session.log.events, session.log.findings
        return CrawlResult(
            entries,
            is_reachable,
            is_final,
            cache_metadata,
            blobs,
            events,
            findings,
            session.retry_after,
        )
