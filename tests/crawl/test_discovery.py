import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ardor.config import DEFAULT_LIMITS
from ardor.crawl.parsers import parse_link_header, read_html_page
from ardor.crawl.robots import RobotsRules
from tests.support.web import AI_CATALOG, ARD, create_catalog_link, create_entry, create_manifest

pytestmark = pytest.mark.anyio

ACME = "acme.example"
FIRST_ENTRY = create_entry(ACME, "one")
DNS_INDEX_NAME = f"_index._agents.{ACME}"


def render_json_ld_page(value):
    return f'<html><script type="application/ld+json">{json.dumps(value)}</script></html>'


DISCOVERY_MECHANISMS = {
    "ard.json": lambda web, site: site.publish_catalog(FIRST_ENTRY),
    "ai-catalog.json": lambda web, site: site.publish_catalog(FIRST_ENTRY, path=AI_CATALOG),
    "agentmap": lambda web, site: site.put_robots(
        "\ufeffUser-agent: *\r\nagentMap: /c.json # ours\r\n"
    ),
    "link tag": lambda web, site: site.put_html("/", '<link rel="alternate ARD" href=c.json>'),
    "older link tag": lambda web, site: site.put_html(
        "/", '<base href="/x/y/"><link rel=ai-catalog href="../../c.json">'
    ),
    "link header": lambda web, site: site.put_html(
        "/", "", headers={"Link": '</a.css>; rel=preload, </c.json>; title="a, b"; rel="ard"'}
    ),
    "json-ld entry": lambda web, site: site.put_html("/", render_json_ld_page(FIRST_ENTRY)),
    "json-ld graph": lambda web, site: site.put_html(
        "/", render_json_ld_page({"@graph": [{"name": "x"}, FIRST_ENTRY]})
    ),
    "json-ld manifest": lambda web, site: site.put_html(
        "/", render_json_ld_page(create_manifest(FIRST_ENTRY))
    ),
    "svcb": lambda web, site: web.dns.set_records(
        DNS_INDEX_NAME, "SVCB", f'1 {ACME}. key65409="/c.json"'
    ),
    "txt": lambda web, site: web.dns.set_records(
        f"_catalog._agents.{ACME}", "TXT", f'"url=https://{ACME}" "/c.json"'
    ),
}


@pytest.mark.parametrize("mechanism", DISCOVERY_MECHANISMS)
async def test_each_discovery_mechanism_finds_the_entry(track_source, web, acme, mechanism):
    acme.publish_catalog(FIRST_ENTRY, path="/c.json")
    source = track_source(ACME)
    assert await source.crawl_authorities() == {}
    assert source.last_result.events[-1].detail.startswith(f"there is no {ARD}")
    DISCOVERY_MECHANISMS[mechanism](web, acme)
    assert await source.crawl_authorities() == {"one": "origin"}


async def test_duplicate_entry_is_merged_and_ard_json_takes_precedence(track_source, web, acme):
    acme.publish_catalog(FIRST_ENTRY, create_entry(ACME, "two"), path="/c.json")
    for mechanism in DISCOVERY_MECHANISMS.values():
        mechanism(web, acme)
    url = acme.publish_catalog({**FIRST_ENTRY, "description": "newest"})
    entries = await track_source(ACME).run_crawl()
    assert set(entries) == {"one", "two"}
    assert (entries["one"].document["description"], entries["one"].manifest) == ("newest", url)
    assert len(acme.get_requests("/c.json")) == 1


async def test_svcb_lookup_follows_one_alias_and_skips_unusable_records(track_source, web, acme):
    web.add_site(f"agents.{ACME}").publish_catalog(FIRST_ENTRY)
    skipped = web.add_site(f"odd.{ACME}")
    web.dns.set_records(DNS_INDEX_NAME, "SVCB", f"0 svc.{ACME}.")
    web.dns.set_records(DNS_INDEX_NAME, "TXT", f'"url={skipped.get_url("/c.json")}"')
    unsupported_record = f'1 odd.{ACME}. mandatory=key65400 key65400="x"'
    web.dns.set_records(
        f"svc.{ACME}",
        "SVCB",
        unsupported_record,
        f"2 _x.{ACME}.",
        f"3 agents.{ACME}. port={web.port}",
    )
    web.sites[f"agents.{ACME}:{web.port}"] = web.add_site(f"agents.{ACME}")
    assert await track_source(ACME).crawl_authorities() == {"one": "origin"}
    assert skipped.get_requests() == []


