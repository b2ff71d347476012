"""A federated search selects one version of each identifier from local and upstream results."""

import asyncio

import pytest

from ardor.catalog import wire
from ardor.catalog.versions import strip_resolved_version
from tests.support.registry import READER, URL
from tests.support.upstreams import MockUpstream, create_flight_entry, open_forwarding_registry

IDENTIFIER = "urn:air:acme.example:flights"
PUBLISHER_MANIFEST = {"contributor": "did:web:acme.example", "subject": {"identifier": IDENTIFIER}}


def create_version(version, url="https://api.acme.example/flights.json", **members):
    return create_flight_entry("acme.example", version=version, url=f"{url}?{version}", **members)


@pytest.fixture
def search_versions(tmp_path, web):
    """Return a function that gives the version and authority of each result, one page at a time."""

    async def run_search(local_entries, upstream_entries, filter=None, prepare=None, **options):
        upstream = MockUpstream(web.add_http_site())
        upstream.set_results(*upstream_entries)
        async with open_forwarding_registry(
            tmp_path, upstream.url, deadline_seconds=60
        ) as registry:
            registry.add_catalog_file("local", *local_entries, **options)
            if prepare:
                prepare(registry)
            results, page_token = [], None
            while True:
                query = {"text": "book flights", "filter": filter}
                request = wire.SearchRequest(query=query, page_size=1, page_token=page_token)
                body = (await registry.search_service.search_entries(READER, request, URL)).body
                results += body["results"]
                if not (page_token := body.get("pageToken")):
                    return sorted((item["version"], item["ardor"]["authority"]) for item in results)

    return lambda *args, **options: asyncio.run(run_search(*args, **options))


@pytest.mark.parametrize(
    ("upstream_versions", "expected"),
    [
        (["2.0.0", "1.10.0"], ("2.0.0", "upstream")),
        (["1.0.0"], ("1.9.0", "operator")),
        (["1.9.0"], ("1.9.0", "operator")),
    ],
)
def test_latest_of_local_and_upstream_versions_appears_once(
    search_versions, upstream_versions, expected
):
    local_entries = [create_version("1.2.0"), create_version("1.9.0")]
    assert search_versions(local_entries, map(create_version, upstream_versions)) == [expected]


def test_order_is_chosen_from_the_combined_results(search_versions):
    local_entry = create_version("2.0.0", updatedAt="2026-01-01T00:00:00Z")
    upstream_entry = create_version("spring", updatedAt="2026-04-01T00:00:00Z")
    assert search_versions([local_entry], [upstream_entry]) == [("spring", "upstream")]


@pytest.mark.parametrize("key", ["version", "$.version"])
def test_version_filter_keeps_one_result_for_each_version(search_versions, key):
    upstream_entries = map(create_version, ["1.0.0", "2.0.0", "3.0.0"])
    assert search_versions(
        [create_version("1.0.0")], upstream_entries, {key: ["1.0.0", "2.0.0"]}
    ) == [("1.0.0", "operator"), ("2.0.0", "upstream")]


@pytest.mark.parametrize(
    "upstream_entry",
    [
        create_version("9.0.0", url="https://other.example/flights.json"),
        create_version("9.0.0", url="https://notacme.example/flights.json"),
        create_flight_entry("acme.example", version="9.0.0"),
    ],
)
def test_artifact_outside_the_publisher_domain_displaces_nothing(search_versions, upstream_entry):
    assert search_versions([create_version("1.0.0")], [upstream_entry]) == [("1.0.0", "operator")]


@pytest.mark.parametrize(
    ("options", "prepare", "expected"),
    [
        ({"review": True}, lambda registry: registry.record_decision(IDENTIFIER), ["1.0.0"]),
        ({"review": True}, None, []),
        ({"groups": ["board"]}, None, []),
        ({}, lambda registry: registry.add_revocation(IDENTIFIER, version="1.0.0"), []),
        ({}, lambda registry: registry.set_override(IDENTIFIER, lifecycle="deprecated"), []),
        ({}, lambda registry: registry.set_override(IDENTIFIER, inventory={"cost": 5}), ["1.0.0"]),
    ],
)
def test_upstream_version_evades_no_local_decision(search_versions, options, prepare, expected):
    results = search_versions(
        [create_version("1.0.0")], [create_version("2.0.0")], prepare=prepare, **options
    )
    assert [version for version, _ in results] == expected


@pytest.mark.parametrize(
    ("members", "has_own_version"),
    [
        ({}, True),
        ({"ardor": {"versionSource": "artifact"}}, False),
        ({"trustManifests": [PUBLISHER_MANIFEST]}, False),
        ({"trustManifests": [PUBLISHER_MANIFEST | {"subject": {"version": "0.9.0"}}]}, True),
        ({"trustManifests": [PUBLISHER_MANIFEST | {"contributor": "did:web:audit.example"}]}, True),
        ({"trustManifests": [PUBLISHER_MANIFEST], "ardor": {"authority": "origin"}}, True),
        ({"trustManifests": [PUBLISHER_MANIFEST], "identifier": 7}, True),
    ],
)
def test_version_from_the_artifact_is_not_part_of_the_signed_entry(members, has_own_version):
    result = {"identifier": IDENTIFIER, "version": "1.0.0", **members}
    assert ("version" in strip_resolved_version(result)) == has_own_version
