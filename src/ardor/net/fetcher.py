"""The HTTP client for every URL that a catalog or a registry refers to.

- Requests use HTTPS and go to public addresses only. The address that is actually dialed is
  checked, for every redirect too.
- The exceptions are `allow_networks` and the origin of a user-supplied URL.
- A credential is sent only to its own origin.
- A cross-origin redirect drops both the credential and the exception for the user-supplied origin,
  so that a third party cannot choose what is fetched with them.
- The redirect count, the decompressed size and the total time are bounded.
"""

import asyncio
import re
import ssl
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractAsyncContextManager, aclosing, contextmanager, nullcontext
from dataclasses import dataclass
from email.utils import mktime_tz, parsedate_tz
from typing import NamedTuple, Self, override

import httpx2

from ardor import __version__
from ardor.errors import FetchRefused, HostUnreachable, format_truncated
from ardor.net.addresses import DEFAULT_PORTS, get_origin, is_localhost, parse_ip_address, parse_url
from ardor.net.settings import FetchSettings
from ardor.net.transport import ConnectionPools, GuardedTransport, Resolver

_DEFAULT_HEADERS = {
    "User-Agent": f"Ardor/{__version__}",
    "Accept": "*/*",
    "Accept-Encoding": "gzip",
}
_BEARER_TOKEN_PATTERN = re.compile(r"[!-~]+")
_DOCUMENT_TYPE_PATTERN = re.compile(r"$|application/|binary/|text/(?!event-stream)")
_JSON_PREAMBLE_BYTES = b"\xef\xbb\xbf \t\r\n"  # a byte-order mark and whitespace
_MAX_RETRY_AFTER_DIGITS = 12
_MAX_ERROR_LENGTH = 300


class Credential(NamedTuple):
    """A bearer token that is sent only to `origin`."""

    origin: str
    token: str

    @override
    def __repr__(self) -> str:
        return f"Credential({self.origin!r}, token hidden)"


@dataclass(frozen=True, slots=True)
class HttpResponse:
    url: str
    """The final URL, after any redirects."""
    status: int
    headers: httpx2.Headers
    content: bytes
    redirects: tuple[str, ...] = ()
    """The URLs that responded with a redirect, in order."""

    @property
    def retry_after(self) -> float | None:
        """The delay in seconds that `Retry-After` requests, or None if it is absent or invalid."""
        value = self.headers.get("retry-after", "").strip()
        if value.isascii() and value.isdigit():
            return float(value[:_MAX_RETRY_AFTER_DIGITS])
        try:
            date = parsedate_tz(value)
            return date and max(mktime_tz(date) - time.time(), 0)
        except ValueError, OverflowError:
            return None


class Fetcher:
    """A guarded HTTP client, bound to the event loop on which it is first used."""

    def __init__(self, settings: FetchSettings | None = None) -> None:
        self.settings = settings or FetchSettings()
        self.resolver = Resolver(self.settings)
        self._pools = ConnectionPools(self.settings, self.resolver)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        await self._pools.aclose()

    def create_transport(
        self, *, user_supplied_url: str | None = None
    ) -> httpx2.AsyncBaseTransport:
        """Create a transport that applies the address checks to an SDK's HTTP client.

        That client must set its own size and time limits. See `fetch_url` for `user_supplied_url`.
        """
        return GuardedTransport(self._pools, user_supplied_url and get_origin(user_supplied_url))

    def is_skipped_offline(self, url: str) -> bool:
        """Return True if offline mode prevents `url` from being resolved."""
        if not self.resolver.is_disabled:
            return False
        try:
            parsed = parse_url(url)
        except FetchRefused:
            return False
        port = parsed.port or DEFAULT_PORTS[parsed.scheme]
        host, _ = self._pools.dialers[False].get_route(parsed.raw_host.decode(), port)
        return not (is_localhost(host) or parse_ip_address(host))

    async def fetch_url(
        self,
        url: str,
        *,
        max_bytes: int,
        method: str = "GET",
        headers: Mapping[str, str] | None = None,
        content: bytes | None = None,
        credential: Credential | None = None,
        user_supplied_url: str | None = None,
        timeout: float | None = None,
        on_redirect: Callable[[str], None] | None = None,
        throttle: Callable[[str], AbstractAsyncContextManager[object]] = nullcontext,
    ) -> HttpResponse:
        """Send a request to `url` and return the response, whatever its status.

        Args:
            max_bytes: Limit on the decompressed body.
            user_supplied_url: A URL from the user, whose origin may be private or plain HTTP.
            timeout: Total seconds, including redirects. The default is `fetch.timeout_seconds`.
            on_redirect: Called with each redirect target first. May raise `FetchRefused`.
            throttle: Returns a context manager that is held during the request to each URL.
                The wait to enter it does not count toward `timeout`.

        Raises:
            FetchRefused: A check on the URL, address, redirect or content type failed.
            HostUnreachable: The request failed, timed out or exceeded `max_bytes`.
        """
        target = parse_url(url)
        exempt_origin = user_supplied_url and get_origin(user_supplied_url)
        remaining_seconds = timeout_seconds = timeout or self.settings.timeout_seconds
        redirects: list[str] = []
        with _convert_transport_errors(lambda: target.host, timeout_seconds):
            request_headers = _build_headers(target, headers, credential)
            while len(redirects) <= self.settings.max_redirects:
                request = httpx2.Request(method, target, headers=request_headers, content=content)
                async with throttle(url := str(target)), asyncio.timeout(remaining_seconds):
                    start_time = time.monotonic()
                    response = await self._pools.send_request(request, exempt_origin)
                    async with aclosing(response):
                        body = await _read_body(response, max_bytes)
                    remaining_seconds -= time.monotonic() - start_time
                if not _is_followable_redirect(response, method):
                    status = response.status_code
                    return HttpResponse(url, status, response.headers, body, tuple(redirects))
                redirects.append(url)
                target = _resolve_redirect(target, response.headers["location"])
                if get_origin(target) != get_origin(url):
                    exempt_origin = None
                    request_headers.pop("Authorization", None)
                    request_headers.pop("Cookie", None)
                if on_redirect:
                    on_redirect(str(target))
        raise FetchRefused(
            f"more redirects than fetch.max_redirects ({self.settings.max_redirects})"
        )

    async def fetch_status(
        self,
        method: str,
        url: str,
        headers: Mapping[str, str] | None = None,
        content: bytes | None = None,
        *,
        is_user_supplied: bool = False,
        timeout: float | None = None,
    ) -> int:
        """Send one request, and return its status without reading the body or following a redirect.

        Raises as `fetch_url` does.
        """
        target = parse_url(url)
        request = httpx2.Request(
            method, target, headers=_build_headers(target, headers, None), content=content
        )
        timeout_seconds = timeout or self.settings.timeout_seconds
        with _convert_transport_errors(lambda: target.host, timeout_seconds):
            async with asyncio.timeout(timeout_seconds):
                exempt_origin = get_origin(target) if is_user_supplied else None
                response = await self._pools.send_request(request, exempt_origin)
                await response.aclose()
        return response.status_code


