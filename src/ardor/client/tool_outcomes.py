"""Sends the outcomes of tool calls to a registry's audit trail, in background batches."""

import asyncio
import logging
from collections import deque
from itertools import islice

from ardor.catalog.tool_calls import MAX_BATCH_SIZE, ToolOutcome
from ardor.client.connection import RegistryConnection
from ardor.client.errors import RouteNotFound, Unsupported
from ardor.errors import ArdorError, HostUnreachable, Unavailable

MAX_QUEUED_OUTCOMES = 10_000
_BATCH_DELAY_SECONDS = 0.25
_RETRY_DELAY_SECONDS = 5
_REQUEST_TIMEOUT_SECONDS = 5

log = logging.getLogger("ardor.client")


class ToolOutcomeQueue:
    def __init__(self, registry: RegistryConnection) -> None:
        self._registry = registry
        self._outcomes: deque[ToolOutcome] = deque()
        self._flush_lock = asyncio.Lock()
        self._flush_task: asyncio.Task[None] | None = None

    @property
    def is_full(self) -> bool:
        return len(self._outcomes) >= MAX_QUEUED_OUTCOMES

    def add_outcome(self, outcome: ToolOutcome) -> None:
        """Queue `outcome`. A full queue drops a refusal, but keeps the outcome of a call."""
        if self.is_full and outcome.outcome == "refused":
            return log.warning("The audit queue is full; a refusal of %r is dropped", outcome.tool)
        self._outcomes.append(outcome)
        if self._flush_task is None or self._flush_task.done():
            self._flush_task = asyncio.create_task(self._flush_until_empty())

    async def flush_outcomes(self) -> bool:
        """Send the queue. Return False if the registry is unavailable and outcomes remain."""
        async with self._flush_lock:
            while batch := list(islice(self._outcomes, MAX_BATCH_SIZE)):
                body = {"outcomes": [outcome.model_dump(exclude_none=True) for outcome in batch]}
                try:
                    await self._registry.request(
                        "POST", "/tools/outcomes", json=body, timeout=_REQUEST_TIMEOUT_SECONDS
                    )
                except Unavailable, HostUnreachable:
                    return False
                except RouteNotFound, Unsupported:  # this registry keeps no record of tool calls
                    pass
                except ArdorError as error:
                    url = self._registry.url
                    log.warning("%s rejected %d outcomes: %r", url, len(batch), str(error))
                for _ in batch:
                    self._outcomes.popleft()
        return True

    async def aclose(self) -> None:
        """Send the queue for the last time, and log the number of outcomes that are lost."""
        try:
            if not await self.flush_outcomes():
                url, count = self._registry.url, len(self._outcomes)
                log.warning("%s is unavailable; %d outcomes were not recorded", url, count)
        finally:
            if self._flush_task:
                self._flush_task.cancel()

    async def _flush_until_empty(self) -> None:
        await asyncio.sleep(_BATCH_DELAY_SECONDS)
        while not await self.flush_outcomes():
            await asyncio.sleep(_RETRY_DELAY_SECONDS)
