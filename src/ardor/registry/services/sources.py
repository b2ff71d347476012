"""Adds, changes, refreshes and removes sources, and reports the health of each."""

import logging
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, Literal

from sqlalchemy import Connection

from ardor.catalog.serialization import Json
from ardor.crawl.manifest_routes import identify_source
from ardor.crawl.results import ManifestRoute
from ardor.crawl.source import Source, parse_source_location
from ardor.errors import InvalidArgument, NotFound, format_truncated
from ardor.policy.authorization import SYSTEM, Caller, require_role
from ardor.policy.reasons import format_reasons
from ardor.registry.inherited_restrictions import (
    RESTRICTION_OPTIONS,
    get_restrictions,
    propagate_restrictions,
    store_routes,
)
from ardor.registry.replica.consistency import ChangeCoordinator, CrawlWaiter
from ardor.registry.replica.inspector import ReplicaInspector
from ardor.registry.scheduler import compute_local_fingerprint
from ardor.registry.services.responses import (
    ExcludedCopy,
    SourceReport,
    SourceSummary,
    format_optional_time,
)
from ardor.settings import Settings, SourceSettings
from ardor.store import entries, sources
from ardor.store.changelog import Change, begin_change
from ardor.store.database import Database
from ardor.store.records import StoredSource, StoredSourceDetail

log = logging.getLogger("ardor")

CrawlStage = Literal["stored_crawl", "finished_crawl"]
"""The field of `StoredSource` that holds the number of the last crawl to reach the stage."""

_MAX_REPORTED_COPIES = 1000
_MAX_ID_DIGITS = 18
"""A longer number may overflow the ID column."""


