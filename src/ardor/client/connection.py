"""HTTP requests to one registry: authentication, retries and response caching."""

import copy
import random
from asyncio import sleep
from collections.abc import Awaitable, Callable, Hashable, Mapping
from time import monotonic
from typing import Any, Self
from urllib.parse import quote, urlencode

import msgspec
from cachetools import TTLCache

from ardor.catalog import wire
from ardor.catalog.serialization import Json
from ardor.client import responses
from ardor.config import DEFAULT_LIMITS
from ardor.errors import FetchRefused, HostUnreachable, InvalidArgument, Unavailable
from ardor.net.addresses import get_origin
from ardor.net.fetcher import Credential, Fetcher, HttpResponse
from ardor.net.settings import FetchSettings

MAX_CACHED_RESPONSES = 256
INITIAL_BACKOFF_SECONDS = 0.1
MAX_RETRY_DELAY_SECONDS = 30
"""If `Retry-After` exceeds this, the error is raised without a retry."""


class RegistryConnection:
    """A connection to the registry at `url`, which is its base URL or its search endpoint.

    `token` and `headers` are sent to that registry only. A read is retried up to `retries` times
    while the registry is overloaded or unreachable, and is cached for `cache_seconds`. `timeout`
    is in seconds per attempt. A `fetcher` that is passed in overrides `fetch` and is not closed.
    """

    def __init__(
        self,
        url: str,
        token: str | None = None,
        fetch: FetchSettings | None = None,
        *,
        fetcher: Fetcher | None = None,
        retries: int = 2,
        timeout: float = 30,
        cache_seconds: float = 0,
        headers: Mapping[str, str] | None = None,
        max_bytes: int = DEFAULT_LIMITS.manifest_bytes,
    ) -> None:
        self.url = responses.normalize_base_url(url)
        self.search_url = f"{self.url}/search"
        self.user_supplied_url: str | None = self.url
        """The URL whose origin is exempt from the address check."""
        self.is_ardor = False
        """Whether a response has identified the registry as Ardor."""
        self._credential = _create_credential(self.url, token)
        self.fetcher = fetcher or Fetcher(fetch)
        self._owns_fetcher = fetcher is None
        self._retries, self._timeout, self._max_bytes = retries, timeout, max_bytes
        self._headers = dict(headers or {})
        self._cache = TTLCache[Hashable, HttpResponse](
            MAX_CACHED_RESPONSES, cache_seconds, monotonic
        )
        self._peers: dict[str, Self] = {}

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        if self._owns_fetcher:
            await self.fetcher.aclose()

    def get_peer(self, url: str) -> Self:
        """Return a connection to the registry at `url`, which a third party named.

        The peer shares this connection's fetcher, but gets no token, headers or address exemption.
        """
        url = responses.normalize_base_url(url)
        if url == self.url:
            return self
        if url not in self._peers:
            peer = self._peers[url] = copy.copy(self)
            peer.url, peer.is_ardor, peer._owns_fetcher = url, False, False
            peer.search_url = f"{url}/search"
            peer._credential, peer._headers, peer._peers = None, {}, {}
        return self._peers[url]

    def add_trusted_peer(self, url: str, token: str) -> Self:
        """Make `get_peer(url)` send `token` and skip the address check, and return that peer."""
        peer = self.get_peer(url)
        peer.user_supplied_url, peer._credential = peer.url, _create_credential(peer.url, token)
        return peer

    async def request(
        self,
        method: str,
        path: str,
        *,
        json: Any = None,
        params: Mapping[str, Any] | None = None,
        timeout: float | None = None,
    ) -> Any:
        """Send a request to any route, and return the response's JSON, or None if it is empty.

        The response is not cached, and only a GET is retried. Raises `ArdorError` on failure.
        """
        method = method.upper()
        retries = self._retries if method == "GET" else 0
        url, content = self._build_url(path, params), _encode_body(json)
        response = await self._send_request(method, url, content, retries, timeout)
        if method != "GET" and not path.endswith(("/outcomes", "/tools/check")):
            self._cache.clear()
        return responses.read_json(response) if response.content else None

    async def _fetch_cached(
        self,
        path: str,
        *,
        body: Json | None = None,
        params: Mapping[str, Any] | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> HttpResponse:
        """Send a read-only request, which is safe to retry and to cache."""
        url, content = self._build_url(path, params), _encode_body(body)
        key = (url, content, *(headers or {}).items())
        response = self._cache.get(key)
        if response is None:
            method = "POST" if content else "GET"
            response = await self._send_request(
                method, url, content, self._retries, headers=headers
            )
            if self._cache.ttl > 0:
                self._cache[key] = response
        return response

    def _build_url(self, path: str, params: Mapping[str, Any] | None) -> str:
        query = urlencode(
            drop_none_values(params or {}), doseq=True, quote_via=quote, errors="replace"
        )
        url = self.search_url if path == "/search" else f"{self.url}/{path.lstrip('/')}"
        return f"{url}?{query}" if query else url

    async def _send_request(
        self,
        method: str,
        url: str,
        content: bytes | None,
        retries: int,
        timeout: float | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> HttpResponse:
        headers = {"Accept": "application/json", **self._headers, **(headers or {})}
        if content is not None:
            headers["Content-Type"] = "application/json"

        async def send_attempt() -> HttpResponse:
            response = await self.fetcher.fetch_url(
                url,
                max_bytes=self._max_bytes,
                method=method,
                headers=headers,
                content=content,
                credential=self._credential,
                user_supplied_url=self.user_supplied_url,
                timeout=timeout or self._timeout,
                on_redirect=self._require_same_origin if self._headers else None,
            )
            if not 200 <= response.status < 300:
                raise responses.read_error(response)
            self.is_ardor |= wire.SEARCH_ID_HEADER in response.headers
            return response

        return await _send_with_retries(send_attempt, retries)

    def _require_same_origin(self, redirect_url: str) -> None:
        """Refuse a cross-origin redirect: the fetcher cannot tell which headers are secret."""
        if (origin := get_origin(redirect_url)) != get_origin(self.url):
            raise FetchRefused(
                f"{self.url} redirects to {origin}, but `headers` are never sent to another "
                "origin; pass that registry's URL if you trust it"
            )


def drop_none_values(members: Mapping[str, Any]) -> Json:
    return {name: value for name, value in members.items() if value is not None}


async def _send_with_retries(
    send_attempt: Callable[[], Awaitable[HttpResponse]], retries: int
) -> HttpResponse:
    """Retry after `Retry-After` plus an exponential backoff with jitter."""
    # Not stamina: it logs each retry to stderr unless its process-wide hooks are replaced.
    for failure_count in range(retries):
        try:
            return await send_attempt()
        except (Unavailable, HostUnreachable) as error:
            retry_after = error.retry_after or 0
            if retry_after > MAX_RETRY_DELAY_SECONDS:
                raise
            backoff = min(INITIAL_BACKOFF_SECONDS * 2**failure_count, MAX_RETRY_DELAY_SECONDS)
            await sleep(retry_after + backoff * random.uniform(0.5, 1))
    return await send_attempt()


def _create_credential(url: str, token: str | None) -> Credential | None:
    token = (token or "").strip()
    if not (token.isascii() and token.isprintable()):
        raise InvalidArgument("the token has characters that are not valid in an HTTP header")
    return Credential(get_origin(url), token) if token else None


def _encode_body(body: Any) -> bytes | None:
    try:
        return None if body is None else msgspec.json.encode(body)
    except UnicodeEncodeError:
        raise InvalidArgument("the request has text that is not valid Unicode") from None
