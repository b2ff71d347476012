import json
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ardor.crawl.origin import get_source_origin
from ardor.crawl.source import Source, compute_source_fingerprint, parse_source_location
from ardor.errors import ArdorError, InvalidArgument
from ardor.registry.ingest import compute_crawl_delay
from ardor.settings import CrawlSettings
from tests.support.web import create_catalog_link, create_entry, create_manifest

pytestmark = pytest.mark.anyio


def write_manifest(path, *entries):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(create_manifest(*entries)))
    return path


@pytest.mark.parametrize(
    ("location_text", "kind", "location"),
    [
        (" Acme.Example. ", "domain", "acme.example"),
        ("https://acme.example:443", "domain", "acme.example"),
        ("bücher.example", "domain", "xn--bcher-kva.example"),
        ("acme.example:8443", "url", "https://acme.example:8443/"),
        ("acme.example/c.json#top", "url", "https://acme.example/c.json"),
        ("127.0.0.1:9000", "url", "http://127.0.0.1:9000/"),
        ("localhost:9000", "url", "http://localhost:9000/"),
        ("http://[::1]:9000/c.json?v=1", "url", "http://[::1]:9000/c.json?v=1"),
        ("mcp-registry", "mcp-registry", "mcp-registry"),
        ("mcp-registry:m.example/v0.1/servers", "mcp-registry", "mcp-registry:https://m.example"),
    ],
)
def test_source_location_has_one_normal_form(location_text, kind, location):
    assert (
        parse_source_location(location_text) == parse_source_location(location) == (kind, location)
    )


@pytest.mark.parametrize(
    ("location_text", "cause"),
    [
        ("missing.json", "no file or directory"),
        ("./missing", "no file or directory"),
        ("../missing/ard.json", "no file or directory"),
        ("catalogs/ard.json", "no file or directory"),
        ("/missing/ard.json", "no file or directory"),
        ("", "no file or directory"),
        ("http://acme.example/", "use https://acme.example"),
        ("ftp://acme.example/", "not an https"),
        ("https://me:secret@acme.example/", "credential_env"),
        ("https://acme.example:port/", "not a"),
    ],
)
def test_invalid_source_location_is_rejected_with_cause(location_text, cause):
    with pytest.raises(InvalidArgument, match=cause):
        parse_source_location(location_text)


@given(st.sampled_from(["", "https://", "localhost:", "mcp-registry:", "a.example/"]), st.text())
def test_source_location_parsing_is_idempotent_or_raises(start, rest):
    try:
        kind, location = parse_source_location(start + rest)
        get_source_origin(Source(kind, location))
    except ArdorError:
        return
    assert parse_source_location(location) == (kind, location)


def test_back_off_doubles_to_a_cap_and_respects_retry_after():
    settings = CrawlSettings()
    for failures, retry_after, min_delay in [
        (0, None, 3600),
        (1, None, 30),
        (3, None, 120),
        (1, 900, 900),
    ]:
        assert min_delay <= compute_crawl_delay(settings, failures, retry_after) <= min_delay * 1.1
    assert compute_crawl_delay(settings, 10_000, 1e12) <= 86_400 * 1.1


@pytest.mark.parametrize("kind", ["file", "folder"])
def test_fingerprint_changes_on_edit_and_deletion(tmp_path, kind):
    path = write_manifest(tmp_path / "ard.json")
    source = Source(kind, str(path if kind == "file" else tmp_path))
    first = compute_source_fingerprint(source)
    assert compute_source_fingerprint(source) == first
    write_manifest(path, create_entry("acme.example", "one"))
    second = compute_source_fingerprint(source)
    path.unlink()
    assert len({first, second, compute_source_fingerprint(source)}) == 3


async def test_file_has_operator_authority_and_its_links_do_not(track_source, tmp_path, acme):
    linked = acme.publish_catalog(create_entry("acme.example", "stored"), path="/c.json")
    path = write_manifest(
        tmp_path / "c.json",
        create_entry("any.example", "one"),
        create_catalog_link("any.example", "l", linked),
    )
    source = track_source(path)
    assert await source.crawl_authorities() == {
        "one": "operator",
        "l": "operator",
        "stored": "unproven",
    }
    assert (source.entries["one"].manifest, source.entries["stored"].manifest) == ("", linked)


async def test_invalid_or_missing_file_changes_no_entries(track_source, tmp_path):
    source = track_source(
        path := write_manifest(tmp_path / "c.json", create_entry("acme.example", "one"))
    )
    path.write_text('{"entries": [')
    await source.run_crawl()
    assert (source.last_result.entries, source.last_result.is_reachable) == (None, False)
    assert [(location, finding.code) for location, finding in source.last_result.findings] == [
        (str(path), "not-json")
    ]
    path.unlink()
    await source.run_crawl()
    assert (source.last_result.entries, source.get_event(str(path))) == (
        None,
        "failed: there is no such file",
    )


async def test_invalid_file_does_not_affect_other_files_in_directory(track_source, tmp_path):
    first = write_manifest(tmp_path / "a.json", create_entry("acme.example", "a"))
    second = write_manifest(
        tmp_path / ".well-known" / "ard.json", create_entry("acme.example", "b")
    )
    write_manifest(tmp_path / ".git" / "old.json", create_entry("acme.example", "hidden"))
    (tmp_path / "broken.json").write_text("<html>")
    source = track_source(tmp_path)
    assert set(await source.run_crawl()) == {"a", "b"}
    first.write_text("{")
    second.unlink()
    assert set(await source.run_crawl()) == {"a"}
    assert source.get_event(str(first)).startswith("kept")
    source.age_cache(days=8)
    assert await source.run_crawl() == {}


async def test_unreadable_subdirectory_removes_no_entries(track_source, tmp_path):
    team = write_manifest(tmp_path / "team" / "a.json", create_entry("acme.example", "a")).parent
    source = track_source(tmp_path)
    await source.run_crawl()
    shutil.rmtree(team)
    team.symlink_to(team)  # unreadable even for root
    assert set(await source.run_crawl()) == {"a"}
    team.unlink()
    assert await source.run_crawl() == {}


async def test_submission_links_are_not_followed(track_source, acme):
    content = json.dumps(
        create_manifest(create_catalog_link("acme.example", "l", acme.publish_catalog()))
    ).encode()
    source = track_source(Source("submission", "s-1", content=content))
    assert await source.crawl_authorities() == {"l": "operator"}
    assert acme.get_requests() == []


async def test_artifacts_skipped_offline_are_reported_in_one_event(track_source, tmp_path):
    entries = [
        create_entry("acme.example", f"e{index}", url=f"https://h{index % 7}.example/{index}")
        for index in range(500)
    ]
    source = track_source(write_manifest(tmp_path / "c.json", *entries), fetch={"nameservers": ()})
    assert len(await source.run_crawl()) == 500
    assert (len(source.results), len(source.last_result.events)) == (1, 2)


async def test_findings_and_events_are_bounded(track_source, tmp_path):
    entries = [
        create_entry("acme.example", f"e{index}", url=f"npm:{index}", tags=1)
        for index in range(300)
    ]
    source = track_source(
        write_manifest(
            tmp_path / "c.json",
            *entries,
            {**create_entry("acme.example", "last"), "identifier": "last"},
        )
    )
    await source.run_crawl()
    assert len(source.last_result.findings) == 101
    assert source.last_result.findings[-1][1].code == "identifier-invalid"
    assert source.last_result.events[-1].detail == "and 200 more"
