"""The registry hosts attachments and the files beside local manifests, and nothing else."""

import json

import pytest
from sqlalchemy import select

from ardor.catalog import media
from ardor.catalog.attachments import encode_attachments
from ardor.catalog.entry import compute_digest
from ardor.client.skills import read_skill
from ardor.errors import InvalidArgument, NotFound
from ardor.policy.authorization import ADMIN
from ardor.registry.backup import create_backup, restore_backup
from ardor.settings import Settings
from ardor.store.tables import blobs
from tests.support.artifacts import write_tree
from tests.support.commands import wait_until
from tests.support.registry import READER, RegistryDriver, create_reader, write_catalog
from tests.support.web import create_entry, create_manifest

IDENTIFIER = "urn:air:acme.example:notes"
SKILL = b"---\nname: notes\ndescription: Drafts release notes.\n---\nGroup the changes.\n"
EDITED_SKILL = SKILL + b"Lead with what users notice.\n"
DIGEST = compute_digest(SKILL)


def create_skill_entry(url, name="notes", **members):
    return create_entry("acme.example", name, type=media.SKILL, url=url, **members)


def submit_skill(registry, content):
    entry = create_skill_entry(compute_digest(content))
    manifest = create_manifest(entry, **encode_attachments([content]))
    return registry.submission_service.submit_manifest(ADMIN, json.dumps(manifest).encode())


def load_artifact(registry, content=SKILL, caller=READER):
    try:
        return registry.artifact_service.load_artifact(caller, compute_digest(content))
    except NotFound:
        return None


def list_blob_digests(registry):
    with registry.database.begin_read() as connection:
        return set(connection.scalars(select(blobs.c.digest)))


@pytest.fixture
def sqlite_registry(tmp_path, web):
    with RegistryDriver(tmp_path, fetch=web.settings) as driver:
        yield driver


def test_attachment_is_served_only_while_its_entry_is_visible(registry):
    assert submit_skill(registry, SKILL).findings == []
    assert load_artifact(registry) is None
    registry.record_decision(IDENTIFIER)
    assert load_artifact(registry) == SKILL
    assert registry.look_up_entry(IDENTIFIER)["url"] == f"http://127.0.0.1:8700/artifacts/{DIGEST}"
    registry.set_override(IDENTIFIER, groups=["finance"])
    assert load_artifact(registry) is None
    assert load_artifact(registry, caller=create_reader("finance")) == SKILL
    registry.add_revocation(DIGEST, "digest")
    assert load_artifact(registry, caller=create_reader("finance")) is None


def test_approved_attachment_is_served_while_its_change_is_held(sqlite_registry):
    submit_skill(sqlite_registry, SKILL)
    sqlite_registry.record_decision(IDENTIFIER)
    submit_skill(sqlite_registry, EDITED_SKILL)
    assert load_artifact(sqlite_registry) == SKILL
    assert load_artifact(sqlite_registry, EDITED_SKILL) is None
    sqlite_registry.record_decision(IDENTIFIER)
    assert load_artifact(sqlite_registry) is None
    assert load_artifact(sqlite_registry, EDITED_SKILL) == EDITED_SKILL


def test_unreferenced_attachments_are_deleted(registry):
    submit_skill(registry, SKILL)
    submit_skill(registry, EDITED_SKILL)
    assert list_blob_digests(registry) == {compute_digest(EDITED_SKILL)}
    registry.submission_service.withdraw_entry(ADMIN, IDENTIFIER)
    assert list_blob_digests(registry) == set()


def test_backup_includes_hosted_artifacts(sqlite_registry, tmp_path):
    submit_skill(sqlite_registry, SKILL)
    sqlite_registry.record_decision(IDENTIFIER)
    create_backup(sqlite_registry.settings, tmp_path / "backup.db")
    restore_backup(Settings(data=tmp_path / "restored" / "data"), tmp_path / "backup.db")
    with RegistryDriver(tmp_path / "restored", server={"crawl": False}) as restored:
        assert load_artifact(restored) == SKILL


@pytest.mark.parametrize(
    ("attachments", "cause"),
    [({}, "has no artifact"), ({DIGEST: "%%"}, "not base64"), ({DIGEST: "YQ=="}, "has the digest")],
)
def test_invalid_attachment_stores_nothing(sqlite_registry, attachments, cause):
    entries = create_entry("acme.example", "other"), create_skill_entry(DIGEST)
    manifest = json.dumps(create_manifest(*entries, attachments=attachments)).encode()
    with pytest.raises(InvalidArgument, match=cause):
        sqlite_registry.submission_service.submit_manifest(ADMIN, manifest)
    assert sqlite_registry.source_service.list_sources(ADMIN) == []


