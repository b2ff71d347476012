"""A new version keeps the earlier ones published."""

import json
import shutil

import pytest

from ardor.catalog.entry import compute_digest
from tests.support.artifacts import CARD
from tests.support.repository import Repository
from tests.support.web import ARD


@pytest.fixture
def repo(tmp_path):
    return Repository(tmp_path, {})


def build_version(repo, version, *args, code=0):
    repo.write_files({"server.json": {**CARD, "version": version}})
    return repo.build_site(*args, code=code)


def list_versions(repo):
    return [entry["version"] for entry in repo.read_catalog()["entries"]]


def host_output(repo, site):
    """Serve the output from `site`, and delete it, as a CI run on a new checkout would."""
    for name, content in repo.read_output().items():
        site.put_page(f"/{name}", content)
    shutil.rmtree(repo.site)


def test_previous_entry_and_artifact_stay_unchanged(repo):
    build_version(repo, "1.9.0")
    [previous_entry] = repo.read_catalog()["entries"]
    build_version(repo, "1.10.0")
    assert list_versions(repo) == ["1.9.0", "1.10.0"]
    assert repo.read_catalog()["entries"][0] == previous_entry
    content = repo.read_output()[previous_entry["url"].removeprefix("https://acme.example/")]
    assert compute_digest(content) == previous_entry["digest"]
    repo.build_site("--check")


def test_previous_versions_are_signed_and_follow_the_current_settings(repo):
    key = ("--key", repo.generate_key())
    build_version(repo, "1.0.0", *key)
    repo.write_files({"ardor-catalog.toml": '[defaults]\nstatus = "retired"'})
    build_version(repo, "2.0.0", *key)
    verified = json.loads(repo.run_ardor("verify", "site", "--json").out)["entries"]
    assert [entry["signature"] for entry in verified] == ["valid", "valid"]
    assert {entry["metadata"]["status"] for entry in repo.read_catalog()["entries"]} == {"retired"}
    repo.build_site("--check")


def test_keep_versions_limits_the_history(repo):
    repo.write_files({"ardor-catalog.toml": "keep_versions = 1"})
    for version in ("1.0.0", "2.0.0", "3.0.0"):
        build_version(repo, version)
    assert list_versions(repo) == ["2.0.0", "3.0.0"]
    assert len(list((repo.site / "artifacts").iterdir())) == 2


def test_rollback_drops_the_later_version(repo):
    for version in ("1.0.0", "2.0.0", "3.0.0", "2.0.0"):
        build_version(repo, version)
    assert list_versions(repo) == ["1.0.0", "2.0.0"]


def test_deleting_an_artifact_withdraws_its_version(repo):
    build_version(repo, "1.0.0")
    artifact = repo.read_artifact("mcp:pager")
    build_version(repo, "2.0.0")
    artifact.unlink()
    repo.build_site()
    assert list_versions(repo) == ["2.0.0"]


def test_change_without_a_new_version_replaces_the_entry_with_a_note(repo):
    assert "without a new version" not in build_version(repo, CARD["version"]).err
    repo.write_files({"server.json": {**CARD, "title": "Beeper"}})
    assert "changed without a new version" in repo.build_site().err
    assert list_versions(repo) == [CARD["version"]]


def test_new_checkout_keeps_only_published_versions_that_the_key_signed(repo, web):
    site = web.add_site("acme.example")
    repo.write_files({"ardor.toml": web.toml})
    options = ("--from-published", "--config", "ardor.toml", "--key", repo.generate_key())
    for version in ("1.0.0", "2.0.0"):
        build_version(repo, version, *options)
        catalog = repo.read_catalog()
        host_output(repo, site)
    assert [entry["version"] for entry in catalog["entries"]] == ["1.0.0", "2.0.0"]
    del catalog["signature"]
    catalog["entries"][0]["description"] = "Edited on the host."
    site.put_page(ARD, catalog)
    build_version(repo, "3.0.0", *options)
    assert list_versions(repo) == ["2.0.0", "3.0.0"]


def test_unreadable_published_catalog_fails_the_build(repo, web):
    web.add_site("acme.example").put_page(ARD, '{"entries": [')
    repo.write_files({"ardor.toml": web.toml})
    result = build_version(repo, "1.0.0", "--from-published", "--config", "ardor.toml", code=1)
    assert "truncated" in result.err and not repo.site.exists()
