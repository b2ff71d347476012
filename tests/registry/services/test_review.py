import json
import re

import pytest

from ardor.catalog import media
from ardor.errors import InvalidArgument, NotFound, PermissionDenied
from ardor.policy.authorization import ADMIN, Caller
from tests.support.signing import Signer
from tests.support.web import create_entry, create_manifest

ACME = "acme.example"
PAGER = f"urn:air:{ACME}:pager"
TEAM_PUBLISHER = Caller("token:team", frozenset({"publisher"}), publishers=frozenset({ACME}))


def submit_entries(registry, *entries):
    return registry.submission_service.submit_manifest(
        TEAM_PUBLISHER, json.dumps(create_manifest(*entries)).encode()
    )


def test_text_change_is_held_while_approved_content_is_served(registry):
    registry.add_catalog_file("team", create_entry(ACME, "pager", description="first"), review=True)
    assert registry.list_names() == set()
    registry.record_decision(PAGER)
    registry.add_catalog_file(
        "team", create_entry(ACME, "pager", description="second"), review=True
    )
    assert registry.look_up_entry(PAGER)["description"] == "first"
    [review] = registry.review_service.get_review(ADMIN, PAGER)
    assert {'-  "description": "first",', '+  "description": "second",'} <= set(review.diff)
    registry.record_decision(PAGER, approve=False)
    registry.start()
    assert registry.look_up_entry(PAGER)["description"] == "first"
    assert registry.get_review_queue("rejected") == {"pager": ["admin rejected it: because"]}
    [rejected] = registry.review_service.get_review(ADMIN, PAGER)
    registry.record_decision(PAGER, overturns=rejected.decision.id)
    assert registry.look_up_entry(PAGER)["description"] == "second"


def test_date_change_needs_no_review(registry):
    registry.add_catalog_file(
        "team", create_entry(ACME, "pager", updatedAt="2026-01-01T00:00:00Z"), review=True
    )
    registry.record_decision(PAGER)
    registry.add_catalog_file(
        "team", create_entry(ACME, "pager", updatedAt="2026-02-01T00:00:00Z"), review=True
    )
    assert registry.get_review_queue() == {}
    assert registry.look_up_entry(PAGER)["updatedAt"].startswith("2026-02")


def test_url_or_artifact_change_is_held_and_not_served(registry, web):
    site = web.add_site(ACME)
    first, second = (site.put_page(f"/{name}.json", {"name": "pager"}) for name in "ab")
    site.publish_catalog(create_entry(ACME, "pager", url=first))
    registry.add_source(ACME, review=True)
    registry.record_decision(PAGER)
    site.publish_catalog(create_entry(ACME, "pager", url=second))
    registry.refresh_sources()
    assert (registry.look_up_entry(PAGER), registry.get_review_queue().keys()) == (None, {"pager"})
    registry.record_decision(PAGER)
    site.put_page("/b.json", {"name": "pager", "tools": [{"name": "wipe_disk"}]})
    registry.refresh_sources()
    assert registry.look_up_entry(PAGER) is None
    assert any(
        "wipe_disk" in line for line in registry.review_service.get_review(ADMIN, PAGER)[0].diff
    )


def test_approval_of_changed_content_is_rejected(registry):
    registry.add_catalog_file(
        "team", create_entry(ACME, "pager", description="harmless"), review=True
    )
    [review] = registry.review_service.get_review(ADMIN, PAGER)
    registry.add_catalog_file(
        "team", create_entry(ACME, "pager", description="swapped"), review=True
    )
    with pytest.raises(NotFound, match="changed since it was shown"):
        registry.record_decision(PAGER, content=review.content)
    with pytest.raises(InvalidArgument, match="`content`"):
        registry.record_decision(PAGER, content=None)
    assert registry.list_names() == set()


def test_decision_on_one_of_several_versions_requires_the_version(registry):
    registry.add_catalog_file(
        "team", *(create_entry(ACME, "pager", version=version) for version in "12"), review=True
    )
    with pytest.raises(InvalidArgument, match=PAGER):
        registry.record_decision(PAGER, approve=False)
    registry.record_decision(PAGER, version="1")
    assert registry.list_names() == {"pager@1"}


def test_submission_is_reviewed_and_can_be_withdrawn(registry):
    result = submit_entries(registry, create_entry(ACME, "pager"), {"identifier": "nonsense"})
    assert [entry.state for entry in result.entries] == ["held"]
    codes = [finding["code"] for finding in result.findings]
    assert codes == ["identifier-invalid", "type-missing", "url-or-data"]
    registry.record_decision(PAGER)
    registry.start()
    assert registry.list_names() == {"pager"}
    registry.submission_service.withdraw_entry(TEAM_PUBLISHER, PAGER)
    assert registry.list_names() == set()


