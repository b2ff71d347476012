"""Checks a running registry against ARD v1.0: responses, paging, errors and federation.

Every request is read-only, and its data comes from what the registry itself returns.
"""

import asyncio
import json
from collections.abc import Awaitable, Callable, Iterator
from functools import partial

from ardor.catalog import media
from ardor.catalog.findings import Finding
from ardor.catalog.serialization import get_first_text, to_objects
from ardor.catalog.wire import MAX_PAGE_SIZE
from ardor.evaluate.conformance import findings
from ardor.evaluate.conformance.filters import check_explore, check_filters
from ardor.evaluate.conformance.findings import FindingStream
from ardor.evaluate.conformance.probe import (
    ABSENT_VALUE,
    DEFAULT_PAGE_SIZE,
    ProbeResponse,
    RegistryProbe,
)
from ardor.evaluate.conformance.versions import check_versions
from ardor.net.fetcher import Fetcher
from ardor.net.settings import FetchSettings

_FALLBACK_QUERIES = ("search data", "agent tool server", "weather forecast")
_CHECKED_PAGE_COUNT = 4
_LIST_PAGE_SIZE = 20
_MAX_QUOTED_SCORES = 20
# Queries are built from the names and descriptions of the first listed entries.
_SAMPLED_NAME_COUNT = 8
_SAMPLED_DESCRIPTION_COUNT = 3
_MAX_NAME_LENGTH = 100
_MAX_DESCRIPTION_LENGTH = 200


def check_registry(
    url: str, token: str | None = None, fetch_settings: FetchSettings | None = None
) -> list[Finding]:
    """Return the conformance findings for the registry at `url`, authenticating with `token`.

    Raises `FetchError` if it is unreachable. Must not be called from a running event loop.
    """

    async def collect_findings() -> list[Finding]:
        async with Fetcher(fetch_settings) as fetcher:
            return [finding async for finding in _run_checks(RegistryProbe(fetcher, url, token))]

    return asyncio.run(collect_findings())


async def _run_checks(probe: RegistryProbe) -> FindingStream:
    response = await probe.send_search(_FALLBACK_QUERIES[0])
    if response.status in (401, 403):
        yield findings.NEEDS_TOKEN.create_finding(
            "", f"a search is refused with status {response.status}"
        )
        return
    if response.status != 200 or not isinstance(response.body.get("results"), list):
        yield findings.NO_SEARCH.create_finding(
            "", f"a search gets status {response.status} and no list of `results`"
        )
        return
    list_response = await probe.list_entries(pageSize=_LIST_PAGE_SIZE)
    text, reference = await _find_broadest_search(probe, list_response)
    for finding in _check_response_shape(reference):
        yield finding
    checks = [
        _check_page_sizes(probe, text),
        _check_paging("search", partial(probe.send_search, text), reference),
        check_filters(probe, text, reference),
        check_explore(probe, text, reference),
        check_versions(probe, text, reference),
        _check_errors(probe, text),
        _check_federation(probe, text, reference),
    ]
    if list_response.status == 200:  # Listing is optional.
        checks.append(_check_paging("list", probe.list_entries, list_response))
    for check in checks:
        async for finding in check:
            yield finding


async def _find_broadest_search(
    probe: RegistryProbe, list_response: ProbeResponse
) -> tuple[str, ProbeResponse]:
    """Try several queries, and return the one with the most results and its response."""
    names = [
        get_first_text(entry.get("displayName"))[:_MAX_NAME_LENGTH]
        for entry in list_response.entries
    ]
    descriptions = [
        get_first_text(entry.get("description"))[:_MAX_DESCRIPTION_LENGTH]
        for entry in list_response.entries[:_SAMPLED_DESCRIPTION_COUNT]
    ]
    texts = dict.fromkeys(
        filter(
            str.strip, [" ".join(names[:_SAMPLED_NAME_COUNT]), *descriptions, *_FALLBACK_QUERIES]
        )
    )
    responses = [(text, await probe.send_search(text, pageSize=MAX_PAGE_SIZE)) for text in texts]
    return max(responses, key=lambda response: len(response[1].entries))


