"""Pages that list, add, change, refresh and remove sources."""

import json

from starlette.responses import Response

from ardor.catalog.entry import compute_digest
from ardor.catalog.serialization import Json
from ardor.errors import InvalidArgument
from ardor.policy.authorization import require_role
from ardor.registry.services.responses import RevocationHistoryItem, SourceSummary
from ardor.server.console.rendering import format_count
from ardor.server.console.request import ConsoleRequest, validate_fields
from ardor.server.console.revocation_pages import undo_revocation
from ardor.settings import SourceSettings

_SOURCES_PAGE_SIZE = 100
_FLAG_LABELS = {
    "review": "Hold its entries for review",
    "vouch": "Vouch for it: serve its entries without proof of their publisher",
    "publish": "List its entries in this registry's public manifest",
}


def show_sources(request: ConsoleRequest) -> Response:
    """List the sources, unhealthy ones first, and the upstreams.

    Each submitted entry is a source, so healthy ones are listed only with `submissions` set.
    """
    registry, offset = request.registry, request.get_offset()
    all_sources = registry.source_service.list_sources(request.caller)
    sources = [source for source in all_sources if source.kind == "submission"]
    submission_count = len(sources)
    if not request.get_param("submissions"):
        sources = [item for item in all_sources if item.kind != "submission" or item.health != "ok"]
    sources.sort(key=lambda source: source.health == "ok")
    end = offset + _SOURCES_PAGE_SIZE
    return request.render_page(
        "sources",
        sources=sources[offset:end],
        submission_count=submission_count,
        next_url=request.build_current_url(offset=end) if end < len(sources) else None,
        upstreams=registry.get_status(request.caller).upstreams,
        quarantines=_get_quarantines(request),
        flag_labels=_FLAG_LABELS,
    )


def show_source(request: ConsoleRequest) -> Response:
    source = request.registry.source_service.get_source(request.caller, request.get_param("id"))
    options_digest = _compute_options_digest(source)
    is_retry = request.get_field("options_digest") == options_digest
    return request.render_page(
        "source",
        source=source,
        quarantine=_get_quarantines(request).get(("source", source.location)),
        options=_read_options(request) if is_retry else source.options,
        options_digest=options_digest,
        flag_labels=_FLAG_LABELS,
    )


def submit_source(request: ConsoleRequest) -> Response:
    """Lift a quarantine, or else apply the action in the field `do` to a source."""
    service, caller = request.registry.source_service, request.caller
    source_id = request.get_field("id")
    if request.get_field("undo"):
        return undo_revocation(request, request.build_current_url())
    match request.get_field("do"):
        case "add":
            # Empty fields are omitted, so that adding a stored source again keeps its options.
            options = {name: value for name, value in _read_options(request).items() if value}
            return _save_source(request, request.get_field("location").strip(), options)
        case "edit":
            require_role(caller, "admin")
            source = service.get_source(caller, source_id)
            if request.get_field("options_digest") != _compute_options_digest(source):
                raise InvalidArgument(
                    "the options were changed after this page was loaded, so nothing was saved; "
                    "the form now shows the current ones"
                )
            return _save_source(request, source.location, _read_options(request))
        case "refresh":
            sources = service.refresh_sources(caller, [source_id] if source_id else [])
            notice = f"Crawled {format_count(len(sources), 'source')}."
            return _redirect_after_crawl(request, request.build_current_url(), notice, sources)
        case "remove":
            service.remove_source(caller, source_id)
            return request.create_redirect(request.build_url("console/sources"), "Source removed.")
    raise InvalidArgument("choose to add, edit, refresh or remove a source")


def _save_source(request: ConsoleRequest, location: str, options: Json) -> Response:
    settings = validate_fields(SourceSettings, location=location, **options)
    source = request.registry.source_service.add_source(request.caller, settings)
    url = request.build_url("console/source", id=source.id)
    return _redirect_after_crawl(request, url, "Source saved.", [source])


def _redirect_after_crawl(
    request: ConsoleRequest, url: str, notice: str, sources: list[SourceSummary]
) -> Response:
    """Redirect to `url` with `notice`, as a warning if one of `sources` has an error."""
    if error_count := sum(source.error is not None for source in sources):
        subject = "It" if len(sources) == 1 else f"{error_count:,} of them"
        notice += f" {subject} could not be read."
    return request.create_redirect(url, notice, is_warning=error_count > 0)


def _read_options(request: ConsoleRequest) -> Json:
    """Return every option of a source from the form. An absent field gives the default."""
    options: Json = {name: bool(request.get_field(name)) for name in _FLAG_LABELS}
    for name in ("groups", "allow_hosts"):
        options[name] = list(filter(None, map(str.strip, request.get_field(name).split(","))))
    for name in ("credential_env", "publisher"):
        options[name] = request.get_field(name).strip() or None
    return options


def _compute_options_digest(source: SourceSummary) -> str:
    return compute_digest(json.dumps(source.options, sort_keys=True).encode())


def _get_quarantines(request: ConsoleRequest) -> dict[tuple[str, str], RevocationHistoryItem]:
    """Return the active quarantines, by kind and location."""
    return {
        (revocation.kind, revocation.value): revocation
        for revocation in request.registry.revocation_service.list_revocations(request.caller)
        if revocation.kind in ("source", "upstream") and not revocation.undone_at
    }
