"""The response bodies of the admin API and the revocation feed.

A member of type `T | None` is always present, and may be null. One of type `Omittable[T]` is left
out of the JSON when it is None.
"""

from typing import Annotated, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field
from pydantic.alias_generators import to_camel
from pydantic.json_schema import SkipJsonSchema

from ardor.catalog.entry import Lifecycle, RevocationKind
from ardor.catalog.serialization import Json, format_time
from ardor.catalog.wire import FederationMode, Scalar
from ardor.crawl.source import SourceKind
from ardor.policy.reasons import ReasonCode
from ardor.registry.copy_admission import AdmissionState
from ardor.settings import Role
from ardor.store.health import HealthStatus

_T = TypeVar("_T")
# Not a `type` statement, in which pydantic would ignore `exclude_if`.
Omittable = Annotated[_T | SkipJsonSchema[None], Field(exclude_if=lambda value: value is None)]
Timestamp = Annotated[str, Field(json_schema_extra={"format": "date-time"})]


def format_optional_time(timestamp: float | None) -> str | None:
    """Return `timestamp` as a `Timestamp`, or None if it is None or 0."""
    return format_time(timestamp) if timestamp else None


class ResponseModel(BaseModel):
    """Members are camelCase on the wire, and their docstrings appear in the OpenAPI document."""

    model_config = ConfigDict(
        alias_generator=to_camel,
        validate_by_name=True,
        serialize_by_alias=True,
        use_attribute_docstrings=True,
    )


class EntryVersion(ResponseModel):
    """One version of an entry."""

    identifier: str
    version: str
    """Empty for an entry without a version."""


# Status


class UpstreamStatus(ResponseModel):
    """The health of an upstream registry, as the responding process has observed it."""

    url: str
    name: str | None
    forward: bool
    """False if the upstream is only a referral, and receives no queries."""
    quarantined: bool
    failures: int
    """Number of consecutive failed requests."""
    last_error: str | None
    answered_at: Timestamp | None


class RegistryStatus(ResponseModel):
    """Counts, the active policy and the health of upstreams."""

    version: str
    ready: bool
    model: str
    """Name of the embedding model."""
    entries: int
    """Number of served entries."""
    held: int
    """Number of copies that await review."""
    faulty: int
    """Number of copies that failed a check."""
    sources: int
    revocations: int
    """Number of active revocations."""
    encoded: int
    """Number of texts that the responding process has encoded."""
    policy_rules: list[str]
    policy_fault: str | None
    """Why the policy file is not the active policy."""
    upstreams: list[UpstreamStatus]


# Sources and submissions


class SourceSummary(ResponseModel):
    """A source and the health of its last crawl."""

    id: int
    location: str
    kind: SourceKind
    health: Literal["new", "ok", "degraded", "failing", "hidden"]
    hidden: str | None
    """Why none of its entries is served."""
    crawl_health: Literal["new", "ok", "degraded", "failing"]
    """The health of its last crawl, also while it is hidden."""
    error: str | None
    """Why its last crawl failed or was degraded."""
    entries: int
    """Number of stored copies."""
    failures: int
    """Number of consecutive failed crawls."""
    options: Json
    """The options of `AddSource` that differ from their defaults."""
    tried_at: Timestamp | None
    reached_at: Timestamp | None
    next_at: Timestamp | None


class ExcludedCopy(EntryVersion):
    """A source's copy of an entry that is not served."""

    state: AdmissionState
    reasons: list[str]
    reason_codes: list[ReasonCode]


class SourceReport(SourceSummary):
    """A source with the details of its last crawl."""

    events: list[Json]
    """The `url`, `outcome` and optional `detail` of each fetch."""
    findings: list[Json]
    """The findings of `ardor validate --json`, each with the URL of its `manifest`."""
    withheld: list[ExcludedCopy]
    """The first 1,000 copies that are not served."""


class SubmittedEntry(EntryVersion):
    """The result of checking one submitted entry."""

    state: Literal["accepted"] | AdmissionState
    reasons: list[str]
    reason_codes: list[ReasonCode]


class SubmissionPreview(EntryVersion):
    """What submitting one entry would change."""

    change: Literal["added", "updated", "unchanged"]
    stored: SubmittedEntry | None
    """The state of the submission that it would replace."""
    drops_capabilities: bool
    """True if that submission lists `capabilities` and this entry does not."""


class SubmissionResult(ResponseModel):
    """The result of a submission."""

    entries: list[SubmittedEntry]
    findings: list[Json]
    """The findings of `ardor validate --json` for the manifest."""


# Review


class ActiveDecision(ResponseModel):
    """The decision that applies to a copy's content."""

    id: int
    """Pass it as `overturns` to reverse the decision."""
    approved: bool
    actor: str
    actor_name: Omittable[str] = None
    """The reviewer's name under single sign-on."""
    reason: str
    at: Timestamp


