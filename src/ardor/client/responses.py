"""Lenient parsing of registry URLs and responses, with no I/O. Invalid items are skipped."""

import codecs
import math
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple
from urllib.parse import urljoin, urlsplit

import msgspec
from pydantic import ValidationError

from ardor import errors
from ardor.catalog import wire
from ardor.catalog.identifier import parse_identifier
from ardor.catalog.serialization import (
    Json,
    filter_objects,
    get_distinct_texts,
    get_string,
    to_list,
    to_object,
)
from ardor.client.errors import BadReply, RouteNotFound, Unsupported
from ardor.errors import ArdorError, InvalidArgument, NotFound, format_truncated
from ardor.net.fetcher import HttpResponse

MAX_WEAK_RESULTS = 3
_MAX_ERROR_MESSAGE_LENGTH = 2000
_ERROR_TYPES_BY_STATUS: dict[int, type[ArdorError]] = {
    401: errors.Unauthenticated,
    403: errors.PermissionDenied,
    404: NotFound,
    405: Unsupported,
    501: Unsupported,
}


class SearchReference(NamedTuple):
    """The audit record of a search, to which an outcome can be appended."""

    registry: str
    id: str


@dataclass(frozen=True, slots=True)
class Result:
    """One search result."""

    entry: Json
    """The unverified entry as received. Only `identifier` is guaranteed to be present."""
    registry: str = ""
    """The base URL of the registry that returned it."""
    searches: tuple[SearchReference, ...] = ()
    """The recorded searches that led to it: for a referred result, the home registry's too."""

    @property
    def identifier(self) -> str:
        return str(self.entry["identifier"])

    @property
    def display_name(self) -> str:
        return get_string(self.entry, "displayName") or self.identifier

    @property
    def type(self) -> str:
        return get_string(self.entry, "type", "mediaType")

    @property
    def version(self) -> str:
        return get_string(self.entry, "version")

    @property
    def description(self) -> str:
        """The entry's description, or else its artifact's if the registry supplied that."""
        annotations = to_object(self.entry.get("ardor"))
        return get_string(self.entry, "description") or get_string(
            annotations, "artifactDescription"
        )

    @property
    def source(self) -> str:
        """The registry that the response names as the origin of this result."""
        return get_string(self.entry, "source") or self.registry

    @property
    def score(self) -> int:
        """Relevance (not trust) from 0 to 100, or 0 if the registry gave no score."""
        return round(min(_parse_non_negative_number(self.entry.get("score")) or 0, 100))

    @property
    def match(self) -> wire.Match | None:
        """`weak` if it probably does not serve the query. None if the registry does not say."""
        match = to_object(self.entry.get("ardor")).get("match")
        return match if match in ("strong", "weak") else None

    @property
    def tools(self) -> tuple[str, ...]:
        """The names of its best tools for the query, best first."""
        return get_distinct_texts(to_list(to_object(self.entry.get("ardor")).get("tools")))


class Referral(NamedTuple):
    """Another registry to search. `entry` is the referrer's unverified description of it."""

    url: str
    entry: Json

    @property
    def search_url(self) -> str:
        """The search endpoint, which is the URL of `entry` as it is written, made absolute."""
        path = urlsplit(get_string(self.entry, "url").strip()).path
        return self.url + path.removeprefix(path.rstrip("/").removesuffix("/search"))


@dataclass(frozen=True, slots=True)
class Page:
    """One page of search results."""

    results: list[Result]
    referrals: list[Referral] = field(default_factory=list)
    page_token: str | None = None
    search_id: str | None = None
    partial: tuple[str, ...] = ()
    """The upstream or referred registries whose results are missing."""
    raw: Json = field(default_factory=dict, repr=False)
    searches: tuple[SearchReference, ...] = field(default=(), repr=False)


@dataclass(frozen=True, slots=True)
class ToolPage:
    """One page of tools."""

    results: list[wire.ToolResult]
    page_token: str | None = None
    search_id: str | None = None
    searches: tuple[SearchReference, ...] = field(default=(), repr=False)


def trim_weak_results[R: (Result, wire.ToolResult)](results: Iterable[R]) -> list[R]:
    """Return `results` without the weak matches after the first `MAX_WEAK_RESULTS`."""
    weak_counter = count(1)
    return [
        result
        for result in results
        if result.match != "weak" or next(weak_counter) <= MAX_WEAK_RESULTS
    ]


def has_possible_match(results: Iterable[Result | wire.ToolResult]) -> bool:
    """Return True if any of `results` is not a weak match."""
    return any(result.match != "weak" for result in results)


def normalize_base_url(url: str) -> str:
    """Return the base URL, without a trailing slash, of a registry or its search endpoint.

    Raises `InvalidArgument` unless `url` is an HTTP or HTTPS URL without credentials or a query.
    """
    try:
        parts = urlsplit(url.strip())
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid:
        raise InvalidArgument(
            f"{format_truncated(url)} is not a registry's URL, like https://ard.example"
        )
    if "@" in parts.netloc or parts.query:
        raise InvalidArgument(
            "a registry's URL must have no password or query; pass a token instead"
        )
    path = parts.path.rstrip("/").removesuffix("/search")
    return f"{parts.scheme}://{parts.netloc.lower()}{path}"


def read_json(response: HttpResponse) -> Any:
    """Decode the body of `response`. Raises `BadReply` if it is not JSON."""
    try:
        return msgspec.json.decode(response.content.removeprefix(codecs.BOM_UTF8))
    except ValueError, RecursionError:
        raise BadReply(f"{response.url} did not return JSON; is it an ARD registry?") from None