async def test_dns_urls_survive_failed_lookup_but_not_record_removal(track_source, web, acme):
    acme.publish_catalog()
    web.dns.set_records(
        DNS_INDEX_NAME, "TXT", f'"url={acme.publish_catalog(FIRST_ENTRY, path="/c.json")}"'
    )
    source = track_source(ACME)
    await source.run_crawl()
    web.dns.failing_names.add(DNS_INDEX_NAME)
    assert set(await source.run_crawl()) == {"one"}
    web.dns.failing_names.clear()
    web.dns.remove_records(DNS_INDEX_NAME)
    assert await source.run_crawl() == {}


async def test_domain_is_crawled_offline_with_connect_to(track_source, web, acme):
    fetch = {"nameservers": (), "connect_to": {ACME: f"127.0.0.1:{web.port}"}}
    source = track_source(ACME, fetch=fetch)
    assert await source.run_crawl() == {}
    [failure] = [
        get_event for get_event in source.last_result.events if get_event.outcome == "failed"
    ]
    assert failure.detail.startswith(f"there is no {ARD}")
    acme.publish_catalog(FIRST_ENTRY)
    assert await source.crawl_authorities() == {"one": "origin"}
    assert web.dns.queries == []


async def test_url_source_can_be_a_manifest_or_a_page(track_source, acme):
    acme.publish_catalog(create_entry(ACME, "elsewhere"))
    url = acme.publish_catalog(FIRST_ENTRY, path="/c.json")
    page = acme.put_html(
        "/tools", f'{render_json_ld_page(create_entry(ACME, "two"))}<link rel=ard href="c.json">'
    )
    assert await track_source(url).crawl_authorities() == {"one": "origin"}
    assert await track_source(page).crawl_authorities() == {"one": "origin", "two": "origin"}


@pytest.mark.parametrize("name", ["127.0.0.1", "localhost"])
async def test_literal_host_source_is_crawled_over_plain_http(track_source, web, name):
    site, other = web.add_http_site(name), web.add_http_site(name)
    nested, cross_origin_url = (
        site.publish_catalog(FIRST_ENTRY, path="/c.json"),
        other.publish_catalog(create_entry(ACME, "away")),
    )
    url = site.publish_catalog(
        create_catalog_link(ACME, "a", nested), create_catalog_link(ACME, "b", cross_origin_url)
    )
    for location_text in (site.host, site.origin, url):
        entries = await track_source(
            location_text, fetch={"allow_networks": ()}
        ).crawl_authorities()
        assert entries == {"a": "operator", "b": "operator", "one": "operator"}
    assert other.get_requests() == []


async def test_link_cycle_terminates_and_parent_copy_takes_precedence(track_source, acme):
    child = acme.publish_catalog(
        {**FIRST_ENTRY, "description": "child"},
        create_catalog_link(ACME, "up", acme.get_url(ARD)),
        path="/ard.json",
    )
    acme.publish_catalog(
        FIRST_ENTRY,
        create_catalog_link(ACME, "down", child),
        create_catalog_link(ACME, "self", acme.get_url(f"{ARD}#again")),
    )
    entries = await track_source(ACME).run_crawl()
    assert set(entries) == {"one", "up", "down", "self"}
    assert entries["one"].document == FIRST_ENTRY
    assert [len(acme.get_requests(path)) for path in (ARD, "/ard.json")] == [1, 1]


async def test_infinite_link_chain_stops_at_depth_limit(track_source, acme):
    def serve_next_level(request):
        index = int(request.query.get("n", 0)) + 1
        return create_manifest(
            create_catalog_link(ACME, f"d{index}", acme.get_url(f"{ARD}?n={index}"))
        )

    acme.put_page(ARD, serve_next_level)
    source = track_source(ACME)
    assert len(await source.run_crawl()) == 5
    assert "limits.catalog_depth" in source.get_event(acme.get_url(f"{ARD}?n=5"))


@pytest.mark.parametrize(
    ("options", "setting_name"),
    [
        ({"max_catalogs": 2}, "crawl.max_catalogs"),
        ({"max_hosts": 3}, "crawl.max_hosts"),
        ({"source": {"allow_hosts": ("H0.cdn.example", "*1.cdn.example")}}, "allow_hosts"),
    ],
)
async def test_budgets_and_the_allowlist_stop_links(track_source, web, acme, options, setting_name):
    sites = [web.add_site(f"h{index}.cdn.example") for index in range(3)]
    urls = [
        site.publish_catalog(create_entry(ACME, f"e{index}"), path="/c.json")
        for index, site in enumerate(sites)
    ]
    acme.publish_catalog(
        *(create_catalog_link(ACME, f"l{index}", url) for index, url in enumerate(urls))
    )
    source = track_source(ACME, **options)
    assert set(await source.run_crawl()) == {"l0", "l1", "l2", "e0", "e1"}
    assert setting_name in source.get_event(urls[2])
    assert sites[2].get_requests() == []


