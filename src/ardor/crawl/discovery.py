"""Finds a site's manifests through well-known paths, robots.txt, its home page and DNS.

Every mechanism is tried, because each may reference different manifests.
"""

import asyncio
import re
import time
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice
from typing import Any

import msgspec

from ardor.catalog.entry import compute_digest
from ardor.catalog.identifier import is_domain
from ardor.catalog.manifest import WELL_KNOWN_PATHS, read_document, read_manifest
from ardor.catalog.skill_index import SKILL_INDEX_PATH
from ardor.config import Limits
from ardor.crawl.authority import AuthorityContext, has_same_owner
from ardor.crawl.cache import CachedDocument
from ardor.crawl.concurrency import run_cpu_bound, run_staggered
from ardor.crawl.manifests import FetchedManifest, ManifestLink, require_valid_entry, resolve_link
from ardor.crawl.parsers import (
    HtmlPage,
    InvalidDocumentError,
    is_html,
    is_same_page,
    parse_link_header,
    read_html_page,
)
from ardor.crawl.results import CacheMetadata
from ardor.crawl.robots import RobotsRules
from ardor.crawl.session import CrawlSession, FetchRequest
from ardor.crawl.source import Source
from ardor.crawl.traversal import MANIFEST_TYPES, CatalogTraversal
from ardor.errors import FetchError, FetchRefused
from ardor.net.addresses import get_url_host
from ardor.net.transport import Resolver

_DNS_NAME_PREFIXES = ("_entries._agents", "_catalog._agents", "_index._agents")
_DNS_CACHE_KEY = "dns"
_INVALID_JSON_LD_MESSAGE = "a JSON-LD script in the page is not JSON"
_MAX_DNS_RECORDS = 8
# SVCB parameter keys (RFC 9460). `_WELL_KNOWN` is in the private-use range.
_MANDATORY, _ALPN, _PORT, _IPV4_HINT, _IPV6_HINT, _WELL_KNOWN = 0, 1, 3, 4, 6, 65409
_SUPPORTED_PARAMETERS = frozenset({_ALPN, _PORT, _IPV4_HINT, _IPV6_HINT, _WELL_KNOWN})
_TXT_URL_PATTERN = re.compile(r"(?:^|[\s;])url=([^\s;]+)", re.IGNORECASE)


async def resolve_manifest_urls(resolver: Resolver, domain: str) -> list[str]:
    """Return the manifest URLs in the SVCB records of `domain`, or else in its TXT records.

    Raises `HostUnreachable` if any lookup fails, because the result could be incomplete.
    """
    lookups = (
        _resolve_dns_name(resolver, f"{name}.{domain}", domain) for name in _DNS_NAME_PREFIXES
    )
    urls = []
    for lookup_result in await asyncio.gather(*lookups, return_exceptions=True):
        if isinstance(lookup_result, BaseException):
            raise lookup_result
        urls += lookup_result
    return urls


async def _resolve_dns_name(resolver: Resolver, name: str, domain: str) -> list[str]:
    records = await resolver.resolve_records(name, "SVCB")
    if records is None:
        return []
    if alias := next((record for record in records if record.priority == 0), None):
        target = alias.target.to_text()
        records = [] if target == "." else await resolver.resolve_records(target, "SVCB") or []
    services = sorted(
        (service for service in records if service.priority),
        key=lambda service: (service.priority, service),
    )
    if urls := [
        url for service in services[:_MAX_DNS_RECORDS] for url in _get_service_urls(service, domain)
    ]:
        return urls
    texts = (
        b"".join(record.strings) for record in await resolver.resolve_records(name, "TXT") or ()
    )
    txt_urls = (
        url for text in texts for url in _TXT_URL_PATTERN.findall(text.decode(errors="replace"))
    )
    return sorted(txt_urls)[:_MAX_DNS_RECORDS]


def _get_service_urls(record: Any, domain: str) -> list[str]:
    """Return the URLs in an SVCB record. Target `.` means `domain`: the owner name is no host."""
    parameters = record.params
    host = record.target.to_text().removesuffix(".") or domain
    mandatory = parameters[_MANDATORY].keys if _MANDATORY in parameters else ()
    if not is_domain(host) or not _SUPPORTED_PARAMETERS.issuperset(mandatory):
        return []
    origin = (
        f"https://{host}:{parameters[_PORT].port}" if _PORT in parameters else f"https://{host}"
    )
    if not parameters.get(_WELL_KNOWN):
        return [origin + path for path in WELL_KNOWN_PATHS]
    path = parameters[_WELL_KNOWN].value.decode(errors="replace")
    return [origin + path if path.startswith("/") else f"{origin}/.well-known/{path}"]


