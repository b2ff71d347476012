"""The gate for single tool calls, on a resource that `AsyncGate.check` has passed.

- A call is refused unless each registry of the resource permitted it within the last second.
- The audit trail receives the tool's name and a digest of the arguments, never their values.
"""

import json
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, Self

from pydantic import ValidationError

from ardor.catalog.entry import compute_digest
from ardor.catalog.serialization import Json, to_list, to_object
from ardor.catalog.tool_calls import MAX_TOOL_NAME_LENGTH, ToolCheck, ToolDecision, ToolOutcome
from ardor.client.approval import ApprovalCallback, request_approval
from ardor.client.connection import RegistryConnection
from ardor.client.gate import (
    AsyncGate,
    UsageStatus,
    build_outcome,
    get_result_registries,
    get_revocation_subject,
)
from ardor.client.resource import GateRefusal, Report
from ardor.client.responses import Result, SearchReference
from ardor.client.tool_decisions import ToolDecisionCache
from ardor.client.tool_outcomes import MAX_QUEUED_OUTCOMES, ToolOutcomeQueue
from ardor.errors import ArdorError
from ardor.policy.facts import AnnotatedTool
from ardor.trust.jws import canonicalize_json
from ardor.trust.verdict import Check

MAX_DECISION_AGE_SECONDS = 0.8
"""A replica applies a revocation within 0.1 s, so the two delays total less than one second."""

_MAX_REASON_LENGTH = 500

type _Decisions = list[tuple[RegistryConnection, ToolDecision]]


class ToolConfirmation(NamedTuple):
    """A call that a person must approve."""

    identifier: str
    tool: str
    arguments: Json
    reasons: tuple[str, ...]


@dataclass(slots=True)
class ToolCall:
    """An authorized call in progress."""

    is_error: bool = False
    """Set it if the tool's result reports an error. An exception also counts as a failure."""


