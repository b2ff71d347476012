"""Revokes entries, quarantines sources and upstreams, and serves the revocation feed.

A restore or a failover reuses change numbers. A feed cursor therefore combines the number of the
last event delivered with a checksum of its timestamp, and is valid only in that event's history.
"""

import re
import struct
import zlib
from collections.abc import Callable, Iterable
from difflib import get_close_matches
from itertools import islice

import msgspec

from ardor.catalog.entry import (
    RevocationKind,
    RevocationTarget,
    build_tool_target,
    get_revocation_targets,
    split_tool_target,
)
from ardor.catalog.identifier import is_domain, parse_identifier
from ardor.catalog.serialization import Json, format_time
from ardor.client.responses import normalize_base_url
from ardor.errors import InvalidArgument, NotFound, format_truncated
from ardor.policy.authorization import Caller, require_role
from ardor.registry.replica.access import is_in_groups
from ardor.registry.replica.consistency import ChangeCoordinator, StalenessGuard
from ardor.registry.replica.inspector import ReplicaInspector
from ardor.registry.replica.reader import ReaderFactory
from ardor.registry.replica.revocation_audiences import (
    CURATOR_ONLY_KINDS,
    Audience,
    AudienceResolver,
    parse_audience,
)
from ardor.registry.replica.revocations import MAX_REVOCATION_AGE_SECONDS, RevocationWatcher
from ardor.registry.services.requests import Revoke
from ardor.registry.services.responses import (
    EntryVersion,
    RevocationCheckResult,
    RevocationEffect,
    RevocationFeedPage,
    RevocationHistoryItem,
    RevocationRecord,
    RevocationResult,
    UndoneRevocation,
    format_optional_time,
)
from ardor.registry.services.sources import resolve_source
from ardor.settings import Settings
from ardor.store import governance
from ardor.store.changelog import LogPosition, begin_change
from ardor.store.database import Database
from ardor.store.records import StoredRevocation

_CHECKSUM_RANGE = 2**20
"""Leaves 33 bits for the change number in an integer that JavaScript represents exactly."""
_MAX_SUGGESTIONS = 3
_MAX_COMPARED_VALUES = 500
_MIN_SIMILARITY = 0.75
_AFFIX_STEP_CHARACTERS = 4
FEED_PAGE_SIZE = 1000
_MAX_PREVIEW_ENTRIES = 100
_MAX_OVERLAP_NOTES = 10