class ManifestDiscovery:
    """Finds the top-level manifests of a domain or URL source and adds them to a traversal."""

    def __init__(
        self, source: Source, session: CrawlSession, traversal: CatalogTraversal, limits: Limits
    ) -> None:
        self._session = session
        self._traversal = traversal
        self._limits = limits
        self._source_origin = source_origin = session.source_origin
        self._is_site = source_origin.url == f"{source_origin.origin}/"
        self._is_domain = source.kind == "domain"
        self._context = AuthorityContext.for_source(
            source_origin.host, operator=source.vouched or source_origin.is_literal_host
        )

    async def discover_manifests(self, *, include_skill_index: bool = True) -> None:
        await self._traversal.visit_links(
            await self._discover_site_links(include_skill_index)
            if self._is_site
            else await self._discover_page_links()
        )
        log = self._session.log
        if not (self._traversal.manifests or log.has_failures):
            reason = (
                f"there is no {WELL_KNOWN_PATHS[0]}" if self._is_site else "it is not a manifest"
            )
            log.add_event(
                self._source_origin.url, "failed", f"{reason}, and no manifest link was found"
            )

    async def _discover_site_links(self, include_skill_index: bool) -> list[ManifestLink]:
        async with asyncio.TaskGroup() as group:
            dns_task = group.create_task(self._discover_dns_links())
            probes = [self._probe_path(path) for path in WELL_KNOWN_PATHS]
            probes += [self._discover_robots_links(), self._discover_page_links()]
            if include_skill_index:
                probes.append(self._probe_skill_index())
            link_groups = await run_staggered(probes)
        return [link for links in (*link_groups, dns_task.result()) for link in links]

    async def _probe_path(self, path: str) -> list[ManifestLink]:
        link = ManifestLink(self._source_origin.origin + path, self._context, optional=True)
        await self._traversal.fetch_link(link)
        return [link]

    async def _probe_skill_index(self) -> list[ManifestLink]:
        """Return the link to the site's skill index. A failure counts only once one was read."""
        url = self._source_origin.origin + SKILL_INDEX_PATH
        request = FetchRequest(
            url,
            "manifest",
            self._limits.artifact_bytes,
            timeout_seconds=self._session.settings.probe_seconds,
            on_redirect=self._source_origin.check_host,
        )
        if not await self._session.load_cached_document(request):
            try:
                document = await self._session.download_document(request)
            except FetchError:
                return []
            manifest = await run_cpu_bound(
                len(document.content), read_manifest, document.content, document.url, self._limits
            )
            if not manifest.is_skill_index:
                return []
        return await self._probe_path(SKILL_INDEX_PATH)

    async def _discover_robots_links(self) -> list[ManifestLink]:
        robots = await self._session.get_robots_rules(self._source_origin.origin)
        if not (isinstance(robots, RobotsRules) and robots.agentmaps):
            return []
        context = self._context.follow_redirects(robots.route, self._source_origin.origin)
        return [
            ManifestLink(url, context)
            for url in self._resolve_links(self._source_origin.url, robots.agentmaps)
        ]

    async def _discover_page_links(self) -> list[ManifestLink]:
        """Fetch the source URL, which is a web page or a manifest, and return its links."""
        session, request = self._session, self._build_page_request()
        cached = await session.load_cached_document(request)
        result = await session.fetch_document(
            request, lambda document: self._read_page(document, cached)
        )
        if not result:
            return []
        document, page = result.document, result.value
        context = self._context.follow_redirects(
            document.metadata.route, self._source_origin.origin
        )
        for manifest in page.manifests:
            fetched = FetchedManifest(
                manifest,
                request.url,
                context,
                len(document.content),
                document.is_fresh,
                document.url,
            )
            fetched.content = document.content
            self._traversal.add_manifest(fetched)
        if page.has_invalid_json:
            session.log.add_event(request.url, "failed", _INVALID_JSON_LD_MESSAGE)
        base = next(self._resolve_links(document.url, [page.base]), document.url)
        urls = [
            *self._resolve_links(document.url, parse_link_header(document.metadata.links)),
            *self._resolve_links(base, page.links),
        ]
        return [ManifestLink(url, context) for url in urls]

    def _build_page_request(self) -> FetchRequest:
        """Build the source URL's request: short for a home page, else sized for a manifest."""
        create_request = partial(
            FetchRequest,
            self._source_origin.url,
            "page",
            on_redirect=self._source_origin.check_host,
        )
        if not self._is_site:
            return create_request(self._limits.manifest_bytes, f"{MANIFEST_TYPES}, text/html;q=0.5")
        accept, timeout_seconds = "text/html, */*;q=0.5", self._session.settings.probe_seconds
        return create_request(
            self._limits.artifact_bytes, accept, timeout_seconds=timeout_seconds, optional=True
        )

    def _read_page(self, document: CachedDocument, cached: CachedDocument | None) -> HtmlPage:
        manifest = read_manifest(document.content, document.url, self._limits)
        if manifest.is_readable:
            require_valid_entry([manifest])
            return HtmlPage([], [manifest])
        was_manifest = (
            cached and read_manifest(cached.content, cached.url, self._limits).is_readable
        )
        may_be_page = (
            self._is_site or is_html(document.content) or parse_link_header(document.metadata.links)
        )
        if was_manifest or not may_be_page:
            raise InvalidDocumentError(manifest.findings[0].message, *manifest.findings)
        page = read_html_page(document.content, document.url, self._limits)
        if not (page.links or parse_link_header(document.metadata.links)):
            require_valid_entry(page.manifests)
        return self._check_page_change(page, document, cached) if cached else page

    def _check_page_change(
        self, page: HtmlPage, document: CachedDocument, cached: CachedDocument
    ) -> HtmlPage:
        """Return `page`, or an empty manifest if it has withdrawn the cached page's entries.

        Raises `InvalidDocumentError` if the entries or links are missing because the page is
        damaged or was replaced by a different page.
        """
        is_unchanged = document.content == cached.content
        cached_page = (
            page if is_unchanged else read_html_page(cached.content, document.url, self._limits)
        )
        if page.has_invalid_json and not cached_page.has_invalid_json:
            raise InvalidDocumentError(_INVALID_JSON_LD_MESSAGE)
        if any(manifest.entries for manifest in cached_page.manifests):
            require_valid_entry(page.manifests)
        has_lost_link_header = parse_link_header(cached.metadata.links) and not parse_link_header(
            document.metadata.links
        )
        if (
            page.links
            or page.manifests
            or not (cached_page.links or cached_page.manifests or has_lost_link_header)
        ):
            return page
        if not (is_unchanged or is_same_page(cached.content, document.content)):
            raise InvalidDocumentError(
                "a different or truncated page replaced the page that listed entries"
            )
        withdrawal = read_document({"specVersion": "1.0", "entries": []})
        return HtmlPage([], [withdrawal])

    async def _discover_dns_links(self) -> list[ManifestLink]:
        """Return the links in DNS. DNS is unsigned, so other domains' hosts get no authority."""
        if not self._is_domain:
            return []
        links = []
        for url in self._resolve_links("", await self._look_up_dns_urls()):
            context = (
                self._context
                if has_same_owner(get_url_host(url), self._source_origin.host)
                else AuthorityContext()
            )
            links.append(ManifestLink(url, context, optional=url.endswith(WELL_KNOWN_PATHS)))
        return links

    async def _look_up_dns_urls(self) -> list[str]:
        """Return the URLs in DNS, or the cached ones if a lookup fails."""
        session, domain = self._session, self._source_origin.host
        try:
            urls = await resolve_manifest_urls(session.fetcher.resolver, domain)
        except FetchError as error:
            document = await session.cache.load_document(_DNS_CACHE_KEY)
            if document or not session.fetcher.resolver.is_disabled:  # expected offline
                session.log.add_event(f"dns:{domain}", "kept" if document else "failed", str(error))
            urls = msgspec.json.decode(document.content, type=list[str]) if document else []
        else:
            content = msgspec.json.encode(urls)
            document = CachedDocument(content, CacheMetadata(compute_digest(content), time.time()))
            session.log.add_event(f"dns:{domain}", "fetched" if urls else "absent", " ".join(urls))
        if document and urls:
            session.cache.store_document(_DNS_CACHE_KEY, document)
        return urls

    def _resolve_links(self, base: str, references: Iterable[str]) -> Iterator[str]:
        """Yield `references` as absolute URLs, and log those that are invalid."""
        for reference in islice(references, self._session.settings.max_catalogs):
            try:
                yield resolve_link(base, reference)
            except FetchRefused as error:
                self._session.log.add_event(reference, "refused", str(error))
