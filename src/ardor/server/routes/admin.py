"""The admin API. Each route passes its caller to a service, which checks the role.

A route's name, by default its function's, determines its released OpenAPI operation ID.
"""

from typing import Annotated, Literal

from fastapi import APIRouter, Path, Query, Request

from ardor.catalog.entry import RevocationKind
from ardor.registry.app import Registry
from ardor.registry.services import requests, responses
from ardor.server.middleware import CurrentCaller, run_in_thread
from ardor.server.routes.ard import limit_value_count
from ardor.server.routes.health import add_health_routes
from ardor.store.audit.queries import TrailQuery

RowId = Annotated[int, Path(ge=0, lt=2**63)]


def create_admin_router(registry: Registry) -> APIRouter:
    router = APIRouter(prefix="/admin", tags=["Admin"])
    _add_submission_routes(router, registry)
    router.dependencies.append(limit_value_count(registry))  # a manifest has limits of its own
    for add_routes in (
        _add_source_routes,
        _add_review_routes,
        _add_revocation_routes,
        _add_curation_routes,
        add_health_routes,
        _add_token_routes,
        _add_audit_routes,
    ):
        add_routes(router, registry)
    return router


def _add_source_routes(router: APIRouter, registry: Registry) -> None:
    @router.get("/status", name="status")
    def get_status(caller: CurrentCaller) -> responses.RegistryStatus:
        """Get counts, the active policy and the health of upstreams. Needs `curator`."""
        return registry.get_status(caller)

    @router.get("/sources")
    def list_sources(caller: CurrentCaller) -> list[responses.SourceSummary]:
        """List all sources and their health. Needs `curator`."""
        return registry.source_service.list_sources(caller)

    @router.post("/sources")
    def add_source(caller: CurrentCaller, source: requests.AddSource) -> responses.SourceReport:
        """Add a source or change the given options, and crawl it. Needs `admin`."""
        return registry.source_service.add_source(caller, source)

    @router.post("/sources/refresh")
    def refresh_sources(
        caller: CurrentCaller, request: requests.Refresh
    ) -> list[responses.SourceSummary]:
        """Crawl sources now, and respond when the crawls have finished. Needs `curator`."""
        return registry.source_service.refresh_sources(caller, request.locations)

    @router.get("/source")
    def show_source(caller: CurrentCaller, location: str) -> responses.SourceReport:
        """Get the fetches, findings and excluded entries of a source. Needs `curator`."""
        return registry.source_service.get_source(caller, location)

    @router.delete("/source", status_code=204)
    def remove_source(caller: CurrentCaller, location: str) -> None:
        """Remove a source and its entries. Needs `admin`."""
        registry.source_service.remove_source(caller, location)


def _add_submission_routes(router: APIRouter, registry: Registry) -> None:
    manifest = {"required": True, "content": {"application/json": {"schema": {"type": "object"}}}}

    @router.post("/submissions", openapi_extra={"requestBody": manifest}, name="submit")
    async def submit_manifest(
        caller: CurrentCaller, request: Request
    ) -> responses.SubmissionResult:
        """Submit a manifest's entries. Needs `publisher`, for each of their publishers."""
        return await run_in_thread(
            request, registry.submission_service.submit_manifest, caller, request.scope["body"]
        )

    @router.post("/submissions/preview", openapi_extra={"requestBody": manifest})
    async def preview_submission(
        caller: CurrentCaller, request: Request
    ) -> list[responses.SubmissionPreview]:
        """Get what submitting a manifest would change. Needs `publisher`, as submitting does."""
        return await run_in_thread(
            request, registry.submission_service.preview_manifest, caller, request.scope["body"]
        )

    @router.delete("/submissions", status_code=204, name="withdraw")
    def withdraw_entry(caller: CurrentCaller, identifier: str, version: str = "") -> None:
        """Withdraw a submitted entry. Needs `publisher`, for its publisher."""
        registry.submission_service.withdraw_entry(caller, identifier, version)


def _add_review_routes(router: APIRouter, registry: Registry) -> None:
    @router.get("/reviews", name="review_queue")
    def list_review_queue(
        caller: CurrentCaller,
        state: Literal["held", "rejected", "faulty"] = "held",
        offset: Annotated[int, Query(ge=0)] = 0,
        limit: Annotated[int, Query(ge=1, le=1000)] = 100,
    ) -> responses.ReviewQueue:
        """List the copies in one review state. Needs `curator`."""
        return registry.review_service.list_queue(caller, state, offset, limit)

    @router.get("/review")
    def show_review(
        caller: CurrentCaller,
        identifier: str,
        content: str = "",
        offset: Annotated[int, Query(ge=0, lt=10**9)] = 0,
    ) -> list[responses.ReviewDetail]:
        """Get a held entry, with the diff of its artifact and its fields. Needs `curator`.

        While a copy's `nextOffset` is not null, pass it as `offset`, with that copy's `content`.
        """
        return registry.review_service.get_review(caller, identifier, content, offset)

    @router.post("/reviews", name="decide")
    def record_decisions(
        caller: CurrentCaller, decisions: list[requests.Decide]
    ) -> list[responses.DecidedEntry]:
        """Approve or reject entries in one transaction. Needs `curator`."""
        return registry.review_service.record_decisions(caller, decisions)