class RevocationService:
    def __init__(
        self,
        database: Database,
        settings: Settings,
        changes: ChangeCoordinator,
        inspector: ReplicaInspector,
        open_reader: ReaderFactory,
        revocations: RevocationWatcher,
        staleness_guard: StalenessGuard,
    ) -> None:
        self._database = database
        self._settings = settings
        self._changes = changes
        self._inspector = inspector
        self._open_reader = open_reader
        self._revocations = revocations
        self._staleness_guard = staleness_guard
        self._audiences_recorded_at: LogPosition | None = None
        """The change log position at which `record_audiences` last ran."""

    def preview_revocation(
        self,
        caller: Caller,
        kind: RevocationKind,
        value: str,
        version: str = "",
        tool: str | None = None,
    ) -> RevocationEffect:
        """Return what revoking the target would hide, without revoking it."""
        require_role(caller, "curator")
        target = self._normalize_target(kind, value, version, tool)
        effect = self._measure_effect(target, self._inspector.create_audience_resolver())
        self._add_notes(effect, target, self._revocations.active_revocations.get(target))
        return effect

    def add_revocation(self, caller: Caller, request: Revoke) -> RevocationResult:
        """Revoke the target of `request`. Once this returns, this server serves no matching entry.

        If the target is already revoked, `request.reason` is appended to that revocation's.
        """
        require_role(caller, "curator")
        kind, value, version = target = self._normalize_target(
            request.kind, request.value, request.version, request.tool
        )
        resolver = self._inspector.create_audience_resolver()
        effect = self._measure_effect(target, resolver)
        # A version that is no longer listed has the audience of its identifier.
        sampled_target = target if effect.matched else (kind, value, "")
        columns = {"kind": kind, "value": value, "version": version, "reason": request.reason}
        with self._changes.apply_change(wait_for_index=False) as change:
            existing = governance.find_revocation(change.connection, target)
            audience = parse_audience(existing)
            audience = Audience(audience.public or request.public, audience.samples)
            if effect.matched or not existing:
                audience = resolver.update_audience(audience, sampled_target)
            encoded = msgspec.to_builtins(audience)
            if existing:
                reason = _append_reason(existing.reason, request.reason)
                revocation = governance.update_revocation(
                    change,
                    existing.id,
                    reason=reason,
                    audience=encoded,
                    change=change.allocate_id(),
                )
            else:
                revocation = governance.add_revocation(
                    change,
                    actor=caller.id,
                    actor_name=caller.name or None,
                    audience=encoded,
                    **columns,
                )
            public = {"public": True} if request.public else {}
            detail = columns | _describe_value(revocation)
            change.record_event(caller, "revoke", {"id": revocation.id, **detail, **public})
        self._add_notes(effect, target, existing)
        if not (audience.public or audience.samples or kind in CURATOR_ONLY_KINDS):
            effect.notes.append(
                "The feed shows this revocation to curators only, because it covers no entry "
                "that readers could see. To show it to every reader, revoke it again as public."
            )
        return RevocationResult(**dict(describe_revocation(revocation)), **dict(effect))

    def record_audiences(self) -> None:
        """Store the audience of entries that arrived or changed after they were revoked."""
        position = self._inspector.indexed_position
        resolver = self._inspector.create_audience_resolver()
        if position in (None, self._audiences_recorded_at):
            return
        outdated = [
            target
            for target, revocation in self._revocations.active_revocations.items()
            if resolver.update_audience(stored := parse_audience(revocation), target) != stored
        ]
        for target in outdated:
            with begin_change(self._database) as change:
                if revocation := governance.find_revocation(change.connection, target):
                    audience = resolver.update_audience(parse_audience(revocation), target)
                    governance.update_revocation(
                        change, revocation.id, audience=msgspec.to_builtins(audience)
                    )
        self._audiences_recorded_at = position

    def undo_revocation(self, caller: Caller, revocation_id: int) -> UndoneRevocation:
        """Undo `revocation_id`. Raise `NotFound` if it is not active."""
        require_role(caller, "curator")
        with self._changes.apply_change() as change:
            revocation = governance.undo_revocation(change, revocation_id)
            if revocation is None:
                raise NotFound(
                    f"there is no active revocation {revocation_id}; see `ardor revocations list`"
                )
            change.record_event(
                caller,
                "revoke.undo",
                {"id": revocation_id, "kind": revocation.kind, **_describe_value(revocation)},
            )
        notes = self._list_overlaps((revocation.kind, revocation.value, revocation.version))
        return UndoneRevocation(**dict(describe_revocation(revocation)), notes=notes)

    def list_revocations(self, caller: Caller) -> list[RevocationHistoryItem]:
        """Return all revocations, the most recently changed first."""
        require_role(caller, "curator")
        history = reversed(self._revocations.revocations)
        return [
            RevocationHistoryItem(
                **dict(describe_revocation(revocation)),
                by=revocation.actor,
                by_name=revocation.actor_name,
            )
            for revocation in history
        ]

    def get_feed(self, caller: Caller, after: int = 0) -> RevocationFeedPage:
        """Return the events past the cursor `after` that `caller` may see; all if it is unknown."""
        require_role(caller, "reader")
        self._revocations.require_fresh(MAX_REVOCATION_AGE_SECONDS)
        history = self._revocations.revocations
        if (last_number := decode_cursor(after, history)) is None:
            # The cursor may come from a replica that is ahead of this one.
            self._changes.wait_for_changes(wait_for_index=False)
            history = self._revocations.revocations
            last_number = decode_cursor(after, history)
        self._staleness_guard.require_current()
        is_reset, resolver = last_number is None, self._inspector.create_audience_resolver()
        start_cursor = 0 if is_reset else after
        changed = (revocation for revocation in history if revocation.change > (last_number or 0))
        disclosed = (
            revocation for revocation in changed if resolver.is_disclosed(revocation, caller)
        )
        page = list(islice(disclosed, FEED_PAGE_SIZE))
        return RevocationFeedPage(
            revocations=list(map(describe_revocation, page)),
            cursor=encode_cursor(page[-1]) if page else start_cursor,
            reset=True if is_reset else None,
        )

    def check_revocation(
        self,
        caller: Caller,
        identifier: str,
        version: str = "",
        digests: Iterable[str] = (),
        keys: Iterable[str] = (),
        tool: str = "",
    ) -> RevocationCheckResult:
        """Check an entry against its stored copies and the `digests` and `keys` of the caller.

        With `tool`, a revocation of that tool counts too. The result has a reason only if
        `caller` may read the revocation.
        """
        require_role(caller, "reader")
        self._revocations.require_fresh(MAX_REVOCATION_AGE_SECONDS)
        parsed = parse_identifier(identifier)
        reader = self._open_reader(caller)
        active = self._revocations.active_revocations
        claimed_targets = get_revocation_targets(parsed, version, digests, keys) & active.keys()
        stored_targets = reader.get_revocation_targets(parsed.key, version)
        if tool:
            versions = {"", version, *(target[2] for target in stored_targets)}
            tool_targets = {build_tool_target(parsed.key, item, tool) for item in versions}
            claimed_targets |= tool_targets & active.keys()
        if revoked_targets := stored_targets & active.keys():
            return RevocationCheckResult(revoked=True, reason=active[min(revoked_targets)].reason)
        resolver, is_revoked = self._inspector.create_audience_resolver(), bool(claimed_targets)
        entry_target: RevocationTarget = ("identifier", parsed.key, version)
        for copy in () if stored_targets else resolver.find_excluded_entries(entry_target):
            quarantines = [
                active[target]
                for target in copy.targets
                if target[0] == "source" and target in active
            ]
            if quarantines and resolver.is_excluded_entry_permitted(copy, caller):
                return RevocationCheckResult(revoked=True, reason=quarantines[0].reason)
            is_revoked |= bool(quarantines) and is_in_groups(caller, copy.group_limits)
        for target in sorted(claimed_targets):
            if resolver.is_disclosed(active[target], caller):
                return RevocationCheckResult(revoked=True, reason=active[target].reason)
        return RevocationCheckResult(revoked=is_revoked)

    def _list_overlaps(self, target: RevocationTarget) -> list[str]:
        """Return a note on each active revocation that hides entries under `target`."""
        target, _ = split_tool_target(target)
        active_targets = self._revocations.active_revocations.keys()
        overlaps = self._inspector.count_overlaps(target, active_targets)
        return [
            f"{count:,} {'entry stays' if count == 1 else 'entries stay'} hidden by {description}"
            for other, count in overlaps.most_common(_MAX_OVERLAP_NOTES)
            for description in self._revocations.describe_revocations([other])
        ]

    def _measure_effect(
        self, target: RevocationTarget, resolver: AudienceResolver
    ) -> RevocationEffect:
        """Return the entries that revoking `target` newly hides, and the number that it matches."""
        target, _ = split_tool_target(target)
        coverage = self._inspector.get_coverage(target, _MAX_PREVIEW_ENTRIES)
        return RevocationEffect(
            count=coverage.unrevoked_count,
            entries=[
                EntryVersion(identifier=key, version=version)
                for key, version in coverage.unrevoked_sample
            ],
            matched=coverage.covered_count + len(resolver.find_excluded_entries(target)),
            already_revoked=False,
            suggestions=[],
            notes=[],
        )

    def _add_notes(
        self, effect: RevocationEffect, target: RevocationTarget, existing: StoredRevocation | None
    ) -> None:
        """Add to `effect` the reasons why it may differ from what the curator expects."""
        target, tool = split_tool_target(target)
        kind, value, _ = target
        notes = effect.notes
        if existing:
            effect.already_revoked = True
            notes.append(f"It was already revoked (id {existing.id}). A new reason is appended.")
        elif unserved_count := effect.matched - effect.count:
            notes.append(f"Matching entries that were already hidden: {unserved_count:,}.")
        upstream_urls = get_upstream_urls(self._settings)
        is_upstream = kind == "upstream" and value in upstream_urls
        if not (effect.matched or is_upstream):
            notes.append("Nothing matched. A revocation also covers what arrives later.")
            effect.suggestions = suggest_targets(self._inspector, upstream_urls, target)
        elif tool and tool not in (tool_names := self._inspector.list_tool_names(target)):
            notes.append(
                f"The entry lists no tool {format_truncated(tool)}. Calls to it are refused."
            )
            effect.suggestions = get_close_matches(tool, tool_names, _MAX_SUGGESTIONS)
        if effect.suggestions:
            notes.append(f"Did you mean {' or '.join(effect.suggestions)}?")

    def _normalize_target(
        self, kind: RevocationKind, value: str, version: str, tool: str | None
    ) -> RevocationTarget:
        """Return the target in its normal form. Raise `InvalidArgument` if it is malformed."""
        if tool is not None or kind == "tool":
            if kind not in ("identifier", "tool"):
                raise InvalidArgument(f"a tool belongs to an identifier, not to a {kind}; omit it")
            if not (tool and tool.strip()):
                raise InvalidArgument("`tool` is empty; give the name of the tool to revoke")
            return build_tool_target(parse_identifier(value.strip()).key, version, tool)
        if version and kind != "identifier":
            raise InvalidArgument(
                f"a version applies only to an identifier, not to a {kind}; omit it"
            )
        if kind == "source":
            with self._database.begin_read() as connection:
                return kind, resolve_source(connection, value).location, ""
        return kind, _NORMALIZERS[kind](value.strip()), version