def test_fetched_artifact_is_not_served(sqlite_registry, acme):
    acme.put_page("/SKILL.md", SKILL)
    sqlite_registry.add_catalog_file("catalog", create_skill_entry(acme.get_url("/SKILL.md")))
    assert sqlite_registry.look_up_entry(IDENTIFIER)["ardor"]["artifactDigest"] == DIGEST
    assert load_artifact(sqlite_registry) is None


def test_claimed_digest_does_not_expose_the_artifact_of_a_hidden_entry(sqlite_registry, tmp_path):
    write_tree(tmp_path, {"SKILL.md": SKILL.decode()})
    claimant = create_skill_entry("https://gone.example/x", "claimant", digest=DIGEST)
    sqlite_registry.add_catalog_file("catalog", create_skill_entry("SKILL.md"), claimant)
    assert load_artifact(sqlite_registry) == SKILL
    sqlite_registry.set_override(IDENTIFIER, groups=["finance"])
    assert sqlite_registry.list_names() == {"claimant"}
    assert load_artifact(sqlite_registry) is None


def test_built_site_is_read_from_disk_and_keeps_its_urls(sqlite_registry, tmp_path):
    write_tree(
        tmp_path, {"site/artifacts/notes.md": SKILL.decode(), "site/.well-known/ard.json": ""}
    )
    url = "https://acme.example/prefix/artifacts/notes.md"
    write_catalog(tmp_path / "site/.well-known/ard.json", create_skill_entry(url, digest=DIGEST))
    sqlite_registry.add_source(tmp_path / "site")
    entry = sqlite_registry.look_up_entry(IDENTIFIER)
    assert (entry["url"], entry["ardor"]["digest"]) == (url, "matches")
    assert load_artifact(sqlite_registry) == SKILL


def test_missing_adjacent_file_falls_back_to_the_cached_one(sqlite_registry, tmp_path):
    write_tree(tmp_path, {"my notes/SKILL.md": SKILL.decode()})
    sqlite_registry.add_catalog_file("catalog", create_skill_entry("my notes/SKILL.md"))
    (tmp_path / "my notes/SKILL.md").unlink()
    assert [source.health for source in sqlite_registry.refresh_sources()] == ["degraded"]
    assert load_artifact(sqlite_registry) == SKILL


@pytest.mark.parametrize("url", ["../SKILL.md", "link.md", "password.txt"])
def test_manifest_cannot_expose_other_files(sqlite_registry, tmp_path, url):
    write_tree(tmp_path, {"SKILL.md": SKILL.decode(), "catalogs/password.txt": "hunter2"})
    (tmp_path / "catalogs/link.md").symlink_to(tmp_path / "SKILL.md")
    sqlite_registry.add_catalog_file("catalogs/catalog", create_skill_entry(url))
    assert "hosted" not in sqlite_registry.look_up_entry(IDENTIFIER)["ardor"]
    assert list_blob_digests(sqlite_registry) == set()


def test_directory_of_skills_is_served_and_follows_edits(sqlite_registry, tmp_path):
    files = {"notes/SKILL.md": SKILL.decode(), "notes/data/a.json": "{}", "broken/SKILL.md": "-"}
    write_tree(tmp_path / "skills", files)
    report = sqlite_registry.add_source(tmp_path / "skills")
    assert [event["outcome"] for event in report.events] == ["failed", "fetched"]
    assert sqlite_registry.search_names("release notes") == ["skill"]

    def read_served_files():
        entry = sqlite_registry.look_up_entry("urn:air:local.invalid:notes:skill")
        digest = entry["ardor"]["artifactDigest"]
        return read_skill(sqlite_registry.artifact_service.load_artifact(READER, digest)).files

    assert read_served_files()["data/a.json"].content == b"{}"
    write_tree(tmp_path / "skills", {"notes/run.py": "print()"})
    sqlite_registry.refresh_sources()
    assert read_served_files().keys() == {"SKILL.md", "data/a.json", "run.py"}
    assert len(list_blob_digests(sqlite_registry)) == 1
    write_tree(tmp_path / "skills", {"notes/SKILL.md": "---\nname: no"})
    wait_until(lambda: sqlite_registry.source_service.list_sources(ADMIN)[0].health == "failing")
    assert read_served_files()["SKILL.md"].content == SKILL


@pytest.mark.parametrize(
    ("catalog", "expected_names"),
    [(create_manifest(create_entry("acme.example", "pager")), {"pager"}), ('{"entries": [', set())],
)
def test_skills_beside_a_manifest_need_a_publisher(
    sqlite_registry, tmp_path, catalog, expected_names
):
    write_tree(tmp_path / "repository", {"notes/SKILL.md": SKILL.decode(), "ard.json": catalog})
    sqlite_registry.add_source(tmp_path / "repository")
    assert sqlite_registry.list_names() == expected_names
    sqlite_registry.add_source(tmp_path / "repository", publisher="Acme.example")
    assert sqlite_registry.look_up_entry("urn:air:acme.example:notes:skill")
