"""The overview page: counts, search activity and what needs attention."""

from starlette.responses import Response

from ardor.catalog.serialization import Json
from ardor.errors import InvalidArgument, format_truncated
from ardor.policy.authorization import require_role
from ardor.registry.services.audit import SearchActivity
from ardor.server.console.layout import build_chart
from ardor.server.console.request import ConsoleRequest

_CHART_PERIOD_COUNT = 48
_TIME_SPANS = {
    "1h": ("Hour", 3600),
    "24h": ("Day", 86_400),
    "7d": ("Week", 7 * 86_400),
    "30d": ("Month", 30 * 86_400),
}
"""By value of the parameter `span`: its label and its length in seconds."""


def show_overview(request: ConsoleRequest) -> Response:
    """Show counts to a curator, and search activity and unmet demand to an auditor."""
    if not request.has_any_role("curator"):
        require_role(request.caller, "auditor")
    span = request.get_param("span") or "24h"
    if span not in _TIME_SPANS:
        raise InvalidArgument(
            f"invalid span {format_truncated(span)}; use one of {', '.join(_TIME_SPANS)}"
        )
    registry, caller = request.registry, request.caller
    context: Json = {"status": None, "charts": []}
    if request.has_any_role("curator"):
        context["status"] = registry.get_status(caller)
        sources = registry.source_service.list_sources(caller)
        context["source_count"] = sum(source.kind != "submission" for source in sources)
        context["failing_sources"] = [source for source in sources if source.error]
    if request.has_any_role("auditor"):
        context |= _build_activity_context(
            registry.audit_service.get_activity(caller, _TIME_SPANS[span][1], _CHART_PERIOD_COUNT)
        )
    return request.render_page("overview", span=span, spans=_TIME_SPANS, **context)


def _build_activity_context(activity: SearchActivity) -> Json:
    periods = activity.periods
    timestamps = [
        activity.start_timestamp + index * activity.period_seconds
        for index in range(_CHART_PERIOD_COUNT)
    ]
    periods_by_timestamp = {period.start_timestamp: period for period in periods}
    rows = [periods_by_timestamp.get(time) for time in timestamps]
    search_count = sum(period.search_count for period in periods)
    unmet_count = sum(period.unmet_count for period in periods)
    total_latency_ms = sum(period.mean_latency_ms * period.search_count for period in periods)
    return {
        "unmet_queries": activity.unmet_queries,
        "top_tools": activity.top_tools,
        "charts": [
            build_chart(
                "Searches",
                "",
                search_count,
                timestamps,
                [row.search_count if row else None for row in rows],
            ),
            build_chart(
                "Mean latency",
                " ms",
                total_latency_ms / search_count if search_count else None,
                timestamps,
                [row.mean_latency_ms if row else None for row in rows],
            ),
            build_chart(
                "No strong match",
                "%",
                100 * unmet_count / search_count if search_count else None,
                timestamps,
                [100 * row.unmet_count / row.search_count if row else None for row in rows],
            ),
        ],
    }