class SourceService:
    def __init__(
        self,
        database: Database,
        settings: Settings,
        changes: ChangeCoordinator,
        inspector: ReplicaInspector,
        crawl_waiter: CrawlWaiter,
        wake_crawler: Callable[[], None],
    ) -> None:
        self._database = database
        self._settings = settings
        self._changes = changes
        self._inspector = inspector
        self._crawl_waiter = crawl_waiter
        self._wake_crawler = wake_crawler

    def declare_sources(
        self, locations: Iterable[str], settings_file: str | None
    ) -> dict[int, int]:
        """Store the sources of the settings, and the `locations` from the command line.

        A source that `settings_file` no longer lists is removed. If it has restrictions, they apply
        until it is removed explicitly. Returns the crawl numbers to wait for, by source ID.
        """
        settings = self._settings
        with begin_change(self._database) as change:
            declared_ids = {
                _put_declared_source(change, options, settings_file)
                for options in _deduplicate_declarations(change, settings.sources, settings_file)
            }
            command_line_ids = {
                _put_command_line_source(change, location) for location in locations
            }
            stale_ids, named_ids = (
                _upgrade_unrouted_sources(change),
                declared_ids | command_line_ids,
            )
            for source in sources.list_sources(change.connection):
                if source.id not in named_ids and _is_same_file(source.declared_in, settings_file):
                    _drop_declared_source(change, source)
                elif source.stored_crawl and (
                    source.id in named_ids or source.kind in sources.LOCAL_KINDS
                ):
                    fingerprint = compute_local_fingerprint(source.kind, source.location, settings)
                    if fingerprint is None or fingerprint != source.fingerprint:
                        stale_ids.append(source.id)
            sources.request_crawl(change, set(stale_ids))
            stored_sources = sources.list_sources(change.connection)
        return {
            source.id: source.requested_crawl
            for source in stored_sources
            if source.stored_crawl < source.requested_crawl
        }

    def add_source(self, caller: Caller, options: SourceSettings) -> SourceReport:
        """Add a source, or change the `options` that are set, and wait for its crawl."""
        require_role(caller, "admin")
        with self._changes.apply_change() as change:
            source_id = put_source(
                change, caller, _merge_with_stored_options(change.connection, options)
            )
            [source] = sources.list_sources(change.connection, [source_id])
        self.wait_for_crawls({source_id: source.requested_crawl}, "finished_crawl")
        return self.get_source(caller, source.location)

    def remove_source(self, caller: Caller, location: str) -> None:
        require_role(caller, "admin")
        with self._changes.apply_change() as change:
            _remove_source(change, caller, resolve_source(change.connection, location))

    def refresh_sources(self, caller: Caller, locations: Iterable[str] = ()) -> list[SourceSummary]:
        """Crawl `locations`, or else all sources, ignoring back-off, and wait for the crawls.

        A static submission is already current, so it is crawled only if `locations` names it.
        """
        require_role(caller, "curator")
        with self._changes.apply_change() as change:
            requested = [resolve_source(change.connection, location) for location in locations]
            stored_sources = requested or sources.list_sources(change.connection)
            source_ids = [
                source.id
                for source in stored_sources
                if requested or source.fingerprint != sources.STATIC_FINGERPRINT
            ]
            crawls = sources.request_crawl(change, source_ids)
            change.record_event(
                caller,
                "sources.refresh",
                {"locations": [source.location for source in requested]},
            )
        self.wait_for_crawls(crawls, "finished_crawl")
        summaries = self.list_sources(caller)
        return [
            summary
            for summary in summaries
            if summary.id in crawls or (summary.kind == "submission" and not requested)
        ]

    def list_sources(self, caller: Caller) -> list[SourceSummary]:
        require_role(caller, "curator")
        with self._database.begin_read() as connection:
            counts = entries.count_by_source(connection)
            stored_sources = sources.list_sources(connection)
            failing_ids = {source.id for source in stored_sources if source.failures}
            unhealthy_ids = failing_ids | sources.get_degraded_ids(connection)
            reports = sources.load_reports(connection, unhealthy_ids)
        return [
            self._summarize_source(source, counts.get(source.id, 0), reports.get(source.id, {}))
            for source in stored_sources
        ]

    def get_source(self, caller: Caller, location: str) -> SourceReport:
        """Return a source with the fetches, findings and excluded copies of its last crawl."""
        require_role(caller, "curator")
        with self._database.begin_read() as connection:
            source = resolve_source(connection, location)
            copy_count = entries.count_by_source(connection).get(source.id, 0)
        excluded_copies = (
            ExcludedCopy(
                identifier=copy.key,
                version=copy.version,
                state=copy.state,
                **format_reasons(copy.reasons),
            )
            for copy in self._inspector.iter_excluded_entries()
            if copy.source_id == source.id
        )
        return SourceReport(
            **dict(self._summarize_source(source, copy_count, source.report)),
            events=source.report.get("events", []),
            findings=source.report.get("findings", []),
            withheld=list(islice(excluded_copies, _MAX_REPORTED_COPIES)),
        )

    def has_reached(self, crawls: Mapping[int, int], stage: CrawlStage) -> bool:
        """Return True if all `crawls` (numbers by source ID) are indexed up to `stage`."""
        stored_sources = self._inspector.sources
        return all(
            source_id not in stored_sources or getattr(stored_sources[source_id], stage) >= number
            for source_id, number in crawls.items()
        )

    def wait_for_crawls(self, crawls: Mapping[int, int], stage: CrawlStage) -> None:
        self._wake_crawler()
        self._crawl_waiter.wait_until(lambda: self.has_reached(crawls, stage))

    def _summarize_source(
        self, source: StoredSource, copy_count: int, report: Json
    ) -> SourceSummary:
        """Describe `source`. The `report` of its last crawl may be empty if that succeeded."""
        events = report.get("events", [])
        is_degraded = any(event["outcome"] == "kept" for event in events)
        crawl_health = sources.get_health(source, is_degraded=is_degraded)
        state = self._inspector.get_source_state(source.id)
        hidden_reason = str(state.hidden_reason) if state and state.hidden_reason else None
        if source.dropped_at:
            hidden_reason = (
                "the settings file no longer lists it; its restrictions apply until removal"
            )
        return SourceSummary(
            id=source.id,
            location=source.location,
            kind=source.kind,
            health="hidden" if hidden_reason else crawl_health,
            hidden=hidden_reason,
            crawl_health=crawl_health,
            error=_describe_failure(source, events) if source.failures or is_degraded else None,
            entries=copy_count,
            failures=source.failures,
            options=source.options,
            tried_at=format_optional_time(source.tried_at),
            reached_at=format_optional_time(source.reached_at),
            next_at=format_optional_time(source.next_at),
        )


