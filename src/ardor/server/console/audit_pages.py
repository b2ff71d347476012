"""Pages that filter the audit trail and show one record."""

from starlette.responses import Response

from ardor.catalog.serialization import parse_time
from ardor.errors import InvalidArgument
from ardor.server.console.request import ConsoleRequest, validate_fields
from ardor.store.audit.queries import TrailQuery

_AUDIT_PAGE_SIZE = 50
_EXCLUSION_LABELS = {
    "held": "Waiting for review",
    "rejected": "Rejected in review",
    "faulty": "Failed a check",
    "retired": "Retired",
    "quarantined": "From a quarantined source",
    "hidden": "From an unreachable source, or a host that is not allowed",
}
"""By key of a search record's `removed.trust.states`."""


def show_audit(request: ConsoleRequest) -> Response:
    """List the audit records that match the query and, with `verify`, check the chain."""
    service = request.registry.audit_service
    since = parse_time(request.get_param("since"))
    if request.get_param("since") and not since:
        raise InvalidArgument("the parameter `since` must be a date, such as 2026-01-31")
    names = ("kind", "caller", "contains", "tool", "empty", "before")
    filters = {name: request.get_param(name) for name in names if request.get_param(name)}
    query = validate_fields(TrailQuery, **filters, since=since, limit=_AUDIT_PAGE_SIZE + 1)
    records = service.list_records(request.caller, query)
    has_more = len(records) > _AUDIT_PAGE_SIZE
    return request.render_page(
        "audit",
        kind=query.kind,
        records=records[:_AUDIT_PAGE_SIZE],
        is_filtered=bool(since or filters.keys() - {"kind"}),
        next_url=request.build_current_url(before=records[_AUDIT_PAGE_SIZE - 1].id, verify="")
        if has_more
        else None,
        chain=service.verify_chain(request.caller) if request.get_param("verify") else None,
    )


def show_audit_record(request: ConsoleRequest) -> Response:
    record = request.registry.audit_service.get_record(request.caller, request.get_param("id"))
    return request.render_page("audit_record", record=record, exclusion_labels=_EXCLUSION_LABELS)
