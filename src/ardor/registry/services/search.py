"""Search: ranks the entries that a caller may see, merges upstream results and records it."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from ardor.catalog import wire
from ardor.catalog.filters import FilterCondition
from ardor.catalog.serialization import Json
from ardor.config import Limits
from ardor.errors import InvalidArgument
from ardor.policy.authorization import Caller, require_role
from ardor.registry.federation.coordinator import Federation, build_referrals
from ardor.registry.federation.results import (
    UpstreamAdmission,
    UpstreamResult,
    admit_upstream_results,
    can_match_upstream,
)
from ardor.registry.federation.upstream import ANSWERED, ForwardingContext
from ardor.registry.query_filters import read_conditions
from ardor.registry.replica.reader import ReaderFactory
from ardor.registry.services.page_tokens import TokenSigner
from ardor.registry.services.search_recorder import SearchRecorder

_RECORDED_MEMBERS = ("identifier", "version", "score", "source")
_RECORDED_TOOL_MEMBERS = ("identifier", "version", "name", "score", "match")

Runner = Callable[[Callable[[], tuple[Json, Json]]], Awaitable[tuple[Json, Json]]]
"""Runs the ranking of one search off the event loop."""


class SearchOutput(NamedTuple):
    body: Json
    """The search response that the specification defines."""
    search_id: str
    partial: tuple[str, ...] = ()
    """URLs of the upstreams that should have contributed results and did not."""


class _MergePosition(NamedTuple):
    """Each side of the merge has its own cursor, so an upstream's failure skips nothing local."""

    local_offset: int = 0
    last_upstream_order: tuple[int, str, str] | None = None