class ReviewItem(EntryVersion):
    """A copy that is held, rejected or faulty."""

    display_name: str
    state: AdmissionState
    reasons: list[str]
    reason_codes: list[ReasonCode]
    source: str
    source_id: int
    content: str
    """The digest that a decision on this copy must name."""
    changed: bool
    """True if other content of this entry was approved earlier."""
    decision: ActiveDecision | None
    last_rejection: ActiveDecision | None
    """The rejection of earlier content, if that is the last decision on this entry."""
    revocations: list[str]
    """The revocations that hide it even if it is approved."""


class DiffSection(ResponseModel):
    """The part of a diff for one section of an artifact, or for the entry's fields."""

    title: str
    diff: list[str]


class RejectionDiff(ResponseModel):
    """The first page of a copy's diff against the content that was rejected."""

    notices: list[str]
    sections: list[DiffSection]
    truncated: bool


class ReviewDetail(ReviewItem):
    """A copy under review, with one page of its diff against the approved copy."""

    approved: Json | None
    proposed: Json
    notices: list[str]
    """What the diff cannot show."""
    sections: list[DiffSection]
    diff: list[str]
    """The lines of all `sections`."""
    next_offset: int | None
    """The `offset` of the next page; null on the last page."""
    since_rejection: RejectionDiff | None
    """On the first page of a copy that has a `lastRejection`."""


class ReviewQueue(ResponseModel):
    """One page of the review queue."""

    items: list[ReviewItem]
    total: int


class DecidedEntry(EntryVersion):
    """The copy that a decision was recorded for."""

    content: str
    notes: list[str]
    """The revocations that still hide an approved copy."""


# Revocations


class RevocationRecord(ResponseModel):
    """A revocation, active or undone."""

    id: int
    kind: RevocationKind
    value: str
    version: str
    tool: Omittable[str] = None
    """For the kind `tool`, the name of the revoked tool of the identifier `value`."""
    reason: str
    revoked_at: Timestamp
    undone_at: Omittable[Timestamp] = None


class RevocationHistoryItem(RevocationRecord):
    """A revocation with the caller who made it."""

    by: str
    by_name: Omittable[str] = None
    """The curator's name under single sign-on."""


class UndoneRevocation(RevocationRecord):
    """A revocation that was just undone."""

    notes: list[str]
    """The other revocations that still hide entries which it covered."""


class RevocationEffect(ResponseModel):
    """The entries that a revocation hides, or in which it hides one tool."""

    count: int
    """Number of entries that were served until this revocation."""
    entries: list[EntryVersion]
    """The first 100 of those entries."""
    matched: int
    """Number of entries that the target matches, including those already hidden."""
    already_revoked: bool
    suggestions: list[str]
    """Similar targets, if nothing matched."""
    notes: list[str]


class RevocationResult(RevocationEffect, RevocationRecord):
    """A stored revocation and its effect."""


class RevocationFeedPage(ResponseModel):
    """The revocations that were made or undone after a cursor."""

    revocations: list[RevocationRecord]
    cursor: int
    """Pass it as `after` in the next request."""
    reset: Omittable[Literal[True]] = None
    """Present if the cursor was unknown. Discard earlier pages: the feed restarts."""


class RevocationCheckResult(ResponseModel):
    """The revocation state of one entry."""

    revoked: bool
    reason: Omittable[str] = None
    """Present if the caller may read the revocation."""


# Health


class EndpointHealth(EntryVersion):
    """The last probe of an entry's endpoint."""

    endpoint: str
    status: HealthStatus
    """`unknown` if the fetch settings do not allow the probe."""
    detail: str
    added: list[str]
    """Up to 50 tools that the server lists, and its card or baseline does not."""
    removed: list[str]
    changed: list[str]
    since: Timestamp
    """When `status` last changed."""
    checked_at: Timestamp


# Curation and policy


class OverrideValues(ResponseModel):
    """The values that an operator has set for an entry."""

    lifecycle: Omittable[Lifecycle] = None
    successor: Omittable[str] = None
    groups: Omittable[list[str]] = None
    publish: Omittable[bool] = None
    inventory: Omittable[dict[str, Scalar]] = None


class OverrideResult(OverrideValues):
    """An entry's override after a change."""

    identifier: str


class CopyExplanation(ResponseModel):
    """Why one source's copy of an entry is served or not."""

    version: str
    source: str
    state: AdmissionState
    reasons: list[str]
    ardor: Json
    """The `ardor` member that the copy has when it is served."""
    verdict: Json
    """The results of its signature, digest and identity checks."""


class PastDecision(ResponseModel):
    """A review decision on any copy of an entry."""

    approved: bool
    by: str
    by_name: Omittable[str] = None
    at: Timestamp
    reason: str


class RankedEntry(ResponseModel):
    """An entry and its score for a query."""

    identifier: str
    score: int


class LearnedUsage(ResponseModel):
    """The successful calls that search has learned from."""

    success_count: int
    caller_count: int


class RankedTool(ResponseModel):
    """A tool and its position in a tool search."""

    name: str
    rank: int
    score: int
    match: Literal["strong", "weak"]
    learned: Omittable[LearnedUsage] = None


