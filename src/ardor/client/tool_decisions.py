"""One registry's decisions on tool calls, cached briefly and refreshed in the background.

A decision is used only if it was requested at most `max_age_seconds` before the call began. The
refresh saves a call the round trip; if it stops, each call requests its own decision.
"""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import batched

from cachetools import LRUCache
from pydantic import ValidationError

from ardor.catalog.tool_calls import MAX_BATCH_SIZE, ToolCheck, ToolCheckResponse, ToolDecision
from ardor.client.connection import RegistryConnection
from ardor.client.errors import BadReply, RouteNotFound, Unsupported
from ardor.client.gate import RevocationSubject, check_revocation
from ardor.errors import ArdorError, Unavailable

_REQUEST_TIMEOUT_SECONDS = 5
_MAX_ENTRY_CHARACTERS = 256 * 1024
"""The total length of the entries in one request, unless it has only one."""
_IDLE_SECONDS = 300
"""A tool's decision is refreshed for this long after its last call."""

type _DecisionFuture = asyncio.Future[ToolDecision | ArdorError]


@dataclass(slots=True)
class _CachedDecision:
    check: ToolCheck
    future: _DecisionFuture
    requested_at: float
    used_at: float


class ToolDecisionCache:
    def __init__(
        self, registry: RegistryConnection, max_age_seconds: float, clock: Callable[[], float]
    ) -> None:
        self._registry, self._max_age_seconds, self._clock = registry, max_age_seconds, clock
        self._decisions = LRUCache[str, _CachedDecision](MAX_BATCH_SIZE)
        self._refresh_task: asyncio.Task[None] | None = None
        self._has_tool_route = False

    async def get_decision(self, check: ToolCheck) -> ToolDecision:
        """Return a current decision. Raises `ArdorError` if the registry cannot give one."""
        key, now = check.model_dump_json(), self._clock()
        cached = self._decisions.get(key)
        if cached is None or now - cached.requested_at >= self._max_age_seconds:
            future = asyncio.create_task(self._fetch_decision_or_error(check))
            cached = self._decisions[key] = _CachedDecision(check, future, now, now)
        cached.used_at = now
        decision = await asyncio.shield(cached.future)  # concurrent calls share the request
        if isinstance(decision, ArdorError):
            self._decisions.pop(key, None)
            raise decision
        if self._max_age_seconds and (self._refresh_task is None or self._refresh_task.done()):
            self._refresh_task = asyncio.create_task(self._refresh_periodically())
        return decision

    async def fetch_decisions(self, checks: Sequence[ToolCheck]) -> list[ToolDecision]:
        """Request a decision for each of `checks`, bypassing the cache. Raises `ArdorError`."""
        decisions = []
        for batch in batched(checks, MAX_BATCH_SIZE, strict=False):
            try:
                decisions += await self._fetch_complete_batch(batch)
                self._has_tool_route = True
            except RouteNotFound, Unsupported:
                if self._has_tool_route:  # a proxy's 404 must not lift the revocation of a tool
                    raise
                decisions += [await self._check_entry_revocation(check) for check in batch]
        return decisions

    async def refresh_decisions(self) -> bool:
        """Replace the recently used decisions. Return False if none is replaced."""
        now = self._clock()
        active = [item for item in self._decisions.values() if now - item.used_at < _IDLE_SECONDS]
        try:
            decisions = await self.fetch_decisions([cached.check for cached in active])
        except ArdorError:
            return False
        for cached, decision in zip(active, decisions, strict=True):
            cached.future, cached.requested_at = asyncio.Future(), now
            cached.future.set_result(decision)
        return bool(active)

    async def aclose(self) -> None:
        if self._refresh_task:
            self._refresh_task.cancel()
            await asyncio.wait([self._refresh_task])

    async def _refresh_periodically(self) -> None:
        while True:
            await asyncio.sleep(self._max_age_seconds / 2)
            if not await self.refresh_decisions():
                return

    async def _fetch_decision_or_error(self, check: ToolCheck) -> ToolDecision | ArdorError:
        try:
            return (await self.fetch_decisions([check]))[0]
        except ArdorError as error:
            return error

    async def _fetch_complete_batch(self, checks: Sequence[ToolCheck]) -> list[ToolDecision]:
        """Send the entries of `checks`, which can be large, only if the registry asks for them."""
        decisions = await self._fetch_batch(checks, exclude={"entry"})
        indexes = [i for i, check in enumerate(checks) if check.entry and decisions[i].needs_entry]
        max_length = max((len(checks[index].entry or "") for index in indexes), default=1)
        for batch in batched(indexes, max(_MAX_ENTRY_CHARACTERS // max_length, 1), strict=False):
            completed = await self._fetch_batch([checks[index] for index in batch])
            for index, decision in zip(batch, completed, strict=True):
                decisions[index] = decision
        return decisions

    async def _fetch_batch(
        self, checks: Sequence[ToolCheck], exclude: set[str] | None = None
    ) -> list[ToolDecision]:
        tools = [check.model_dump(exclude=exclude, exclude_defaults=True) for check in checks]
        body = {"tools": tools}
        response = await self._registry.request(
            "POST", "/tools/check", json=body, timeout=_REQUEST_TIMEOUT_SECONDS
        )
        try:
            decisions = ToolCheckResponse.model_validate(response).decisions
        except ValidationError:
            raise BadReply("the response to /tools/check has no valid `decisions`") from None
        if len(decisions) != len(checks):
            raise BadReply(f"/tools/check returned {len(decisions)} of {len(checks)} decisions")
        return decisions

    async def _check_entry_revocation(self, check: ToolCheck) -> ToolDecision:
        """Return the decision of a registry that governs whole entries only."""
        subject = RevocationSubject(check.identifier, check.version, check.digests, check.keys)
        result = await check_revocation(self._registry, subject)
        if result.outcome == "incomplete":
            raise Unavailable(result.detail)
        revoked = result.detail if result.is_blocking else None
        return ToolDecision(served=True, revoked=revoked, denied={}, confirm={}, entry_confirm=[])
