"""The facets of the search page, and the options that each one offers."""

import heapq
from typing import NamedTuple

from ardor.catalog import media, wire
from ardor.catalog.serialization import Json
from ardor.server.console import labels
from ardor.server.console.request import ConsoleRequest

_LIFECYCLE_FIELD = "ardor.lifecycle"
_AUTHORITY_FIELD = "ardor.authority"
"""Every entry has exactly one authority, so this facet's counts add up to the total."""
# By field: the facet's heading, and the number of options that are always visible.
_FACETS = {
    "type": ("Type", 8),
    "publisher": ("Publisher", 6),
    "tags": ("Tags", 8),
    _LIFECYCLE_FIELD: ("Lifecycle", 4),
    _AUTHORITY_FIELD: ("Authority", 6),
    "ardor.signature": ("Signature", 4),
    "ardor.attestations": ("Verified attestations", 6),
    "trustManifest.attestations.type": ("Claimed attestations", 6),
}
_MAX_OPTIONS = 40
"""The other values of a facet are reached through its filter box."""


class FacetOption(NamedTuple):
    value: str
    label: str
    match_count: int
    is_selected: bool


class FacetGroup(NamedTuple):
    field: str
    heading: str
    options: list[FacetOption]
    """The most frequent values, and every selected one."""
    collapsed_options: list[FacetOption]
    omitted_count: int
    fragment: str
    """The text in its filter box."""


def read_filter(request: ConsoleRequest) -> Json:
    """Return the selected values of each facet, with short type names expanded."""
    filter = {field: values for field in _FACETS if (values := request.query.getlist(field))}
    if names := filter.get("type"):
        filter["type"] = [
            item for name in names for item in sorted(media.expand_short_name(name) or [name])
        ]
    return {field: list(dict.fromkeys(values)) for field, values in filter.items()}


def count_facets(request: ConsoleRequest, text: str, filter: Json) -> tuple[int, list[FacetGroup]]:
    """Return the number of entries that match `text` and `filter`, and their facets."""

    def count_values(filter: Json, fields: list[str]) -> dict[str, dict[str, int]]:
        query = wire.Query(text=text, filter=filter)
        return request.registry.detail_service.count_values(request.caller, query, fields)

    counts = count_values(filter, list(_FACETS))
    total = sum(counts[_AUTHORITY_FIELD].values())
    for field in {*filter, _LIFECYCLE_FIELD}:  # count each facet without its own filter
        other_filters = {name: values for name, values in filter.items() if name != field}
        if field == _LIFECYCLE_FIELD:  # deprecated entries are counted only if a filter names them
            other_filters[field] = ["stable", "testing", "deprecated"]
        counts |= count_values(other_filters, [field])
    return total, [
        _build_group(
            field, counts[field], filter.get(field, []), request.get_param(f"find.{field}")
        )
        for field in _FACETS
    ]


def _build_group(
    field: str, counts: dict[str, int], selected: list[str], fragment: str
) -> FacetGroup:
    """Offer the values that contain `fragment`. An equal one is first, so each is reachable."""
    heading, visible_count = _FACETS[field]
    folded_fragment = fragment.casefold()
    matches = [
        value
        for value in counts
        if not fragment or folded_fragment in f"{value}\n{_get_label(field, value)}".casefold()
    ]
    ranked = heapq.nsmallest(
        _MAX_OPTIONS, matches, key=lambda value: (value != fragment, -counts[value], value)
    )
    visible = dict.fromkeys([*ranked[:visible_count], *selected])
    collapsed = [value for value in ranked if value not in visible]
    options = [
        FacetOption(value, _get_label(field, value), counts.get(value, 0), value in selected)
        for value in (*visible, *collapsed)
    ]
    omitted_count = len(set(matches).difference(ranked, selected))
    return FacetGroup(
        field, heading, options[: len(visible)], options[len(visible) :], omitted_count, fragment
    )


def _get_label(field: str, value: str) -> str:
    if field == "type":
        return labels.get_resource_label(value).label
    badges = {
        _AUTHORITY_FIELD: labels.AUTHORITY_BADGES,
        "ardor.signature": labels.SIGNATURE_BADGES,
    }.get(field, {})
    if value in badges:
        return badges[value].label
    return value.capitalize() if field == _LIFECYCLE_FIELD else value
