"""An entry without `version` is served at the version that its artifact declares."""

import json

import pytest

from ardor.client import Client, Gate, GateRefusal
from ardor.policy.authorization import ADMIN
from tests.support.api import post_as_admin
from tests.support.artifacts import CARD
from tests.support.commands import run_server
from tests.support.registry import write_catalog
from tests.support.web import create_entry

ACME = "acme.example"
LEDGER = f"urn:air:{ACME}:ledger"


def create_ledger(card_version, **members):
    return create_entry(ACME, "ledger", data=CARD | {"version": card_version}, **members)


def test_version_comes_from_the_entry_then_from_the_artifact(registry, web):
    site = web.add_site(ACME)
    site.put_page("/card.json", CARD | {"version": "3.1.0"})
    site.publish_catalog(
        create_entry(ACME, "fetched", url=f"{site.origin}/card.json"),
        create_entry(ACME, "declared", url=f"{site.origin}/card.json", version="3.0.0"),
        create_entry(ACME, "missing", url=f"{site.origin}/missing.json"),
        create_ledger("1.2.0"),
    )
    registry.add_source(ACME)
    registry.refresh_sources()
    assert registry.list_names() == {"fetched@3.1.0", "declared@3.0.0", "missing", "ledger@1.2.0"}
    assert registry.search_names("fetched", {"version": "3.1.0"}) == ["fetched@3.1.0"]
    assert registry.look_up_entry(LEDGER, "1.2.0")["ardor"]["versionSource"] == "artifact"
    assert registry.detail_service.get_details(ADMIN, LEDGER).entry["version"] == "1.2.0"


@pytest.mark.parametrize("card_version", [{}, "", "1\ue0000", "9" * 300])
def test_unusable_artifact_version_is_ignored(registry, card_version):
    registry.add_catalog_file("local", create_ledger(card_version))
    assert registry.list_names() == {"ledger"}


def test_resolved_version_is_ordered_and_listed_once(registry):
    registry.add_catalog_file("first", create_ledger("2.0.0"))
    registry.add_catalog_file("second", create_ledger("1.0.0", version="1.0.0"))
    assert registry.search_names("ledger") == ["ledger@2.0.0"]
    registry.add_catalog_file("third", create_ledger("2.0.0", version="2.0.0"))
    assert registry.browse_service.list_entries(ADMIN)["total"] == 2


def test_gate_accepts_a_resolved_version_until_it_is_revoked(tmp_path, web):
    site = web.add_http_site("localhost")
    site.put_page("/catalog.json", {"entries": [create_ledger("1.2.0")]})
    other = write_catalog(tmp_path / "other.json", create_ledger("2.0.0", version="2.0.0"))
    config = "[search]\nkeyword_only = true\n"
    with (
        run_server(tmp_path, f"{site.origin}/catalog.json", other, config=config) as server,
        Client(server.url, fetch=web.settings) as client,
    ):
        [result] = client.search("ledger", {"version": "1.2.0"}).results
        assert json.loads(Gate(client).inspect(result).content)["version"] == "1.2.0"
        post_as_admin(server, "/admin/revocations", value=LEDGER, version="1.2.0", reason="broken")
        assert [item["version"] for item in client.list().items] == ["2.0.0"]
        with pytest.raises(GateRefusal, match="revoked"):
            Gate(client).inspect(result)


def test_third_party_subject_without_a_version_does_not_fail_the_gate(tmp_path, web):
    manifest = {"contributor": "did:web:audit.example", "subject": {"identifier": LEDGER}}
    site = web.add_http_site("localhost")
    entry = create_ledger("1.2.0", version="1.2.0", trustManifests=[manifest])
    site.put_page("/catalog.json", {"entries": [entry]})
    config = "[search]\nkeyword_only = true\n"
    with (
        run_server(tmp_path, f"{site.origin}/catalog.json", config=config) as server,
        Client(server.url, fetch=web.settings) as client,
    ):
        [result] = client.search("ledger").results
        assert Gate(client).inspect(result).version == "1.2.0"


def test_rejection_accepts_the_resolved_version(registry):
    registry.add_catalog_file("first", create_ledger("1.2.0"))
    registry.add_catalog_file("second", create_ledger("2.0.0", version="2.0.0"))
    registry.record_decision(LEDGER, approve=False, version="1.2.0")
    assert registry.list_names() == {"ledger@2.0.0"}
