"""The blocking client, which runs the methods of `AsyncClient` through an anyio portal."""

import functools
import threading
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Mapping
from concurrent.futures import Future
from typing import Any, Concatenate, Protocol, Self, TypedDict, Unpack

import anyio
from anyio.from_thread import BlockingPortal

from ardor.client.api import AsyncClient
from ardor.net.settings import FetchSettings

_SHUTDOWN_TIMEOUT_SECONDS = 1
"""How long `close` waits for a task that cannot be cancelled, such as a read from stdin."""


class PortalThread:
    """A `BlockingPortal` in a daemon thread. Any other thread may call it, even from async code.

    anyio's `start_blocking_portal` joins its thread when it is garbage-collected, which would
    hang a program that exits without closing its client.
    """

    def __init__(self) -> None:
        started = Future[BlockingPortal]()

        async def run_portal() -> None:
            async with BlockingPortal() as portal:
                started.set_result(portal)
                await portal.sleep_until_stopped()

        self._thread = threading.Thread(
            target=anyio.run, args=(run_portal,), name="ardor", daemon=True
        )
        self._thread.start()
        self._portal = started.result()
        self.is_closed = False

    def run_coroutine[T](self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Run `coroutine` in the portal's thread, and return its result."""
        try:
            future: Future[T] = self._portal.start_task_soon(lambda: coroutine)
        except RuntimeError:
            coroutine.close()
            raise RuntimeError(
                "the client is closed, or was called from one of its callbacks"
            ) from None
        try:
            return future.result()
        finally:
            future.cancel()  # Stops the task after a KeyboardInterrupt.

    def close(self) -> None:
        self.run_coroutine(self._portal.stop(cancel_remaining=True))
        self.is_closed = True
        self._thread.join(_SHUTDOWN_TIMEOUT_SECONDS)


class BlockingWrapper[A](Protocol):
    """An object that holds an asynchronous object and the portal that runs its methods."""

    @property
    def aio(self) -> A: ...

    @property
    def loop(self) -> PortalThread: ...


def wrap_coroutine[A, **P, T](
    method: Callable[Concatenate[A, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[BlockingWrapper[A], P], T]:
    """Return a blocking version of the coroutine `method`, for a `BlockingWrapper`."""

    @functools.wraps(method)
    def call_method(self: BlockingWrapper[A], /, *args: P.args, **kwargs: P.kwargs) -> T:
        return self.loop.run_coroutine(method(self.aio, *args, **kwargs))

    return call_method


def wrap_async_iterator[A, **P, T](
    method: Callable[Concatenate[A, P], AsyncIterator[T]],
) -> Callable[Concatenate[BlockingWrapper[A], P], Iterator[T]]:
    """Return a blocking version of the asynchronous generator `method`."""

    @functools.wraps(method)
    def iter_items(self: BlockingWrapper[A], /, *args: P.args, **kwargs: P.kwargs) -> Iterator[T]:
        items = method(self.aio, *args, **kwargs)

        async def fetch_next() -> tuple[T, ...]:
            try:
                return (await anext(items),)
            except StopAsyncIteration:
                return ()

        while item := self.loop.run_coroutine(fetch_next()):
            yield from item

    return iter_items


class ClientOptions(TypedDict, total=False):
    """The keywords of `AsyncClient`, except `fetcher`, which is bound to another event loop."""

    retries: int
    timeout: float
    cache_seconds: float
    headers: Mapping[str, str] | None
    max_bytes: int


class Client:
    """The blocking version of `AsyncClient`, with the same arguments, methods and errors."""

    def __init__(
        self,
        url: str,
        token: str | None = None,
        fetch: FetchSettings | None = None,
        **options: Unpack[ClientOptions],
    ) -> None:
        self.aio = AsyncClient(url, token, fetch, **options)
        self.loop = PortalThread()

    @classmethod
    def discover(
        cls,
        domain: str,
        token: str | None = None,
        fetch: FetchSettings | None = None,
        **options: Unpack[ClientOptions],
    ) -> Self:
        """Return a client for the registry that the catalog of `domain` names."""
        client = cls.__new__(cls)
        client.loop = PortalThread()
        try:
            client.aio = client.loop.run_coroutine(
                AsyncClient.discover(domain, token, fetch, **options)
            )
        except BaseException:
            client.loop.close()
            raise
        return client

    search = wrap_coroutine(AsyncClient.search)
    search_tools = wrap_coroutine(AsyncClient.search_tools)
    search_all = wrap_async_iterator(AsyncClient.search_all)
    follow = wrap_coroutine(AsyncClient.follow)
    explore = wrap_coroutine(AsyncClient.explore)
    list = wrap_coroutine(AsyncClient.list)
    list_all = wrap_async_iterator(AsyncClient.list_all)
    lookup = wrap_coroutine(AsyncClient.lookup)
    fetch_artifact = wrap_coroutine(AsyncClient.fetch_artifact)
    list_versions = wrap_coroutine(AsyncClient.list_versions)
    request = wrap_coroutine(AsyncClient.request)

    @property
    def url(self) -> str:
        return self.aio.url

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if not self.loop.is_closed:
            self.loop.run_coroutine(self.aio.aclose())
            self.loop.close()