@contextmanager
def _convert_transport_errors(
    get_host: Callable[[], str], timeout_seconds: float
) -> Iterator[None]:
    """Raise `HostUnreachable` for a timeout or a transport error. A redirect changes the host."""
    try:
        yield
    except TimeoutError:
        raise HostUnreachable(
            f"{get_host()} sent no complete response within {timeout_seconds:g} s"
        ) from None
    except (httpx2.HTTPError, OSError, UnicodeError) as error:
        raise HostUnreachable(f"{get_host()}: {_describe_error(error)}") from None


def _build_headers(
    url: httpx2.URL, extra_headers: Mapping[str, str] | None, credential: Credential | None
) -> httpx2.Headers:
    headers = httpx2.Headers(_DEFAULT_HEADERS)
    headers.update(extra_headers)
    if credential and get_origin(credential.origin) == get_origin(url):
        if not _BEARER_TOKEN_PATTERN.fullmatch(token := credential.token.strip()):
            raise FetchRefused(
                f"the token for {url.host} is empty, or has whitespace or a non-ASCII character"
            )
        headers["Authorization"] = f"Bearer {token}"
    return headers


def _is_followable_redirect(response: httpx2.Response, method: str) -> bool:
    keeps_method = method in ("GET", "HEAD") or response.status_code in (307, 308)
    return keeps_method and response.has_redirect_location


def _resolve_redirect(url: httpx2.URL, location: str) -> httpx2.URL:
    try:
        target = parse_url(url.join(location))
    except httpx2.InvalidURL, ValueError:
        raise FetchRefused(
            f"{url.host} redirects to {format_truncated(location)}, which is not a valid URL"
        ) from None
    if url.scheme == "https" and target.scheme != "https":
        raise FetchRefused(
            f"{url.host} redirects from HTTPS to plain HTTP, which no setting allows"
        )
    return target


async def _read_body(response: httpx2.Response, max_bytes: int) -> bytes:
    """Return the decompressed body. An error response over `max_bytes` yields no bytes.

    A JSON object is read whatever its media type, as ARD §5.1 requires for a manifest.
    """
    media_type = response.headers.get("content-type", "").strip().lower()
    requires_json = response.is_success and not _DOCUMENT_TYPE_PATTERN.match(media_type)
    if "," in response.headers.get("content-encoding", ""):
        raise FetchRefused("the response is compressed more than once, which no setting allows")
    chunks, size = [], 0
    async with aclosing(response.aiter_bytes()) as stream:  # decompresses 1 MiB at a time
        async for chunk in stream:
            if requires_json and (start := chunk.lstrip(_JSON_PREAMBLE_BYTES)):
                if not start.startswith(b"{"):
                    raise FetchRefused(
                        f"the response type {format_truncated(media_type)} is not a document "
                        "type, and no setting allows it"
                    )
                requires_json = False
            size += len(chunk)
            if size > max_bytes:
                if response.is_success:
                    raise HostUnreachable(f"the response is over the limit of {max_bytes:,} bytes")
                return b""
            chunks.append(chunk)
    return b"".join(chunks)


def _describe_error(error: Exception) -> str:
    reason = str(error)[:_MAX_ERROR_LENGTH] or "the connection was closed early"
    if _is_certificate_error(error):
        return f"{reason}; to trust a private certificate authority, set [fetch] ca_file"
    return reason


def _is_certificate_error(error: BaseException) -> bool:
    """Return True if `error` or an exception in its chain is a failed certificate verification."""
    if isinstance(error, ssl.SSLCertVerificationError):
        return True
    cause = error.__cause__ or error.__context__
    return cause is not None and _is_certificate_error(cause)
