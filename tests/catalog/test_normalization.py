"""Normalization of the entry forms that occur in public catalogs."""

import json

import pytest

from ardor.catalog import media
from ardor.catalog.findings import Severity
from ardor.catalog.manifest import read_manifest
from tests.support.manifests import (
    ABSENT,
    create_entry,
    encode_manifest,
    get_finding_codes,
    read_entries,
)


def test_valid_entry_is_unchanged():
    manifest = read_entries(create_entry())
    assert manifest.findings == []
    assert manifest.entries[0].document == create_entry()


@pytest.mark.parametrize(
    ("members", "member", "expected", "code"),
    [
        (
            {"identifier": "urn:ai:acme.example:x"},
            "identifier",
            "urn:air:acme.example:x",
            "old-urn-prefix",
        ),
        ({"type": ABSENT, "mediaType": "a/b"}, "type", "a/b", "media-type-member"),
        ({"type": "a/b", "mediaType": "c/d"}, "type", "a/b", "media-type-member"),
        ({"displayName": ABSENT, "type": "a/b"}, "displayName", "pager", "display-name-missing"),
        ({"trustManifests": [{"identity": "a:b"}]}, "trustManifests", [], "contributor-missing"),
        ({"representativeQueries": []}, "representativeQueries", None, "query-count"),
        ({"representativeQueries": ["a"]}, "representativeQueries", ["a"], "query-count"),
        (
            {"representativeQueries": [*"abcdef"]},
            "representativeQueries",
            [*"abcdef"],
            "query-count",
        ),
        ({"updatedAt": "2026-05-01"}, "updatedAt", "2026-05-01T00:00:00Z", "date-format"),
        ({"updatedAt": "last May"}, "updatedAt", None, "date-format"),
        ({"metadata": {"a": {"b": 1}}}, "metadata", {"a": {"b": 1}}, "nested-metadata"),
        ({"description": None}, "description", None, "null-member"),
        ({"data": None}, "data", None, "null-member"),
        ({"tags": "ops"}, "tags", ["ops"], "wrong-type"),
        ({"version": 2}, "version", "2", "wrong-type"),
        ({"url": "/a.json"}, "url", "https://acme.example/a.json", "relative-url"),
        ({"url": "https://acme.example/a b"}, "url", "https://acme.example/a%20b", "url-format"),
        ({"trustManifest": "did:web:acme.example"}, "trustManifest", None, "trust-manifest-shape"),
    ],
)
def test_recoverable_violation_is_normalized_with_a_warning(members, member, expected, code):
    manifest = read_entries(create_entry(**members))
    assert [(finding.code, finding.severity) for finding in manifest.findings] == [
        (code, Severity.WARNING)
    ]
    assert manifest.entries[0].document.get(member) == expected
    assert manifest.entries[0].published == create_entry(**members)


def test_single_trust_manifest_is_read_as_an_array():
    manifest = read_entries(create_entry(trustManifests={"contributor": "a:b"}))
    assert [finding.code for finding in manifest.findings] == ["trust-manifest-shape"]
    assert manifest.entries[0].document["trustManifests"] == [{"contributor": "a:b"}]


@pytest.mark.parametrize(
    "members",
    [
        {"description": ABSENT, "representativeQueries": ABSENT},
        {"url": "https://cdn.elsewhere.example/pager.json"},
        {"url": "https://acme.example?card=pager"},
        {"type": "application/x-unheard-of"},
        {"trustManifest": {"identity": "acme.example"}},
        {"trustManifest": {"identity": "https://acme.example/keys/jwks.json"}},
        {"trustManifests": [{"contributor": "did:web:assessor.example", "future": 1}]},
        {"publisher": {"identifier": "did:web:other.example", "displayName": "Other"}},
        {"futureMember": {"kept": [1, None]}},
    ],
)
def test_allowed_members_are_unchanged(members):
    manifest = read_entries(create_entry(**members))
    assert manifest.findings == []
    assert manifest.entries[0].document == create_entry(**members)


@pytest.mark.parametrize(
    "root",
    [
        {"specVersion": ABSENT},
        {"specVersion": "0.91"},
        {"specVersion": "0.91"},
        {"collections": [], "$schema": "x"},
        {"host": "Acme"},
        {"host": {"name": "Acme"}},
    ],
)
def test_nonconforming_root_is_accepted_with_findings(root):
    manifest = read_entries(create_entry(), **root)
    assert len(manifest.entries) == 1
    assert manifest.findings and not manifest.errors
    assert manifest.entries[0].host is None


