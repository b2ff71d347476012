"""Checks of term keys, path keys and facets (ARD sections 5.3.1 and 5.3.3)."""

import json
from collections import Counter
from collections.abc import AsyncIterator, Iterator

from ardor.catalog.filters import (
    FieldValues,
    extract_field_values,
    is_filter_match,
    parse_conditions,
)
from ardor.catalog.findings import Finding
from ardor.catalog.identifier import parse_identifier
from ardor.catalog.serialization import Json, get_first_text, to_object, to_objects
from ardor.catalog.wire import MAX_PAGE_SIZE
from ardor.errors import InvalidArgument
from ardor.evaluate.conformance import findings
from ardor.evaluate.conformance.findings import FindingStream
from ardor.evaluate.conformance.probe import (
    ABSENT_VALUE,
    DEFAULT_PAGE_SIZE,
    ProbeResponse,
    RegistryProbe,
)

_MALFORMED_KEYS = ("$", "$['type'", "$.acme:tier")


async def check_filters(probe: RegistryProbe, text: str, reference: ProbeResponse) -> FindingStream:
    target = next(
        (entry for entry in reference.entries[:DEFAULT_PAGE_SIZE] if entry.get("tags")), None
    )
    target = target or next(iter(reference.entries), {})
    if not _extract_fields(target):
        yield findings.UNTESTED.create_finding(
            "", "no search returned an entry with a `type`, so filters are not checked"
        )
        return
    for filter in _iter_term_filters(target):
        if finding := await _check_filter(probe, text, target, filter):
            yield finding
    async for violation in _iter_path_key_violations(probe, text, target):
        yield findings.PATH_KEY.create_finding("", violation)
    for key in _MALFORMED_KEYS:
        if (status := (await probe.send_search(text, {key: [target["type"]]})).status) != 400:
            finding_type = findings.PATH_KEY if status == 200 else findings.ERROR_STATUS
            yield finding_type.create_finding("", f"the malformed key {key} gets status {status}")


async def _check_filter(
    probe: RegistryProbe, text: str, target: Json, filter: Json
) -> Finding | None:
    """Return a finding if a result does not match `filter`, or `target` does and is missing."""
    response = await probe.send_search(text, filter, pageSize=MAX_PAGE_SIZE)
    conditions, filter_json = parse_conditions(filter), json.dumps(filter)
    for entry in response.entries:
        if (values := _extract_fields(entry)) and not is_filter_match(values, conditions):
            return findings.FILTER_ADMITS.create_finding(
                "", f"{entry['identifier']} is returned for the filter {filter_json}"
            )
    identifier = target["identifier"]
    if is_filter_match(_extract_fields(target), conditions) and identifier not in dict(
        response.keys
    ):
        outcome = "is missing" if response.status == 200 else f"gets status {response.status}"
        return findings.FILTER_DROPS.create_finding(
            "", f"{identifier} {outcome} with the filter {filter_json}"
        )
    return None


async def _iter_path_key_violations(
    probe: RegistryProbe, text: str, target: Json
) -> AsyncIterator[str]:
    media_type = target["type"]
    filters: list[Json] = [{"$.type": [media_type]}, {"$['type']": [ABSENT_VALUE]}]
    if tag := _get_last_tag(target):
        filters += [{"$.tags[*]": [tag]}, {"$.tags": [tag]}]
    for filter in filters:
        if finding := await _check_filter(probe, text, target, filter):
            yield finding.message
    # A key outside the profile may be rejected, but may not be given another meaning.
    response = await probe.send_search(text, {"$..type": [media_type]}, pageSize=MAX_PAGE_SIZE)
    if response.status != 400 and target["identifier"] not in dict(response.keys):
        yield "the key $..type is neither rejected with status 400 nor evaluated"


def _iter_term_filters(entry: Json) -> Iterator[Json]:
    """Yield filters that `entry` matches, and filters that no entry matches."""
    media_type, absent_type = entry["type"], f"application/{ABSENT_VALUE}"
    yield {"type": [media_type]}
    yield {"type": media_type}
    yield {"type": [absent_type]}
    yield {"type": [absent_type, media_type, f"{absent_type}-either"]}
    if publisher := parse_identifier(entry["identifier"]).publisher:
        yield {"publisher": [publisher]}
    yield {"type": [media_type], "publisher": [f"{ABSENT_VALUE}.example"]}
    yield {f"metadata.{ABSENT_VALUE}": [ABSENT_VALUE]}
    if tag := _get_last_tag(entry):
        yield {"type": [media_type], "tags": [tag]}


def _get_last_tag(entry: Json) -> str | None:
    tags = entry.get("tags")
    return tags[-1] if isinstance(tags, list) and tags and isinstance(tags[-1], str) else None


def _extract_fields(result: Json) -> FieldValues:
    """Return an empty set for a result that is too incomplete to check."""
    try:
        is_complete = get_first_text(result.get("identifier")) and get_first_text(
            result.get("type")
        )
        return extract_field_values(result) if is_complete else set()
    except InvalidArgument, RecursionError:
        return set()


async def check_explore(probe: RegistryProbe, text: str, reference: ProbeResponse) -> FindingStream:
    """Check the facet of a path key against `reference`, the results of a search for `text`."""
    status, body = await probe.send_explore(text, "$.type")
    if status == 501:  # Explore is optional.
        return
    facet = to_object(to_object(body.get("facets")).get("$.type"))
    if status != 200 or not isinstance(facet.get("buckets"), list):
        yield findings.EXPLORE.create_finding(
            "", f"a facet on $.type gets status {status} and no list of `buckets`"
        )
    elif not reference.page_token and len(reference.entries) < MAX_PAGE_SIZE:
        expected = Counter(get_first_text(entry.get("type")) for entry in reference.entries)
        for bucket in to_objects(facet["buckets"]):
            value = get_first_text(bucket.get("value"))
            if bucket.get("count", expected[value]) != expected[value]:
                yield findings.EXPLORE.create_finding(
                    "",
                    f"the count of {value} is {bucket['count']}, "
                    f"but the same search has {expected[value]} such results",
                )
                return