def _describe_failure(source: StoredSource, events: list[Json]) -> str:
    """Return the cause of a failed or degraded crawl, from the `events` of its fetches."""
    for outcome in ("kept", "failed", "refused"):
        for event in events:
            if event["outcome"] == outcome:
                cause: str = event.get("detail") or outcome
                return cause if event["url"] == source.location else f"{cause}, at {event['url']}"
    return "no catalog was found"


def merge_declared_options(stored: Json, previous: Json, declared: Json) -> Json:
    """Return `stored` with the edits that turned the file's `previous` keys into `declared`.

    - A key that was not edited keeps its stored value, which an admin may have changed.
    - A restriction that the file states applies again if it has been cleared.
    - A restriction is cleared only by editing its key to an empty value. Deleting the key, or
      declaring a stored source for the first time, leaves it in place.
    """
    merged = dict(stored)
    for name in previous.keys() - declared.keys() - set(RESTRICTION_OPTIONS):
        merged.pop(name, None)
    for name, value in declared.items():
        is_edited = name not in previous or previous[name] != value
        if name not in RESTRICTION_OPTIONS:
            is_applied = is_edited
        elif value:
            is_applied = is_edited or not stored.get(name)
        else:
            is_applied = is_edited and bool(previous)
        if is_applied:
            merged[name] = value
    return merged


def put_source(change: Change, caller: Caller, options: SourceSettings, **columns: Any) -> int:
    """Add a source or replace its options, and set `columns` on its row. Return its ID."""
    source = _find_by_location(change.connection, options.location)
    kind, location = (
        (source.kind, source.location) if source else parse_source_location(options.location)
    )
    if kind == "submission":
        raise InvalidArgument(
            "the options of a submission cannot be changed; submit the entry again"
        )
    stored = options.model_dump(mode="json", exclude_defaults=True) | {"location": location}
    if source is None:
        change.record_event(caller, "source.add", stored)
        source_id = sources.add_source(change, location, kind, stored, **columns)
        propagate_restrictions(change, source_id)
        return source_id
    if any(getattr(source, name) != value for name, value in columns.items()):
        sources.update_source(change, source.id, **columns)
    if source.options != stored or source.dropped_at:
        change.record_event(caller, "source.change", stored)
        sources.update_source(change, source.id, options=stored, dropped_at=None)
        sources.request_crawl(change, [source.id])
        propagate_restrictions(change, source.id)
    return source.id


def resolve_source(connection: Connection, text: str, *, by_id: bool = True) -> StoredSourceDetail:
    """Return the source that `text` names: its stored or user-supplied location, or its ID.

    Raises `NotFound` if there is none.
    """
    text = text.replace("\0", "")
    source = sources.find_source(connection, text)
    if (
        source is None
        and by_id
        and text.isascii()
        and text.isdigit()
        and len(text) <= _MAX_ID_DIGITS
    ):
        stored_sources = sources.list_sources(connection, [int(text)])
        source = (
            sources.find_source(connection, stored_sources[0].location) if stored_sources else None
        )
    if source is None:
        with suppress(InvalidArgument):
            source = sources.find_source(connection, parse_source_location(text)[1])
    if source is None:
        raise NotFound(f"there is no source {format_truncated(text)}; see `ardor sources list`")
    return source


def _find_by_location(connection: Connection, location: str) -> StoredSourceDetail | None:
    """Return the source at `location`. A stored file is found even while it is missing."""
    with suppress(NotFound):
        return resolve_source(connection, location, by_id=False)
    return None


def _is_same_file(path: str | None, other_path: str | None) -> bool:
    return bool(path and other_path and os.path.realpath(path) == os.path.realpath(other_path))


