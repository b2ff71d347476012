"""Following links between catalogs, breadth first and within the source's budgets."""

from collections.abc import Iterator

from ardor.catalog import findings, media
from ardor.catalog.entry import Entry
from ardor.catalog.manifest import WELL_KNOWN_PATHS, Manifest
from ardor.catalog.serialization import get_string
from ardor.catalog.skill_index import SKILL_INDEX_PATH
from ardor.config import Limits
from ardor.crawl.cache import get_claimed_digests, has_digest_mismatch
from ardor.crawl.concurrency import map_concurrently
from ardor.crawl.inline_catalogs import load_fallback_manifests
from ardor.crawl.manifests import FetchedManifest, ManifestLink, read_valid_manifest, resolve_link
from ardor.crawl.session import CrawlSession, FetchRequest, FetchResult
from ardor.errors import FetchRefused
from ardor.net.addresses import get_url_host

MANIFEST_TYPES = f"application/ard+json, {media.CATALOG}, application/json, */*;q=0.1"


class CatalogTraversal:
    """Fetches each URL once, and revisits a manifest only if a new route adds authority.

    A URL that was fetched anonymously is fetched again if a same-origin catalog then links to it.
    """

    def __init__(self, session: CrawlSession, limits: Limits) -> None:
        self.manifests: list[FetchedManifest] = []
        self._session = session
        self._limits = limits
        self._results_by_url: dict[str, FetchResult[Manifest] | None] = {}
        self._anonymous_urls: set[str] = set()
        self._manifests_by_url: dict[str, FetchedManifest] = {}
        self._pending_manifests: list[FetchedManifest] = []
        self._hosts = {session.source_origin.host} - {""}
        self._request_count = self._total_bytes = 0

    def add_manifest(self, fetched: FetchedManifest) -> None:
        self._session.log.add_findings(fetched.location, fetched.manifest.findings)
        self.manifests.append(fetched)
        self._pending_manifests.append(fetched)

    async def follow_links(self) -> None:
        """Follow catalog links, level by level, until every manifest has been visited."""
        while self._pending_manifests:
            level, self._pending_manifests = self._pending_manifests, []
            for fetched in list(level):
                fallbacks = await load_fallback_manifests(fetched, self._session, self._limits)
                self.manifests += fallbacks
                level += fallbacks
            await self.visit_links(
                [link for fetched in level for link in self._iter_catalog_links(fetched)]
            )
        _remove_cataloged_skills([fetched.manifest for fetched in self.manifests])

    async def visit_links(self, links: list[ManifestLink]) -> None:
        """Fetch the new URLs in `links` concurrently, and add the manifests in link order."""
        new_links: dict[str, ManifestLink] = {}
        for link in links:
            needs_credential = (
                link.authority_context.is_same_origin and link.url in self._anonymous_urls
            )
            if needs_credential or link.url not in self._results_by_url:
                merged_link = new_links.get(link.url, link._replace(claims=()))
                context = merged_link.authority_context.merge_context(link.authority_context)
                new_links[link.url] = merged_link._replace(
                    authority_context=context, claims=merged_link.claims + link.claims
                )
        await map_concurrently(self.fetch_link, list(new_links.values()))
        for link in links:
            if result := self._results_by_url[link.url]:
                self._add_linked_manifest(link, result)

    async def fetch_link(self, link: ManifestLink) -> None:
        """Fetch `link` within the source's budgets, and retain the result for `visit_links`."""
        session, limits = self._session, self._limits
        self._results_by_url[link.url] = None
        if anonymous := session.source_origin.is_anonymous_fetch(
            link.url, is_same_origin=link.authority_context.is_same_origin
        ):
            self._anonymous_urls.add(link.url)
        else:
            self._anonymous_urls.discard(link.url)
        try:
            self._charge_request(link.url)
        except FetchRefused as error:
            session.log.add_event(link.url, "refused", str(error))
            return
        request = FetchRequest(
            link.url, "manifest", limits.manifest_bytes, MANIFEST_TYPES, link.claims
        )
        request = request._replace(
            optional=link.optional, on_redirect=self._admit_host, anonymous=anonymous
        )
        result = await session.fetch_document(
            request, lambda document: read_valid_manifest(document.content, document.url, limits)
        )
        self._results_by_url[link.url] = result
        self._total_bytes += len(result.document.content) if result else 0

    def _charge_request(self, url: str) -> None:
        """Count a request for `url`. Raises `FetchRefused` if it exceeds a budget."""
        settings, origin = self._session.settings, self._session.source_origin.origin
        if url.removeprefix(origin) in (*WELL_KNOWN_PATHS, SKILL_INDEX_PATH):
            return
        if self._request_count >= settings.max_catalogs:
            raise FetchRefused(f"the source exceeds crawl.max_catalogs ({settings.max_catalogs:,})")
        if self._total_bytes >= settings.catalogs_bytes:
            raise FetchRefused(
                f"the source exceeds crawl.catalogs_bytes ({settings.catalogs_bytes:,})"
            )
        self._admit_host(url)
        self._request_count += 1

    def _admit_host(self, url: str) -> None:
        self._session.source_origin.check_host(url)
        host, max_hosts = get_url_host(url), self._session.settings.max_hosts
        if host not in self._hosts and len(self._hosts) >= max_hosts:
            raise FetchRefused(f"the source exceeds crawl.max_hosts ({max_hosts:,})")
        self._hosts.add(host)

    def _add_linked_manifest(self, link: ManifestLink, result: FetchResult[Manifest]) -> None:
        document, session = result.document, self._session
        if has_digest_mismatch(document, link.claims):
            session.log.add_event(link.url, "refused", "it does not match the digest in its link")
            return
        context = link.authority_context.follow_redirects(
            document.metadata.route, session.source_origin.origin
        )
        fetched = self._manifests_by_url.get(link.url)
        if fetched is None or fetched.manifest is not result.value:
            size = len(document.content)
            fetched = FetchedManifest(
                result.value, link.url, context, size, document.is_fresh, document.url, link.depth
            )
            fetched.route = (*link.route, *document.metadata.route)
            fetched.content = document.content
            self._manifests_by_url[link.url] = fetched
            self.add_manifest(fetched)
        elif (
            merged_context := fetched.authority_context.merge_context(context)
        ) != fetched.authority_context:
            fetched.authority_context = merged_context
            if not any(pending is fetched for pending in self._pending_manifests):
                self._pending_manifests.append(fetched)

    def _iter_catalog_links(self, fetched: FetchedManifest) -> Iterator[ManifestLink]:
        link_entries = (entry for entry in fetched.manifest.entries if is_catalog_link(entry))
        for index, entry in enumerate(link_entries):
            reference, depth = entry.document["url"], fetched.depth + entry.depth + 1
            try:
                url = resolve_link("", reference)
            except FetchRefused as error:
                self._session.log.add_event(reference, "refused", str(error))
            else:
                if depth <= self._limits.catalog_depth:
                    context = fetched.authority_context.follow_link(fetched.url, url)
                    route = fetched.route or tuple(filter(None, (fetched.location, fetched.url)))
                    yield ManifestLink(
                        url, context, depth, get_claimed_digests(entry, reference), route=route
                    )
                elif url not in self._results_by_url:
                    message = (
                        f"it is deeper than limits.catalog_depth ({self._limits.catalog_depth})"
                    )
                    self._session.log.add_event(url, "refused", message)
                    finding = findings.NESTING_TOO_DEEP.create_finding(entry.pointer, message)
                    self._session.log.add_findings(fetched.location, [finding])
            if index > self._session.settings.max_catalogs:  # the rest exceed the budget
                return


def is_catalog_link(entry: Entry) -> bool:
    return entry.type == media.CATALOG and "url" in entry.document


def _remove_cataloged_skills(manifests: list[Manifest]) -> None:
    """Remove from each skill index the skills that a catalog lists, by content or by name.

    The index's copy has no signature or metadata, and may have another identifier.
    """
    indexes = [manifest for manifest in manifests if manifest.is_skill_index]
    cataloged_keys = {
        key
        for manifest in manifests
        if indexes and not manifest.is_skill_index
        for entry in manifest.entries
        if entry.type in media.SKILL_PACKAGINGS
        for key in _get_skill_keys(entry)
    }
    for index in indexes:
        index.entries = [
            entry for entry in index.entries if cataloged_keys.isdisjoint(_get_skill_keys(entry))
        ]


def _get_skill_keys(entry: Entry) -> set[str]:
    members = (get_string(entry.document, name) for name in ("url", "digest", "displayName"))
    return {*members, *(entry.identifier.components or ())} - {"", "skill"}
