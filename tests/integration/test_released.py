"""Data written by release 0.1.0 opens whole, and gives the results in its `expected.json`."""

import asyncio
import json
import shutil
import sqlite3
import time
from contextlib import closing

import pytest

from ardor.catalog import wire
from ardor.policy import reasons
from ardor.policy.authorization import ADMIN, Caller
from ardor.registry.backup import restore_backup
from ardor.registry.services.tokens import hash_token
from ardor.settings import Settings
from ardor.store import usage
from ardor.trust.schemes import omit_members
from tests.support import released
from tests.support.commands import run_server
from tests.support.registry import READER, URL, RegistryDriver, format_short_name
from tests.support.repository import Repository
from tests.support.web import ARD

EXPECTED = released.read_json("expected.json")
URN_PREFIX = "urn:air:acme.example"
UNPROVEN_IDENTITIES = {
    *(f"{URN_PREFIX}:{name}" for name in ("lost-held", "lost-approved", "lost-rejected")),
    *(f"{URN_PREFIX}:{name}" for name in ("expired", "tampered", "unverifiable")),
    "urn:air:agency.example:claimed-identity",
}
"""Entries whose identity check passed in 0.1.0 without a valid signature."""
EXPECTED_REASON_CODES = {
    "lost-held": ["signature_lost"],
    "older-held": ["signature_older"],
    "injection": ["prompt_injection"],
    "hidden-characters": [
        "bidirectional_controls",
        "tag_characters",
        "control_characters",
        "invisible_characters",
    ],
    "lookalike": ["lookalike_publisher", "review_required"],
}
SUBDOMAIN_ENTRY = f"{URN_PREFIX}:subdomain"
"""In 0.1.0 it had `origin` authority through `dev.acme.example`."""


@pytest.fixture
def web(web):
    """The simulated web, serving the documents that release 0.1.0 crawled last."""
    released.publish_sites(web)
    return web


@pytest.fixture(params=["SQLite file", "backup on SQLite", "backup on PostgreSQL"])
def registry(request, tmp_path, web):
    """A registry on the released data. It crawls only after `recrawl_sources`."""
    database_url = None
    if request.param == "backup on PostgreSQL":
        database_url = request.getfixturevalue("postgres").create_database()
    if request.param == "SQLite file":
        released.copy_database(tmp_path)
    else:
        restore_backup(
            Settings(data=tmp_path / "data", database=database_url),
            released.DIRECTORY / "backup.db",
            keep_credentials=True,
        )
    settings = {**released.SETTINGS, "fetch": web.settings, "server": {"crawl": False}}
    with RegistryDriver(tmp_path, database_url, **settings) as registry:
        yield registry


def recrawl_sources(registry):
    """Restart `registry` with crawling enabled, and crawl every source."""
    registry.start(server={})
    registry.refresh_sources()


def remove_display_text(value):
    """Return `value` without messages, which a later release may reword."""
    if isinstance(value, list):
        return [remove_display_text(item) for item in value]
    if not isinstance(value, dict):
        return value
    return {
        name: len(child) if name in ("reasons", "revocations") else remove_display_text(child)
        for name, child in value.items()
        if name not in ("detail", "code")
    }


def remove_added_members(actual, expected):
    """Return `actual` without the object members that `expected` lacks, recursively."""
    if isinstance(actual, dict) and isinstance(expected, dict):
        return {
            name: remove_added_members(actual[name], expected[name])
            for name in actual.keys() & expected
        }
    if isinstance(actual, list) and isinstance(expected, list) and len(actual) == len(expected):
        return list(map(remove_added_members, actual, expected, strict=True))
    return actual


def get_expected_entry(identifier):
    """Return the explanation that 0.1.0 gave for `identifier`, with the intended changes."""
    entry = remove_display_text(EXPECTED["entries"][identifier])
    if identifier in UNPROVEN_IDENTITIES:
        verdict = entry["copies"][0]["verdict"]
        assert verdict["checks"].pop(0) == {"name": "identity", "outcome": "passed"}
        verdict["notes"] = [{"name": "identity", "outcome": "claimed"}]
        if not verdict["checks"]:
            del verdict["checks"]
    if identifier == SUBDOMAIN_ENTRY:
        [copy] = entry["copies"]
        copy |= {"state": "held", "reasons": 1, "ardor": copy["ardor"] | {"authority": "unproven"}}
    return entry