def read_page(body: Any, registry: str = "", headers: Mapping[str, str] | None = None) -> Page:
    """Parse a search response from the base URL `registry`. Raises `BadReply` if it is invalid."""
    headers = headers or {}
    search_id = headers.get(wire.SEARCH_ID_HEADER)
    searches = (SearchReference(registry, search_id),) if search_id else ()
    results = [Result(entry, registry, searches) for entry in _read_entries(body, "results")]
    candidates = (read_referral(entry, registry) for entry in filter_objects(body.get("referrals")))
    referrals = [referral for referral in candidates if referral]
    partial = tuple(headers.get(wire.PARTIAL_HEADER, "").replace(",", " ").split())
    return Page(results, referrals, _get_page_token(body), search_id, partial, body, searches)


def read_tool_page(
    body: Any, registry: str = "", headers: Mapping[str, str] | None = None
) -> ToolPage:
    """Parse a tool search response from `registry`. Raises `BadReply` if it has no `results`."""
    page, results = read_page(body, registry, headers), []
    for result in page.results:
        with suppress(ValidationError):
            results.append(wire.ToolResult.model_validate(result.entry))
    return ToolPage(results, page.page_token, page.search_id, page.searches)


def read_referral(entry: Json, referrer: str = "") -> Referral | None:
    """Return the registry that `entry` names, or None if its URL is invalid."""
    url = get_string(entry, "url")
    try:
        return Referral(normalize_base_url(urljoin(f"{referrer}/", url)), entry) if url else None
    except InvalidArgument, ValueError:
        return None


def read_list(body: Any) -> wire.ListResponse:
    """Parse a list response. Raises `BadReply` if it has no `items`."""
    items = _read_entries(body, "items")
    total = _parse_non_negative_number(body.get("total"))
    return wire.ListResponse.model_construct(
        items=items, total=None if total is None else int(total), page_token=_get_page_token(body)
    )


def read_facets(body: Any) -> wire.ExploreResponse:
    """Parse an explore response. Raises `BadReply` if it has no `facets`."""
    facets = body.get("facets") if isinstance(body, dict) else None
    if not isinstance(facets, dict):
        raise BadReply("the registry's response has no `facets`")
    return wire.ExploreResponse(
        facets={
            name: _read_facet(facet) for name, facet in facets.items() if isinstance(facet, dict)
        }
    )


def read_entry(body: Any) -> Json:
    """Parse a lookup response. Raises `BadReply` if it has no `identifier`."""
    if not (isinstance(body, dict) and get_string(body, "identifier")):
        raise BadReply("the registry's response is not an entry")
    return body


def get_identifier_key(identifier: str) -> str:
    """Return the comparison key of `identifier`, which is unchanged unless it is an ARD URN."""
    try:
        return parse_identifier(identifier).key
    except InvalidArgument:
        return identifier


def select_entry(entries: Iterable[Json], identifier: str, version: str | None) -> Json:
    """Return the entry of `identifier` at `version`, by default the latest, or raise `NotFound`."""
    key = get_identifier_key(identifier)
    versions = [entry for entry in entries if get_identifier_key(entry["identifier"]) == key]
    matches = [
        entry for entry in versions if not version or get_string(entry, "version") == version
    ]
    if not matches:
        raise NotFound(f"the registry has no {identifier} {version or ''}".rstrip())
    if len(matches) == 1:
        return matches[0]
    from ardor.catalog.versions import select_latest_entry

    return select_latest_entry(matches)


def read_error(response: HttpResponse) -> ArdorError:
    """Return the error for a response with an ARD error body, Problem Details, or only a status."""
    status, url = response.status, response.url.partition("?")[0]
    try:
        body = read_json(response)
    except BadReply:
        body = None
    body = to_object(body)
    message = get_string(body, "message", "detail", "error", "title")[:_MAX_ERROR_MESSAGE_LENGTH]
    if not (message and "errorCode" in body):
        message = f"{url} responded with status {status}" + (f": {message}" if message else "")
        if status == 404:
            return RouteNotFound(message)
    if status in (429, 502, 503, 504):
        error_type = errors.RateLimited if status == 429 else errors.Unavailable
        return error_type(message, response.retry_after or 0)
    return _ERROR_TYPES_BY_STATUS.get(
        status, InvalidArgument if 400 <= status < 500 else ArdorError
    )(message)


def _read_entries(body: Any, member: str) -> list[Json]:
    if not (isinstance(body, dict) and isinstance(body.get(member, False), list | None)):
        raise BadReply(f"the registry's response has no list of `{member}`")
    return [entry for entry in filter_objects(body[member]) if get_string(entry, "identifier")]


def _read_facet(facet: Json) -> wire.Facet:
    buckets = [
        wire.Bucket(
            value=_format_facet_value(bucket["value"]),
            count=int(_parse_non_negative_number(bucket.get("count")) or 0),
        )
        for bucket in filter_objects(facet.get("buckets"))
        if "value" in bucket
    ]
    return wire.Facet(
        buckets=buckets, other_count=int(_parse_non_negative_number(facet.get("otherCount")) or 0)
    )


def _format_facet_value(value: Any) -> str:
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()


def _get_page_token(body: Json) -> str | None:
    return get_string(body, "nextPageToken", "pageToken") or None


def _parse_non_negative_number(value: Any) -> float | None:
    """Return `value`, a number or a numeric string, if it is finite and not negative."""
    try:
        number = float(value)
    except TypeError, ValueError, OverflowError:
        return None
    return number if math.isfinite(number) and number >= 0 else None