class RankingExplanation(ResponseModel):
    """How an entry ranks for a query."""

    searchable: bool
    rank: int | None
    """Position from 1; null if the entry is not among the first 1,000 results."""
    score: int | None
    parts: dict[str, int | float]
    """The components of its relevance."""
    ahead: list[RankedEntry]
    """Up to five results that rank higher."""
    match: Literal["strong", "weak"] | None = None
    learned: Omittable[LearnedUsage] = None
    """Present if it has successes. Their effect on this query is `usage` in `parts`."""
    tools: list[RankedTool] = []
    """Its best tools among the first 1,000 results of a tool search, up to ten."""


class EntryExplanation(ResponseModel):
    """Why an entry is hidden, held or ranked where it is."""

    identifier: str
    copies: list[CopyExplanation]
    revocations: list[str]
    override: OverrideValues
    decisions: list[PastDecision]
    ranking: Omittable[RankingExplanation] = None
    """Present if the request has a `query`."""


class DeniedEntry(EntryVersion):
    """An entry and the names of the rules that deny it."""

    rules: list[str]


class DeniedTool(DeniedEntry):
    """A tool of an entry, and the names of the rules that deny it."""

    tool: str


class EmptyFieldRule(ResponseModel):
    """A rule and the empty inventory fields that it reads."""

    rule: str
    fields: list[str]


class EmptyFieldEntry(EntryVersion):
    """An entry that passes rules which read its empty inventory fields."""

    rules: list[EmptyFieldRule]


class PolicyPreview(ResponseModel):
    """The effect of a proposed policy on a reader who is in no group."""

    total: int
    hidden: list[DeniedEntry]
    """The first 200 entries that it newly hides."""
    hidden_count: int
    revealed_count: int
    passes_on_empty_fields: list[EmptyFieldEntry]
    """The first 200 entries that pass a rule only because an inventory field is empty."""
    passes_on_empty_fields_count: int
    hidden_tools: list[DeniedTool]
    """The first 200 tools that it newly hides, of entries that stay visible."""
    hidden_tool_count: int


# Tokens


class TokenSummary(ResponseModel):
    """An API token, without its secret."""

    id: int
    name: str
    roles: list[Role]
    groups: list[str]
    publishers: list[str]
    expires_at: Timestamp
    revoked_at: Omittable[Timestamp] = None
    suspended_at: Omittable[Timestamp] = None
    """Present after a restore, until an admin confirms the token."""


class IssuedToken(TokenSummary):
    """A new API token."""

    token: str = Field(repr=False)
    """The secret. It is not stored, and no other response contains it."""


# Audit trail


class AuditEventRecord(ResponseModel):
    """An audit event: a governance change in the hash chain."""

    kind: Literal["act"]
    id: str
    at: Timestamp
    caller: str
    action: str
    detail: Json
    hash: str


class RecordedOutcome(ResponseModel):
    """An outcome that a client appended to a search record."""

    at: Timestamp
    identifier: str
    version: Omittable[str] = None
    tool: Omittable[str] = None
    arguments_digest: Omittable[str] = None
    """The SHA-256 of the tool's arguments in RFC 8785 form."""
    outcome: str
    detail: str
    latency_ms: Omittable[float] = None


class SearchAuditRecord(ResponseModel):
    """The audit record of a search."""

    kind: Literal["search"]
    id: str
    at: Timestamp
    caller: str
    caller_name: Omittable[str] = None
    """The user's name under single sign-on."""
    text: str | None
    """Null if `audit.query_text` is false."""
    candidates: int
    removed: dict[str, Json]
    """By cause, the `count` of entries hidden from the caller, and a sample of `identifiers`."""
    results: list[Json]
    """The `identifier`, `version`, `score` and `source` of each result."""
    registries: dict[str, str]
    """The outcome of the query at each registry, by URL."""
    filter: Json | None
    federation: FederationMode
    direct: Omittable[Literal[True]] = None
    """Present if this records a tool call that no search preceded."""
    truncated: Omittable[dict[str, int]] = None
    """The original size of each truncated member: bytes, or a count for `results`."""
    latency_ms: float
    outcomes: list[RecordedOutcome]


AuditRecord = AuditEventRecord | SearchAuditRecord


class UnmetQuery(ResponseModel):
    """A query that had no strong match."""

    text: str
    search_count: int


class ToolUsage(ResponseModel):
    """The calls of one tool that clients reported, without refusals."""

    identifier: str
    tool: str
    call_count: int
    success_count: int


class Overview(ResponseModel):
    """What callers searched for in vain, and what they used."""

    since: Timestamp
    search_count: int
    unmet_count: int
    """Number of searches that had no strong match."""
    unmet_demand: list[UnmetQuery]
    """The most frequent of their queries, up to 25."""
    top_tools: list[ToolUsage]
    """The most called tools, up to 25."""


class LearningResetResult(ResponseModel):
    """The effect of a reset of learning."""

    deleted_count: int
    """Number of successes that no longer count."""


class ChainVerification(ResponseModel):
    """The result of verifying the hash chain of audit events."""

    acts: int
    """Number of audit events read."""
    head: str
    """`NUMBER:HASH` of the last event."""
    fault: str | None
    """The first error; null if the chain is intact."""
