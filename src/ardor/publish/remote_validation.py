"""Validates a site or URL, discovering its manifests with the crawler's logic."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from typing import override

from ardor.catalog.findings import NESTED_NOT_CATALOG, FindingType, Severity
from ardor.catalog.manifest import WELL_KNOWN_PATHS
from ardor.catalog.serialization import parse_json
from ardor.config import MIB, Limits
from ardor.crawl.cache import CachedDocument, DocumentCache
from ardor.crawl.concurrency import HostRateLimiter, LargeCrawlLimiter, LargeCrawlPermit
from ardor.crawl.discovery import ManifestDiscovery
from ardor.crawl.log import CrawlLog
from ardor.crawl.manifests import FetchedManifest
from ardor.crawl.origin import SourceOrigin, get_source_origin
from ardor.crawl.parsers import is_html
from ardor.crawl.results import FetchEvent
from ardor.crawl.session import CrawlSession, FetchRequest
from ardor.crawl.source import Source
from ardor.crawl.traversal import CatalogTraversal, is_catalog_link
from ardor.errors import FetchError
from ardor.net.fetcher import Fetcher
from ardor.publish.validation import (
    ValidationReport,
    collect_findings,
    create_validation_report,
    merge_site_reports,
    report_missing_catalog,
    validate_bytes,
)
from ardor.settings import CrawlSettings, Settings

NOT_FETCHED = FindingType(
    "not-fetched", Severity.ADVICE, "Make sure that registries can reach it, or drop the link."
)

_MAX_PROBE_RESPONSE_BYTES = 4 * MIB
_MARKUP_SEARCH_BYTES = 64
_SEARCH_PROBE_BODY = b'{"query": {"text": "search"}, "federation": "none", "pageSize": 1}'


class _RecordingSession(CrawlSession):
    """Records every downloaded manifest and page, including those that a crawl would discard."""

    def __init__(
        self, source_origin: SourceOrigin, fetcher: Fetcher, settings: CrawlSettings
    ) -> None:
        cache, permit = (
            DocumentCache({}, None, settings.remember_days),
            LargeCrawlPermit(LargeCrawlLimiter()),
        )
        super().__init__(
            source_origin, fetcher, HostRateLimiter(settings), settings, cache, CrawlLog(), permit
        )
        self.manifests: dict[str, CachedDocument] = {}
        self.pages: dict[str, CachedDocument] = {}

    @override
    async def download_document(
        self, request: FetchRequest, cached_document: CachedDocument | None = None
    ) -> CachedDocument:
        document = await super().download_document(request, cached_document)
        {"manifest": self.manifests, "page": self.pages}.get(request.kind, {})[request.url] = (
            document
        )
        return document


async def is_registry(url: str, settings: Settings) -> bool:
    """Return True if `POST /search` under `url` returns ARD results or an ARD error."""
    if url.endswith((".json", ".jsonld", ".html")) or "?" in url:
        return False
    async with Fetcher(settings.fetch) as fetcher:
        try:
            response = await fetcher.fetch_url(
                f"{url.rstrip('/').removesuffix('/search')}/search",
                method="POST",
                headers={"Content-Type": "application/json"},
                content=_SEARCH_PROBE_BODY,
                max_bytes=_MAX_PROBE_RESPONSE_BYTES,
                user_supplied_url=url,
                timeout=settings.crawl.probe_seconds,
            )
            body = parse_json(response.content)
        except FetchError, ValueError, RecursionError:
            return False
    is_ard_body = isinstance(body, dict) and bool(body.keys() & {"results", "errorCode"})
    return is_ard_body and response.status not in (404, 405)


async def validate_remote(source: Source, settings: Settings) -> list[ValidationReport]:
    """Validate every manifest reachable from `source`. Keys and artifacts are not fetched."""
    source_origin, limits = get_source_origin(source), settings.limits
    async with Fetcher(settings.fetch) as fetcher:
        session = _RecordingSession(source_origin, fetcher, settings.crawl)
        with closing(session):
            traversal = CatalogTraversal(session, limits)
            discovery = ManifestDiscovery(source, session, traversal, limits)
            await discovery.discover_manifests(include_skill_index=False)
            await traversal.follow_links()
    reports = list(_create_reports(session, traversal.manifests, limits))
    if not reports:
        return report_missing_catalog(source.location, _explain_missing_catalog(session.log.events))
    reported_locations = {report.location for report in reports}
    reports += (
        ValidationReport(
            event.url or source.location, [NOT_FETCHED.create_finding("", event.detail)]
        )
        for event in session.log.events
        if event.outcome in ("failed", "refused")
        and event.url not in {*reported_locations, source_origin.url}
    )
    manifest_paths = {
        fetched.location.removeprefix(source_origin.origin) for fetched in traversal.manifests
    }
    is_site = source_origin.url == f"{source_origin.origin}/"
    served_paths = [path for path in WELL_KNOWN_PATHS if is_site and path in manifest_paths]
    return merge_site_reports(reports, source.location, served_paths)


def _create_reports(
    session: _RecordingSession, fetched_manifests: list[FetchedManifest], limits: Limits
) -> Iterator[ValidationReport]:
    readable_urls = {fetched.location for fetched in fetched_manifests}
    linked_urls = {
        entry.document["url"]
        for fetched in fetched_manifests
        for entry in fetched.manifest.entries
        if is_catalog_link(entry)
    }
    documents = session.pages | session.manifests
    for url in sorted(documents, key=lambda url: (not url.endswith(WELL_KNOWN_PATHS[0]), url)):
        document = documents[url]
        is_page = url not in session.manifests and b"<" in document.content[:_MARKUP_SEARCH_BYTES]
        if is_page or (url not in readable_urls and url == f"{session.source_origin.origin}/"):
            for fetched in (fetched for fetched in fetched_manifests if fetched.location == url):
                findings = collect_findings(fetched.manifest, url)
                yield create_validation_report(replace(fetched.manifest, findings=findings), url)
            continue
        report = create_validation_report(validate_bytes(document.content, url, limits), url)
        if url in readable_urls or not fetched_manifests:
            yield report
        elif url in linked_urls:
            yield ValidationReport(
                url, [NESTED_NOT_CATALOG.create_finding("", report.findings[0].message)]
            )
        elif not is_html(document.content):  # HTML here is the site's catch-all page
            yield report


def _explain_missing_catalog(events: list[FetchEvent]) -> str:
    errors = [event.detail for event in events if event.outcome in ("failed", "refused")]
    reasons = dict.fromkeys(errors)
    return (
        "; ".join(reasons)
        or "no well-known file, link, Agentmap line or DNS record references a catalog"
    )