def _check_response_shape(response: ProbeResponse) -> Iterator[Finding]:
    if extra := sorted(response.body.keys() - {"results", "referrals", "pageToken"}):
        yield findings.RESPONSE_SHAPE.create_finding(
            "", f"a search response also has `{'`, `'.join(extra)}`"
        )
    scores = [entry.get("score") for entry in response.entries]
    if invalid_scores := [
        score for score in scores if type(score) is not int or not 0 <= score <= 100
    ]:
        yield findings.RESULT_SHAPE.create_finding(
            "", f"a result has the score {json.dumps(invalid_scores[0])}"
        )
    elif scores != sorted(scores, reverse=True):  # type: ignore[type-var]
        yield findings.RESULT_ORDER.create_finding(
            "", f"the scores are {scores[:_MAX_QUOTED_SCORES]}"
        )
    for member in ("identifier", "type", "source"):
        if not all(get_first_text(entry.get(member)) for entry in response.entries):
            yield findings.RESULT_SHAPE.create_finding("", f"a result has no `{member}`")
    if any((entry.get("url") is None) == ("data" not in entry) for entry in response.entries):
        yield findings.RESULT_SHAPE.create_finding(
            "", "a result does not have exactly one of `url` and `data`"
        )


async def _check_page_sizes(probe: RegistryProbe, text: str) -> FindingStream:
    for options, max_count in (
        ({}, DEFAULT_PAGE_SIZE),
        ({"pageSize": 1}, 1),
        ({"pageSize": 1000}, MAX_PAGE_SIZE),
    ):
        count = len((await probe.send_search(text, **options)).entries)
        if count > max_count:
            size = options.get("pageSize", "absent")
            yield findings.PAGE_SIZE.create_finding(
                "", f"a search whose `pageSize` is {size} has {count} results"
            )


async def _check_paging(
    operation: str, fetch_page: Callable[..., Awaitable[ProbeResponse]], reference: ProbeResponse
) -> FindingStream:
    if len(reference.keys) < 2:
        yield findings.UNTESTED.create_finding(
            "", f"no {operation} returned two entries, so its paging is not checked"
        )
        return
    size = 2 if len(reference.keys) > 2 else 1
    pages = [await fetch_page(pageSize=size)]
    while pages[-1].page_token and len(pages) < _CHECKED_PAGE_COUNT:
        pages.append(await fetch_page(pageSize=size, pageToken=pages[-1].page_token))
    paged_keys = [name for page in pages for name in page.keys]
    expected = reference.keys[: size * _CHECKED_PAGE_COUNT]
    if len(set(paged_keys)) < len(paged_keys):
        yield findings.PAGING.create_finding("", f"the pages of a {operation} repeat an entry")
    elif paged_keys[: len(expected)] != expected:
        yield findings.PAGING.create_finding(
            "", f"pages of {size} of a {operation} do not match one larger page"
        )


async def _check_errors(probe: RegistryProbe, text: str) -> FindingStream:
    responses = {
        "a body that is not JSON": await probe.post_search("{"),
        "a search without `text`": await probe.post_search('{"query": {}}'),
        "an unknown `federation`": await probe.send_search(text, federation=ABSENT_VALUE),
        "a `pageSize` that is not a number": await probe.send_search(text, pageSize="many"),
        "an invalid `pageToken`": await probe.send_search(text, pageToken=ABSENT_VALUE),
    }
    for invalid_request, (status, body) in responses.items():
        if status != 400:
            yield findings.ERROR_STATUS.create_finding(
                "", f"{invalid_request} gets status {status}"
            )
        elif body.get("errorCode") != "INVALID_ARGUMENT" or not get_first_text(body.get("message")):
            yield findings.ERROR_BODY.create_finding(
                "", f"{invalid_request} gets the body {json.dumps(body)}"
            )


async def _check_federation(
    probe: RegistryProbe, text: str, reference: ProbeResponse
) -> FindingStream:
    if reference.body.get("referrals"):
        yield findings.FEDERATION.create_finding(
            "", "a search with `federation` none has referrals"
        )
    for mode in ("referrals", "auto"):
        response = await probe.send_search(text, federation=mode, pageSize=MAX_PAGE_SIZE)
        if response.status != 200:
            yield findings.FEDERATION.create_finding(
                "", f"a search with `federation` {mode} gets status {response.status}"
            )
        elif mode == "referrals" and set(response.keys) != set(reference.keys):
            yield findings.FEDERATION.create_finding(
                "", "the results with `federation` referrals are not the local ones"
            )
        for referral in to_objects(response.body.get("referrals")):
            media_type = media.canonicalize_type(get_first_text(referral.get("type")))
            if media_type != media.REGISTRY or not get_first_text(referral.get("url")):
                yield findings.REFERRAL_SHAPE.create_finding(
                    "", "a referral lacks a `url`, or a registry's `type`"
                )
                return
