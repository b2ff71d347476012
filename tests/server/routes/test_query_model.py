"""The ARD v1.0 query model over HTTP: filter keys, version selection, facets and listing."""

import pytest

from ardor.catalog import media
from tests.support.commands import run_server
from tests.support.registry import format_short_name, write_catalog
from tests.support.web import create_entry

ACME, VOCABULARY = "acme.example", "https://vocabulary.example/ns#"
ATTESTATION_KEY = "$.trustManifests[*].attestations[*].type"


def create_ledger(name, description="Posts journal entries.", **members):
    return create_entry(ACME, name, description=description) | members


def create_manifests(*attestation_types):
    attestations = [{"type": kind, "uri": "https://auditor.example/"} for kind in attestation_types]
    return [{"contributor": "did:web:auditor.example", "attestations": attestations}]


ENTRIES = [
    create_ledger("ledger", version="1.4.2", description="Posts journal entries and invoices."),
    create_ledger("ledger", version="2.0.0", type=media.A2A, updatedAt="2026-03-01T00:00:00Z"),
    create_ledger("ledger:skill", trustManifests=create_manifests("SOC2", "SOC2", "HIPAA")),
    create_ledger(
        "books",
        trustManifests=create_manifests("SOC2"),
        publisher={"identifier": "did:web:parent.example", "displayName": "Parent"},
        **{"@context": {"b": VOCABULARY}, "b:standard": ["ifrs"]},
    ),
    # One version is not SemVer, so `updatedAt` orders all three, also in a subset without it.
    create_ledger("dated", version="2.0.0", tags=["t"], updatedAt="2026-01-01T00:00:00Z"),
    create_ledger("dated", version="1.0.0", tags=["t"], updatedAt="2026-02-01T00:00:00Z"),
    create_ledger("dated", version="spring", updatedAt="2026-03-01T00:00:00Z"),
]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    directory = tmp_path_factory.mktemp("server")
    with run_server(directory, write_catalog(directory / "catalog.json", *ENTRIES)) as server:
        yield server


def send_search(server, filter=None, text="post journal entries"):
    query = {"@context": {"a": VOCABULARY}, "text": text, "filter": filter}
    return server.http.post("/search", json={"query": query})


def search_names(server, filter=None, **options):
    results = send_search(server, filter, **options).json()["results"]
    return sorted(map(format_short_name, results))


def count_facet(server, field, filter=None):
    body = {"query": {"filter": filter}, "resultType": {"facets": [{"field": field}]}}
    buckets = server.http.post("/explore", json=body).json()["facets"][field]["buckets"]
    return {bucket["value"]: bucket["count"] for bucket in buckets}


@pytest.mark.parametrize(
    ("filter", "expected"),
    [
        ({ATTESTATION_KEY: ["SOC2"]}, ["books", "skill"]),
        ({ATTESTATION_KEY: "SOC2", "a:standard": ["ifrs"], "type": [media.MCP]}, ["books"]),
        ({"$['a:standard'][*]": ["ifrs"]}, ["books"]),
        ({"$['a:standard']": ["ifrs"]}, []),
        ({"trustManifests.attestations.type": ["HIPAA"]}, ["skill"]),
        ({"$.publisher.identifier": ["did:web:parent.example"]}, ["books"]),
        ({"publisher": ["did:web:parent.example", "parent.example"]}, []),
        ({"identifier": [f"urn:air:{ACME}:ledger"]}, ["ledger@2.0.0"]),
    ],
)
def test_filter_keys_select_the_matching_entries(server, filter, expected):
    assert search_names(server, filter) == expected


@pytest.mark.parametrize("key", ["$", "$['tags'", "$.a:standard", "$..type", "$.tags[0]"])
def test_unsupported_path_key_gets_status_400(server, key):
    facets = {"resultType": {"facets": [{"field": key}]}}
    for response in (send_search(server, {key: ["x"]}), server.http.post("/explore", json=facets)):
        assert (response.status_code, response.json()["errorCode"]) == (400, "INVALID_ARGUMENT")


def test_latest_version_is_selected_after_the_filter_and_before_relevance(server):
    ledger = {"identifier": f"urn:air:{ACME}:ledger"}
    assert search_names(server, ledger, text="journal entries and invoices") == ["ledger@2.0.0"]
    assert search_names(server, ledger | {"type": media.MCP}) == ["ledger@1.4.2"]
    assert search_names(server, ledger | {"version": ["2.0.0", "1.4.2"]}) == [
        "ledger@1.4.2",
        "ledger@2.0.0",
    ]


def test_version_order_is_decided_over_all_versions(server):
    assert search_names(server, {"tags": "t"}) == ["dated@1.0.0"]


def test_result_has_the_required_members_with_version_and_updated_at(server):
    [result] = send_search(server, {"type": media.A2A}).json()["results"]
    assert {"identifier", "type", "data", "score", "source"} <= result.keys()
    assert (result["version"], result["updatedAt"]) == ("2.0.0", "2026-03-01T00:00:00Z")


def test_facets_count_each_identifier_once(server):
    assert count_facet(server, ATTESTATION_KEY) == {"SOC2": 2, "HIPAA": 1}
    assert count_facet(server, "type") == {media.MCP: 3, media.A2A: 1}
    assert count_facet(server, "publisher", {ATTESTATION_KEY: ["SOC2"]}) == {ACME: 2}
    assert count_facet(server, "publisher", {"version": ["2.0.0", "1.4.2"]}) == {ACME: 3}


def test_path_key_reaches_a_field_that_is_not_indexed(server):
    counts = count_facet(server, "$.ardor.checkedAt")
    assert list(counts.values()) == [4]
    assert len(search_names(server, {"$.ardor.checkedAt": list(counts)})) == 4
    assert search_names(server, {"$.ardor.checkedAt[*]": list(counts)}) == []


def test_list_has_one_item_for_each_version(server):
    listing = server.http.get("/agents").json()
    assert listing["total"] == len(ENTRIES)
    assert sorted(map(format_short_name, listing["items"])) == sorted(
        map(format_short_name, ENTRIES)
    )