def _append_reason(reasons: str, reason: str) -> str:
    """Return `reasons` followed by `reason`, unless it is already one of them."""
    is_repeated = f"; {reason}; " in f"; {reasons}; "
    return reasons if is_repeated else f"{reasons}; {reason}"


def _normalize_publisher(text: str) -> str:
    if not is_domain(domain := text.lower().removesuffix(".")):
        raise InvalidArgument(f"the publisher {format_truncated(text)} is not a domain name")
    return domain


def _normalize_digest(text: str) -> str:
    match = re.fullmatch(r"(?:sha(256|384|512):)?([0-9a-f]+)", text.lower())
    if not match or len(match[2]) * 4 != int(match[1] or 256):
        raise InvalidArgument(
            f"the digest {format_truncated(text)} is invalid; use sha256:<64 hexadecimal digits>"
        )
    return f"sha{match[1] or 256}:{match[2]}"


_NORMALIZERS: dict[RevocationKind, Callable[[str], str]] = {
    "identifier": lambda text: parse_identifier(text).key,
    "publisher": _normalize_publisher,
    "digest": _normalize_digest,
    "key": str,
    "upstream": normalize_base_url,
}


def _describe_value(revocation: StoredRevocation) -> Json:
    """Return the `value` of `revocation`, and its `tool` if it revokes one."""
    (_, value, _), tool = split_tool_target((revocation.kind, revocation.value, ""))
    return {"value": value, "tool": tool} if tool else {"value": value}