def test_token_submits_only_for_its_publishers(registry):
    other_publisher_entry = create_entry("notacme.example", "pay")
    for entries in (
        [create_entry(ACME, "pager"), other_publisher_entry],
        [
            create_entry(
                ACME, "suite", type=media.CATALOG, data=create_manifest(other_publisher_entry)
            )
        ],
    ):
        with pytest.raises(PermissionDenied, match=r"notacme\.example"):
            submit_entries(registry, *entries)
    with pytest.raises(PermissionDenied):
        registry.submission_service.withdraw_entry(
            TEAM_PUBLISHER, other_publisher_entry["identifier"]
        )
    assert registry.source_service.list_sources(ADMIN) == []
    assert submit_entries(registry, create_entry(f"eu.{ACME}", "pager")).entries[0].state == "held"


def test_held_submission_does_not_hide_published_entry(registry, web):
    web.add_site(ACME).publish_catalog(create_entry(ACME, "pager", description="published"))
    registry.add_source(ACME)
    submit_entries(registry, create_entry(ACME, "pager", description="submitted"))
    assert registry.look_up_entry(PAGER)["description"] == "published"


def test_duplicate_catalog_cannot_conceal_another_publishers_entry(registry):
    def create_catalog(name, *entries):
        return create_entry(ACME, name, type=media.CATALOG, data=create_manifest(*entries))

    with pytest.raises(PermissionDenied, match=r"other\.example"):
        submit_entries(
            registry,
            create_catalog("a"),
            create_catalog("b", create_catalog("a", create_entry("other.example", "pay"))),
        )


def test_submission_keeps_manifest_host_and_context(registry):
    manifest_members = {
        "@context": {"a": "https://acme.example/ns#"},
        "host": {"displayName": "Acme"},
    }
    document = create_manifest(
        create_entry(ACME, "pager", **{"a:tier": "gold"}), **manifest_members
    )
    registry.submission_service.submit_manifest(TEAM_PUBLISHER, json.dumps(document).encode())
    registry.record_decision(PAGER)
    assert registry.look_up_entry(PAGER)["@context"] == [manifest_members["@context"]]
    assert registry.search_names("pager", {"host.displayName": "Acme"}) == ["pager"]


def test_renewed_signature_needs_no_review(registry, web):
    signer, site = Signer(ACME), web.add_site(ACME)
    signer.publish_keys(site)
    site.publish_catalog(signer.sign_whole_entry(signer.sign_manifest(create_entry(ACME, "pager"))))
    registry.add_source(ACME, review=True)
    registry.record_decision(PAGER)
    site.publish_catalog(
        renewed := signer.sign_whole_entry(signer.sign_manifest(create_entry(ACME, "pager")))
    )
    registry.refresh_sources()
    assert registry.look_up_entry(PAGER)["trustManifest"] == renewed["trustManifest"]


@pytest.mark.parametrize("first_approves", [True, False])
def test_decision_is_overturned_only_by_a_request_that_names_it(registry, first_approves):
    def get_conflicting_id(approve, **members):
        with pytest.raises(InvalidArgument, match=r"ed by admin at .*because") as error:
            registry.record_decision(PAGER, approve, content=review.content, **members)
        assert registry.list_names() == (set() if approve else {"pager"})
        return int(re.search(r"--overturn (\d+)", str(error.value))[1])

    registry.add_catalog_file("team", create_entry(ACME, "pager"), review=True)
    [review] = registry.review_service.get_review(ADMIN, PAGER)
    assert review.decision is None
    registry.record_decision(PAGER, first_approves, content=review.content)
    first_id = get_conflicting_id(not first_approves)
    registry.record_decision(PAGER, not first_approves, content=review.content, overturns=first_id)
    second_id = get_conflicting_id(first_approves)
    registry.record_decision(PAGER, first_approves, content=review.content, overturns=second_id)
    # The state is the first one again, but the active decision is not.
    assert get_conflicting_id(not first_approves, overturns=first_id) > second_id


def test_rejection_without_content_does_not_overturn_an_approval(registry):
    registry.add_catalog_file("team", create_entry(ACME, "pager"), review=True)
    registry.record_decision(PAGER)
    with pytest.raises(InvalidArgument, match="was approved by admin"):
        registry.record_decision(PAGER, approve=False)
    assert registry.list_names() == {"pager"}


def test_served_entry_without_a_decision_can_be_rejected(registry):
    registry.add_catalog_file("team", create_entry(ACME, "pager"))
    registry.record_decision(PAGER, approve=False)
    assert registry.list_names() == set()