def assert_released_results(registry):
    """Assert that the entries, governance records and audit chain match those of 0.1.0."""
    summary = released.summarize_registry(registry, EXPECTED["entries"])
    for identifier, explanation in summary.pop("entries").items():
        actual, expected = remove_display_text(explanation), get_expected_entry(identifier)
        assert remove_added_members(actual, expected) == expected, identifier
        # A crawl adds `endorsements`, which 0.1.0 did not record.
        assert [omit_members(copy["verdict"], "endorsements") for copy in actual["copies"]] == [
            copy["verdict"] for copy in expected["copies"]
        ]
    for name, actual in summary.items():
        expected = EXPECTED[name]
        if name.startswith("listed"):
            expected = [entry_name for entry_name in expected if entry_name != "subdomain"]
        assert remove_added_members(actual, expected) == expected, name
    chain = registry.audit_service.verify_chain(ADMIN, EXPECTED["audit"]["head"])
    assert chain.fault is None
    assert chain.acts >= EXPECTED["audit"]["acts"]


def test_results_are_unchanged_after_opening_and_after_a_recrawl(registry):
    assert_released_results(registry)
    recrawl_sources(registry)
    assert_released_results(registry)


@pytest.mark.parametrize("registry", ["SQLite file"], indirect=True)
def test_tools_are_searchable_without_a_crawl(registry):
    def search_tools():
        request = wire.SearchRequest(query={"text": "signed_run"})
        return asyncio.run(registry.search_service.search_tools(READER, request, URL)).body

    body = search_tools()
    first = body["results"][0]
    assert (first["identifier"], first["name"]) == (f"{URN_PREFIX}:signed", "signed_run")
    recrawl_sources(registry)
    assert search_tools() == body


@pytest.mark.parametrize("registry", ["SQLite file"], indirect=True)
def test_tokens_keep_their_grants_and_validity(registry):
    callers = {
        name: registry.token_service.get_caller(hash_token(secret))
        for name, secret in EXPECTED["tokenSecrets"].items()
    }
    assert callers == {
        "agent": Caller("token:agent", {"reader", "publisher"}, {"finance"}, {"team.example"}),
        "expired": None,
        "revoked": None,
    }


@pytest.mark.parametrize("registry", ["SQLite file"], indirect=True)
def test_cached_documents_replace_unreachable_ones(registry, web):
    pages = web.add_site("acme.example").pages
    for path in pages.keys() - {ARD}:
        pages[path].status = 500
    recrawl_sources(registry)
    assert_released_results(registry)


@pytest.mark.parametrize("registry", ["SQLite file"], indirect=True)
def test_incomplete_mcp_registry_listing_keeps_the_stored_mirror(registry, web):
    site = web.add_site("servers.example")
    first_page = {"servers": [], "metadata": {"nextCursor": "2"}}
    site.put_page("/v0.1/servers", lambda request: "{" if "cursor" in request.query else first_page)
    recrawl_sources(registry)
    assert site.get_requests("/v0.1/servers")
    assert "imported@1.0.0" in registry.list_names()


@pytest.mark.parametrize("status", [200, 500])
def test_subdomain_entry_is_held_until_it_is_approved(registry, web, status):
    for page in web.add_site("dev.acme.example").pages.values():
        page.status = status
    recrawl_sources(registry)
    assert "subdomain" in registry.get_review_queue()
    registry.record_decision(SUBDOMAIN_ENTRY)
    registry.refresh_sources("dev.acme.example")
    assert registry.look_up_entry(SUBDOMAIN_ENTRY)["ardor"]["authority"] == "unproven"


def test_revocations_of_public_entries_stay_in_the_feed(registry):
    feed = registry.revocation_service.get_feed(READER).revocations
    expected_ids = {
        row["id"] for row in EXPECTED["revocations"] if row["kind"] not in ("source", "upstream")
    }
    assert {revocation.id for revocation in feed} == expected_ids


