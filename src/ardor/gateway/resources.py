"""Resolves identifiers to verified resources, for one caller."""

import asyncio
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from cachetools import LRUCache

from ardor.catalog.serialization import Json, get_object
from ardor.client.api import AsyncClient
from ardor.client.gate import AsyncGate, RevocationSubject, check_revocation
from ardor.client.lock_file import LockFile, Pin, look_up_pinned_entry
from ardor.client.resource import GateRefusal, Resource
from ardor.client.responses import Result
from ardor.client.tool_gate import MAX_DECISION_AGE_SECONDS
from ardor.errors import ArdorError, NotFound
from ardor.trust.verdict import Check

_MAX_CACHED_RESOURCES = 256


class VerifiedResource(NamedTuple):
    resource: Resource
    pin: Pin | None
    """Its pin in the lock file, if it has one."""


class _CacheItem:
    def __init__(self) -> None:
        self.lock = asyncio.Lock()
        self.value: VerifiedResource | None = None
        self.looked_up_at = 0.0


class ResourceCache:
    """Looks an entry up again after under a second, and verifies it again only if it changed.

    An entry that is pinned in `lock_file` is used at its pinned version, and must match its pin.
    """

    def __init__(
        self, gate: AsyncGate, lock_file: Path, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._gate, self._lock_file, self._clock = gate, lock_file, clock
        self._items = LRUCache[str, _CacheItem](_MAX_CACHED_RESOURCES)

    async def get_resource(self, registry: AsyncClient, identifier: str) -> VerifiedResource:
        """Return `identifier` as `registry` serves it. Raises `GateRefusal` or `NotFound`."""
        item = self._items.setdefault(identifier, _CacheItem())
        oldest_time = self._clock() - MAX_DECISION_AGE_SECONDS
        async with item.lock:
            if not item.value or item.looked_up_at < oldest_time:
                start_time = self._clock()
                item.value = await self._load_resource(registry, identifier, item.value)
                item.looked_up_at = start_time
            return item.value

    async def _load_resource(
        self, registry: AsyncClient, identifier: str, previous: VerifiedResource | None
    ) -> VerifiedResource:
        pin = LockFile(self._lock_file).pins.get(identifier)
        entry = await _look_up_entry(registry, identifier, pin)
        if (
            previous
            and previous.pin == pin
            and _is_same_entry(previous.resource.result.entry, entry)
        ):
            return previous
        resource = await self._gate.check(Result(entry, registry.url))
        if pin and (changes := list(pin.iter_changes(Pin.from_report(resource)))):
            checks = (Check(f"pin in {self._lock_file.name}", "failed", item) for item in changes)
            raise GateRefusal(identifier, checks)
        return VerifiedResource(resource, pin)


async def _look_up_entry(registry: AsyncClient, identifier: str, pin: Pin | None) -> Json:
    version = pin.version if pin else ""
    try:
        if pin:
            return await look_up_pinned_entry(registry, identifier, pin)
        return await registry.lookup(identifier)
    except NotFound:  # A revoked entry is not served, so ask for the reason.
        check = await check_revocation(registry, RevocationSubject(identifier, version))
        if check.outcome != "failed":
            raise
    except ArdorError as error:
        detail = f"{registry.url} cannot tell if it is revoked: {error}"
        check = Check("revocation", "incomplete", detail)
    raise GateRefusal(identifier, [check])


def _is_same_entry(first: Json, second: Json) -> bool:
    def remove_check_time(entry: Json) -> Json:
        return entry | {"ardor": get_object(entry, "ardor") | {"checkedAt": None}}

    return remove_check_time(first) == remove_check_time(second)
