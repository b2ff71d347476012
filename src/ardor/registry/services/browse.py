"""Unranked queries on this registry's own entries: explore, list and lookup.

Also parses the `filter` and `orderBy` expressions of `GET /agents`.
"""

import heapq
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ardor.catalog import wire
from ardor.catalog.filters import FilterCondition, parse_conditions, parse_field
from ardor.catalog.identifier import parse_identifier
from ardor.catalog.serialization import Json, parse_term_definitions, parse_time
from ardor.config import Limits
from ardor.errors import InvalidArgument, NotFound, format_truncated
from ardor.policy.authorization import ANONYMOUS, Caller, require_role
from ardor.registry.query_filters import create_limit_error, read_conditions
from ardor.registry.replica.reader import EntrySelection, ListOrder, ReaderFactory, ScopedReader
from ardor.registry.services.page_tokens import TokenSigner

_CLAUSE_PATTERN = re.compile(
    r"""\s*([^\s=<>!'"]+)\s*(>=|<=|!=|[=<>]|(?<=\s)CONTAINS\s)\s*"""
    r"""(?:'((?:[^']|'')*)'|"([^"]*)"|([^\s'"]+))\s*(AND\s|$)""",
    re.IGNORECASE,
)
_ORDER_BY_NAME: dict[str, ListOrder] = {
    "identifier": "identifier",
    "displayname": "displayName",
    "name": "displayName",
    "updatedat": "updatedAt",
    "createdat": "createdAt",
}
_OPERATORS_BY_FIELD = {
    "createdAfter": (">", "="),
    "updatedAfter": (">", "="),
    "displayName": ("=", "CONTAINS"),
}
_SCANNED_FIELDS = ("displayName", "createdAfter")
MAX_SCANNING_CLAUSES = 8
"""Each clause on a field in `_SCANNED_FIELDS` reads every entry."""


class ListClause(NamedTuple):
    field: str
    operator: str
    value: str


class BrowseService:
    def __init__(self, limits: Limits, open_reader: ReaderFactory, signer: TokenSigner) -> None:
        self._limits = limits
        self._open_reader = open_reader
        self._signer = signer

    def count_facets(self, caller: Caller, request: wire.ExploreRequest) -> wire.ExploreResponse:
        """Return facet counts over all entries that a search with the same query could return."""
        require_role(caller, "reader")
        query, facets = request.query or wire.Query(), request.result_type.facets
        conditions = read_conditions(query, self._limits)
        if len(facets) > self._limits.facets:
            raise create_limit_error(self._limits, "facets", "the request")
        if any(facet.limit > self._limits.facet_buckets for facet in facets):
            raise create_limit_error(self._limits, "facet_buckets", "a facet's limit")
        terms = parse_term_definitions(query.context)
        fields = {facet.field: parse_field(facet.field, terms) for facet in facets}
        reader = self._open_reader(caller)
        selection = select_matches(reader, conditions, query.text)
        facets_by_key = {facet.field: facet for facet in facets}
        return wire.ExploreResponse(
            facets={
                key: _build_facet(reader.count_facet(selection, fields[key]), facet)
                for key, facet in facets_by_key.items()
            }
        )

    def list_entries(
        self,
        caller: Caller,
        filter: str = "",
        order_by: str = "",
        page_size: int = 20,
        page_token: str | None = None,
    ) -> Json:
        """Return a page of all entry versions that `caller` may see, including deprecated ones."""
        require_role(caller, "reader")
        if len(filter) > self._limits.query_characters:
            raise create_limit_error(self._limits, "query_characters", "the filter")
        clauses, order = parse_filter(filter), parse_order(order_by)
        if len(clauses) > self._limits.filter_keys:
            raise create_limit_error(self._limits, "filter_keys", "the filter")
        if sum(clause.value.count(",") + 1 for clause in clauses) > self._limits.filter_values:
            raise create_limit_error(self._limits, "filter_values", "the filter")
        query = ("list", clauses, order)
        offset = self._signer.read_page_token(query, page_token) if page_token else 0
        end = offset + min(page_size, wire.MAX_PAGE_SIZE)
        reader = self._open_reader(caller)
        selection = reader.select_visible()
        for clause in clauses:
            selection = _apply_clause(reader, clause, selection)
        response = {
            "items": reader.list_page(selection, *order, offset, end - offset),
            "total": len(selection),
        }
        if end < len(selection):
            response["pageToken"] = self._signer.create_page_token(query, end)
        return response

    def look_up_entry(self, caller: Caller, identifier: str, version: str | None = None) -> Json:
        """Return `version` of an entry, or else its latest version, preferably not deprecated.

        Raises `NotFound` if `caller` may see no such entry.
        """
        require_role(caller, "reader")
        key = parse_identifier(identifier).key
        if entry := self._open_reader(caller).find_entry(key, version):
            return entry
        suffix = f" with version {format_truncated(version)}" if version else ""
        raise NotFound(f"this registry has no {identifier}{suffix}")

    def iter_published_entries(self, max_count: int) -> Iterator[Json]:
        """Yield the entries that are marked for the public well-known manifests."""
        return self._open_reader(ANONYMOUS).iter_published_entries(max_count)