def test_empty_entries_array_is_valid():
    manifest = read_entries()
    assert manifest.is_readable
    assert manifest.entries == manifest.findings == []


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_byte_order_mark_is_accepted(encoding):
    raw = encode_manifest(create_entry()).decode().replace("\n", "\r\n").encode(encoding)
    assert [entry.document for entry in read_manifest(raw).entries] == [create_entry()]


def test_relative_url_resolves_against_the_manifest_url():
    manifest = read_manifest(
        encode_manifest(create_entry(url="../a.json")), "https://cdn.example/x/y/c"
    )
    assert manifest.entries[0].document["url"] == "https://cdn.example/x/a.json"


@pytest.mark.parametrize(
    ("media_type", "data", "expected_name"),
    [
        (media.MCP, {"title": "T", "name": "n"}, "T"),
        (media.MCP, {"serverInfo": {"name": "n"}}, "n"),
        (media.MCP, {"name": "example.acme/pager"}, "ops/pager"),
        (media.A2A, {"name": "CI/CD agent"}, "CI/CD agent"),
        (media.OPENAPI, {"info": {"title": "I"}}, "I"),
        (media.CATALOG, {"host": {"displayName": "H"}, "entries": []}, "H"),
        (media.SKILL, "---\nname: notes\n---\nTake notes.", "notes"),
        (media.SKILL, "No front matter.", "ops/pager"),
        ("a/b", [{"name": "n"}], "ops/pager"),
    ],
)
def test_missing_display_name_comes_from_the_inline_artifact(media_type, data, expected_name):
    entry = create_entry("ops/pager:x", displayName=ABSENT, type=media_type, url=ABSENT, data=data)
    assert read_entries(entry).entries[0].document["displayName"] == expected_name


@pytest.mark.parametrize(
    ("identifier", "expected_name"),
    [
        ("urn:air:acme.example:engineering/code-review:skill", "engineering/code-review"),
        ("urn:air:acme.example:engineering.code-review", "engineering.code-review"),
        ("urn:air:acme.example:a:b:c", "urn:air:acme.example:a:b:c"),
        ("https://acme.example/ids/7", "https://acme.example/ids/7"),
    ],
)
def test_missing_display_name_falls_back_to_the_identifier(identifier, expected_name):
    manifest = read_entries(create_entry(identifier=identifier, displayName=ABSENT))
    assert manifest.entries[0].document["displayName"] == expected_name
    assert {finding.severity for finding in manifest.findings} == {Severity.ADVICE}


@pytest.mark.parametrize("data", ["text", [1, 2], 0, 1.5, False, True, None, "", [], {}])
def test_inline_data_is_any_json_value(data):
    entry = create_entry(url=ABSENT, data=data)
    manifest = read_entries(entry)
    assert [entry.document for entry in manifest.entries] == [entry]
    assert all(finding.severity is Severity.ADVICE for finding in manifest.findings)


@pytest.mark.parametrize(
    "value", ["x" * 2_000_000, "\ud800", float("nan")], ids=["size", "surrogate", "nan"]
)
def test_unstorable_third_party_manifest_is_dropped_without_its_entry(value):
    publisher_manifest = {"contributor": "did:web:acme.example"}
    third_party_manifest = {"contributor": "did:web:dev.acme.example", "extensions": {"a": value}}
    manifest = read_entries(create_entry(trustManifests=[third_party_manifest, publisher_manifest]))
    assert manifest.entries[0].document["trustManifests"] == [publisher_manifest]
    assert get_finding_codes(manifest) == ["trust-manifest-shape"]


