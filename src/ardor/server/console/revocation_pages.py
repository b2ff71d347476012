"""The page that previews, adds and undoes revocations."""

from starlette.responses import Response

from ardor.errors import InvalidArgument, NotFound, format_truncated
from ardor.registry.services.requests import Revoke
from ardor.registry.services.responses import RevocationEffect, RevocationRecord
from ardor.server.console.rendering import format_count
from ardor.server.console.request import ConsoleRequest, validate_fields
from ardor.store.audit.queries import is_event_id

_REVOCATIONS_PAGE_SIZE = 50
_MAX_NOTE_COUNT = 2
"""Notes shown after a revocation. More would exceed the notice's length limit."""
_REVOCATION_KIND_LABELS = {
    "identifier": "A resource, by identifier",
    "publisher": "A publisher, by domain",
    "digest": "An artifact, by digest",
    "key": "A signing key",
    "source": "A source (quarantine)",
    "upstream": "An upstream (quarantine)",
}


def show_revocations(request: ConsoleRequest) -> Response:
    history = request.registry.revocation_service.list_revocations(request.caller)
    offset = request.get_offset()
    end = offset + _REVOCATIONS_PAGE_SIZE
    return request.render_page(
        "revocations",
        kinds=_REVOCATION_KIND_LABELS,
        preview=_preview_revocation(request) if request.get_param("value") else None,
        history=history[offset:end],
        next_url=request.build_url("console/revocations", offset=end)
        if end < len(history)
        else None,
    )


def submit_revocation(request: ConsoleRequest) -> Response:
    """Add or undo a revocation. The target comes from the URL, so it equals the previewed one."""
    history_url = request.build_url("console/revocations")
    if request.get_field("undo"):
        return undo_revocation(request, history_url)
    effect = request.registry.revocation_service.add_revocation(
        request.caller, _parse_revocation(request, request.get_field("reason"))
    )
    count = format_count(effect.count, "entry", "entries")
    notice = f"Revoked {_format_target(effect)}: {count} {'affected' if effect.tool else 'hidden'}."
    return request.create_redirect(history_url, " ".join([notice, *effect.notes[:_MAX_NOTE_COUNT]]))


def undo_revocation(request: ConsoleRequest, redirect_url: str) -> Response:
    """Undo the revocation whose ID is in the field `undo`, and report what stays hidden."""
    revocation_id = request.get_field("undo")
    if not is_event_id(revocation_id):
        raise InvalidArgument(
            f"the revocation ID {format_truncated(revocation_id)} is not a number"
        )
    undone = request.registry.revocation_service.undo_revocation(request.caller, int(revocation_id))
    is_quarantine = undone.kind in ("source", "upstream")
    action = "Lifted the quarantine" if is_quarantine else "Undid the revocation"
    sentences = [f"{action} of {_format_target(undone)}", *undone.notes]
    notice = " ".join(f"{sentence}." for sentence in sentences)
    return request.create_redirect(redirect_url, notice, is_warning=bool(undone.notes))


def _format_target(revocation: RevocationRecord) -> str:
    tool = f"the tool {revocation.tool} of " if revocation.tool else ""
    return tool + revocation.value


def _preview_revocation(request: ConsoleRequest) -> RevocationEffect | None:
    try:
        revocation = _parse_revocation(request, "a preview")
        return request.registry.revocation_service.preview_revocation(
            request.caller, revocation.kind, revocation.value, revocation.version, revocation.tool
        )
    except (InvalidArgument, NotFound) as error:
        request.error = error
        return None


def _parse_revocation(request: ConsoleRequest, reason: str) -> Revoke:
    if not reason.strip():
        raise InvalidArgument("a revocation needs a reason")
    target = {
        name: request.get_param(name)
        for name in ("kind", "value", "version", "tool")
        if request.get_param(name)
    }
    return validate_fields(
        Revoke, **target, reason=reason, public=bool(request.get_field("public"))
    )
