"""The asynchronous client of a registry's ARD API. `blocking.Client` wraps the same methods.

A query is sent to a referred registry only with the caller's approval.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import zip_longest
from typing import Any, Self
from urllib.parse import quote

from ardor.catalog import wire
from ardor.catalog.attachments import ARTIFACTS_PATH
from ardor.catalog.entry import compute_digest
from ardor.catalog.identifier import parse_identifier
from ardor.catalog.serialization import Json
from ardor.client import responses
from ardor.client.approval import ApprovalCallback, request_approval
from ardor.client.connection import RegistryConnection, drop_none_values
from ardor.client.errors import BadReply, RouteNotFound, Unsupported
from ardor.client.responses import (
    Page,
    Referral,
    Result,
    ToolPage,
    get_identifier_key,
    normalize_base_url,
)
from ardor.errors import ArdorError, InvalidArgument
from ardor.net.fetcher import Fetcher
from ardor.net.settings import FetchSettings

MAX_PAGES = 100_000
MAX_REFERRALS = 20
"""Referrals considered per response, which bounds the consent prompts that one can cause."""

FilterMapping = Mapping[str, wire.Scalar | Sequence[wire.Scalar]]
ReferralCallback = ApprovalCallback[Referral]


class AsyncClient(RegistryConnection):
    """A client for any conforming registry. Every method raises `ArdorError` on failure."""

    @classmethod
    async def discover(
        cls,
        domain: str,
        token: str | None = None,
        fetch: FetchSettings | None = None,
        **options: Any,
    ) -> Self:
        """Return a client for the registry that the catalog of `domain` names.

        Raises `NotFound` if there is none, and `InvalidArgument` if `token` would be sent outside
        `domain`.
        """
        from ardor.client.discovery import find_registry

        async with Fetcher(fetch) as default_fetcher:
            fetcher = options.get("fetcher") or default_fetcher
            url, user_supplied_url = await find_registry(domain, fetcher, with_token=bool(token))
        client = cls(url, token, fetch, **options)
        client.user_supplied_url = user_supplied_url
        return client

    async def search(
        self,
        text: str,
        filter: FilterMapping | None = None,
        *,
        federation: wire.FederationMode = "auto",
        page_size: int = 10,
        page_token: str | None = None,
        context: Any = None,
        headers: Mapping[str, str] | None = None,
    ) -> Page:
        """Return one page of the resources that match the task described by `text`.

        `filter` maps field paths to accepted values. `context` is a JSON-LD context that defines
        the prefixes in those paths.
        """
        body = {
            "query": _build_query(text, filter, context),
            "federation": federation,
            "pageSize": min(page_size, wire.MAX_PAGE_SIZE),
            "pageToken": page_token,
        }
        response = await self._fetch_cached("/search", body=drop_none_values(body), headers=headers)
        return responses.read_page(responses.read_json(response), self.url, response.headers)

    async def search_tools(
        self,
        text: str,
        filter: FilterMapping | None = None,
        *,
        page_size: int = 10,
        page_token: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> ToolPage:
        """Return one page of the tools that match `text`, among the entries that match `filter`.

        Only an Ardor registry has this route. Another one raises `NotFound` or `Unsupported`.
        """
        body = {
            "query": _build_query(text, filter),
            "pageSize": min(page_size, wire.MAX_PAGE_SIZE),
            "pageToken": page_token,
        }
        response = await self._fetch_cached(
            "/tools/search", body=drop_none_values(body), headers=headers
        )
        return responses.read_tool_page(responses.read_json(response), self.url, response.headers)

    async def search_all(
        self,
        text: str,
        filter: FilterMapping | None = None,
        *,
        federation: wire.FederationMode = "auto",
        page_size: int = wire.MAX_PAGE_SIZE,
    ) -> AsyncIterator[Result]:
        """Yield every result, best first, fetching each page on demand."""
        fetch_page = partial(self.search, text, filter, federation=federation, page_size=page_size)
        async for page in _iter_pages(fetch_page):
            for result in page.results:
                yield result

    async def follow(
        self,
        text: str,
        filter: FilterMapping | None = None,
        *,
        allow: Iterable[str] = (),
        consent: ReferralCallback | None = None,
        budget: int = 3,
        page_size: int = 10,
    ) -> Page:
        """Search this registry, and up to `budget` registries that the responses refer to.

        A referral is followed only if `allow` lists its URL or `consent` returns True. The page's
        `referrals` are those not followed, and its `partial` lists the registries that failed.
        """

        def search_registry(registry: AsyncClient) -> Awaitable[Page]:
            return registry.search(text, filter, federation="referrals", page_size=page_size)

        return await _follow_referrals(self, search_registry, allow, consent, budget)

    async def explore(
        self,
        fields: Iterable[str],
        text: str | None = None,
        filter: FilterMapping | None = None,
        limit: int = 20,
    ) -> wire.ExploreResponse:
        """Count the matching resources by each of `fields`, with up to `limit` values per field."""
        names = [fields] if isinstance(fields, str) else fields
        facets = [{"field": name, "limit": limit} for name in names]
        body = {"query": _build_query(text, filter) or None, "resultType": {"facets": facets}}
        response = await self._fetch_cached("/explore", body=drop_none_values(body))
        return responses.read_facets(responses.read_json(response))

    async def list(
        self,
        filter: str | None = None,
        order_by: str | None = None,
        page_size: int = 20,
        page_token: str | None = None,
    ) -> wire.ListResponse:
        """Return one page of the registry's local entries. `filter` has the form `type = 'a/b'`."""
        size = min(page_size, wire.MAX_PAGE_SIZE)
        params = {"filter": filter, "orderBy": order_by, "pageSize": size, "pageToken": page_token}
        response = await self._fetch_cached("/agents", params=params)
        return responses.read_list(responses.read_json(response))

    async def list_all(
        self,
        filter: str | None = None,
        order_by: str | None = None,
        page_size: int = wire.MAX_PAGE_SIZE,
    ) -> AsyncIterator[Json]:
        """Yield every entry, fetching each page on demand."""
        async for page in _iter_pages(partial(self.list, filter, order_by, page_size)):
            for entry in page.items:
                yield entry

    async def lookup(self, identifier: str, version: str | None = None) -> Json:
        """Return the entry of `identifier` at `version`, by default the latest.

        Raises `NotFound` if the registry has no such entry.
        """
        path = f"/agents/{quote(identifier, safe='', errors='replace')}"
        try:
            response = await self._fetch_cached(path, params={"version": version or None})
            entries = [responses.read_entry(responses.read_json(response))]
        except RouteNotFound, Unsupported:  # The lookup route is a proposal; listing is specified.
            entries = [*await self.list_versions(identifier)]
        return responses.select_entry(entries, identifier, version)

    async def fetch_artifact(self, digest: str) -> bytes:
        """Return the artifact with `digest`, which an entry marked `ardor.hosted` states.

        Raises `NotFound` if the registry hosts none, and `BadReply` if it sends other bytes.
        """
        path = f"{ARTIFACTS_PATH}/{quote(digest, safe=':', errors='replace')}"
        content = (await self._fetch_cached(path, headers={"Accept": "*/*"})).content
        if (actual_digest := compute_digest(content)) != digest:
            raise BadReply(f"the registry sent {actual_digest}, not the requested artifact")
        return content

    async def list_versions(self, identifier: str) -> Sequence[Json]:
        """Return the entry of every version of `identifier`, in no particular order."""
        parsed = parse_identifier(identifier)

        async def list_matches(filter: str | None) -> Sequence[Json]:
            return [
                entry
                async for entry in self.list_all(filter)
                if get_identifier_key(entry["identifier"]) == parsed.key
            ]

        if not parsed.publisher:
            return await list_matches(None)
        try:
            return await list_matches(f"publisherId = '{parsed.publisher}'")
        except InvalidArgument:  # Not every registry supports this filter.
            return await list_matches(None)


