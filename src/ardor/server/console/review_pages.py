"""Pages for the review queue and for one entry's diff."""

from starlette.responses import Response

from ardor.errors import InvalidArgument, format_truncated
from ardor.registry.services.requests import Decide
from ardor.registry.services.responses import ReviewItem
from ardor.registry.services.review import DecisionConflictError
from ardor.server.console.layout import build_diff_rows
from ardor.server.console.rendering import format_count
from ardor.server.console.request import ConsoleRequest, validate_fields

_REVIEW_PAGE_SIZE = 50
_REVIEW_STATE_LABELS = {"held": "Waiting", "rejected": "Rejected", "faulty": "Failed a check"}


def show_review_queue(request: ConsoleRequest) -> Response:
    state, offset = request.get_param("state") or "held", request.get_offset()
    if state not in _REVIEW_STATE_LABELS:
        raise InvalidArgument(
            f"invalid state {format_truncated(state)}; use one of {', '.join(_REVIEW_STATE_LABELS)}"
        )
    list_queue = request.registry.review_service.list_queue
    page = list_queue(
        request.caller, state, offset, _REVIEW_PAGE_SIZE, with_content=state != "faulty"
    )
    return request.render_page(
        "review",
        state=state,
        tabs=[
            (name, label, list_queue(request.caller, name, 0, 0).total)
            for name, label in _REVIEW_STATE_LABELS.items()
        ],
        items=page.items,
        format_subject=_format_subject,
        next_url=request.build_current_url(offset=offset + _REVIEW_PAGE_SIZE)
        if offset + _REVIEW_PAGE_SIZE < page.total
        else None,
    )


def show_review_entry(request: ConsoleRequest) -> Response:
    """Show each excluded copy of an entry beside its approved content."""
    copies = request.registry.review_service.get_review(
        request.caller, request.get_param("id"), request.get_param("content"), request.get_offset()
    )
    return request.render_page(
        "review_entry",
        items=copies,
        format_subject=_format_subject,
        build_diff_rows=build_diff_rows,
    )


def submit_review(request: ConsoleRequest) -> Response:
    """Approve or reject the selected entries."""
    if request.get_field("do") not in ("approve", "reject"):
        raise InvalidArgument("choose to approve or to reject")
    is_approval = request.get_field("do") == "approve"
    decisions = [
        validate_fields(
            Decide,
            **_parse_subject(subject),
            approve=is_approval,
            reason=request.get_field("reason"),
        )
        for subject in dict.fromkeys(map(str, request.form.getlist("subject")))
    ]
    if not decisions:
        raise InvalidArgument("select at least one entry")
    try:
        recorded = request.registry.review_service.record_decisions(request.caller, decisions)
    except DecisionConflictError as error:
        raise InvalidArgument(
            f"{error.summary}, after this page was loaded, so nothing was changed"
        ) from None
    verb = "Approved" if is_approval else "Rejected"
    notice = f"{verb} {format_count(len(recorded), 'entry', 'entries')}."
    notes = [f"{note}." for entry in recorded for note in entry.notes]
    if len(notes) > 1:
        hidden_count = sum(bool(entry.notes) for entry in recorded)
        notice += f" Revocations still hide {hidden_count:,} of them."
    return request.create_redirect(
        request.build_url("console/review", state=request.get_param("state")),
        " ".join([notice, *notes]),
        is_warning=bool(notes),
    )


def _format_subject(item: ReviewItem) -> str:
    """Encode the displayed content and decision, so that a change to either is detected."""
    decision_id = item.decision.id if item.decision else ""
    return f"{item.identifier} {item.content} {decision_id}".rstrip()


def _parse_subject(subject: str) -> dict[str, str | None]:
    identifier, content, decision_id, *_ = [*subject.split(), "", "", ""]
    if not content:
        raise InvalidArgument("a decision needs the digest of what was reviewed")
    return {"identifier": identifier, "content": content, "overturns": decision_id or None}
