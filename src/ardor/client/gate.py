"""The gate, which decides on the client whether a resource may be used.

It runs the same verifier and policy code as the registry. A check that fails or cannot be
completed refuses the resource. An absent claim passes, unless the policy requires it.
Revocation status is never cached. Decisions are reported to the registry's audit log.
"""

import asyncio
import logging
from collections.abc import Callable, Iterable, Mapping
from dataclasses import fields, replace
from datetime import UTC, datetime
from decimal import Decimal
from typing import Literal, NamedTuple, TypedDict, Unpack
from urllib.parse import quote

from ardor.catalog import wire
from ardor.client.api import AsyncClient
from ardor.client.approval import ApprovalCallback, request_approval
from ardor.client.blocking import Client, wrap_coroutine
from ardor.client.connection import RegistryConnection
from ardor.client.errors import BadReply, Unsupported
from ardor.client.resource import GateRefusal, Report, Resource
from ardor.client.responses import Result
from ardor.client.verification import ManifestCache, ResultVerifier
from ardor.config import DEFAULT_LIMITS, Limits
from ardor.errors import ArdorError, InvalidArgument, NotFound, format_truncated
from ardor.net.addresses import get_origin
from ardor.net.fetcher import Credential
from ardor.policy.authorization import Caller
from ardor.policy.rules import Policy
from ardor.settings import TrustSettings
from ardor.trust.verdict import Check
from ardor.trust.verifier import Verifier

_MAX_CACHED_MANIFESTS = 4
_MAX_REVOCATION_REASON_LENGTH = 500
_OUTCOME_TIMEOUT_SECONDS = 5
# The field limits of `wire.Outcome`.
_MAX_IDENTIFIER_LENGTH = 1024
_MAX_VERSION_LENGTH = 256
_MAX_DETAIL_LENGTH = 2000

UsageStatus = Literal["chosen", "refused", "succeeded", "failed"]

log = logging.getLogger("ardor.client")


class GateOptions(TypedDict, total=False):
    """The keyword arguments of `AsyncGate` and `Gate`."""

    policy: Policy | None
    """Local rules, applied in addition to the registry's."""
    caller: Caller
    """The value of `caller` in those rules."""
    budget: float | None
    """The maximum total cost of the resources that this gate passes."""
    confirm: ApprovalCallback[Report] | None
    """Called when a resource requires confirmation. Without it, such a resource is refused."""
    credentials: Mapping[str, str] | None
    """A bearer token for each origin whose manifests or artifacts require one."""
    trust: TrustSettings | None
    limits: Limits
    clock: Callable[[], datetime]


class AsyncGate:
    """Verifies and authorizes the results of `client`, including those of referred registries."""

    def __init__(self, client: AsyncClient, **options: Unpack[GateOptions]) -> None:
        if unknown := options.keys() - GateOptions.__annotations__.keys():
            raise TypeError(f"the gate has no option {min(unknown)!r}")
        budget = options.get("budget")
        if budget is not None and not budget >= 0:
            raise InvalidArgument(f"`budget` must be 0 or more, not {budget!r}")
        self.client = client
        self._remaining = None if budget is None else Decimal(str(budget))
        self.policy = options.get("policy") or Policy()
        self.caller = options.get("caller", Caller())
        self.confirm = options.get("confirm")
        self._credentials = {
            get_origin(url): Credential(get_origin(url), token)
            for url, token in (options.get("credentials") or {}).items()
        }
        self._manifests = ManifestCache(_MAX_CACHED_MANIFESTS)
        self._verifier = Verifier(options.get("trust"))
        self._limits = options.get("limits", DEFAULT_LIMITS)
        self.clock = options.get("clock", lambda: datetime.now(UTC))

    @property
    def remaining(self) -> float | None:
        """The unspent budget, or None if there is no budget."""
        return None if self._remaining is None else float(self._remaining)

    async def check(self, target: Result | str, version: str | None = None) -> Resource:
        """Approve `target` for one use, charge its cost to the budget, and record the decision.

        `target` is a search result, or an identifier that is looked up at `version`.
        Raises `GateRefusal` if the resource may not be used.
        """
        result = await self._resolve_target(target, version)
        try:
            report = await self.inspect(result)
            self._check_budget(report)  # Never prompt for a resource that exceeds the budget.
            if report.confirmations:
                await self._require_confirmation(report)
            cost = self._check_budget(report)
        except GateRefusal as refusal:
            await record_outcome(self.client, result, "refused", str(refusal))
            raise
        if self._remaining is not None:
            self._remaining -= cost
        await record_outcome(self.client, result, "chosen", report.digest)
        return Resource(*(getattr(report, field.name) for field in fields(report)))

    async def inspect(self, target: Result | str, version: str | None = None) -> Report:
        """Run the checks and the policy on `target`, without prompting, spending or recording.

        Raises `GateRefusal` if a check or a rule refuses the resource.
        """
        result = await self._resolve_target(target, version)
        now = self.clock()
        report = await ResultVerifier(
            self.client, result, self._verifier, self._limits, self._credentials, self._manifests
        ).verify_result(now)
        revocation_checks = await self.recheck_revocations(report)
        decision = self.policy.evaluate_entry(report.entry, self.caller, now)
        if decision.denied:
            denials = (Check(f"rule {rule}", "failed", reason) for rule, reason in decision.denied)
            raise GateRefusal(report.identifier, denials)
        confirmations = (f"rule {rule}: {reason}" for rule, reason in decision.confirm)
        return replace(
            report,
            checks=(*report.checks, *revocation_checks),
            confirmations=(*report.confirmations, *confirmations),
        )

    async def recheck_revocations(self, report: Report) -> list[Check]:
        """Return the revocation checks for `report`.

        Raises `GateRefusal` if the resource has expired or is revoked, or a registry cannot tell.
        """
        verdict = report.verdict.apply_expiry(self.clock())
        subject = get_revocation_subject(report)
        registries = get_result_registries(self.client, report.result)
        checks = await asyncio.gather(
            *(check_revocation(registry, subject) for registry in registries)
        )
        if blocking := [check for check in (*verdict.checks, *checks) if check.is_blocking]:
            raise GateRefusal(report.identifier, blocking)
        return checks

    async def _resolve_target(self, target: Result | str, version: str | None) -> Result:
        if isinstance(target, Result):
            return target
        return Result(await self.client.lookup(target, version), self.client.url)

    async def _require_confirmation(self, report: Report) -> None:
        if not await request_approval(self.confirm, report):
            detail = f"`confirm` did not return True ({'; '.join(report.confirmations)})"
            raise GateRefusal(report.identifier, [Check("confirmation", "failed", detail)])
        await self.recheck_revocations(
            report
        )  # The resource may have been revoked during the prompt.

    def _check_budget(self, report: Report) -> Decimal:
        """Return the cost to charge for one use, or raise `GateRefusal`."""
        cost = report.cost
        if self._remaining is None:
            return Decimal(0)
        if isinstance(cost, str) or cost < 0:
            detail = f"its cost, {format_truncated(cost)}, is not a non-negative number"
            check = Check("budget", "incomplete", detail)
        elif (exact_cost := Decimal(str(cost))) > self._remaining:
            check = Check("budget", "failed", f"it costs {cost:g}, and {self.remaining:g} is left")
        else:
            return exact_cost
        raise GateRefusal(report.identifier, [check])


