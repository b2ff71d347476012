"""Accepts entries from teams without a web host. Each entry is stored as a separate source."""

import json
from collections.abc import Container
from datetime import UTC, datetime
from typing import NamedTuple

import msgspec

from ardor.catalog import media
from ardor.catalog.attachments import (
    ATTACHMENTS_MEMBER,
    decode_attachment,
    encode_attachments,
    is_digest_url,
)
from ardor.catalog.entry import Entry, compute_digest
from ardor.catalog.identifier import parse_identifier
from ardor.catalog.manifest import Manifest, read_document, read_manifest
from ardor.catalog.serialization import Json, to_list
from ardor.crawl.submissions import verify_submission
from ardor.errors import InvalidArgument, NotFound
from ardor.policy.authorization import Caller, has_role, require_publisher, require_role
from ardor.policy.reasons import AdmissionReason, format_reasons
from ardor.registry.ingest import CrawlIngester, VerifiedSource
from ardor.registry.replica.consistency import ChangeCoordinator
from ardor.registry.replica.inspector import ReplicaInspector
from ardor.registry.replica.reader import ReaderFactory
from ardor.registry.services.responses import SubmissionPreview, SubmissionResult, SubmittedEntry
from ardor.registry.services.sources import SourceService
from ardor.settings import Settings
from ardor.store import sources
from ardor.store.capacity import require_ingest_space
from ardor.store.changelog import Change
from ardor.store.database import Database
from ardor.store.records import StoredSource, StoredSourceDetail
from ardor.trust.verifier import Verifier

MAX_ENTRIES = 500


class _Submission(NamedTuple):
    entry: Entry
    location: str
    content: bytes
    """A manifest of only `entry`, with its attachments."""


