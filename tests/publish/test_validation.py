"""`ardor validate` on files, directories and sites."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ardor.catalog import media
from ardor.publish.validation import validate_bytes
from tests.support.artifacts import create_json_strategy
from tests.support.commands import find_free_port
from tests.support.manifests import ABSENT, create_entry, encode_manifest, get_finding_codes
from tests.support.repository import Repository
from tests.support.web import AI_CATALOG, ARD

DID = "did:web:acme.example"
SOC2 = {"type": "SOC2", "uri": "https://acme.example/soc2.pdf", "mediaType": "application/pdf"}


@pytest.fixture
def repo(tmp_path):
    """An empty repository."""
    return Repository(tmp_path, {})


def write_manifest(repo, *entries, name="ard.json"):
    repo.write_files({name: encode_manifest(*entries).decode()})


def create_entry_with_queries(*texts):
    return create_entry(representativeQueries=list(texts))


@pytest.mark.parametrize(
    ("entry", "default_exit_code", "strict_exit_code"),
    [
        (create_entry(), 0, 0),
        (create_entry(description=ABSENT, representativeQueries=ABSENT), 0, 0),
        (create_entry(updatedAt="2026-05-01"), 0, 1),
        (create_entry(trustManifest={"identity": "did:web:other.example"}), 0, 1),
        (create_entry(url=ABSENT), 1, 1),
    ],
)
def test_exit_code_depends_on_severity_and_strict(repo, entry, default_exit_code, strict_exit_code):
    write_manifest(repo, entry)
    for output in ((), ("--json",), ("--format", "sarif")):
        assert repo.run_ardor("validate", "ard.json", *output).code == default_exit_code
        assert repo.run_ardor("validate", "ard.json", "--strict", *output).code == strict_exit_code


@pytest.mark.parametrize(
    "args",
    [
        (),
        (".", "--format", "xml"),
        (".", "--json", "--format", "sarif"),
        (".", "--as", "registry"),
        ("mcp-registry",),
    ],
)
def test_invalid_usage_exits_with_2(repo, args):
    assert repo.run_ardor("validate", *args).code == 2


@pytest.mark.parametrize("target", ["absent.json", ".", "acme.example"])
def test_missing_catalog_is_a_no_catalog_error(repo, target):
    result = repo.run_ardor("validate", target, "--json")
    assert result.code == 1
    assert [finding["code"] for finding in json.loads(result.out)["findings"]] == ["no-catalog"]


def test_every_format_reports_the_position(repo):
    write_manifest(
        repo, create_entry(identifier="urn:air:localhost:pager"), name="my site/ard.json"
    )
    text = repo.run_ardor("validate", "my site/ard.json").out
    assert text.startswith("my site/ard.json:5:21: error: the publisher 'localhost'")
    assert "with a domain that you own" in text
    report = json.loads(repo.run_ardor("validate", "my site/ard.json", "--json").out)
    assert (report["valid"], report["errors"]) == (False, 1)
    assert (report["findings"][0]["line"], report["findings"][0]["column"]) == (5, 21)
    [run] = json.loads(repo.run_ardor("validate", "my site", "--format", "sarif").out)["runs"]
    [result] = run["results"]
    assert [result["ruleId"]] == [rule["id"] for rule in run["tool"]["driver"]["rules"]]
    assert result["locations"][0]["physicalLocation"] == {
        "artifactLocation": {"uri": "my%20site/ard.json"},
        "region": {"startLine": 5, "startColumn": 21},
    }


def test_sarif_escapes_placeholders_and_links_in_catalog_text(repo):
    write_manifest(repo, create_entry(identifier="{0} [here](https://a.example)"))
    [run] = json.loads(repo.run_ardor("validate", "ard.json", "--format", "sarif").out)["runs"]
    assert "'{{0}} [here] (https://a.example)'" in run["results"][0]["message"]["text"]


def test_text_report_escapes_catalog_text_and_limits_repeats(repo):
    hostile_entry = create_entry(trustManifest={"identity": "\x1b[2J[red]\n::error::"})
    write_manifest(
        repo, hostile_entry, *(create_entry(f"n{index}", description=ABSENT) for index in range(50))
    )
    report_text = repo.run_ardor("validate", "ard.json").out
    assert "\\x1b[2J[red] ::error::" in report_text
    assert "30 more of [description-missing]" in report_text


def test_validation_fails_if_any_target_fails(repo):
    write_manifest(repo, create_entry())
    write_manifest(repo, "no entry", name="bad.json")
    assert repo.run_ardor("validate", "bad.json", "ard.json").code == 1


@pytest.mark.parametrize(
    ("entries", "expected"),
    [
        ([create_entry(representativeQueries=ABSENT)], ["queries-missing"]),
        ([create_entry(description=" ")], ["description-missing"]),
        ([create_entry(type=media.CATALOG, description=ABSENT, representativeQueries=ABSENT)], []),
        ([create_entry_with_queries("Page Ana!", "page  ana")], ["query-repeated"]),
        (
            [
                create_entry_with_queries("a", "b"),
                create_entry("other", representativeQueries=["b", "c"]),
            ],
            ["query-repeated"],
        ),
        ([create_entry(version="1.0.0"), create_entry(version="2.0.0")], []),
        (
            [create_entry_with_queries("The best paging tool ever", "Award-winning alerts")],
            ["query-advertises"] * 2,
        ),
        ([create_entry_with_queries("find the best route home", "best time to page someone")], []),
        ([create_entry(url="http://acme.example/card")], ["url-not-public"]),
        ([create_entry(trustManifest={"identity": DID})], ["claim-unbacked"]),
        ([create_entry(trustManifest={"identity": "api.acme.example/x", "signature": "a..b"})], []),
        (
            [
                create_entry(
                    trustManifest={"identity": "spiffe://evilacme.example/x", "signature": "a..b"}
                )
            ],
            ["identity-mismatch"],
        ),
        (
            [
                create_entry(
                    trustManifest={"identity": DID, "signature": "a..b", "attestations": [SOC2]}
                )
            ],
            ["claim-unbacked"],
        ),
    ],
)
def test_advice_codes_match_the_entries(entries, expected):
    manifest = validate_bytes(encode_manifest(*entries))
    codes = [code for code in get_finding_codes(manifest) if code != "singular-trust-manifest"]
    assert codes == expected
    assert all(finding.line and finding.column for finding in manifest.findings)


MEMBER_NAMES = (
    "trustManifest trustManifests representativeQueries identity attestations signature digest"
)


@given(
    st.dictionaries(
        st.sampled_from(MEMBER_NAMES.split()), create_json_strategy(MEMBER_NAMES.split())
    )
)
def test_arbitrary_trust_claims_never_raise(members):
    manifest = validate_bytes(encode_manifest(create_entry(**members)))
    assert manifest.is_readable
    assert all(finding.line for finding in manifest.findings)


@pytest.fixture
def web(web, repo):
    """The simulated web, with its settings in the repository's `ardor.toml`."""
    repo.write_files({"ardor.toml": web.toml})
    return web