def describe_revocation(revocation: StoredRevocation) -> RevocationRecord:
    return RevocationRecord(
        id=revocation.id,
        kind=revocation.kind,
        **_describe_value(revocation),
        version=revocation.version,
        reason=revocation.reason,
        revoked_at=format_time(revocation.revoked_at),
        undone_at=format_optional_time(revocation.undone_at),
    )


def encode_cursor(revocation: StoredRevocation) -> int:
    """Return the cursor that follows the last event of `revocation`."""
    return _encode_event(revocation.change, revocation.undone_at or revocation.revoked_at)


def decode_cursor(cursor: int, history: Iterable[StoredRevocation]) -> int | None:
    """Return the change number in `cursor`, or None if its event is not in `history`."""
    if cursor == 0:
        return 0
    number = cursor // _CHECKSUM_RANGE
    for revocation in history:
        if revocation.change == number and encode_cursor(revocation) == cursor:
            return number
        if (
            revocation.id == number
            and _encode_event(revocation.id, revocation.revoked_at) == cursor
        ):  # undone since
            return number
    return None


def _encode_event(number: int, timestamp: float) -> int:
    return number * _CHECKSUM_RANGE + zlib.crc32(struct.pack("<d", timestamp)) % _CHECKSUM_RANGE


def suggest_targets(
    inspector: ReplicaInspector, upstream_urls: list[str], target: RevocationTarget
) -> list[str]:
    """Return the stored values nearest to `target`, or the stored versions of its identifier."""
    kind, value, version = target
    if version and (versions := inspector.list_versions(value)):
        nearest = get_close_matches(version, versions, _MAX_SUGGESTIONS, 0)
        return [f"{value} {f'version {name}' if name else 'without a version'}" for name in nearest]
    is_urn = kind == "identifier" and value.startswith("urn:air:")
    prefix = "urn:air:" if is_urn else ""  # common to the candidates, so it is not compared
    stored_values = set(upstream_urls) if kind == "upstream" else inspector.list_target_values(kind)
    candidates = [
        stored.removeprefix(prefix) for stored in stored_values if stored.startswith(prefix)
    ]
    value = value.removeprefix(prefix)
    nearest = get_close_matches(
        value, _narrow_candidates(value, candidates), _MAX_SUGGESTIONS, _MIN_SIMILARITY
    )
    return [prefix + match for match in nearest]


def get_upstream_urls(settings: Settings) -> list[str]:
    """Return the base URL of each configured upstream."""
    return [normalize_base_url(upstream.url) for upstream in settings.upstreams]


def _narrow_candidates(value: str, candidates: list[str]) -> list[str]:
    """Return the candidates that share the longest prefix or suffix with `value`.

    At most `_MAX_COMPARED_VALUES` are returned, because `difflib` is slow on a large catalog.
    """
    for length in range(_AFFIX_STEP_CHARACTERS, len(value), _AFFIX_STEP_CHARACTERS):
        if len(candidates) <= _MAX_COMPARED_VALUES:
            break
        prefix, suffix = value[:length], value[-length:]
        matching = [text for text in candidates if text.startswith(prefix) or text.endswith(suffix)]
        if not matching:
            break
        candidates = matching
    return candidates[:_MAX_COMPARED_VALUES]