class SubmissionService:
    def __init__(
        self,
        database: Database,
        settings: Settings,
        changes: ChangeCoordinator,
        inspector: ReplicaInspector,
        open_reader: ReaderFactory,
        source_service: SourceService,
        ingester: CrawlIngester,
    ) -> None:
        self._database = database
        self._settings = settings
        self._changes = changes
        self._inspector = inspector
        self._open_reader = open_reader
        self._source_service = source_service
        self._ingester = ingester
        self._verifier = Verifier(settings.trust)

    def submit_manifest(self, caller: Caller, manifest_bytes: bytes) -> SubmissionResult:
        """Store the entries of a manifest, wait for their checks and return their states.

        Raises `PermissionDenied` if `caller` may not publish for one of their publishers.
        """
        manifest, submissions = self._read_submissions(caller, manifest_bytes)
        require_ingest_space(self._database, sum(len(item.content) for item in submissions))
        verified_sources = self._verify_submissions(submissions)
        with self._changes.apply_change() as change:
            source_ids = self._store_submissions(change, submissions, verified_sources)
            change.record_events(caller, "entry.submit", map(_build_event_detail, submissions))
            crawls = {
                source.id: source.requested_crawl
                for source in sources.list_sources(change.connection, source_ids)
            }
        self._source_service.wait_for_crawls(crawls, "finished_crawl")
        findings = [
            finding
            for finding in manifest.findings
            if f"`{ATTACHMENTS_MEMBER}`" not in finding.message  # no schema has this member
        ]
        return SubmissionResult(
            entries=[self._describe_entry(caller, entry, crawls) for entry in manifest.entries],
            findings=msgspec.to_builtins(findings),
        )

    def preview_manifest(self, caller: Caller, manifest_bytes: bytes) -> list[SubmissionPreview]:
        """Return what `submit_manifest` would change, or raise as it would. Store nothing."""
        manifest, submissions = self._read_submissions(caller, manifest_bytes)
        if manifest.errors:
            raise InvalidArgument(str(manifest.errors[0]))
        with self._database.begin_read() as connection:
            stored = sources.find_sources(connection, (item.location for item in submissions))
        return [
            self._preview_submission(caller, item, stored.get(item.location))
            for item in submissions
        ]

    def withdraw_entry(self, caller: Caller, identifier: str, version: str = "") -> None:
        """Remove a submitted entry. Raise `NotFound` if that `version` was not submitted."""
        require_role(caller, "publisher")
        parsed = parse_identifier(identifier)
        require_publisher(caller, parsed.publisher)
        with self._changes.apply_change() as change:
            source = sources.find_source(
                change.connection, _format_location(parsed.key, version.replace("\0", ""))
            )
            if source is None:
                raise NotFound(f"{identifier} was not submitted with that version")
            sources.remove_source(change, source.id)
            change.record_event(
                caller, "entry.withdraw", {"identifier": parsed.key, "version": version}
            )

    def _read_submissions(
        self, caller: Caller, manifest_bytes: bytes
    ) -> tuple[Manifest, list[_Submission]]:
        require_role(caller, "publisher")
        manifest = read_manifest(manifest_bytes, limits=self._settings.limits)
        if not manifest.entries:
            raise InvalidArgument(str(next(iter(manifest.errors), "the manifest has no entries")))
        if len(manifest.entries) > MAX_ENTRIES:
            raise InvalidArgument(
                f"the manifest has {len(manifest.entries):,} entries, and a submission takes "
                f"at most {MAX_ENTRIES}; split it"
            )
        return manifest, [
            _Submission(
                entry,
                _format_location(entry.key, entry.version),
                self._encode_submission(caller, entry, manifest),
            )
            for entry in manifest.entries
            if entry.depth == 0
        ]

    def _encode_submission(self, caller: Caller, entry: Entry, manifest: Manifest) -> bytes:
        """Return the manifest to store for `entry`, with the attachments that it refers to."""
        limits, root = self._settings.limits, _build_single_entry_manifest(entry)
        attachments, members = [], [entry]
        if entry.type == media.CATALOG:
            # In isolation, it may yield nested entries that were dropped as duplicates.
            members = read_document(root, limits=limits).entries
        for member in members:
            require_publisher(caller, member.publisher)
            if is_digest_url(digest := member.document.get("url", "")):
                attachments.append(decode_attachment(manifest.root or {}, digest))
                if len(attachments[-1]) > limits.artifact_bytes:
                    raise InvalidArgument(
                        f"the artifact of {member.key} exceeds limits.artifact_bytes "
                        f"({limits.artifact_bytes:,})"
                    )
        return json.dumps(root | encode_attachments(attachments)).encode()

    def _build_columns(self, submission: _Submission) -> Json:
        location, review = submission.location, self._settings.governance.review_submissions
        return {
            "location": location,
            "kind": "submission",
            "options": {"location": location, "review": review},
            "content": submission.content,
            "fingerprint": None,
        }

    def _verify_submissions(self, submissions: list[_Submission]) -> list[VerifiedSource]:
        """Verify and encode the `submissions` that need no fetch.

        Storing them as one batch is many times faster than crawling each.
        """
        with self._database.begin_read() as connection:
            stored = sources.find_sources(connection, (item.location for item in submissions))
        limits, now = self._settings.limits, datetime.now(UTC)
        results = (
            (item, verify_submission(item.location, item.content, self._verifier, limits, now))
            for item in submissions
        )
        return self._ingester.prepare_sources(
            (self._build_columns(item), stored.get(item.location), result)
            for item, result in results
            if result
        )

    def _store_submissions(
        self, change: Change, submissions: list[_Submission], verified_sources: list[VerifiedSource]
    ) -> list[int]:
        """Store `submissions`, and request a crawl of the unverified ones. Return source IDs."""
        locations = (item.location for item in submissions)
        stored = sources.find_sources(change.connection, locations, for_update=True)
        verified = {
            location: source
            for source in verified_sources
            if source.previous == stored.get(location := source.columns["location"])
            and not (source.previous and _has_unfinished_crawl(source.previous))
        }
        new_rows, changed_rows = [], {}
        for item in submissions:
            if item.location in verified:
                continue
            if item.location in stored:
                changed_rows[stored[item.location].id] = self._build_columns(item)
            else:
                new_rows.append(self._build_columns(item))
        sources.update_sources(change, changed_rows)
        return [
            *sources.request_crawl(change, changed_rows),
            *sources.add_sources(change, new_rows),
            *self._ingester.store_sources(change, [*verified.values()]),
        ]

    def _preview_submission(
        self, caller: Caller, submission: _Submission, source: StoredSourceDetail | None
    ) -> SubmissionPreview:
        entry = submission.entry
        names: Json = {"identifier": entry.identifier.text, "version": entry.version}
        if source is None:
            return SubmissionPreview(**names, change="added", stored=None, drops_capabilities=False)
        options = self._build_columns(submission)["options"]
        is_unchanged = (source.content, source.options) == (submission.content, options)
        [stored_entry] = json.loads(source.content or b"")["entries"]
        return SubmissionPreview(
            **names,
            change="unchanged" if is_unchanged else "updated",
            stored=self._describe_entry(caller, entry, {source.id}),
            drops_capabilities=bool(stored_entry.get("capabilities"))
            and not entry.document.get("capabilities"),
        )

    def _describe_entry(
        self, caller: Caller, entry: Entry, source_ids: Container[int]
    ) -> SubmittedEntry:
        names: Json = {"identifier": entry.identifier.text, "version": entry.version}
        for copy in self._inspector.get_excluded_entries(entry.key):
            if copy.version == entry.version and copy.source_id in source_ids:
                reasons = [reason for reason in copy.reasons if self._is_disclosed(reason, caller)]
                reasons = reasons or [AdmissionReason("review_required")]
                return SubmittedEntry(**names, state=copy.state, **format_reasons(reasons))
        return SubmittedEntry(**names, state="accepted", **format_reasons(()))

    def _is_disclosed(self, reason: AdmissionReason, caller: Caller) -> bool:
        """Return False if `reason` names a publisher none of whose entries `caller` may see."""
        if reason.code != "lookalike_publisher" or has_role(caller, "curator"):
            return True
        _, imitated_publisher = reason.arguments
        return self._open_reader(caller).has_visible_publisher(imitated_publisher)


def _has_unfinished_crawl(source: StoredSource) -> bool:
    return source.holder is not None or source.finished_crawl < source.requested_crawl


def _build_single_entry_manifest(entry: Entry) -> Json:
    """Return a manifest of only `entry`, with the host and the `@context` that it inherited."""
    inherited_members: Json = {"host": entry.host} if entry.host else {}
    contexts = to_list(entry.document.get("@context"))
    if inherited := contexts[: len(contexts) - len(to_list(entry.published.get("@context")))]:
        inherited_members["@context"] = inherited
    return {**inherited_members, "entries": [entry.published]}


def _build_event_detail(submission: _Submission) -> Json:
    entry, digest = submission.entry, compute_digest(submission.content)
    return {"identifier": entry.key, "version": entry.version, "digest": digest}


def _format_location(key: str, version: str) -> str:
    return f"submission:{key} {version}".rstrip()