def run_validate(repo, target, *args):
    """Return the exit code, and each finding's last location segment and code."""
    result = repo.run_ardor("validate", target, "--json", "--config", "ardor.toml", *args)
    findings = json.loads(result.out)["findings"]
    return result.code, {(item["location"].rpartition("/")[2], item["code"]) for item in findings}


def test_domain_validation_uses_every_discovery_mechanism(repo, web):
    acme = web.add_site("acme.example")
    acme.publish_catalog(create_entry())
    url = acme.publish_catalog(create_entry("b", updatedAt="2026-05-01"), path="/more.json")
    acme.put_robots(f"Agentmap: {url}")
    script = json.dumps(create_entry("c", description=ABSENT))
    acme.put_html("/", f'<html><script type="application/ld+json">{script}</script>')
    expected = {
        ("more.json", "date-format"),
        ("", "description-missing"),
        ("acme.example", "one-well-known"),
    }
    assert run_validate(repo, "acme.example") == (0, expected)
    assert run_validate(repo, "acme.example", "--strict")[0] == 1
    assert run_validate(repo, acme.get_url(ARD), "--strict") == (0, set())


def test_malformed_well_known_file_is_an_error_with_its_line(repo, web):
    acme = web.add_site("acme.example")
    acme.publish_catalog(create_entry(), path=AI_CATALOG)
    acme.put_page(ARD, '{\n"entries": [1,]}')
    for target in ("acme.example", acme.get_url(ARD)):
        result = repo.run_ardor("validate", target, "--config", "ardor.toml")
        assert result.code == 1
        assert f"{acme.get_url(ARD)}:2:" in result.out
    acme.put_html(ARD, "<!doctype html><p>Our app answers every path")
    assert run_validate(repo, "acme.example", "--strict")[0] == 0
    assert run_validate(repo, acme.get_url(ARD))[0] == 1


