"""Stores an operator's overrides of an entry, and explains why an entry is served or not."""

from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from itertools import islice

import msgspec

from ardor.catalog import wire
from ardor.catalog.entry import (
    INVENTORY_FIELDS,
    get_revocation_targets,
    split_tool_target,
)
from ardor.catalog.identifier import parse_identifier
from ardor.catalog.serialization import Json, format_time
from ardor.errors import InvalidArgument, format_truncated
from ardor.policy.authorization import Caller, require_role
from ardor.registry.copy_admission import AdmissionResult, build_served_entry
from ardor.registry.query_filters import read_conditions
from ardor.registry.replica.consistency import ChangeCoordinator
from ardor.registry.replica.indexer import get_entry_targets, get_group_limits
from ardor.registry.replica.inspector import ReplicaInspector
from ardor.registry.replica.reader import ReaderFactory
from ardor.registry.replica.revocations import RevocationWatcher
from ardor.registry.services.requests import Override
from ardor.registry.services.responses import (
    CopyExplanation,
    EntryExplanation,
    OverrideResult,
    OverrideValues,
    PastDecision,
    RankingExplanation,
)
from ardor.registry.services.review import admit_stored_entry
from ardor.settings import Settings, SourceSettings
from ardor.store import entries
from ardor.store.database import Database

_MAX_TOOL_REASONS = 100


class CurationService:
    def __init__(
        self,
        database: Database,
        settings: Settings,
        changes: ChangeCoordinator,
        inspector: ReplicaInspector,
        open_reader: ReaderFactory,
        revocation_watcher: RevocationWatcher,
    ) -> None:
        self._database = database
        self._settings = settings
        self._changes = changes
        self._inspector = inspector
        self._open_reader = open_reader
        self._revocation_watcher = revocation_watcher

    def set_override(self, caller: Caller, request: Override) -> OverrideResult:
        """Set an entry's lifecycle, groups, publishing or inventory. Crawls keep the values."""
        require_role(caller, "curator")
        key = parse_identifier(request.identifier).key
        changed_values = request.model_dump(exclude_unset=True, exclude={"identifier", "reason"})
        if request.successor:
            changed_values["successor"] = parse_identifier(request.successor).text
        if unknown_fields := set(request.inventory or ()) - set(INVENTORY_FIELDS):
            known_fields = ", ".join(INVENTORY_FIELDS)
            raise InvalidArgument(
                f"{format_truncated(min(unknown_fields))} is not an inventory field; "
                f"use one of {known_fields}"
            )
        with self._changes.apply_change() as change:
            [records] = entries.iter_entry_records(change.connection, [key])
            override = records.override | changed_values
            if request.inventory:
                override["inventory"] = _remove_empty_values(
                    records.override.get("inventory", {}) | request.inventory
                )
            entries.set_override(change, key, _remove_empty_values(override))
            change.record_event(
                caller,
                "entry.set",
                {"identifier": key, **changed_values, "reason": request.reason},
            )
        return OverrideResult(identifier=key, **_remove_empty_values(override))

    def explain_entry(
        self, caller: Caller, identifier: str, text: str | None = None, groups: Iterable[str] = ()
    ) -> EntryExplanation:
        """Explain each copy of `identifier` for a reader in `groups`, and its rank for `text`."""
        require_role(caller, "curator")
        parsed = parse_identifier(identifier)
        reader = Caller("reader", frozenset({"reader"}), frozenset(groups))
        with self._database.begin_read() as connection:
            records, results, sources = admit_stored_entry(connection, parsed.key, self._settings)
        copies = [
            self._explain_copy(
                copy, SourceSettings(**sources[copy.source_id].options), records.override, reader
            )
            for copy in results
        ]
        ranking = None
        if text and text.strip():
            read_conditions(wire.Query(text=text), self._settings.limits)
            ranking = RankingExplanation(
                **self._open_reader(reader).explain_ranking(parsed.key, text)
            )
        return EntryExplanation(
            identifier=parsed.key,
            copies=copies,
            revocations=self._revocation_watcher.describe_revocations(
                get_revocation_targets(parsed, "")
            ),
            override=OverrideValues(**records.override),
            decisions=[
                PastDecision(
                    approved=decision.approved,
                    by=decision.actor,
                    by_name=decision.actor_name,
                    at=format_time(decision.created_at),
                    reason=decision.reason,
                )
                for decision in records.decisions
            ],
            ranking=ranking,
        )

    def _explain_copy(
        self, copy: AdmissionResult, source: SourceSettings, override: Json, reader: Caller
    ) -> CopyExplanation:
        now = datetime.now(UTC)
        entry = build_served_entry(copy.entry, override, now)
        reasons = [str(reason) for reason in copy.reasons]
        state = copy.state
        if state == "served":
            decision = self._inspector.policy.evaluate_entry(entry, reader, now)
            hidden_reasons = [
                *self._revocation_watcher.describe_revocations(
                    get_entry_targets(copy.entry, source.location)
                ),
                *(f"the rule {rule!r} denies it: {message}" for rule, message in decision.denied),
                *(
                    f"it is limited to the groups {', '.join(sorted(groups))}"
                    for groups in get_group_limits(copy, source, override)
                    if reader.groups.isdisjoint(groups)
                ),
            ]
            state = "hidden" if hidden_reasons else state
            reasons += hidden_reasons
            reasons += [f"the rule {rule!r} demands confirmation" for rule, _ in decision.confirm]
            reasons += islice(self._explain_tools(copy, entry, reader, now), _MAX_TOOL_REASONS)
            if entry["ardor"]["lifecycle"] == "deprecated":
                reasons.append("it is deprecated: lookup and list show it, and search does not")
        return CopyExplanation(
            version=copy.entry.version,
            source=source.location,
            state=state,
            reasons=reasons,
            ardor=entry["ardor"],
            verdict=msgspec.to_builtins(copy.entry.verdict.apply_expiry(now)),
        )

    def _explain_tools(
        self, copy: AdmissionResult, entry: Json, reader: Caller, now: datetime
    ) -> Iterator[str]:
        """Yield each revocation and tool rule that applies to a tool of `copy`."""
        for target, row in self._revocation_watcher.active_revocations.items():
            (_, key, version), name = split_tool_target(target)
            if name and key == copy.entry.key and version in ("", copy.entry.resolved_version):
                yield f"revocation {row.id} of its tool {name!r}: {row.reason}"
        for tool in copy.entry.tools or ():
            decision = self._inspector.policy.evaluate_tool(entry, tool, reader, now)
            for rule, message in decision.denied:
                yield f"the rule {rule!r} denies its tool {tool.name!r}: {message}"
            for rule, _ in decision.confirm:
                yield f"the rule {rule!r} demands confirmation for its tool {tool.name!r}"


def _remove_empty_values(override: Json) -> Json:
    return {name: value for name, value in override.items() if value not in (None, [], {})}
