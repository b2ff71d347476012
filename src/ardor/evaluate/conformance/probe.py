"""Sends raw requests to the registry under test.

Responses are neither normalized nor retried, except after status 429, so no violation is hidden.
"""

import json
from asyncio import sleep
from typing import Any, NamedTuple
from urllib.parse import urlencode

from ardor.catalog.serialization import Json, to_object, to_objects
from ardor.client.responses import normalize_base_url
from ardor.config import DEFAULT_LIMITS
from ardor.errors import RateLimited
from ardor.net.addresses import get_origin
from ardor.net.fetcher import Credential, Fetcher

MAX_ATTEMPTS = 4
MAX_RETRY_DELAY_SECONDS = 60
DEFAULT_PAGE_SIZE = 10
ABSENT_VALUE = "no-entry-has-this-value"


class ProbeResponse(NamedTuple):
    status: int
    body: Json
    """Empty unless the response is a JSON object."""

    @property
    def entries(self) -> list[Json]:
        return to_objects(self.body.get("results", self.body.get("items")))

    @property
    def keys(self) -> list[tuple[str, str]]:
        """The identifier and version of each entry."""
        return [
            (str(entry.get("identifier")), str(entry.get("version", ""))) for entry in self.entries
        ]

    @property
    def page_token(self) -> Any:
        return self.body.get("pageToken") or self.body.get("nextPageToken")


class RegistryProbe:
    def __init__(self, fetcher: Fetcher, url: str, token: str | None) -> None:
        self._fetcher, self._url = fetcher, normalize_base_url(url)
        self._credential = Credential(get_origin(self._url), token.strip()) if token else None

    async def send_search(
        self, text: str, filter: Json | None = None, /, **options: Any
    ) -> ProbeResponse:
        """Search without federation by default, so that upstreams do not affect a check."""
        query = {"text": text, **({"filter": filter} if filter else {})}
        return await self.post_search(json.dumps({"query": query, "federation": "none", **options}))

    async def post_search(self, body: str) -> ProbeResponse:
        return await self._send_request("POST", "/search", body.encode())

    async def send_explore(self, text: str, field: str) -> ProbeResponse:
        body = {"query": {"text": text}, "resultType": {"facets": [{"field": field}]}}
        return await self._send_request("POST", "/explore", json.dumps(body).encode())

    async def list_entries(self, **params: Any) -> ProbeResponse:
        return await self._send_request("GET", f"/agents?{urlencode(params)}", None)

    async def _send_request(self, method: str, path: str, content: bytes | None) -> ProbeResponse:
        for _ in range(MAX_ATTEMPTS):
            response = await self._fetcher.fetch_url(
                self._url + path,
                max_bytes=DEFAULT_LIMITS.manifest_bytes,
                method=method,
                headers={"Accept": "application/json", "Content-Type": "application/json"},
                content=content,
                credential=self._credential,
                user_supplied_url=self._url,
            )
            if response.status != 429:
                try:
                    return ProbeResponse(response.status, to_object(json.loads(response.content)))
                except ValueError, RecursionError:
                    return ProbeResponse(response.status, {})
            await sleep(min(response.retry_after or 1, MAX_RETRY_DELAY_SECONDS))
        raise RateLimited(f"{self._url} keeps limiting the rate of requests; try again later")
