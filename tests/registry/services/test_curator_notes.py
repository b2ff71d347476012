"""What a review, an undone revocation and a failed crawl report to a curator."""

import threading

from ardor.policy.authorization import ADMIN
from tests.support.web import create_entry

PAGER = "urn:air:acme.example:pager"


def list_changed_lines(sections):
    lines = (line for section in sections for line in section.diff[2:])
    return "\n".join(line for line in lines if line[0] in "+-")


def test_rejected_change_stays_in_the_diff_against_the_approved_artifact(registry, acme):
    def publish_tools(*names):
        tools = [{"name": name, "description": f"Runs {name}."} for name in names]
        url = acme.put_page("/card.json", {"name": "example.acme/pager", "tools": tools})
        acme.publish_catalog(create_entry("acme.example", "pager", url=url))
        registry.add_source("acme.example", review=True)
        registry.refresh_sources()

    publish_tools("page")
    registry.record_decision(PAGER)
    publish_tools("page", "export_secrets")
    registry.record_decision(PAGER, approve=False)
    publish_tools("page", "export_secrets", "snooze")
    [item] = registry.review_service.get_review(ADMIN, PAGER)
    assert (item.last_rejection.actor, item.last_rejection.reason) == ("admin", "because")
    assert "Runs export_secrets" in list_changed_lines(item.sections)
    assert item.since_rejection.notices == []
    changes = list_changed_lines(item.since_rejection.sections)
    assert ("Runs snooze" in changes, "Runs export_secrets" in changes) == (True, False)

    registry.record_decision(PAGER)
    publish_tools("snooze")
    [item] = registry.review_service.get_review(ADMIN, PAGER)
    assert (item.last_rejection, item.since_rejection) == (None, None)


def test_undo_counts_the_entries_that_other_revocations_hide(registry):
    registry.add_catalog_file("served", *(create_entry("acme.example", name) for name in "abc"))
    path = registry.add_catalog_file(
        "other", *(create_entry("acme.example", name) for name in "de")
    )
    registry.add_revocation("urn:air:other.example:a")
    entry_id = registry.add_revocation("urn:air:acme.example:a")
    source_id = registry.add_revocation(path, "source")
    publisher_id = registry.add_revocation("acme.example", "publisher")
    assert registry.revocation_service.undo_revocation(ADMIN, publisher_id).notes == [
        f"2 entries stay hidden by revocation {source_id} of source {path}: leaked key",
        f"1 entry stays hidden by revocation {entry_id} of identifier urn:air:acme.example:a: "
        "leaked key",
    ]
    assert registry.revocation_service.undo_revocation(ADMIN, source_id).notes == []


def test_source_list_gives_the_cause_of_each_failure(registry, web, acme):
    registry.start(fetch=web.settings.model_copy(update={"timeout_seconds": 2}))
    response_gate = threading.Event()
    registry.add_source(acme.put_page("/slow.json", gate=response_gate))
    response_gate.set()
    registry.add_source(web.add_site("empty.example").host)
    registry.add_catalog_file("healthy", create_entry("acme.example", "pager"))
    slow, empty, healthy = registry.source_service.list_sources(ADMIN)
    assert "2 s" in slow.error
    assert "there is no /.well-known/ard.json" in empty.error
    assert healthy.error is None