async def test_byte_budget_stops_links(track_source, acme):
    acme.publish_catalog(
        create_catalog_link(ACME, "l", url := acme.publish_catalog(FIRST_ENTRY, path="/c.json"))
    )
    source = track_source(ACME, catalogs_bytes=50)
    assert set(await source.run_crawl()) == {"l"}
    assert "crawl.catalogs_bytes" in source.get_event(url)


async def test_redirect_outside_allow_hosts_is_refused(track_source, web, acme):
    outside = web.add_site("outside.example")
    acme.publish_catalog(
        create_catalog_link(
            ACME, "l", acme.put_redirect("/c.json", outside.publish_catalog(FIRST_ENTRY))
        )
    )
    allowed = {"allow_hosts": ("cdn.example",)}
    assert set(await track_source(ACME, source=allowed).run_crawl()) == {"l"}
    assert await track_source(acme.get_url("/c.json"), source=allowed).run_crawl() == {}
    assert outside.get_requests() == []


async def test_link_to_non_manifest_is_reported_and_parent_is_retained(track_source, acme):
    app = acme.put_html("/app", "<html>An app</html>")
    acme.publish_catalog(
        FIRST_ENTRY,
        create_catalog_link(ACME, "l", app),
        create_catalog_link(ACME, "m", "mailto:a@acme.example"),
    )
    source = track_source(ACME)
    assert set(await source.run_crawl()) == {"one", "l", "m"}
    assert [(location, finding.code) for location, finding in source.last_result.findings] == [
        (app, "not-json")
    ]


def test_links_in_comments_and_scripts_are_ignored_in_deeply_nested_page():
    hidden = "<link rel=ard href=/hidden.json>"
    markup = f"<!-- {hidden} --><script>'{hidden}'</script>{'<div>' * 500_000}"
    markup += "<LINK href='/c.json?a=1&amp;b=2' rel=ard>"
    assert read_html_page(markup.encode(), "", DEFAULT_LIMITS).links == ["/c.json?a=1&b=2"]


@pytest.mark.parametrize("charset", ["utf-8", "windows-1252"])
def test_page_is_decoded_with_declared_charset(charset):
    markup = (
        f'<meta charset="{charset}">{render_json_ld_page({**FIRST_ENTRY, "displayName": "NAME"})}'
    )
    content = markup.replace("NAME", "Café <b>").encode(charset)
    [entry] = read_html_page(content, "", DEFAULT_LIMITS).manifests[0].entries
    assert entry.document["displayName"] == "Café <b>"


@given(st.binary(), st.text())
def test_parsers_accept_arbitrary_page_header_and_robots_input(content, text):
    page = b'<script type="application/ld+json">"urn:air:' + content
    assert read_html_page(page, "https://a.example/", DEFAULT_LIMITS).manifests == []
    assert parse_link_header(f"</c.json>; rel=ard, {text}")[0] == "/c.json"
    assert RobotsRules(b"Agentmap: /c.json\n" + content).agentmaps[0] == "/c.json"


@pytest.mark.parametrize("content_type", ["application/ai-catalog+json", "text/html", "image/png"])
async def test_both_well_known_paths_are_read_whatever_their_media_type(
    track_source, acme, content_type
):
    for path, name in ((ARD, "first"), (AI_CATALOG, "second")):
        manifest = create_manifest(create_entry("acme.example", name))
        acme.put_page(path, manifest, type=content_type)
    assert (await track_source("acme.example").run_crawl()).keys() == {"first", "second"}


async def test_both_relations_are_honoured_in_headers_and_elements(track_source, acme):
    names = ["header-ard", "header-ai-catalog", "element-ard", "element-ai-catalog"]
    for name in names:
        acme.publish_catalog(create_entry("acme.example", name), path=f"/{name}")
    relations = ("ard", "ai-catalog")
    acme.put_page(
        "/",
        "".join(f'<link rel="{name}" href="/element-{name}">' for name in relations).encode(),
        headers={"Link": ", ".join(f'</header-{name}>; rel="{name}"' for name in relations)},
    )
    assert (await track_source("acme.example").run_crawl()).keys() == set(names)


async def test_in_page_entry_may_have_any_uri_and_other_markup_is_ignored(track_source, acme):
    identifier = "https://acme.example/ids/7"
    nodes = [
        create_entry("acme.example", "pager", identifier=identifier),
        {"type": "Product", "identifier": "https://acme.example/ids/8", "url": "https://a.example"},
        {"identifier": "changelog", "entries": ["1.0"]},
    ]
    scripts = (f'<script type="application/ld+json">{json.dumps(node)}</script>' for node in nodes)
    acme.put_html("/", "".join(scripts))
    source = track_source("acme.example")
    assert await source.crawl_authorities() == {identifier: "unproven"}
    assert not any(finding.severity == "error" for _, finding in source.last_result.findings)