def parse_filter(expression: str) -> list[ListClause]:
    """Return the clauses that AND joins in `expression`. Raise `InvalidArgument` on error."""
    clauses, expression, position = [], expression.strip(), 0
    while position < len(expression):
        match = _CLAUSE_PATTERN.match(expression, position)
        if not match:
            raise InvalidArgument(
                f"the filter cannot be read from {format_truncated(expression[position:])}; "
                "write it like: type = 'a/b,c/d' AND createdAfter > '2026-01-01'"
            )
        field, operator, single_quoted, double_quoted, unquoted, _ = match.groups()
        operator, allowed = operator.strip().upper(), _OPERATORS_BY_FIELD.get(field, ("=",))
        if operator not in allowed:
            raise InvalidArgument(
                f"{format_truncated(field)} takes {' or '.join(allowed)}, not {operator}"
            )
        value = (
            single_quoted.replace("''", "'")
            if single_quoted is not None
            else double_quoted or unquoted or ""
        )
        clauses.append(ListClause(field, operator, value))
        position = match.end()
    if sum(clause.field in _SCANNED_FIELDS for clause in clauses) > MAX_SCANNING_CLAUSES:
        raise InvalidArgument(
            f"the filter has over {MAX_SCANNING_CLAUSES} clauses on displayName and createdAfter; "
            "remove the redundant ones"
        )
    return clauses


def parse_order(expression: str) -> tuple[ListOrder, bool]:
    """Return the sort field of `expression`, and True if the order is descending."""
    field, *direction = expression.lower().replace("_", "").split() or ["identifier"]
    if field not in _ORDER_BY_NAME or direction not in ([], ["asc"], ["desc"]):
        raise InvalidArgument(
            f"orderBy {format_truncated(expression)} is invalid; "
            "use identifier, displayName, updatedAt or createdAt, then ASC or DESC"
        )
    return _ORDER_BY_NAME[field], direction == ["desc"]


def select_matches(
    reader: ScopedReader, conditions: list[FilterCondition], text: str | None
) -> EntrySelection:
    """Select the entries that a search for `text` with `conditions` could return."""
    selection = reader.select_searchable(conditions)
    return reader.filter_by_text(selection, text) if text and text.strip() else selection


def _build_facet(counts: dict[str, int], request: wire.FacetRequest) -> wire.Facet:
    """Return the most frequent values, with ties in text order, without sorting all of them."""
    count_array = np.fromiter(counts.values(), np.int64, len(counts))
    eligible_counts = np.sort(count_array[count_array >= request.min_count])
    if not len(eligible_counts):
        return wire.Facet(buckets=[])
    values, cutoff = np.array([*counts], object), eligible_counts[-request.limit :][0]
    top_values = sorted(values[count_array > cutoff], key=lambda value: (-counts[value], value))
    top_values += heapq.nsmallest(
        request.limit - len(top_values), values[count_array == cutoff].tolist()
    )
    return wire.Facet(
        buckets=[wire.Bucket(value=value, count=counts[value]) for value in top_values],
        other_count=int(eligible_counts.sum()) - sum(counts[value] for value in top_values),
    )


def _apply_clause(
    reader: ScopedReader, clause: ListClause, selection: EntrySelection
) -> EntrySelection:
    field, operator, value = clause
    if field in ("createdAfter", "updatedAfter"):
        instant = parse_time(value)
        if instant is None:
            raise InvalidArgument(
                f"{field} takes an ISO 8601 date, such as '2026-01-01', "
                f"not {format_truncated(value)}"
            )
        if field == "updatedAfter":
            return reader.filter_updated_after(selection, instant)
        return reader.filter_created_after(selection, instant)
    if field == "displayName":
        selection = reader.filter_by_name(selection, value)
        if operator == "CONTAINS":
            return selection
        names = {
            name
            for name in reader.count_facet(selection, field)
            if name.casefold() == value.casefold()
        }
        return reader.filter_by_conditions(selection, [(field, frozenset(names))])
    values = [part.strip() for part in value.split(",")]
    path = "publisher" if field == "publisherId" else field
    return reader.filter_by_conditions(selection, parse_conditions({path: [value, *values]}))
