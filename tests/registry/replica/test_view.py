"""Snapshots stay consistent while entries are replaced."""

import threading

from pyroaring import BitMap

from ardor.policy.rules import Policy
from ardor.registry.replica.policy_index import PolicyIndex
from ardor.registry.replica.snapshot import ReplicaSnapshot
from tests.support.commands import wait_until
from tests.support.registry import READER, write_catalog
from tests.support.web import create_entry

ACME = "acme.example"
PAGER = f"urn:air:{ACME}:pager"


def test_open_reader_keeps_its_snapshot_after_a_change(registry, monkeypatch):
    monkeypatch.setattr("ardor.registry.replica.view._READER_TIMEOUT_SECONDS", 30)
    path = registry.add_catalog_file("local", create_entry(ACME, "pager", description="old"))
    reader = registry.open_reader(READER)
    write_catalog(path, create_entry(ACME, "pager", description="new"))
    wait_until(lambda: registry.look_up_entry(PAGER)["description"] == "new")
    assert reader.find_entry(PAGER)["description"] == "old"


def test_replaced_entry_is_deleted_before_refresh_returns(registry):
    for text in ("old", "new", "newer"):
        registry.add_catalog_file("local", create_entry(ACME, "pager", description=text))
        assert len(registry.view.index.keys) == 1


def test_only_live_slots_expire():
    snapshot = ReplicaSnapshot(
        PolicyIndex(Policy()),
        PolicyIndex(Policy()),
        BitMap([1]),
        expiries={1: 5, 2: 5},
        next_expiry=5,
    )
    assert snapshot.get_expired_slots(6) == BitMap([1])


def test_revocation_takes_effect_while_entries_are_staged(registry, monkeypatch):
    path = registry.add_catalog_file("local", create_entry(ACME, "pager"))
    is_staging, may_continue = threading.Event(), threading.Event()
    update_index = registry.view.index.update_entries

    def update_after_pause(documents, removals=()):
        documents = list(documents)
        is_staging.set()
        may_continue.wait()
        update_index(documents, removals)

    monkeypatch.setattr(registry.view.index, "update_entries", update_after_pause)
    try:
        write_catalog(path, create_entry(ACME, "pager", tags=["new"]), create_entry(ACME, "wiki"))
        assert is_staging.wait(30)
        registry.add_revocation(PAGER)
        assert registry.list_names() == set()
    finally:
        may_continue.set()
    registry.changes.wait_for_changes()
    assert registry.list_names() == {"wiki"}
