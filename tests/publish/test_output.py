"""The output directory: file ownership, drift detection and signature renewal."""

import json
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from ardor.cli.interaction import TerminalInteraction
from ardor.publish.build import build_site, collect_inputs
from ardor.publish.project import load_project
from ardor.publish.signing import read_key_file, update_key_file
from ardor.settings import Settings
from tests.support.artifacts import CARD

UPDATED_CARD_FILES = {"pager/server.json": {**CARD, "version": "1.3.0"}}


def test_rebuild_removes_only_stale_files_that_a_build_wrote(repo):
    user_files = {"index.html": "home", "artifacts/logo.svg": "<svg/>", ".nojekyll": "mine"}
    repo.write_files({f"site/{name}": text for name, text in user_files.items()})
    repo.build_site()
    stale_artifact = repo.read_artifact("mcp:pager")
    repo.write_files({"pager/server.json": {**CARD, "title": "Beeper"}})
    repo.build_site()
    assert not stale_artifact.exists() and repo.read_artifact("mcp:pager").exists()
    assert {name: repo.read_output()[name].decode() for name in user_files} == user_files


@pytest.mark.parametrize("name", ["ard.json", "did.json"])
def test_build_never_replaces_a_file_that_it_did_not_write(repo, name):
    repo.write_files({f"site/.well-known/{name}": "by hand"})
    assert (
        "was not written by ardor build"
        in repo.build_site("--key", repo.generate_key(), code=1).err
    )
    assert repo.read_output() == {f".well-known/{name}": b"by hand"}


def test_edited_ledger_cannot_delete_files_outside_the_output(repo):
    repo.build_site()
    (repo.site / "link").symlink_to(repo.directory / "pager")
    ledger = repo.site / ".ardor-build.json"
    card = repo.directory / "pager/server.json"
    names = ["../pager/server.json", str(card), "link/server.json"]
    ledger.write_text(json.dumps({"files": json.loads(ledger.read_text())["files"] + names}))
    repo.write_files(UPDATED_CARD_FILES)
    repo.build_site()
    assert card.exists()


def test_write_failure_leaves_previous_output_unchanged(repo, monkeypatch):
    repo.build_site()
    before, write_bytes = repo.read_output(), Path.write_bytes

    def write_until_disk_full(path, content):
        if b'"entries"' in content:
            raise OSError(28, "No space left on device", str(path))
        return write_bytes(path, content)

    repo.write_files(UPDATED_CARD_FILES)
    monkeypatch.setattr(Path, "write_bytes", write_until_disk_full)
    assert "No space left" in repo.build_site(code=1).err
    assert repo.read_output() == before


DRIFT_BY_MESSAGE = {
    "ard.json is out of date": lambda repo: repo.write_files(UPDATED_CARD_FILES),
    "is missing": lambda repo: repo.read_artifact("mcp:pager").unlink(),
    ".json is out of date": lambda repo: repo.read_artifact("mcp:pager").write_text("{}"),
    "ai-catalog.json is out": lambda repo: repo.write_files(
        {"site/.well-known/ai-catalog.json": "{"}
    ),
    "no longer built": lambda repo: (repo.directory / "api/invoices.yaml").unlink(),
}


@pytest.mark.parametrize("signed", [False, True])
@pytest.mark.parametrize("expected_message", DRIFT_BY_MESSAGE)
def test_check_fails_on_drift_and_writes_nothing(repo, expected_message, signed):
    key = ("--key", repo.generate_key()) if signed else ()
    repo.build_site(*key)
    repo.build_site("--check")
    DRIFT_BY_MESSAGE[expected_message](repo)
    before = repo.read_output()
    assert expected_message in repo.build_site("--check", code=1).err
    assert repo.read_output() == before
    repo.build_site(*key)
    repo.build_site("--check", *key)


def test_check_fails_before_the_first_build(repo):
    assert "is missing" in repo.build_site("--check", code=1).err
    assert not repo.site.exists()


def test_check_fails_on_missing_signatures(repo):
    repo.build_site()
    assert (
        "signatures that are absent"
        in repo.build_site("--check", "--key", repo.generate_key(), code=1).err
    )
    repo.write_files({"ardor-catalog.toml": "sign = true"})
    assert "signatures that are absent" in repo.build_site("--check", code=1).err


def test_check_without_the_key_detects_an_invalid_or_stripped_signature(repo):
    repo.build_site("--key", repo.generate_key())
    catalog = repo.read_catalog()
    signature = catalog.pop("signature")
    repo.write_files({"site/.well-known/ard.json": catalog})
    assert "lacks a valid signature" in repo.build_site("--check", code=1).err
    extended_signature = {**signature, "expiresAt": "2099-01-01T00:00:00Z"}
    repo.write_files({"site/.well-known/ard.json": {**catalog, "signature": extended_signature}})
    assert "lacks a valid signature" in repo.build_site("--check", code=1).err


def test_signatures_are_renewed_only_near_expiry(repo):
    key = read_key_file(repo.directory / repo.generate_key())
    project = load_project(None, publisher="acme.example", out=repo.site, inputs=[repo.directory])
    site = build_site(
        project, collect_inputs(project, None, Settings(), TerminalInteraction()), Settings().limits
    )
    start = datetime(2027, 1, 1, tzinfo=UTC)
    before_renewal, after_renewal = start + timedelta(days=300), start + timedelta(days=310)
    assert site.write_output(key, start)
    initial_output = repo.read_output()
    assert not site.write_output(key, before_renewal)
    assert repo.read_output() == initial_output
    for optional_key in (key, None):
        assert site.check_output(optional_key, before_renewal, signed=True) == []
        assert (
            "expire at 2028-01-01"
            in site.check_output(optional_key, after_renewal, signed=True)[-1]
        )
        assert (
            "invalid"
            in site.check_output(optional_key, start + timedelta(days=366), signed=True)[-1]
        )
    assert site.write_output(key, after_renewal)
    assert site.check_output(None, after_renewal, signed=True) == []


def test_rotated_key_signs_again_and_previous_key_stays_published(repo):
    file = repo.directory / repo.generate_key()
    repo.build_site("--key", file)
    update_key_file(file, read_key_file(file).rotate_key())
    repo.build_site("--check", "--key", file, code=1)
    repo.build_site("--key", file)
    assert len(repo.read_catalog("did.json")["verificationMethod"]) == 2
    repo.build_site("--check")


def test_signed_output_is_not_rebuilt_without_a_key_unless_unsigned(repo, monkeypatch):
    with monkeypatch.context() as ci_environment:
        ci_environment.setenv(
            "ARDOR_SIGNING_KEY", (repo.directory / repo.generate_key()).read_text()
        )
        repo.build_site()
    assert "--unsigned" in repo.build_site(code=1).err
    assert "signature" in repo.read_catalog()
    repo.build_site("--unsigned")
    assert "signature" not in repo.read_catalog()
    assert ".well-known/did.json" not in repo.read_output()


def test_build_refuses_to_publish_the_signing_key(repo):
    assert "is inside site" in repo.build_site("--key", repo.generate_key("site/key"), code=1).err
    key_in_skill = repo.generate_key("skills/pdf-forms/assets/signing.json")
    assert "would publish the signing key" in repo.build_site("--key", key_in_skill, code=1).err
