"""Queries one upstream registry, with a deadline and a circuit breaker."""

import asyncio
import logging
import os
import re
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from cachetools import TTLCache

from ardor.catalog import wire
from ardor.catalog.filters import format_scalar, get_field_name, parse_field
from ardor.catalog.identifier import parse_identifier
from ardor.catalog.media import expand_short_name
from ardor.catalog.serialization import Json, parse_term_definitions, to_list
from ardor.client.api import AsyncClient
from ardor.client.responses import Page, Result
from ardor.config import MIB
from ardor.errors import ArdorError, InvalidArgument, PermissionDenied, Unauthenticated
from ardor.net.fetcher import Fetcher
from ardor.policy.authorization import Caller, has_role
from ardor.registry.federation.results import UpstreamResult, read_upstream_results
from ardor.registry.replica.reader import ExternalScorer
from ardor.settings import Settings, UpstreamSettings

log = logging.getLogger("ardor")

VIA_HEADER = "Ardor-Via"
VIA_ID_LENGTH = 16
"""Number of hexadecimal digits that identify a registry in `VIA_HEADER`."""
DEADLINE_HEADER = "Ardor-Deadline-Ms"
ALL_CALLERS = "*"
"""In `credential_groups`: every caller that may search, anonymous ones included."""

# Outcomes are stored in audit records. Metrics count one without this prefix as a miss.
ANSWERED = "answered"
_INVALID_RESULTS_OUTCOME = f"{ANSWERED} with results that are not entries"
_PARTIAL_RESULTS_OUTCOME = f"{ANSWERED} without some of its own upstreams"
_MAX_OUTCOME_LENGTH = 300

_PRIORITY_RESULT_COUNT = 10
"""Number of top results that are processed first, and are returned even if the rest time out."""
_FORWARDED_TIMEOUT_FRACTION = 0.7
"""Fraction of the timeout sent in `DEADLINE_HEADER`. The rest is for scoring the response."""
_MAX_RESPONSE_BYTES = 16 * MIB
_MAX_VIA_HEADER_LENGTH = 1000
_MAX_TIMED_OUT_QUERIES = 4096
_SCORING_THREAD_COUNT = 2
_VIA_ID_PATTERN = re.compile(rf"[0-9a-f]{{{VIA_ID_LENGTH}}}")
_DEADLINE_PATTERN = re.compile(r"[0-9]{1,9}")
_TRACEPARENT_PATTERN = re.compile(r"00-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}")


class ForwardingContext(NamedTuple):
    """The header values that propagate between registries. No other header is forwarded."""

    via: tuple[str, ...] = ()
    """Opaque ids of the registries already visited."""
    timeout_seconds: float = float("inf")
    traceparent: str | None = None

    @classmethod
    def from_headers(cls, headers: Mapping[str, str]) -> Self:
        """Parse the `headers` of an incoming request, ignoring malformed values."""
        via = headers.get(VIA_HEADER, "")[:_MAX_VIA_HEADER_LENGTH]
        deadline_ms = headers.get(DEADLINE_HEADER, "")
        traceparent = headers.get("traceparent", "")
        return cls(
            tuple(_VIA_ID_PATTERN.findall(via)),
            int(deadline_ms) / 1000 if _DEADLINE_PATTERN.fullmatch(deadline_ms) else float("inf"),
            traceparent if _TRACEPARENT_PATTERN.fullmatch(traceparent) else None,
        )

    def to_headers(self) -> dict[str, str]:
        return {
            VIA_HEADER: ", ".join(self.via),
            DEADLINE_HEADER: str(int(self.timeout_seconds * _FORWARDED_TIMEOUT_FRACTION * 1000)),
            **({"traceparent": self.traceparent} if self.traceparent else {}),
        }


class CallerAccess(NamedTuple):
    """The caller's permissions. Only callers with equal permissions may share a response."""

    hidden_slots: bytes
    """The serialized bitmap of the local slots that groups or the policy hide."""
    credentialed_urls: frozenset[str]
    """The upstreams whose credential is sent for this caller."""


class UpstreamRequest(NamedTuple):
    """A search request forwarded to an upstream registry."""

    query: wire.SearchQuery
    query_digest: bytes
    """SHA-256 of `query`, used to deduplicate concurrent requests."""
    federation_mode: wire.FederationMode
    forwarding: ForwardingContext
    """Registries already visited, response timeout and trace context."""
    scoring_timeout_seconds: float
    """Time allowed for scoring results, in addition to the response timeout."""
    access: CallerAccess
    scorer: ExternalScorer
    """Scores the results with the corpus statistics of the entries that the caller may see."""


