"""Checks of version selection (ARD sections 4.6 and 5.3.2)."""

from collections import Counter, defaultdict

from ardor.catalog.findings import Finding
from ardor.catalog.serialization import Json
from ardor.catalog.versions import is_semver, select_latest_entry
from ardor.catalog.wire import MAX_PAGE_SIZE
from ardor.evaluate.conformance import findings
from ardor.evaluate.conformance.findings import FindingStream
from ardor.evaluate.conformance.probe import ProbeResponse, RegistryProbe


async def check_versions(
    probe: RegistryProbe, text: str, reference: ProbeResponse
) -> FindingStream:
    """Compare `reference`, the results of a search for `text`, with the registry's list."""
    for identifier, count in Counter(identifier for identifier, _ in reference.keys).most_common(1):
        if count > 1:
            yield findings.VERSION_SELECTION.create_finding(
                "", f"{identifier} is returned {count} times by a search without a `version` key"
            )
    listing = await probe.list_entries(pageSize=MAX_PAGE_SIZE)
    if listing.page_token:  # a later page may have other versions of any identifier
        return
    items_by_identifier: dict[str, dict[str, Json]] = defaultdict(dict)
    for (identifier, version), item in zip(listing.keys, listing.entries, strict=True):
        items_by_identifier[identifier][version] = item
    result_findings = (
        _check_result(result, items_by_identifier[identifier])
        for (identifier, _), result in zip(reference.keys, reference.entries, strict=True)
    )
    finding = next(filter(None, result_findings), None)
    if finding := finding or await _check_version_filter(probe, text, reference):
        yield finding


def _check_result(result: Json, items_by_version: dict[str, Json]) -> Finding | None:
    """Check `result` against the listed versions of its identifier."""
    identifier, version = result.get("identifier"), str(result.get("version", ""))
    if items_by_version and not version and "" not in items_by_version:
        return findings.VERSION_MEMBERS.create_finding("", f"{identifier} has no `version`")
    if "updatedAt" in items_by_version.get(version, ()) and "updatedAt" not in result:
        return findings.VERSION_MEMBERS.create_finding("", f"{identifier} has no `updatedAt`")
    if version in items_by_version and all(map(is_semver, items_by_version)):
        latest_version = str(select_latest_entry([*items_by_version.values()])["version"])
        if latest_version.partition("+")[0] != version.partition("+")[0]:
            return findings.VERSION_SELECTION.create_finding(
                "", f"{identifier} is returned at {version}, but {latest_version} is listed"
            )
    return None


async def _check_version_filter(
    probe: RegistryProbe, text: str, reference: ProbeResponse
) -> Finding | None:
    if key := next((key for key in reference.keys if key[1]), None):
        response = await probe.send_search(text, {"version": [key[1]]}, pageSize=MAX_PAGE_SIZE)
        if key not in response.keys and not response.page_token:
            return findings.VERSION_SELECTION.create_finding(
                "", f"{key[0]} is missing when the filter names its version, {key[1]}"
            )
    return None