class ToolGate:
    """Authorizes and audits the tool calls of the caller of `gate`. Use it as a context manager.

    With a `max_age_seconds` of 0, every call waits for the registry's decision.
    """

    def __init__(
        self,
        gate: AsyncGate,
        max_age_seconds: float = MAX_DECISION_AGE_SECONDS,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.gate, self._max_age_seconds, self._clock = gate, max_age_seconds, clock
        self._caches: dict[str, ToolDecisionCache] = {}
        self.outcomes = ToolOutcomeQueue(gate.client)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        """Stop refreshing decisions, and send the queued outcomes."""
        for cache in self._caches.values():
            await cache.aclose()
        await self.outcomes.aclose()

    @asynccontextmanager
    async def authorize_call(
        self,
        resource: Report,
        tool: AnnotatedTool,
        arguments: Json,
        *,
        searches: Sequence[SearchReference] = (),
        confirm: ApprovalCallback[ToolConfirmation] | None = None,
    ) -> AsyncIterator[ToolCall]:
        """Authorize one call, which the block makes, and queue its outcome for the audit trail.

        `searches` offered the tool; the default is those that returned `resource`. Raises
        `GateRefusal` if the call is refused, or requires a confirmation that `confirm` denies.
        """
        digest = compute_arguments_digest(arguments)
        record_outcome = partial(self._record_outcome, resource.result, tool.name, digest, searches)
        try:
            if reasons := await self.check_tool(resource, tool):
                request = ToolConfirmation(resource.identifier, tool.name, arguments, reasons)
                if not await request_approval(confirm, request):
                    detail = f"the call was not confirmed ({'; '.join(reasons)})"
                    raise _create_refusal(resource, tool, Check("confirmation", "failed", detail))
                await self.check_tool(resource, tool)  # it may have been revoked during the prompt
        except GateRefusal as refusal:
            record_outcome("refused", str(refusal), None)
            raise
        call, error_name, started_at = ToolCall(), "", time.perf_counter()
        try:
            yield call
        except BaseException as error:
            error_name = type(error).__name__  # its message may contain the arguments
            raise
        finally:
            latency_ms = (time.perf_counter() - started_at) * 1000
            is_failure = call.is_error or error_name
            record_outcome("failed" if is_failure else "succeeded", error_name, latency_ms)

    async def confirm_with_report(self, resource: Report, request: ToolConfirmation) -> bool:
        """Ask the gate's `confirm` callback, which takes a `Report`, to approve `request`."""
        reasons = tuple(f"tool {request.tool}, {reason}" for reason in request.reasons)
        return await request_approval(self.gate.confirm, replace(resource, confirmations=reasons))

    def record_refusal(
        self,
        result: Result,
        tool_name: str,
        arguments: Json,
        refusal: ArdorError,
        searches: Sequence[SearchReference] = (),
    ) -> None:
        """Queue the outcome of a call that was refused before `authorize_call`."""
        digest = compute_arguments_digest(arguments)
        self._record_outcome(result, tool_name, digest, searches, "refused", str(refusal), None)

    async def check_tool(self, resource: Report, tool: AnnotatedTool) -> tuple[str, ...]:
        """Return the reasons why a call requires confirmation. Raises `GateRefusal` if refused."""
        if self.outcomes.is_full:
            detail = f"{MAX_QUEUED_OUTCOMES:,} outcomes cannot be sent to {self.gate.client.url}"
            raise _create_refusal(resource, tool, Check("audit", "incomplete", detail))
        decisions: _Decisions = []
        for registry in get_result_registries(self.gate.client, resource.result):
            check = _build_check(registry, resource, tool)
            with _refuse_on_error(registry, resource):
                decisions.append((registry, await self._get_cache(registry).get_decision(check)))
        failures, confirmations = self._evaluate_decisions(resource, tool, decisions)
        if failures:
            raise _create_refusal(resource, tool, *failures)
        return confirmations

    async def filter_permitted[T: AnnotatedTool](
        self, resource: Report, tools: Sequence[T]
    ) -> list[T]:
        """Return the `tools` that may be offered. Raises `GateRefusal` if that is unknown."""
        candidates: list[tuple[T, _Decisions]] = [(tool, []) for tool in tools]
        for registry in get_result_registries(self.gate.client, resource.result):
            valid_candidates, checks = [], []
            for candidate in candidates:
                with suppress(GateRefusal):
                    checks.append(_build_check(registry, resource, candidate[0]))
                    valid_candidates.append(candidate)
            candidates = valid_candidates
            with _refuse_on_error(registry, resource):
                fetched = await self._get_cache(registry).fetch_decisions(checks)
            for (_, decisions), decision in zip(candidates, fetched, strict=True):
                decisions.append((registry, decision))
        return [
            tool
            for tool, decisions in candidates
            if not self._evaluate_decisions(resource, tool, decisions)[0]
        ]

    def _record_outcome(
        self,
        result: Result,
        tool_name: str,
        arguments_digest: str,
        searches: Sequence[SearchReference],
        status: UsageStatus,
        detail: str,
        latency_ms: float | None,
    ) -> None:
        home_url, references = self.gate.client.url, searches or result.searches
        outcome = ToolOutcome(
            **dict(build_outcome(result, status, detail, latency_ms)),
            search_id=next((item.id for item in references if item.registry == home_url), None),
            tool=tool_name.encode(errors="replace").decode()[:MAX_TOOL_NAME_LENGTH] or "?",
            arguments_digest=arguments_digest,
        )
        self.outcomes.add_outcome(outcome)

    def _get_cache(self, registry: RegistryConnection) -> ToolDecisionCache:
        if registry.url not in self._caches:
            cache = ToolDecisionCache(registry, self._max_age_seconds, self._clock)
            self._caches[registry.url] = cache
        return self._caches[registry.url]

    def _evaluate_decisions(
        self, resource: Report, tool: AnnotatedTool, decisions: _Decisions
    ) -> tuple[list[Check], tuple[str, ...]]:
        """Return the failed checks and the confirmation reasons, local ones included."""
        policy, caller, now = self.gate.policy, self.gate.caller, self.gate.clock()
        local = policy.evaluate_tool(resource.entry, tool, caller, now)
        denied: list[tuple[str, str]] = [*local.denied]
        denied += policy.evaluate_entry(resource.entry, caller, now).denied
        confirm: list[tuple[str, str]] = [*local.confirm]
        failures = [item for item in resource.verdict.apply_expiry(now).checks if item.is_blocking]
        confirmed_rules = to_list(to_object(resource.result.entry.get("ardor")).get("confirm"))
        for registry, decision in decisions:
            if decision.revoked is not None:
                detail = f"revoked at {registry.url}: {decision.revoked[:_MAX_REASON_LENGTH]}"
                failures.append(Check("revocation", "failed", detail))
            elif not decision.served and _is_served_by(registry, resource):
                detail = f"{registry.url} no longer serves this version to this caller"
                failures.append(Check("entry", "failed", detail))
            denied += decision.denied.items()
            confirm += decision.confirm.items()
            confirm += [
                (rule, "the registry requires confirmation for this resource")
                for rule in decision.entry_confirm
                if rule not in confirmed_rules
            ]
        failures += [
            Check(f"rule {rule}", "failed", message[:_MAX_REASON_LENGTH])
            for rule, message in denied
        ]
        return failures, tuple(
            f"rule {rule}: {message}"[:_MAX_REASON_LENGTH] for rule, message in confirm
        )


def compute_arguments_digest(arguments: Json) -> str:
    """Return the SHA-256 of `arguments` in RFC 8785 form, or as sorted JSON if they have none."""
    content = canonicalize_json(arguments)
    return compute_digest(content or json.dumps(arguments, sort_keys=True, default=str).encode())


def _is_served_by(registry: RegistryConnection, resource: Report) -> bool:
    """Return True if `registry` returned `resource` from its own catalog."""
    result = resource.result
    authority = to_object(result.entry.get("ardor")).get("authority", "upstream")
    return result.registry in ("", registry.url) and authority != "upstream"


def _build_check(registry: RegistryConnection, resource: Report, tool: AnnotatedTool) -> ToolCheck:
    """Return the request for a decision. Raises `GateRefusal` if the tool's name is invalid."""
    subject = get_revocation_subject(resource)
    try:
        return ToolCheck(
            identifier=subject.identifier,
            version=subject.version,
            digests=sorted(subject.digests),
            keys=list(subject.keys),
            name=tool.name,
            annotations=tool.annotations,
            entry=None if _is_served_by(registry, resource) else json.dumps(resource.entry),
        )
    except ValidationError:
        detail = f"a name needs 1 to {MAX_TOOL_NAME_LENGTH} characters and no control character"
        raise _create_refusal(resource, tool, Check("name", "failed", detail)) from None


@contextmanager
def _refuse_on_error(registry: RegistryConnection, resource: Report) -> Iterator[None]:
    try:
        yield
    except ArdorError as error:
        detail = f"{registry.url} cannot tell if it is revoked: {error}"
        raise GateRefusal(
            resource.identifier, [Check("revocation", "incomplete", detail)]
        ) from None


def _create_refusal(resource: Report, tool: AnnotatedTool, *checks: Check) -> GateRefusal:
    return GateRefusal(resource.identifier, checks, tool=tool.name)
