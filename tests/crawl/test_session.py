import asyncio
import gzip
import json
import threading

import pytest

from tests.support.web import (
    AI_CATALOG,
    ARD,
    SimulatedPage,
    create_catalog_link,
    create_entry,
    create_manifest,
)

pytestmark = pytest.mark.anyio

ACME = "acme.example"
FIRST_ENTRY, SECOND_ENTRY = create_entry(ACME, "one"), create_entry(ACME, "two")

FAILURES = {
    "500": SimulatedPage("oops", 500),
    "404": SimulatedPage("gone", 404),
    "html": SimulatedPage("<!DOCTYPE html><title>Maintenance</title>", type="text/html"),
    "cut-off json": SimulatedPage(json.dumps(create_manifest(FIRST_ENTRY))[:-9]),
    "truncated response": SimulatedPage(create_manifest(), truncate_at=5),
    "other json": SimulatedPage({"error": "try later"}),
    "empty": SimulatedPage(b""),
    "bomb": SimulatedPage(gzip.compress(bytes(5_000_000)), headers={"Content-Encoding": "gzip"}),
    "endless": SimulatedPage(create_manifest(), stream_interval=0.01),
    "redirect inward": SimulatedPage(status=302, headers={"Location": "https://127.0.0.2/"}),
}


@pytest.mark.parametrize("failure", FAILURES)
async def test_failed_manifest_fetch_uses_cached_manifest(track_source, acme, failure):
    acme.publish_catalog(
        FIRST_ENTRY,
        create_catalog_link(ACME, "l", acme.publish_catalog(SECOND_ENTRY, path="/c.json")),
    )
    acme.publish_catalog(path=AI_CATALOG)
    source = track_source(ACME, fetch={"timeout_seconds": 1}, limits={"manifest_bytes": 100_000})
    before = await source.run_crawl()
    acme.pages[ARD] = FAILURES[failure]
    assert await source.run_crawl() == before
    assert len(source.last_result.entries) == 3
    assert source.get_event(acme.get_url(ARD)).startswith("kept")


@pytest.mark.parametrize("failure", ["500", "404", "html"])
async def test_site_outage_returns_no_entries_and_retains_cache(track_source, acme, failure):
    acme.put_html("/", f'<link rel=ard href="{acme.publish_catalog(FIRST_ENTRY, path="/c.json")}">')
    source = track_source(ACME)
    await source.run_crawl()
    cache_metadata, acme.outage = source.cache_metadata, FAILURES[failure]
    await source.run_crawl()
    assert (source.last_result.entries, source.last_result.is_reachable, source.cache_metadata) == (
        None,
        False,
        cache_metadata,
    )


async def test_dns_rebinding_is_refused_and_removes_no_entries(track_source, web, acme):
    acme.publish_catalog(FIRST_ENTRY)
    source = track_source(ACME)
    await source.run_crawl()
    web.dns.set_records(ACME, "A", "127.0.0.2")
    source.crawler = track_source(ACME).crawler  # with no connection open
    await source.run_crawl()
    assert source.last_result.entries is None
    assert "allow_networks" in source.get_event(acme.get_url(ARD))


async def test_cached_manifest_expires_after_seven_days(track_source, acme):
    acme.publish_catalog(
        FIRST_ENTRY,
        create_catalog_link(ACME, "l", acme.publish_catalog(SECOND_ENTRY, path="/c.json")),
    )
    source = track_source(ACME)
    await source.run_crawl()
    acme.remove_page("/c.json")
    source.age_cache(days=6)
    assert "two" in await source.run_crawl()
    source.age_cache(days=8)
    assert set(await source.run_crawl()) == {"one", "l"}


async def test_withdrawn_entries_and_their_cached_documents_are_removed(track_source, acme):
    acme.publish_catalog(
        FIRST_ENTRY,
        create_catalog_link(ACME, "l", acme.publish_catalog(SECOND_ENTRY, path="/c.json")),
    )
    source = track_source(ACME)
    await source.run_crawl()
    acme.publish_catalog()
    assert await source.run_crawl() == {}
    assert len(source.blobs) == 1


async def test_invalid_page_or_robots_file_removes_no_entries(track_source, acme):
    page = f'<html><script type="application/ld+json">{json.dumps(FIRST_ENTRY)}</script>'
    acme.publish_catalog()
    acme.put_html("/", page)
    acme.put_robots(f"Agentmap: {acme.publish_catalog(SECOND_ENTRY, path='/c.json')}")
    source = track_source(ACME)
    before = await source.run_crawl()
    acme.put_html("/", page[:-20])
    acme.pages["/robots.txt"] = FAILURES["html"]
    assert await source.run_crawl() == before
    acme.put_html("/", "")
    assert await source.run_crawl() == before
    assert set(before) == {"one", "two"}