@dataclass
class UpstreamResponse:
    """One upstream's response, filled incrementally so that a timeout keeps the earlier results."""

    raw_results: list[Json] = field(default_factory=list)
    results: list[UpstreamResult] = field(default_factory=list)
    """The `raw_results` that have been validated and scored."""
    outcome: str = ANSWERED
    """`ANSWERED`, or the reason that results are missing."""
    has_first_page: bool = False


class Upstream:
    """The clients and the circuit breaker for one upstream registry."""

    def __init__(
        self, settings: UpstreamSettings, registry_settings: Settings, fetcher: Fetcher
    ) -> None:
        """Raise `InvalidArgument` if the identifier is malformed or the credential is unset."""
        if settings.identifier:
            parse_identifier(settings.identifier)
        token = os.environ.get(settings.credential_env or "")
        if settings.credential_env and not token:
            raise InvalidArgument(
                f"credential_env of upstream {settings.url} names an unset or empty environment "
                f"variable; set {settings.credential_env} to the upstream's token"
            )
        if token and settings.forward and not settings.credential_groups:
            log.warning(
                "The credential of upstream %s is unused because credential_groups is empty; "
                "list the groups that may use it",
                settings.url,
            )
        self.settings = settings
        self._limits = registry_settings.federation
        self._entry_limits = registry_settings.limits
        self.client = AsyncClient(
            settings.url, token, fetcher=fetcher, retries=0, max_bytes=_MAX_RESPONSE_BYTES
        )
        """Sends the credential, if one is configured."""
        self._anonymous_client = AsyncClient(
            settings.url, None, fetcher=fetcher, retries=0, max_bytes=_MAX_RESPONSE_BYTES
        )
        self.failure_count = 0
        """Number of consecutive failures."""
        self.last_error: str | None = None
        self.last_response_at: float | None = None
        self._breaker_open_until = 0.0
        self._timed_out_queries = TTLCache[bytes, bool](
            _MAX_TIMED_OUT_QUERIES, self._limits.breaker_seconds
        )
        """Digests of the queries that timed out, which the upstream may still forward back."""
        self._scoring_executor = ThreadPoolExecutor(_SCORING_THREAD_COUNT, "upstream")
        """One for each upstream, so that a response that is slow to score blocks no other work."""

    def is_credential_granted(self, caller: Caller) -> bool:
        """Return True if `credential_groups` entitles `caller` to what the credential fetches."""
        groups = self.settings.credential_groups
        is_member = has_role(caller, "curator") or not caller.groups.isdisjoint(groups)
        return bool(groups) and (is_member or ALL_CALLERS in groups)

    async def send_query(self, request: UpstreamRequest) -> UpstreamResponse:
        """Fetch and score the results for `request`.

        An error or a timeout is reported in `outcome` instead of raised, and the results received
        before it are kept.
        """
        if not self._acquire_breaker_permit():
            return UpstreamResponse(outcome="skipped after repeated failures")
        response = UpstreamResponse()
        total_seconds = request.forwarding.timeout_seconds + request.scoring_timeout_seconds
        scoring_deadline = asyncio.get_running_loop().time() + total_seconds
        try:
            await self._fetch_results(request, response)
            async with asyncio.timeout_at(scoring_deadline):
                await self._score_results(request, response)
        except TimeoutError:
            response.outcome = f"not all of its results were scored within {total_seconds:g} s"
        except Exception:  # no upstream response may prevent the local results from being served
            log.exception("Failed to process the response of upstream %s", self.client.url)
            response.outcome = "its answer could not be read"
        return response

    def _acquire_breaker_permit(self) -> bool:
        """Return True if a request may be sent. An open breaker permits one per interval."""
        if self.failure_count < self._limits.breaker_failures:
            return True
        if time.monotonic() < self._breaker_open_until:
            return False
        self._breaker_open_until = time.monotonic() + self._limits.breaker_seconds
        return True

    def _record_failure(self, message: str) -> None:
        self.failure_count += 1
        self.last_error = message
        self._breaker_open_until = time.monotonic() + self._limits.breaker_seconds

    def _get_client(self, request: UpstreamRequest) -> AsyncClient:
        is_granted = self.client.url in request.access.credentialed_urls
        return self.client if is_granted else self._anonymous_client

    async def _fetch_results(self, request: UpstreamRequest, response: UpstreamResponse) -> None:
        """Fill `response.raw_results` within the timeout, and record a failure in the breaker."""
        timeout_seconds = request.forwarding.timeout_seconds
        if request.query_digest in self._timed_out_queries:
            request = request._replace(federation_mode="none")
        try:
            async with asyncio.timeout(timeout_seconds):
                await self._fetch_pages(request, response)
        except TimeoutError:
            summary = "not all of its results came" if response.has_first_page else "no answer"
            response.outcome = f"{summary} within {timeout_seconds:g} s"
            if not response.has_first_page:
                self._timed_out_queries[request.query_digest] = True
                # A caller must not be able to open the breaker with a short deadline.
                if timeout_seconds >= self._limits.deadline_seconds:
                    self._record_failure(response.outcome)
        except ArdorError as error:
            is_credential_omitted = (
                self.settings.credential_env and self._get_client(request) is not self.client
            )
            if is_credential_omitted and isinstance(error, Unauthenticated | PermissionDenied):
                # A private upstream has no results for this caller, which is not a failure.
                if not self.settings.credential_groups:
                    response.outcome = "it requires the credential, and credential_groups is empty"
                return
            message = f"failed: {error}"[:_MAX_OUTCOME_LENGTH]
            response.outcome = "".join(filter(str.isprintable, message))
            # A caller must not be able to open the breaker with an invalid query.
            if not (response.has_first_page or isinstance(error, InvalidArgument)):
                self._record_failure(response.outcome)

    async def _fetch_pages(self, request: UpstreamRequest, response: UpstreamResponse) -> None:
        """Follow page tokens until `federation.results` results are read or none remain."""
        client = self._get_client(request)
        page_token = None
        while remaining_count := self._limits.results - len(response.raw_results):
            page = await self._fetch_page(request, page_token)
            response.has_first_page = True
            self.failure_count = 0
            self.last_response_at = time.time()
            if page.partial:
                response.outcome = _PARTIAL_RESULTS_OUTCOME
            if len(page.raw["results"] or ()) > len(page.results):
                response.outcome = _INVALID_RESULTS_OUTCOME
            results = page.results[:remaining_count]
            for batch in (results[:_PRIORITY_RESULT_COUNT], results[_PRIORITY_RESULT_COUNT:]):
                response.raw_results += await asyncio.gather(
                    *(_complete_result(client, result) for result in batch)
                )
            if not results or page.page_token in (None, page_token):
                return
            page_token = page.page_token

    async def _fetch_page(self, request: UpstreamRequest, page_token: str | None) -> Page:
        query = request.query
        return await self._get_client(request).search(
            query.text,
            _build_forwarded_filter(query) or None,
            federation=request.federation_mode,
            page_size=self._limits.results,
            page_token=page_token,
            context=query.context,
            headers=request.forwarding.to_headers(),
        )

    async def _score_results(self, request: UpstreamRequest, response: UpstreamResponse) -> None:
        """Fill `response.results` with the top results first, and then with all of them."""
        total_count = len(response.raw_results)
        for result_count in sorted({min(_PRIORITY_RESULT_COUNT, total_count), total_count} - {0}):
            response.results, invalid_count = await asyncio.get_running_loop().run_in_executor(
                self._scoring_executor,
                read_upstream_results,
                response.raw_results[:result_count],
                self.client.url,
                request.query.text,
                request.scorer,
                self._entry_limits,
            )
            if invalid_count:
                response.outcome = _INVALID_RESULTS_OUTCOME


def _build_forwarded_filter(query: wire.SearchQuery) -> dict[str, list[str]]:
    """Return the keys that an upstream can evaluate. All keys are applied to its results here.

    `ardor` holds local checks. The ARD schema accepts only string values, and a path key does not
    equate a string with a number.
    """
    terms, forwarded = parse_term_definitions(query.context), {}
    for key, value in (query.filter or {}).items():
        field, values = parse_field(key, terms), to_list(value)
        is_expressible = isinstance(field, str) or all(isinstance(item, str) for item in values)
        if is_expressible and get_field_name(field).partition(".")[0] != "ardor":
            texts = [*map(format_scalar, values)]
            if field == "type":  # other implementations know no short names
                texts = [
                    item for text in texts for item in sorted(expand_short_name(text) or [text])
                ]
            forwarded[key] = texts
    return forwarded


async def _complete_result(client: AsyncClient, result: Result) -> Json:
    """Look up the missing members of `result`, which in v0.91 may have only an identifier."""
    if result.type and (result.entry.get("url") or "data" in result.entry):
        return result.entry
    try:
        return result.entry | await client.lookup(result.identifier, result.version)
    except ArdorError:
        return result.entry