class Gate:
    """The blocking version of `AsyncGate`. Its callbacks run in the client's thread."""

    def __init__(self, client: Client, **options: Unpack[GateOptions]) -> None:
        self.aio, self.loop = AsyncGate(client.aio, **options), client.loop

    check = wrap_coroutine(AsyncGate.check)
    inspect = wrap_coroutine(AsyncGate.inspect)
    recheck_revocations = wrap_coroutine(AsyncGate.recheck_revocations)

    @property
    def remaining(self) -> float | None:
        return self.aio.remaining


class RevocationSubject(NamedTuple):
    """The values by which a resource can be revoked."""

    identifier: str
    version: str
    digests: Iterable[str] = ()
    keys: Iterable[str] = ()


def get_revocation_subject(report: Report) -> RevocationSubject:
    digests = {report.digest, report.verdict.claimed_digest or report.digest}
    version = report.version or report.result.version  # the latter may come from the artifact
    return RevocationSubject(report.identifier, version, digests, report.verdict.keys)


async def check_revocation(registry: RegistryConnection, subject: RevocationSubject) -> Check:
    """Query `registry` for a revocation of `subject`.

    The check is skipped only if the registry is not Ardor and has no revocation route.
    """
    name = "revocation"
    params = {
        "identifier": subject.identifier,
        "version": subject.version or None,
        "digest": sorted(set(subject.digests)),
        "key": list(subject.keys),
    }
    try:
        response = await registry.request("GET", "/revocations/check", params=params)
        if not (isinstance(response, dict) and isinstance(response.get("revoked"), bool)):
            raise BadReply("the response has no boolean `revoked`")
    except ArdorError as error:
        if isinstance(error, NotFound | Unsupported | BadReply) and not registry.is_ardor:
            return Check(name, "skipped", f"{registry.url} has no revocation list")
        return Check(name, "incomplete", f"{registry.url} cannot tell if it is revoked: {error}")
    registry.is_ardor = True
    if response["revoked"]:
        reason = str(response.get("reason") or "no reason is given")[:_MAX_REVOCATION_REASON_LENGTH]
        return Check(name, "failed", f"revoked at {registry.url}: {reason}")
    return Check(name, "passed", f"not revoked at {registry.url}")


def get_result_registries(home: RegistryConnection, result: Result) -> list[RegistryConnection]:
    """Return the registry that returned `result`, followed by `home` if they differ."""
    registry = home.get_peer(result.registry or home.url)
    # Another implementation may relay an `ardor` member, but not with itself as the source.
    registry.is_ardor |= "ardor" in result.entry and result.source.rstrip("/") == registry.url
    return [home] if registry is home else [registry, home]


def build_outcome(
    result: Result, outcome: UsageStatus, detail: str, latency_ms: float | None
) -> wire.Outcome:
    """Return the message for `outcome`, with its members truncated to their limits."""
    return wire.Outcome(
        identifier=result.identifier[:_MAX_IDENTIFIER_LENGTH],
        version=result.version[:_MAX_VERSION_LENGTH] or None,
        outcome=outcome,
        detail=detail.encode(errors="replace").decode()[:_MAX_DETAIL_LENGTH],
        latency_ms=latency_ms,
    )


async def record_outcome(
    home: RegistryConnection,
    result: Result,
    outcome: UsageStatus,
    detail: str = "",
    latency_ms: float | None = None,
) -> None:
    """Append `outcome` to the audit record of each search that led to `result`.

    A failure is logged and not raised.
    """
    message = build_outcome(result, outcome, detail, latency_ms)
    for search in result.searches:
        body = message.model_dump(exclude_none=True)
        if search.registry != home.url:  # `detail` may quote the local policy.
            del body["detail"]
        path = f"/searches/{quote(search.id, safe='')}/outcomes"
        try:
            await home.get_peer(search.registry).request(
                "POST", path, json=body, timeout=_OUTCOME_TIMEOUT_SECONDS
            )
        except ArdorError as error:
            log.warning("%s did not record an outcome: %r", search.registry, str(error))