LINK_TAG = "<link rel=ard href=/c.json>"
HOME_PAGE_TEMPLATE = (
    "<html><head><title>Acme</title>{}</head><body>Tools for people on call.</body></html>"
)
HOME_PAGE_VARIANTS = {
    "link": SimulatedPage(HOME_PAGE_TEMPLATE.format(LINK_TAG), type="text/html"),
    "json-ld": SimulatedPage(
        HOME_PAGE_TEMPLATE.format(
            f"<script type=application/ld+json>{json.dumps(SECOND_ENTRY)}</script>"
        )
    ),
    "header": SimulatedPage(HOME_PAGE_TEMPLATE.format(""), headers={"Link": "</c.json>; rel=ard"}),
}


@pytest.mark.parametrize("variant", HOME_PAGE_VARIANTS)
async def test_replaced_home_page_uses_cached_page_until_expiry(track_source, acme, variant):
    acme.publish_catalog(FIRST_ENTRY)
    acme.publish_catalog(SECOND_ENTRY, path="/c.json")
    acme.pages["/"] = HOME_PAGE_VARIANTS[variant]
    source = track_source(ACME)
    await source.run_crawl()
    for text in (
        "<html><title>Acme</title><body>Back soon.</body></html>",
        HOME_PAGE_TEMPLATE[:30],
        "{}",
    ):
        acme.put_html("/", text)
        assert set(await source.run_crawl()) == {"one", "two"}
        assert source.get_event(acme.get_url()).startswith("kept")
    source.age_cache(days=8)
    assert set(await source.run_crawl()) == {"one"}


@pytest.mark.parametrize("variant", HOME_PAGE_VARIANTS)
async def test_same_page_without_entries_withdraws_them(track_source, acme, variant):
    acme.publish_catalog(SECOND_ENTRY, path="/c.json")
    acme.pages["/"] = HOME_PAGE_VARIANTS[variant]
    source = track_source(ACME)
    assert set(await source.run_crawl()) == {"two"}
    acme.put_html("/", HOME_PAGE_TEMPLATE.format(""))
    assert await source.run_crawl() == {}


@pytest.mark.parametrize("text", ["Service unavailable", '{"error": "try later"}'])
async def test_error_text_as_robots_file_retains_agentmap(track_source, acme, text):
    acme.publish_catalog(FIRST_ENTRY)
    acme.put_robots(f"Agentmap: {acme.publish_catalog(SECOND_ENTRY, path='/c.json')}")
    source = track_source(ACME)
    await source.run_crawl()
    acme.put_robots(text)
    assert set(await source.run_crawl()) == {"one", "two"}
    acme.put_robots("# nothing to say")
    assert set(await source.run_crawl()) == {"one"}


async def test_error_page_with_links_does_not_replace_url_source_manifest(track_source, acme):
    source = track_source(acme.publish_catalog(FIRST_ENTRY, path="/c.json"))
    await source.run_crawl()
    acme.put_html("/c.json", f'<html><link rel=ard href="{acme.publish_catalog(SECOND_ENTRY)}">')
    assert set(await source.run_crawl()) == {"one"}


async def test_unchanged_recrawl_uses_conditional_requests_and_returns_equal_entries(
    track_source, web, acme
):
    card = acme.put_page("/card.json", {"name": "a/b", "description": "Pages people."})
    acme.publish_catalog(create_entry(ACME, "one", url=card))
    acme.put_robots("User-agent: *\nAllow: /")
    source = track_source(ACME)
    before = await source.run_crawl()
    web.log.clear()
    assert await source.run_crawl() == before
    assert sorted(request.status for request in web.log) == [304, 304, 304, 404, 404, 404]
    assert source.last_result.blobs == {}


async def test_last_modified_is_used_without_etag(track_source, acme):
    date = "Mon, 01 Jun 2026 00:00:00 GMT"
    acme.put_page(ARD, create_manifest(FIRST_ENTRY), etag=False, headers={"Last-Modified": date})
    source = track_source(ACME)
    await source.run_crawl()
    await source.run_crawl()
    assert acme.get_requests(ARD)[1].headers["if-modified-since"] == date


async def test_304_from_new_redirect_target_triggers_full_download(track_source, acme):
    acme.put_redirect(ARD, acme.publish_catalog(FIRST_ENTRY, path="/old.json"))
    source = track_source(ACME)
    await source.run_crawl()

    def respond_304_if_conditional(request):
        return (
            SimulatedPage(status=304)
            if "if-none-match" in request.headers
            else create_manifest(SECOND_ENTRY)
        )

    acme.put_redirect(ARD, acme.put_page("/new.json", respond_304_if_conditional))
    assert set(await source.run_crawl()) == {"two"}


@pytest.mark.parametrize("status", [429, 503])
async def test_retry_after_stops_requests_and_is_reported(track_source, acme, status):
    acme.put_page(ARD, status=status, headers={"Retry-After": "120"})
    source = track_source(ACME)
    await source.run_crawl()
    assert source.last_result.retry_after == 120
    assert [request.path for request in acme.get_requests()] == ["/robots.txt", ARD]
    acme.publish_catalog(FIRST_ENTRY)
    assert set(await source.run_crawl()) == {"one"}


