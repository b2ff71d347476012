"""The checks of ARD v1.0 §D.2, and their severities."""

import pytest

from ardor.catalog import media
from ardor.catalog.manifest import read_manifest
from ardor.catalog.spec_checks import check_specification
from tests.support.manifests import ABSENT, create_entry, create_inline_catalog, encode_manifest

DID = "did:web:acme.example"
SIGNATURE = {"signer": DID, "profile": "did-web-v1", "issuedAt": "2027-01-01T00:00:00Z", "jws": "a"}


def check_bytes(content, location="ard.json"):
    findings = check_specification(read_manifest(content, location), location)
    return [f"{item.severity} {item.code}" for item in findings if item.code != "newer-than-v0.9"]


def check_entries(*entries, **root):
    return check_bytes(encode_manifest(*entries, **root))


@pytest.mark.parametrize(
    ("media_type", "is_valid"),
    [
        ("mcp", False),
        ("MCP server", False),
        ("application/", False),
        ("a/b/c", False),
        ('text/markdown; profile="urn:air:agent-skills"', True),
        ("application/vnd.acme.dataset+json", True),
    ],
)
def test_type_must_be_a_media_type(media_type, is_valid):
    expected = [] if is_valid else ["error type-invalid"]
    assert check_entries(create_entry(type=media_type)) == expected


@pytest.mark.parametrize(
    "url",
    [
        "htps://acme.example/a",
        "httpss://acme.example/a",
        "https:/acme.example/a",
        "https:///a",
        "https://acme.example:port/a",
        "acme.example:8443/a",
    ],
)
def test_misspelled_url_is_an_error(url):
    assert "error url-invalid" in check_entries(create_entry(url=url))


@pytest.mark.parametrize(
    "url",
    [
        "oci://acme.example/a:1",
        "git+https://acme.example/a",
        "hg+https://acme.example/a",
        "http+sse://acme.example/a",
        "tftp://acme.example/a",
        "data:,a",
        "npm:42",
        "https://[::1]/a",
    ],
)
def test_url_may_have_any_scheme(url):
    assert check_entries(create_entry(url=url)) == []


@pytest.mark.parametrize(
    ("identifier", "expected"),
    [
        ("urn:air:acme.example:ops/pager:mcp", []),
        ("https://acme.example/pager", ["warning identifier-not-urn"]),
        ("urn:air:acme.example:mcp:io.github.ana:pager", ["advice identifier-form"]),
        ("urn:air:Acme.example:pager", ["advice identifier-form"]),
        ("urn:air:acme.example:caf%c3%a9", ["advice identifier-form"]),
        ("urn:air:acme.example:caf%C3%A9", []),
    ],
)
def test_identifier_is_checked_against_appendix_c(identifier, expected):
    assert check_entries(create_entry(identifier=identifier)) == expected


@pytest.mark.parametrize(
    ("media_type", "severity"), [(media.MCP, "advice"), ("application/parquet", "warning")]
)
def test_missing_display_name_severity_depends_on_the_type(media_type, severity):
    entry = create_entry(type=media_type, displayName=ABSENT)
    assert check_entries(entry) == [f"{severity} display-name-missing"]


@pytest.mark.parametrize(
    ("members", "expected"),
    [
        ({"trustManifests": [{"contributor": DID, "signature": SIGNATURE}]}, []),
        ({"trustManifests": [{"attestations": []}]}, ["error contributor-missing"]),
        (
            {"trustManifests": [{"contributor": "did:web:dev.acme.example"}]},
            ["advice publisher-manifest-missing"],
        ),
        ({"trustManifest": {"identity": DID}}, ["advice singular-trust-manifest"]),
        ({"trustManifests": [{"contributor": DID, "identity": DID}]}, ["advice not-v1.0"]),
        (
            {"trustManifests": [{"contributor": "https://acme.example", "signature": SIGNATURE}]},
            ["advice not-v1.0"],
        ),
        ({"publisher": "Acme"}, ["advice not-v1.0"]),
    ],
)
def test_trust_manifests_are_checked(members, expected):
    assert check_entries(create_entry(**members)) == expected


def test_missing_spec_version_is_reported():
    content = encode_manifest(create_entry(), specVersion=ABSENT)
    assert check_bytes(content, "ard.json") == ["advice spec-version"]
    assert check_bytes(content, "ai-catalog.json") == ["warning spec-version"]


@pytest.mark.parametrize("version", ["2.0", "10.1"])
def test_higher_major_spec_version_is_reported(version):
    content = encode_manifest(create_entry(), specVersion=version)
    assert check_bytes(content, "ard.json") == ["advice spec-version"]
    assert check_bytes(content, "ai-catalog.json") == ["warning spec-version"]


@pytest.mark.parametrize(
    "members",
    [{"digest": None}, {"trustManifests": None}, {"trustManifests": {"contributor": DID}}],
)
def test_wrong_type_of_a_member_unknown_to_v091_is_advice(members):
    findings = check_entries(create_entry(**members))
    assert {finding.split()[0] for finding in findings} == {"advice"}


@pytest.mark.parametrize("version", ["0.9", "1.0"])
def test_spec_version_of_ard_and_of_ai_catalog_is_accepted(version):
    manifest = read_manifest(encode_manifest(create_entry(), specVersion=version))
    assert check_specification(manifest, "ai-catalog.json") == []


@pytest.mark.parametrize("member", [b'"specVersion"', b'"displayName"', b'"tier"'])
def test_duplicate_member_at_any_depth_is_one_error(member):
    content = encode_manifest(create_entry(metadata={"tier": 1}))
    duplicated = content.replace(member, member + b': "x", ' + member)
    assert check_bytes(duplicated) == ["error repeated-member"]


@pytest.mark.parametrize("value", [2**53, float("inf"), "\ud800", {"\ud800": 1}])
def test_value_that_rfc_8785_cannot_represent_is_reported(value):
    assert check_entries(create_entry(), extra=[value]) == ["advice not-canonicalizable"]


@pytest.mark.parametrize(
    ("versions", "expected"),
    [
        (["1.0.0", "2.0.0-rc.1"], []),
        (["1.0.0", "1.0.0"], ["error repeated-entry"]),
        (["1.0.0", ABSENT], ["error entry-conflict"]),
        (["1.0.0+a", "1.0.0+b"], ["advice versions-unordered"]),
        (["spring", "autumn"], ["advice versions-unordered"]),
        (["1.0.0", "2.0"], ["advice versions-mixed", "advice versions-unordered"]),
    ],
)
def test_versions_must_be_unique_and_ordered(versions, expected):
    assert check_entries(*(create_entry(version=version) for version in versions)) == expected


@pytest.mark.parametrize(
    ("second_time", "expected"),
    [("2026-05-02T09:00:00Z", []), ("2026-05-01T11:00:00+02:00", ["advice versions-unordered"])],
)
def test_other_versions_are_ordered_by_distinct_instants(second_time, expected):
    first = create_entry(version="spring", updatedAt="2026-05-01T09:00:00Z")
    assert check_entries(first, create_entry(version="autumn", updatedAt=second_time)) == expected


def test_inline_catalog_is_checked_as_its_own_document():
    nested = create_inline_catalog("all", create_entry(), create_entry("b", type="mcp"))
    assert check_entries(create_entry(version="1.0.0"), nested) == ["error type-invalid"]


def test_version_that_differs_from_the_inline_artifact_is_reported():
    entry = create_entry(url=ABSENT, data={"name": "a.b/c", "version": "1.0.0"}, version="1.1.0")
    assert check_entries(entry) == ["advice version-mismatch"]