def test_stored_review_reasons_are_migrated_to_codes_with_arguments(registry):
    held_items = {
        format_short_name(item): item
        for item in registry.review_service.list_queue(ADMIN).model_dump()["items"]
    }
    assert {
        name: held_items[name]["reasonCodes"] for name in EXPECTED_REASON_CODES
    } == EXPECTED_REASON_CODES
    assert "ignore all previous instructions" in held_items["injection"]["reasons"][0]
    assert "U+202E" in held_items["hidden-characters"]["reasons"][0]
    assert "acme.example" in held_items["lookalike"]["reasons"][0]
    for name in ("injection", "changed", "waiting"):
        assert (
            held_items[name]["content"] == EXPECTED["reviewDigests"][held_items[name]["identifier"]]
        )


def test_reworded_messages_change_no_result(tmp_path, web, monkeypatch):
    """Every stored record differs from the next crawl's, as it does after checks are reworded."""
    released.copy_database(tmp_path)
    settings = {**released.SETTINGS, "fetch": web.settings, "server": {"crawl": False}}
    with RegistryDriver(tmp_path, **settings) as registry:
        registry.stop()
        with closing(sqlite3.connect(tmp_path / "data/ardor.db")) as connection, connection:
            connection.execute(
                """UPDATE copies SET fingerprint = 'outdated', record = CAST(
                replace(CAST(record AS TEXT), '"detail":"', '"detail":"OUTDATED ') AS BLOB)"""
            )
        for code in reasons._MESSAGES:
            monkeypatch.setitem(reasons._MESSAGES, code, "reworded")
        recrawl_sources(registry)
        assert_released_results(registry)
        explanation = registry.curation_service.explain_entry(ADMIN, f"{URN_PREFIX}:strengthened")
        assert "OUTDATED" not in explanation.model_dump_json()


def test_released_lock_file_passes_the_check_and_is_not_rewritten(tmp_path, web):
    released.copy_database(tmp_path)
    shutil.copy(released.DIRECTORY / "ardor.lock", tmp_path)
    config = f"""{web.toml}
[search]
keyword_only = true
[[trust.attestation_issuers]]
issuer = "did:web:auditor.example"
"""
    with run_server(tmp_path, config=config) as server:
        options = "--config", tmp_path / "ardor.toml"
        result = server.run_ardor("lock", "check", "--json", *options, cwd=tmp_path)
        problems = {f"{URN_PREFIX}:signed": [], f"{URN_PREFIX}:unsigned": []}
        output = json.loads(result.stdout)
        assert (output["ok"], output["problems"]) == (True, problems)
        result = server.run_ardor("add", f"{URN_PREFIX}:signed", "--yes", *options, cwd=tmp_path)
        assert result.returncode == 0, result.stderr
    assert json.loads((tmp_path / "ardor.lock").read_bytes()) == released.read_json("ardor.lock")


def test_signed_site_verifies_and_rebuilds_with_its_key_file(tmp_path):
    shutil.copytree(released.DIRECTORY / "publisher", tmp_path, dirs_exist_ok=True)
    (tmp_path / "signing.key").chmod(0o600)
    repository = Repository(tmp_path, {})

    def verify_site():
        result = repository.run_ardor("verify", "site", "--json", "--offline")
        assert result.code == 0, result.err
        return remove_display_text(json.loads(result.out)["entries"])

    expected = remove_display_text(EXPECTED["site"])
    assert remove_added_members(verify_site(), expected) == expected
    result = repository.run_ardor("keys", "show", "signing.key", "--json")
    assert json.loads(result.out) == EXPECTED["keys"]
    repository.build_site("--key", "signing.key", paths=["pager.json"])
    [rebuilt_entry] = verify_site()
    assert (rebuilt_entry["signature"], rebuilt_entry["keys"]) == ("valid", expected[0]["keys"])


def test_stored_success_is_learned(registry):
    registry.learning_service.collect_successes(until=time.time())
    with registry.database.begin_read() as connection:
        assert usage.list_targets(connection) == [f"{URN_PREFIX}:signed"]