def test_broken_catalog_link_is_reported_without_failing_the_parent(repo, web):
    acme = web.add_site("acme.example")
    urls = {"app": acme.put_html("/app", "<!doctype html>"), "gone": acme.get_url("/gone")}
    links = [create_entry(name, type=media.CATALOG, url=url) for name, url in urls.items()]
    expected = {("app", "nested-not-catalog"), ("gone", "not-fetched")}
    assert run_validate(repo, acme.publish_catalog(create_entry(), *links)) == (0, expected)


def test_site_without_a_catalog_is_a_no_catalog_error(repo, web):
    web.add_site("acme.example").put_html("/", "<html>Welcome")
    assert run_validate(repo, "acme.example") == (1, {("acme.example", "no-catalog")})


def test_unreachable_registry_is_a_finding(repo, web):
    url = f"http://127.0.0.1:{find_free_port()}/"
    assert run_validate(repo, url, "--as", "registry") == (1, {("", "registry-no-search")})


def test_registry_is_detected_and_receives_only_its_own_token(repo, web, monkeypatch):
    site = web.add_http_site()
    site.publish_catalog(create_entry())
    site.put_page("/search", {"results": [{"score": 0.5}]})
    monkeypatch.setenv("ARDOR_TOKEN", "mine")
    monkeypatch.setenv("ARDOR_REGISTRY", "https://registry.example")
    assert run_validate(repo, site.get_url(), "--as", "catalog")[0] == 0
    assert not site.get_requests("/search")
    assert run_validate(repo, site.get_url(), "--strict")[0] == 1
    assert not any("authorization" in request.headers for request in site.get_requests())
    monkeypatch.setenv("ARDOR_REGISTRY", site.get_url())
    run_validate(repo, site.get_url())
    assert any(item.headers.get("authorization") == "Bearer mine" for item in site.get_requests())


def test_every_error_of_an_entry_is_reported(repo):
    write_manifest(
        repo, {"identifier": "pager", "type": "mcp", "data": 1, "url": "a", "version": []}
    )
    report = json.loads(repo.run_ardor("validate", "ard.json", "--json").out)
    codes = {finding["code"] for finding in report["findings"]}
    assert codes == {"identifier-invalid", "type-invalid", "url-or-data", "version-invalid"}


def test_entry_count_includes_rejected_entries(repo):
    write_manifest(repo, create_entry(identifier=ABSENT), create_entry(identifier=ABSENT))
    assert "entries: 2, errors: 2" in repo.run_ardor("validate", "ard.json").out


def test_entry_in_both_well_known_files_is_counted_once(repo):
    write_manifest(repo, create_entry("a"), create_entry("b"), name=f"site{ARD}")
    write_manifest(repo, create_entry("b"), create_entry("c"), name=f"site{AI_CATALOG}")
    for targets in (["site"], [f"site{ARD}", f"site{AI_CATALOG}"]):
        assert json.loads(repo.run_ardor("validate", *targets, "--json").out)["entries"] == 3


def test_json_report_names_the_publisher_manifest(repo):
    manifests = [{"contributor": "did:web:dev.acme.example"}, {"contributor": DID}]
    write_manifest(repo, create_entry(trustManifests=manifests))
    report = json.loads(repo.run_ardor("validate", "ard.json", "--json").out)
    assert report["publisherManifests"] == {"urn:air:acme.example:pager": DID}


def test_reference_to_another_file_is_reported():
    api = {"openapi": "3.1.0", "paths": {"/a": {"$ref": "paths.yaml#/a"}}}
    manifest = validate_bytes(
        encode_manifest(create_entry(type=media.OPENAPI, url=ABSENT, data=api))
    )
    assert "reference-unresolved" in get_finding_codes(manifest)
