"""The search page: ranked results or the catalog by name, with facets and paging."""

from functools import partial
from typing import NamedTuple

from anyio import from_thread
from starlette.responses import Response

from ardor.catalog import wire
from ardor.catalog.serialization import Json
from ardor.client.responses import Result, has_possible_match, trim_weak_results
from ardor.server.console.facets import count_facets, read_filter
from ardor.server.console.request import ConsoleRequest

_PAGE_SIZE = 20


class ResultsPage(NamedTuple):
    entries: list[Json]
    offset: int = 0
    previous_url: str | None = None
    next_url: str | None = None
    search_id: str | None = None
    partial: tuple[str, ...] = ()
    is_all_weak: bool = False
    is_trimmed: bool = False
    """True if weak matches were omitted, which ends the paging."""


def show_search(request: ConsoleRequest) -> Response:
    """Show search results with facets or, without a query, list the catalog by name.

    A `live` request comes from a user who is still typing. It is searched, and therefore audited,
    only if it has results, and it is never forwarded. The page repeats it when typing stops, and
    only that search can count as unmet demand.
    `live=facets` comes from a facet's filter box, and is never searched.
    """
    text, live_mode, filter = (
        request.get_param("q"),
        request.get_param("live"),
        read_filter(request),
    )
    total, facets = count_facets(request, text, filter)
    if live_mode == "facets" or (live_mode and not total):
        results = ResultsPage([])
    elif text:
        results = _search_entries(request, text, filter, is_live=bool(live_mode))
    else:
        results = _list_entries(request, filter, total)
    is_federated = request.registry.federation.has_forwarding_upstreams
    return request.render_page(
        "search",
        text=text,
        total=total,
        results=results,
        filter=filter,
        facets=facets,
        is_provisional=bool(live_mode and text)
        and (not total or is_federated or results.is_all_weak),
    )


def _list_entries(request: ConsoleRequest, filter: Json, total: int) -> ResultsPage:
    offset = request.get_offset()
    previous_offset, next_offset = max(min(offset, total) - _PAGE_SIZE, 0), offset + _PAGE_SIZE
    return ResultsPage(
        request.registry.detail_service.list_page(request.caller, filter, offset, _PAGE_SIZE),
        offset,
        request.build_current_url(offset=previous_offset) if offset else None,
        request.build_current_url(offset=next_offset) if next_offset < total else None,
    )


def _search_entries(
    request: ConsoleRequest, text: str, filter: Json, *, is_live: bool
) -> ResultsPage:
    """Return one page. A page token only leads forward, so the URL lists every earlier one."""
    is_federated = request.registry.federation.has_forwarding_upstreams
    tokens = [token for token in request.query.getlist("page") if token]
    search_request = wire.SearchRequest(
        query=wire.SearchQuery(text=text, filter=filter or None),
        federation="auto" if is_federated and not is_live else "none",
        page_size=_PAGE_SIZE,
        page_token=tokens[-1] if tokens else None,
    )
    output = from_thread.run(
        partial(request.registry.search_service.search_entries, is_partly_typed=is_live),
        request.caller,
        search_request,
        request.base_url,
    )
    results = [Result(entry) for entry in output.body["results"]]
    listed = results if request.get_param("weak") else trim_weak_results(results)
    is_trimmed = len(listed) < len(results)
    next_token = None if is_trimmed or (is_live and is_federated) else output.body.get("pageToken")
    return ResultsPage(
        [result.entry for result in listed],
        len(tokens) * _PAGE_SIZE,
        request.build_current_url(page=tokens[:-1]) if tokens else None,
        request.build_current_url(page=[*tokens, next_token]) if next_token else None,
        output.search_id,
        output.partial,
        is_all_weak=bool(results) and not (tokens or has_possible_match(results)),
        is_trimmed=is_trimmed,
    )