def _add_revocation_routes(router: APIRouter, registry: Registry) -> None:
    @router.get("/revocations")
    async def list_revocations(
        request: Request, caller: CurrentCaller
    ) -> list[responses.RevocationHistoryItem]:
        """List all revocations, the most recently changed first. Needs `curator`."""
        return await run_in_thread(request, registry.revocation_service.list_revocations, caller)

    @router.get("/revocations/preview")
    async def preview_revocation(
        request: Request,
        caller: CurrentCaller,
        kind: RevocationKind,
        value: str,
        version: str = "",
        tool: str | None = None,
    ) -> responses.RevocationEffect:
        """Get the entries that a revocation would hide. Needs `curator`."""
        return await run_in_thread(
            request,
            registry.revocation_service.preview_revocation,
            caller,
            kind,
            value,
            version,
            tool,
        )

    @router.post("/revocations", name="revoke")
    async def add_revocation(
        request: Request, caller: CurrentCaller, revocation: requests.Revoke
    ) -> responses.RevocationResult:
        """Revoke entries or a tool, or quarantine a source or an upstream. Needs `curator`."""
        return await run_in_thread(
            request, registry.revocation_service.add_revocation, caller, revocation
        )

    @router.delete("/revocations/{id}")
    def undo_revocation(caller: CurrentCaller, id: RowId) -> responses.UndoneRevocation:
        """Undo a revocation. Needs `curator`."""
        return registry.revocation_service.undo_revocation(caller, id)


def _add_curation_routes(router: APIRouter, registry: Registry) -> None:
    @router.post("/overrides", name="override")
    def set_override(caller: CurrentCaller, request: requests.Override) -> responses.OverrideResult:
        """Set an entry's lifecycle, groups, publishing or inventory. Needs `curator`."""
        return registry.curation_service.set_override(caller, request)

    @router.get("/why", name="why")
    def explain_entry(
        caller: CurrentCaller,
        identifier: str,
        query: str | None = None,
        group: Annotated[tuple[str, ...], Query()] = (),
    ) -> responses.EntryExplanation:
        """Explain why an entry is hidden, held or ranked where it is. Needs `curator`."""
        return registry.curation_service.explain_entry(caller, identifier, query, group)

    @router.get("/policy")
    def show_policy(caller: CurrentCaller) -> requests.PolicyText:
        """Get the active policy. Needs `curator`."""
        return requests.PolicyText(policy=registry.policy_service.get_policy_text(caller))

    @router.put("/policy", status_code=204)
    def replace_policy(caller: CurrentCaller, request: requests.PolicyText) -> None:
        """Replace the policy of a registry that has no policy file. Needs `admin`."""
        registry.policy_service.replace_policy(caller, request.policy)

    @router.post("/policy/preview")
    def preview_policy(
        caller: CurrentCaller, request: requests.PolicyText
    ) -> responses.PolicyPreview:
        """Get the entries that a policy would hide. Needs `curator`."""
        return registry.policy_service.preview_policy(caller, request.policy)


def _add_token_routes(router: APIRouter, registry: Registry) -> None:
    @router.get("/tokens")
    def list_tokens(caller: CurrentCaller) -> list[responses.TokenSummary]:
        """List all API tokens. Needs `admin`."""
        return registry.token_service.list_tokens(caller)

    @router.post("/tokens")
    def issue_token(caller: CurrentCaller, request: requests.IssueToken) -> responses.IssuedToken:
        """Create an API token. Only this response contains its secret. Needs `admin`."""
        return registry.token_service.issue_token(caller, request)

    @router.delete("/tokens/{id}")
    async def revoke_token(
        request: Request, caller: CurrentCaller, id: RowId
    ) -> responses.TokenSummary:
        """Revoke an API token. Needs `admin`."""
        return await run_in_thread(request, registry.token_service.revoke_token, caller, id)

    @router.post("/tokens/{id}/confirm")
    def confirm_token(caller: CurrentCaller, id: RowId) -> responses.TokenSummary:
        """Reactivate a token that a restore has suspended. Needs `admin`."""
        return registry.token_service.confirm_token(caller, id)


def _add_audit_routes(router: APIRouter, registry: Registry) -> None:
    @router.post("/learning/reset")
    def reset_learning(
        caller: CurrentCaller, request: requests.ResetLearning
    ) -> responses.LearningResetResult:
        """Discard what search has learned from successful calls. Needs `admin`."""
        return registry.learning_service.reset_learning(caller, request)

    @router.get("/overview")
    def get_overview(
        caller: CurrentCaller, days: Annotated[float, Query(gt=0, le=3660)] = 7
    ) -> responses.Overview:
        """Get the unmet demand and the most used tools of the last `days`. Needs `auditor`."""
        return registry.audit_service.get_overview(caller, days)

    @router.get("/audit")
    def list_records(
        caller: CurrentCaller, query: Annotated[TrailQuery, Query()]
    ) -> list[responses.AuditRecord]:
        """List search records or audit events, newest first. Needs `auditor`."""
        return registry.audit_service.list_records(caller, query)

    @router.get("/audit/verify")
    def verify_chain(caller: CurrentCaller, head: str | None = None) -> responses.ChainVerification:
        """Verify the hash chain of audit events, and get its head. Needs `auditor`."""
        return registry.audit_service.verify_chain(caller, head)

    @router.get("/audit/{id}")
    def show_record(caller: CurrentCaller, id: str) -> responses.AuditRecord:
        """Get one audit event, or one search record with its outcomes. Needs `auditor`."""
        return registry.audit_service.get_record(caller, id)