async def test_robots_rules_apply_unless_disabled(track_source, acme):
    hidden, card = (
        acme.publish_catalog(SECOND_ENTRY, path="/private/c.json"),
        acme.put_page("/private/card.json", {}),
    )
    acme.publish_catalog(
        create_entry(ACME, "one", url=card), create_catalog_link(ACME, "l", hidden)
    )
    acme.put_robots("User-agent: *\nDisallow: /\n\nUser-agent: ardor\nDisallow: /private/")
    source = track_source(ACME)
    assert set(await source.run_crawl()) == {"one", "l"}
    assert "obey_robots" in source.get_event(hidden)
    assert not any(request.path.startswith("/private") for request in acme.get_requests())
    assert "two" in await track_source(ACME, obey_robots=False).run_crawl()


async def test_oversized_robots_file_is_parsed_up_to_size_limit(track_source, acme):
    acme.publish_catalog(FIRST_ENTRY)
    acme.publish_catalog(SECOND_ENTRY, path=AI_CATALOG)
    acme.put_robots(f"User-agent: *\nDisallow: {AI_CATALOG}\n#{'-' * 600_000}\nDisallow: /")
    assert set(await track_source(ACME).run_crawl()) == {"one"}


async def test_robots_rule_truncated_by_size_limit_is_ignored(track_source, acme):
    acme.publish_catalog(FIRST_ENTRY)
    end = "\nDisallow: /"
    acme.put_robots("User-agent: *\n#".ljust(512 * 1024 - len(end), "-") + f"{end}private")
    assert set(await track_source(ACME).run_crawl()) == {"one"}


async def test_robots_rules_apply_to_redirect_targets(track_source, web, acme):
    cdn = web.add_site("cdn.example")
    for site in (acme, cdn):
        site.put_robots("User-agent: *\nDisallow: /private/")
    same_origin_url = acme.put_redirect(
        "/near", acme.publish_catalog(FIRST_ENTRY, path="/private/c.json")
    )
    cross_origin_url = acme.put_redirect(
        "/far", cdn.publish_catalog(SECOND_ENTRY, path="/private/c.json")
    )
    allowed_url = acme.put_redirect(
        "/free", cdn.publish_catalog(create_entry(ACME, "three"), path="/c.json")
    )
    acme.publish_catalog(
        create_catalog_link(ACME, "a", same_origin_url),
        create_catalog_link(ACME, "b", cross_origin_url),
        create_catalog_link(ACME, "c", allowed_url),
    )
    source = track_source(ACME, host_concurrency=1)
    assert set(await source.run_crawl()) == {"a", "b", "c", "three"}
    assert cdn.get_url("/private/c.json") in source.get_event(cross_origin_url)
    assert not any(request.path.startswith("/private") for request in web.log)


async def test_robots_server_error_disallows_all_and_404_allows_all(track_source, acme):
    acme.publish_catalog(FIRST_ENTRY)
    acme.put_page("/robots.txt", status=500)
    source = track_source(ACME)
    assert await source.run_crawl() == {}
    acme.put_robots("User-agent: *\nDisallow: /")
    assert await source.run_crawl() == {}
    acme.remove_page("/robots.txt")
    assert set(await source.run_crawl()) == {"one"}


async def test_crawl_delay_is_applied_up_to_configured_maximum(track_source, acme, monkeypatch):
    waits, sleep = [], asyncio.sleep

    async def record_sleep(seconds):
        waits.append(seconds)
        await sleep(0)

    monkeypatch.setattr("ardor.crawl.concurrency.sleep", record_sleep)
    acme.put_robots("User-agent: *\nCrawl-delay: 3600")
    await track_source(ACME, max_host_delay_seconds=100).run_crawl()
    assert len(waits) == 4
    assert all(50 < wait <= 100 for wait in waits)


async def test_concurrent_requests_per_host_are_limited(track_source, acme):
    urls = [acme.put_page(f"/{index}.json", create_manifest(), delay=0.05) for index in range(8)]
    acme.publish_catalog(
        *(create_catalog_link(ACME, f"l{index}", url) for index, url in enumerate(urls))
    )
    await track_source(ACME, host_concurrency=2).run_crawl()
    assert acme.peak_active_requests <= 2
    assert len(acme.get_requests()) == 13


async def test_blocked_source_does_not_delay_other_sources(track_source, web, acme):
    gate = threading.Event()
    acme.put_page(ARD, create_manifest(FIRST_ENTRY), gate=gate)
    web.add_site("b.example").publish_catalog(create_entry("b.example", "b"))
    blocked_source, other = track_source(ACME), track_source("b.example")
    other.crawler = blocked_source.crawler
    blocked_crawl = asyncio.create_task(blocked_source.run_crawl())
    assert set(await other.run_crawl()) == {"b"}
    assert not blocked_crawl.done()
    gate.set()
    assert set(await blocked_crawl) == {"one"}


async def test_cached_catalogs_are_used_after_timeout(track_source, acme):
    acme.publish_catalog(
        create_catalog_link(ACME, "l", url := acme.publish_catalog(FIRST_ENTRY, path="/c.json"))
    )
    source = track_source(ACME, catalogs_seconds=1)
    before = await source.run_crawl()
    acme.pages["/c.json"] = FAILURES["endless"]
    assert await source.run_crawl() == before
    assert "crawl.catalogs_seconds" in source.get_event(url)