@pytest.mark.parametrize(
    ("invalid_entry", "code"),
    [
        (create_entry(identifier="urn:air:localhost:x"), "identifier-invalid"),
        (create_entry(identifier="urn:air:my-site:x"), "identifier-invalid"),
        (create_entry(identifier="urn:air:192.0.2.1:x"), "identifier-invalid"),
        (create_entry(identifier="urn:air:acme.example:two words"), "identifier-invalid"),
        (create_entry(identifier=ABSENT, urn="urn:air:acme.example:x"), "identifier-missing"),
        (create_entry(type=ABSENT), "type-missing"),
        (create_entry(data={"a": 1}), "url-or-data"),
        (create_entry(url=ABSENT), "url-or-data"),
        (create_entry(identifier="tag:a.example,2026:x", url="/a.json"), "url-or-data"),
        (create_entry(identifier="pager"), "identifier-invalid"),
        (create_entry(url="https://[broken"), "url-or-data"),
        (create_entry(version=["1"]), "version-invalid"),
        (create_entry(description="\ud800"), "entry-malformed"),
        (create_entry(metadata={"cost": float("nan")}), "entry-malformed"),
        ("pager", "entry-malformed"),
    ],
)
def test_invalid_entry_does_not_affect_other_entries(invalid_entry, code):
    manifest = read_entries(create_entry("before"), invalid_entry, create_entry("after"))
    assert [entry.identifier.name for entry in manifest.entries] == ["before", "after"]
    [error] = manifest.errors
    assert error.code == code
    assert error.pointer.startswith("/entries/1")
    assert error.line > 14 and error.fix


@pytest.mark.parametrize(
    ("raw", "expected_description"),
    [
        (b'{"resources": []}', "a list under `resources`"),
        (b'{"site": "Acme"}', "an object without `entries`"),
        (b'{"entries": {}}', "`entries` is not an array"),
        (b"[]", "a bare array"),
        (json.dumps(create_entry()).encode(), "a single entry"),
        (b'{"openapi": "3.1.0"}', "an artifact"),
        (b"<!doctype html><title>Acme</title>", "an HTML page"),
        (b'---\nlayout: null\n---\n{"entries": []}', "a template"),
        (b'{"entries": [{% for e in all %}]}', "a template"),
        (encode_manifest(create_entry())[:150], "truncated"),
        (b'{"entries": [], // none\n}', "comments"),
        (b'{"entries": [1,]}', "a comma before"),
        (b'```json\n{"entries": []}\n```', "code fence"),
        (b"", "empty"),
        ('{"entries": ["café"]}'.encode("cp1252"), "not UTF-8"),
        (b"[" * 100_000, "nests too deeply"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_non_manifest_error_describes_the_file(raw, expected_description):
    manifest = read_manifest(raw)
    assert not manifest.is_readable
    [error] = manifest.errors
    assert expected_description in error.message


def test_reserved_members_are_dropped():
    manifest = read_entries(
        create_entry(ardor={"signature": "valid"}, score=100, source="https://x.example")
    )
    assert manifest.entries[0].document == create_entry()
    assert get_finding_codes(manifest) == ["reserved-member"] * 3


@pytest.mark.parametrize("location", ["ai-catalog.json", "ard.json"])
def test_departure_from_v09_is_advice_in_either_file(location):
    manifest = read_manifest(encode_manifest(create_entry("ops/pager:mcp")), location)
    assert [(item.code, item.severity) for item in manifest.findings] == [
        ("newer-than-v0.9", "advice")
    ]


def test_public_catalogs_are_read_without_errors(shared):
    files = sorted((shared / "data/catalogs").glob("*.json"))
    assert files
    for file in files:
        manifest = read_manifest(file.read_bytes(), str(file))
        assert not manifest.errors, file.name
        assert [entry.published for entry in manifest.entries if not entry.depth] == json.loads(
            file.read_bytes()
        )["entries"]


def test_members_are_expanded_with_the_base_context():
    manifests = [{"contributor": "did:web:acme.example"}]
    members = {"ard:mediaType": "a/b", "ard:trustManifests": manifests, "okf:taxonomy": "kept"}
    [entry] = read_entries(create_entry(type=ABSENT, **members)).entries
    assert entry.document == create_entry(type="a/b", trustManifests=manifests) | {
        "okf:taxonomy": "kept"
    }


@pytest.mark.parametrize(
    "subtype",
    [
        *("mcp-server-card+json", "a2a-agent-card+json", "agent-card+json", "ai-registry"),
        *(f"agent-skills+{suffix}" for suffix in ("json", "md", "zip", "gzip")),
        *("agent-plugins+zip", "agent-plugins+gzip", "vnd.acme.widget; version=2"),
    ],
)
def test_recognized_and_unknown_media_types_are_kept_as_published(subtype):
    manifest = read_entries(create_entry(type=f"application/{subtype}"))
    assert manifest.entries[0].document["type"] == f"application/{subtype}"
    assert manifest.findings == []