class SearchService:
    def __init__(
        self,
        limits: Limits,
        open_reader: ReaderFactory,
        signer: TokenSigner,
        recorder: SearchRecorder,
        federation: Federation,
        is_index_slow: bool,
    ) -> None:
        self._limits = limits
        self._open_reader = open_reader
        self._signer = signer
        self._recorder = recorder
        self._federation = federation
        self._is_index_slow = is_index_slow

    async def search_entries(
        self,
        caller: Caller,
        request: wire.SearchRequest,
        base_url: str,
        route: ForwardingContext | None = None,
        runner: Runner | None = None,
        *,
        is_partly_typed: bool = False,
    ) -> SearchOutput:
        """Return one page of results for `request`, and queue its audit record.

        `base_url` is this registry's URL as the caller sees it. `route` is the forwarding context
        of a request from another registry. Pass `runner` to keep a large query off the event loop.
        A query that `is_partly_typed` is never unmet demand.
        """
        started_at = time.perf_counter()
        conditions = self._validate_request(caller, request)
        position = self._read_position(request, conditions)
        upstream_results: list[UpstreamResult] = []
        upstream_outcomes: dict[str, str] = {}
        if (
            request.federation == "auto"
            and self._federation.has_forwarding_upstreams
            and can_match_upstream(conditions)
        ):
            upstream_results, upstream_outcomes = await self._federation.query_upstreams(
                caller, request, route or ForwardingContext()
            )
        # The reader opens after the upstream wait, so that a revocation made meanwhile applies.
        body, record = await (runner or self._run_ranking)(
            lambda: self._build_page(
                caller, request, conditions, position, upstream_results, base_url
            )
        )
        search_id = self._signer.create_search_id(caller.id)
        record["registries"] = {base_url: ANSWERED, **upstream_outcomes}
        has_strong_match = any(result["ardor"]["match"] == "strong" for result in body["results"])
        is_unmet = None if is_partly_typed else not has_strong_match
        self._recorder.record_search(
            search_id, caller, request, record, time.perf_counter() - started_at, is_unmet
        )
        partial = tuple(url for url, outcome in upstream_outcomes.items() if outcome != ANSWERED)
        return SearchOutput(body, search_id, partial)

    async def search_tools(
        self,
        caller: Caller,
        request: wire.SearchRequest,
        base_url: str,
        runner: Runner | None = None,
    ) -> SearchOutput:
        """Like `search_entries`, for the tools of the local entries. No upstream is queried."""
        started_at = time.perf_counter()
        conditions = self._validate_request(caller, request)
        request = request.model_copy(update={"federation": "none"})
        body, record = await (runner or self._run_ranking)(
            lambda: self._build_tool_page(caller, request, conditions)
        )
        search_id = self._signer.create_search_id(caller.id)
        record["registries"] = {base_url: ANSWERED}
        is_unmet = all(result["match"] == "weak" for result in body["results"])
        self._recorder.record_search(
            search_id, caller, request, record, time.perf_counter() - started_at, is_unmet
        )
        return SearchOutput(body, search_id)

    def _validate_request(
        self, caller: Caller, request: wire.SearchRequest
    ) -> list[FilterCondition]:
        """Return the filter conditions of `request`, or raise if the search must not run."""
        require_role(caller, "reader")
        self._recorder.require_capacity()
        conditions = read_conditions(request.query, self._limits)
        if not request.query.text.strip():
            raise InvalidArgument("query.text is empty; to browse, use /explore or /agents")
        return conditions

    def _build_tool_page(
        self, caller: Caller, request: wire.SearchRequest, conditions: list[FilterCondition]
    ) -> tuple[Json, Json]:
        """Return the response body and its audit record."""
        binding = "tools", _get_token_binding(request, conditions)
        token, page_size = request.page_token, min(request.page_size, wire.MAX_PAGE_SIZE)
        (offset,) = self._signer.read_page_token(binding, token) if token else (0,)
        reader = self._open_reader(caller)
        candidates = reader.select_searchable(conditions)
        hits = reader.rank_tools(candidates, request.query.text, offset, page_size + 1)
        results = [result for hit in hits[:page_size] if (result := reader.render_tool_hit(hit))]
        body: Json = {"results": results}
        if len(hits) > page_size:
            body["pageToken"] = self._signer.create_page_token(binding, (offset + page_size,))
        return body, {
            "candidates": len(candidates),
            "removed": reader.summarize_removals(candidates if conditions else None),
            "results": [
                {name: result[name] for name in _RECORDED_TOOL_MEMBERS if name in result}
                for result in results
            ],
        }

    async def _run_ranking[T](self, work: Callable[[], T]) -> T:
        """Run `work` inline with a local model, which is faster than a handoff to a thread."""
        return await asyncio.to_thread(work) if self._is_index_slow else work()

    def _read_position(
        self, request: wire.SearchRequest, conditions: list[FilterCondition]
    ) -> _MergePosition:
        if not request.page_token:
            return _MergePosition()
        local_offset, last_order = self._signer.read_page_token(
            _get_token_binding(request, conditions), request.page_token
        )
        return _MergePosition(local_offset, tuple(last_order) if last_order else None)

    def _build_page(
        self,
        caller: Caller,
        request: wire.SearchRequest,
        conditions: list[FilterCondition],
        position: _MergePosition,
        upstream_results: list[UpstreamResult],
        base_url: str,
    ) -> tuple[Json, Json]:
        """Return the response body and its audit record."""
        reader, text = self._open_reader(caller), request.query.text
        page_size = min(request.page_size, wire.MAX_PAGE_SIZE)
        candidates = reader.select_searchable(conditions)
        admitted, superseded, upstream_removals = (
            admit_upstream_results(upstream_results, conditions, reader, candidates, base_url)
            if upstream_results
            else UpstreamAdmission()
        )
        hit_count = page_size + len(superseded) + 1
        hits = reader.rank_entries(candidates, text, position.local_offset, hit_count)
        pending = [
            result
            for result in admitted
            if not position.last_upstream_order or result.order > position.last_upstream_order
        ]
        results: list[Json] = []
        hit_index, last_order = 0, position.last_upstream_order
        while len(results) < page_size and (pending or hit_index < len(hits)):
            if hit_index < len(hits) and not (
                pending and pending[0].entry["score"] > hits[hit_index].score
            ):
                entry = reader.render_hit(hits[hit_index])
                if entry and entry["identifier"] not in superseded:
                    results.append(entry | {"score": hits[hit_index].score, "source": base_url})
                hit_index += 1
            else:
                last_order, entry = pending.pop(0)
                results.append(entry)
        body: Json = {"results": results}
        if request.federation == "referrals":
            body["referrals"] = build_referrals(self._federation.upstreams, reader, text, base_url)
        if pending or hit_index < len(hits):
            next_position = _MergePosition(position.local_offset + hit_index, last_order)
            body["pageToken"] = self._signer.create_page_token(
                _get_token_binding(request, conditions), next_position
            )
        removed = reader.summarize_removals(candidates if conditions else None)
        removed |= upstream_removals
        returned = [
            {name: result[name] for name in _RECORDED_MEMBERS if name in result}
            for result in results
        ]
        return body, {
            "candidates": len(candidates) + len(upstream_results),
            "removed": removed,
            "results": returned,
        }


def _get_token_binding(request: wire.SearchRequest, conditions: list[FilterCondition]) -> object:
    """Return the values that a page token is bound to. The page size is not one of them."""
    filter = sorted((str(field), sorted(values)) for field, values in conditions)
    return "search", request.query.text, filter, request.federation