def _build_query(text: str | None, filter: FilterMapping | None, context: Any = None) -> Json:
    """Send every filter value as a list, which is the form in the specification's schema."""
    values_by_path = {
        path: [values] if isinstance(values, wire.Scalar) else list(values)
        for path, values in (filter or {}).items()
    }
    return drop_none_values({"text": text, "filter": values_by_path or None, "@context": context})


async def _iter_pages[Paged: (Page, wire.ListResponse)](
    fetch_page: Callable[..., Awaitable[Paged]],
) -> AsyncIterator[Paged]:
    token, seen_tokens = None, set[str]()
    while True:
        page = await fetch_page(page_token=token)
        yield page
        if not (token := page.page_token):
            return
        if token in seen_tokens or len(seen_tokens) >= MAX_PAGES:
            raise BadReply(f"the registry repeated a `pageToken` or exceeded {MAX_PAGES:,} pages")
        seen_tokens.add(token)


async def _follow_referrals(
    home: AsyncClient,
    search_registry: Callable[[AsyncClient], Awaitable[Page]],
    allow: Iterable[str],
    consent: ReferralCallback | None,
    budget: int,
) -> Page:
    """Search `home`, then the referred registries breadth-first, each at most once."""
    allowed = {normalize_base_url(url) for url in ([allow] if isinstance(allow, str) else allow)}
    home_page = await search_registry(home)
    pages, frontier, seen_urls = [home_page], [home_page], {home.url}
    declined: list[Referral] = []
    failed_urls: list[str] = []

    async def search_peer(referral: Referral) -> Page | None:
        registry = home.get_peer(referral.url)
        if referral.url in allowed:
            registry.user_supplied_url = referral.url
        # A referral is the complete endpoint, but registries before ARD v1.0 also give base URLs.
        for search_url in dict.fromkeys((referral.search_url, f"{referral.url}/search")):
            registry.search_url = search_url
            with suppress(ArdorError):
                return await search_registry(registry)
        failed_urls.append(referral.url)
        return None

    while frontier:
        approved: list[Referral] = []
        for referral in (item for page in frontier for item in page.referrals[:MAX_REFERRALS]):
            if referral.url in seen_urls:
                continue
            seen_urls.add(referral.url)
            if budget > 0 and (
                referral.url in allowed or await request_approval(consent, referral)
            ):
                approved.append(referral)
                budget -= 1
            else:
                declined.append(referral)
        frontier = [page for page in await asyncio.gather(*map(search_peer, approved)) if page]
        pages += frontier
    return replace(
        home_page,
        results=_interleave_results(pages),
        referrals=declined,
        page_token=None,
        partial=(*home_page.partial, *sorted(failed_urls)),
    )


def _interleave_results(pages: list[Page]) -> list[Result]:
    """Merge by rank, because the scores of different registries are not comparable.

    If two results have the same identifier, the one on the earlier page takes precedence.
    """
    home_page, *referred_pages = pages
    seen_keys = {get_identifier_key(result.identifier) for result in home_page.results}
    rankings = [home_page.results]
    for page in referred_pages:
        ranking = [
            replace(result, searches=home_page.searches + result.searches)
            for result in page.results
            if get_identifier_key(result.identifier) not in seen_keys
        ]
        seen_keys.update(get_identifier_key(result.identifier) for result in ranking)
        rankings.append(ranking)
    return [result for row in zip_longest(*rankings) for result in row if result]
