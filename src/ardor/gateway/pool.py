"""A pool of objects that are created on first use, shared, and closed when idle."""

import asyncio
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Protocol


class Closeable(Protocol):
    async def aclose(self) -> None: ...


@dataclass(eq=False, slots=True)
class _PoolItem[T]:
    value: T
    user_count: int = 0
    idle_timer: asyncio.TimerHandle | None = None


class IdlePool[T: Closeable]:
    """Holds one object per key, and closes it `idle_seconds` after its last use."""

    def __init__(self, idle_seconds: float) -> None:
        self._idle_seconds = idle_seconds
        self._items: dict[Hashable, _PoolItem[T]] = {}
        self._open_items: set[_PoolItem[T]] = set()
        """Those of `_items`, and the discarded ones that are still in use."""
        self._closing_tasks: set[asyncio.Task[None]] = set()

    def __contains__(self, key: Hashable) -> bool:
        return key in self._items

    @contextmanager
    def lease_value(self, key: Hashable, create_value: Callable[[], T]) -> Iterator[T]:
        """Yield the object of `key`, which stays open until the block ends."""
        if not (item := self._items.get(key)):
            item = self._items[key] = _PoolItem(create_value())
            self._open_items.add(item)
        if item.idle_timer:
            item.idle_timer.cancel()
        item.user_count += 1
        try:
            yield item.value
        finally:
            item.user_count -= 1
            if not item.user_count:
                delay_seconds = self._idle_seconds if self._items.get(key) is item else 0
                loop = asyncio.get_running_loop()
                item.idle_timer = loop.call_later(delay_seconds, self._expire_item, key, item)

    def discard_value(self, key: Hashable, value: T) -> None:
        """Give later leases of `key` a new object. The leased `value` closes after its last use."""
        if (item := self._items.get(key)) and item.value is value:
            del self._items[key]

    async def aclose(self) -> None:
        self._items.clear()
        for item in list(self._open_items):
            self._close_item(item)
        await asyncio.gather(*self._closing_tasks)

    def _expire_item(self, key: Hashable, item: _PoolItem[T]) -> None:
        self.discard_value(key, item.value)
        self._close_item(item)

    def _close_item(self, item: _PoolItem[T]) -> None:
        if item in self._open_items:
            self._open_items.remove(item)
            task = asyncio.create_task(item.value.aclose())
            self._closing_tasks.add(task)
            task.add_done_callback(self._closing_tasks.discard)
