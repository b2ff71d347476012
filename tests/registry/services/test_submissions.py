"""Submissions that are stored without a crawl, and the preview of a submission."""

import json
import time

import pytest
from sqlalchemy import select

from ardor.catalog.attachments import encode_attachments
from ardor.catalog.entry import compute_digest
from ardor.errors import PermissionDenied
from ardor.policy.authorization import ADMIN, Caller
from ardor.store.tables import blobs, copies, sources
from tests.support.registry import RegistryDriver
from tests.support.web import create_entry, create_manifest

CARD = json.dumps({"name": "example.acme/pager", "tools": [{"name": "page_engineer"}]}).encode()


def encode_manifest(*entries):
    return json.dumps(create_manifest(*entries, **encode_attachments([CARD]))).encode()


def read_stored_rows(registry):
    queries = select(copies), select(blobs), select(sources.c.id, sources.c.report)
    with registry.database.begin_read() as connection:
        return [sorted(repr(tuple(row)) for row in connection.execute(query)) for query in queries]


def get_sources(registry):
    return {source.location: source for source in registry.source_service.list_sources(ADMIN)}


def test_batch_stores_the_same_rows_as_a_crawl(registry, acme):
    acme.put_page("/card.json", CARD)
    manifest = encode_manifest(
        create_entry("acme.example", "inline"),
        create_entry("acme.example", "attached", url=compute_digest(CARD)),
        create_entry("acme.example", "mismatch", digest=compute_digest(CARD)),
        create_entry("acme.example", "linked", url=acme.get_url("/card.json")),
    )
    result = registry.submission_service.submit_manifest(ADMIN, manifest)
    assert [entry.state for entry in result.entries] == ["held", "held", "faulty", "held"]
    assert len(acme.get_requests("/card.json")) == 1
    copy_rows, blob_rows, reports = read_stored_rows(registry)
    registry.refresh_sources(*get_sources(registry))
    assert read_stored_rows(registry)[:2] == [copy_rows, blob_rows]
    assert len(set(reports) & set(read_stored_rows(registry)[2])) == 3  # all but the linked one
    verification = registry.audit_service.verify_chain(ADMIN, None)
    assert (verification.acts, verification.fault) == (5, None)


def test_preview_reports_each_change_and_stores_nothing(tmp_path):
    same = create_entry("acme.example", "same")
    listed = create_entry("acme.example", "listed", capabilities=["page_engineer"])
    with RegistryDriver(tmp_path) as registry:
        service = registry.submission_service
        service.submit_manifest(ADMIN, encode_manifest(same, listed))
        stored_rows = read_stored_rows(registry)
        manifest = encode_manifest(
            same, create_entry("acme.example", "listed"), create_entry("acme.example", "new")
        )
        assert [
            (item.change, item.stored and item.stored.state, item.drops_capabilities)
            for item in service.preview_manifest(ADMIN, manifest)
        ] == [("unchanged", "held", False), ("updated", "held", True), ("added", None, False)]
        assert read_stored_rows(registry) == stored_rows
        other_publisher = Caller("ci", frozenset({"publisher"}), publishers={"other.example"})
        with pytest.raises(PermissionDenied):
            service.preview_manifest(other_publisher, manifest)


def test_replacing_in_a_batch_stores_the_same_rows_as_a_crawl(registry):
    def submit_entries(*entries):
        registry.submission_service.submit_manifest(ADMIN, encode_manifest(*entries))

    submit_entries(
        create_entry("acme.example", "first"),
        create_entry("acme.example", "second", url=compute_digest(CARD)),
    )
    submit_entries(
        create_entry("acme.example", "first", url=compute_digest(CARD)),
        create_entry("acme.example", "second", description="Has no attachment now."),
    )
    copy_rows, blob_rows, _ = stored_rows = read_stored_rows(registry)
    assert sum("Has no attachment now." in row for row in copy_rows) == len(blob_rows) == 1
    registry.refresh_sources(*get_sources(registry))
    assert read_stored_rows(registry) == stored_rows


def test_only_submissions_that_need_a_fetch_are_crawled_at_the_usual_interval(registry, acme):
    def list_due_names():
        query = select(sources.c.location).where(sources.c.next_at < time.time() + 86_400)
        with registry.database.begin_read() as connection:
            return sorted(location.rpartition(":")[2] for location in connection.scalars(query))

    acme.put_page("/card.json", CARD)
    service, url = registry.submission_service, acme.get_url("/card.json")
    entries = create_entry("acme.example", "inline"), create_entry("acme.example", "url", url=url)
    service.submit_manifest(ADMIN, encode_manifest(*entries))
    query = select(sources.c.done).order_by(sources.c.location)
    assert len(registry.refresh_sources()) == 2
    with registry.database.begin_read() as connection:
        assert list(connection.scalars(query)) == [1, 2]
    registry.refresh_sources(*get_sources(registry))
    assert list_due_names() == ["url"]
    service.submit_manifest(ADMIN, encode_manifest(create_entry("acme.example", "inline", url=url)))
    assert list_due_names() == ["inline", "url"]