def _deduplicate_declarations(
    change: Change, declarations: Iterable[SourceSettings], settings_file: str | None
) -> list[SourceSettings]:
    """Return one declaration for each source, so that a repeated one lifts no restriction."""
    by_location: dict[str, Json] = {}
    for declaration in declarations:
        location = _resolve_declared_location(change, declaration.location, settings_file)
        earlier = by_location.get(location, {})
        options = earlier | declaration.model_dump(exclude_unset=True) | {"location": location}
        for name, value in get_restrictions(earlier).items():
            if options[name] != value:
                raise InvalidArgument(f"sources lists {location} twice, with different {name}")
        by_location[location] = options
    return [SourceSettings.model_validate(options) for options in by_location.values()]


def _resolve_declared_location(change: Change, location: str, settings_file: str | None) -> str:
    """Return the stored form of `location`. A missing file is not mistaken for a domain."""
    if settings_file:
        adjacent_path = os.path.normpath(Path(settings_file).parent / location.replace("\0", ""))
        source = sources.find_source(change.connection, adjacent_path)
        if (
            source
            and source.kind in sources.LOCAL_KINDS
            and _is_same_file(source.declared_in, settings_file)
        ):
            return adjacent_path
    source = _find_by_location(change.connection, location)
    return source.location if source else parse_source_location(location)[1]


def _put_command_line_source(change: Change, location: str) -> int:
    """Store a source from the command line, keeping the options that it already has."""
    stored = sources.find_source(change.connection, parse_source_location(location)[1])
    options = stored.options if stored else {"location": location}
    return put_source(change, SYSTEM, SourceSettings.model_validate(options))


def _put_declared_source(change: Change, options: SourceSettings, settings_file: str | None) -> int:
    """Store a source of the settings, keeping the options that an admin has set since."""
    declared = options.model_dump(mode="json", exclude_unset=True)
    if source := sources.find_source(change.connection, options.location):
        # Release 0.1.0 stored no `declared_options`, and set `declared_in` only if they applied.
        previous = source.declared_options or (source.options if source.declared_in else {})
        merged = merge_declared_options(source.options, previous, declared)
        for name, value in get_restrictions(merged).items():
            if value != declared.get(name):
                log.info("%s keeps its stored restriction %s = %s", source.location, name, value)
        options = SourceSettings.model_validate(merged)
    return put_source(change, SYSTEM, options, declared_in=settings_file, declared_options=declared)


def _drop_declared_source(change: Change, source: StoredSource) -> None:
    """Remove a source that the settings file no longer lists, except for its restrictions."""
    if restrictions := get_restrictions(source.options):
        sources.deactivate_source(change, source.id, {"location": source.location, **restrictions})
        change.record_event(
            SYSTEM.id, "source.remove", {"location": source.location, "kept": restrictions}
        )
    else:
        _remove_source(change, SYSTEM, source)


def _upgrade_unrouted_sources(change: Change) -> list[int]:
    """Index the sources that release 0.1.0 crawled. Return those to crawl before serving."""
    stored_sources = sources.list_sources(
        change.connection, sources.find_ids_without_routes(change.connection)
    )
    if not stored_sources:
        return []
    for source in stored_sources:
        locations = tuple(identify_source(Source(source.kind, source.location)))
        store_routes(change, source, {"": ManifestRoute(locations, locations)})
    all_sources = sources.list_sources(change.connection)
    has_restrictions = any(
        get_restrictions(source.options) for source in all_sources if source.kind != "submission"
    )
    return [
        source.id
        for source in stored_sources
        if has_restrictions or source.kind in sources.LOCAL_KINDS
    ]


def _merge_with_stored_options(connection: Connection, requested: SourceSettings) -> SourceSettings:
    """Apply `requested` to the stored options, so that an omission lifts no restriction."""
    try:
        stored = resolve_source(connection, requested.location, by_id=False).options
    except NotFound:
        return requested
    options = SourceSettings.model_validate(stored | requested.model_dump(exclude_unset=True))
    if stored.get("groups") and not options.groups:
        raise InvalidArgument(
            f"this source is limited to the groups {', '.join(stored['groups'])}; "
            "to show it to everyone, remove it first"
        )
    return options


def _remove_source(change: Change, caller: Caller, source: StoredSource) -> None:
    sources.remove_source(change, source.id)
    propagate_restrictions(change, source.id)
    change.record_event(caller, "source.remove", {"location": source.location})
