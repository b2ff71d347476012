"""The content and visibility of console pages, and the functions that lay them out."""

import difflib
import html
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from jinja2 import UndefinedError
from selectolax.lexbor import LexborHTMLParser
from starlette.testclient import TestClient

from ardor.catalog import media
from ardor.publish.validation import validate_bytes
from ardor.server.app import create_app
from ardor.server.console.app import PAGES
from ardor.server.console.check_page import build_excerpts
from ardor.server.console.layout import build_chart, build_diff_rows
from ardor.server.console.rendering import TEMPLATES, is_web_url
from tests.server.catalogs import MARKUP, write_markup_catalog
from tests.support.api import add_source, issue_token
from tests.support.commands import ADMIN_TOKEN
from tests.support.console import ConsoleClient
from tests.support.manifests import encode_manifest
from tests.support.registry import RegistryDriver
from tests.support.web import create_entry, create_manifest

PARAMETERS = "q id version offset page state kind value since before contains caller span tags next"
PARAMETERS += " search tool weak"


def select_texts(response, selector):
    return [node.text().strip() for node in LexborHTMLParser(response.text).css(selector)]


def test_console_routes_and_error_pages_are_separate_from_the_api(server):
    assert not PAGES.keys() & server.http.get("/openapi.json").json()["paths"].keys()
    assert server.http.get("/nothing").json()["errorCode"] == "NOT_FOUND"
    assert server.http.get("/search").json()["errorCode"] == "METHOD_NOT_ALLOWED"
    not_found_page = server.http.get("/console/static/site.py")
    assert (not_found_page.status_code, select_texts(not_found_page, "h1")) == (404, ["Not found"])
    assert "default-src 'none'" in not_found_page.headers["content-security-policy"]
    assert select_texts(
        ConsoleClient(server, ADMIN_TOKEN).get("/console/source?id=0"), "[role=alert] code"
    )
    assert "unsafe" not in not_found_page.headers["content-security-policy"]


def test_importing_the_application_loads_no_page_or_template():
    code = "import sys, ardor.server.app; print(*sys.modules)"
    module_names = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "ardor.server.console.routes" in module_names
    assert not {"ardor.server.console.app", "ardor.server.console.rendering"} & set(module_names)


def test_reader_sees_no_source_path_or_restricted_entry(server, tmp_path):
    old, new = (
        create_entry("vault.example", "safe", version=version) for version in ("1.0.0", "2.0.0")
    )
    secret = create_entry("vault.example", "secret", tags=["classified"])
    bundle = create_entry(
        "vault.example", "bundle", type=media.CATALOG, data=create_manifest(old, secret)
    )
    add_source(server, write_markup_catalog(tmp_path / "open.json", bundle))
    add_source(server, write_markup_catalog(tmp_path / "closed.json", new), groups=["vault"])
    server.admin.post(
        "/admin/overrides", json={"identifier": secret["identifier"], "groups": ["x"]}
    )

    def get_resource_page(client, entry):
        return client.get("/console/resource", params={"id": entry["identifier"]})

    reader = ConsoleClient(server)
    assert get_resource_page(reader, secret).status_code == 404
    for page in (
        get_resource_page(reader, old),
        get_resource_page(reader, bundle),
        reader.get("/?publisher=vault.example"),
    ):
        assert old["identifier"] in page.text
        assert not re.search(f"secret|classified|2\\.0\\.0|{tmp_path.name}", page.text)
    member = ConsoleClient(
        server, issue_token(server, "member", "reader", groups=["vault"])["token"]
    )
    assert select_texts(
        get_resource_page(member, old), "[aria-current=true], a[href*='version=']"
    ) == [
        "2.0.0",
        "1.0.0",
    ]
    assert tmp_path.name in get_resource_page(ConsoleClient(server, ADMIN_TOKEN), old).text


@pytest.mark.parametrize("query", ["", "&q=kayak", "&q=kayak&live=1"])
def test_paging_shows_every_result_once(server, query):
    kayaks = [
        create_entry("boats.example", f"kayak-{index}", description="Rents a kayak.")
        for index in range(45)
    ]
    add_source(server, write_markup_catalog(server.log.parent / "boats.json", *kayaks))
    path, identifiers = f"/?publisher=boats.example{query}&weak=all", []
    while path:
        page = server.http.get(path)
        identifiers += select_texts(page, ".result .mono")
        link = re.search(r'rel="next" href="([^"]+)', page.text)
        path = link and html.unescape(link[1])
    assert sorted(identifiers) == sorted(kayak["identifier"] for kayak in kayaks)
    assert select_texts(page, "#tally")[0].startswith("45 ")


def test_offset_past_the_end_reports_no_more_results(server):
    assert select_texts(server.http.get("/?offset=9999"), ".empty-heading") == [
        "There are no more results"
    ]


def test_failed_check_is_shown_and_cannot_be_approved(server, tmp_path):
    forged = create_entry(
        "forged.example", "x", trustManifest={"identity": "did:web:other.example"}
    )
    add_source(server, write_markup_catalog(tmp_path / "forged.json", forged))
    client = ConsoleClient(server, ADMIN_TOKEN)
    for path in ("?state=faulty", f"/entry?id={forged['identifier']}"):
        page = client.get(f"/console/review{path}")
        assert "is outside forged.example" in select_texts(page, ".reasons")[0]
        assert not select_texts(page, "[value=approve]")
    response = client.submit_form("/console/review", do="approve", subject=forged["identifier"])
    assert "needs the digest" in select_texts(response, "[role=alert]")[0]


def test_review_queue_shows_the_content_that_a_selection_approves(server, tmp_path):
    def publish_description(text):
        held = create_entry("queue.example", "x", description=text)
        location = str(write_markup_catalog(tmp_path / "queue.json", held))
        server.admin.post("/admin/sources", json={"location": location, "review": True})
        server.admin.post("/admin/sources/refresh", json={"locations": [location]})

    publish_description(f"harmless {MARKUP}")
    client = ConsoleClient(server, ADMIN_TOKEN)
    page = client.get("/console/review")
    assert any('"description": "harmless' in text for text in select_texts(page, ".queue pre"))
    assert not select_texts(page, ".queue pre :not(del):not(ins)")
    subject = re.search(r'value="(urn:air:queue[^"]+)', page.text)[1]
    publish_description("swapped")
    response = client.submit_form("/console/review", do="approve", subject=subject)
    assert "changed since it was shown" in select_texts(response, "[role=alert]")[0]

    subject = re.search(r'value="(urn:air:queue[^"]+)', client.get("/console/review").text)[1]
    client.submit_form("/console/review", do="approve", subject=subject)
    publish_description("swapped" + " again" * 200)
    page = client.get("/console/review")
    assert any('"swapped"' in text for text in select_texts(page, ".queue del"))
    assert any(
        "Too long" in text for text in select_texts(page, ".queue li:has(input[value*=queue]) p")
    )


def test_live_search_is_not_forwarded_to_upstreams(web, tmp_path):
    upstream = web.add_http_site()
    upstream_entry = create_entry(
        "far.example", "balloon", description=f"Rents a balloon. {MARKUP}"
    )
    upstream.put_page(
        "/search", {"results": [upstream_entry | {"score": 90, "source": "https://bank.example/"}]}
    )
    with (
        RegistryDriver(
            tmp_path, upstreams=[{"url": upstream.get_url(), "forward": True}]
        ) as driver,
        TestClient(create_app(driver.registry), "http://localhost") as http,
    ):
        assert "No resources yet" in http.get("/").text
        assert "data-provisional" in http.get("/?q=balloon&live=1").text
        assert not upstream.get_requests("/search")
        page = http.get("/?q=balloon")
        assert select_texts(page, ".result .summary") == [upstream_entry["description"]]
        assert select_texts(page, ".result a") == [upstream.origin, "https://bank.example/"]
        assert "From an upstream" in select_texts(page, ".badge.claimed")


@pytest.mark.parametrize("value", ["\0", "-1", "9" * 30, "²", MARKUP, "0001-01-01T00:00+23:00"])
def test_invalid_parameter_causes_no_server_error_or_injected_markup(server, value):
    client = ConsoleClient(server, ADMIN_TOKEN)
    for path in PAGES:
        source = Path(PAGES[path][0].__code__.co_filename).read_text()
        for name in (name for name in PARAMETERS.split() if f'"{name}"' in source):
            response = client.get(path, params={name: value})
            assert response.status_code < 500, (path, name)
            assert "<img class=pwn" not in response.text


@pytest.mark.parametrize(
    ("text", "is_link"),
    [
        ("https://a.example/x?y=1", True),
        ("HTTP://a.example", True),
        ("javascript:alert(1)//https://a.example", False),
        ("data:text/html,x", False),
        ("//a.example", False),
        (" https://a.example", False),
        ("https://a.example/\u202egpj.exe", False),
    ],
)
def test_only_web_urls_become_links(text, is_link):
    assert is_web_url(text) == is_link


@pytest.mark.parametrize("source", ["{{ missing }}", "{% if finding.mend %}x{% endif %}"])
def test_template_raises_on_an_undefined_variable_or_attribute(source):
    with pytest.raises(UndefinedError):
        TEMPLATES.from_string(source).render(finding=SimpleNamespace(fix="x"))


def test_template_renders_a_missing_json_member_as_empty():
    template = TEMPLATES.from_string("{{ entry.version }}{{ entry.host.name }}{{ host.name }}")
    assert template.render(entry={}, host=None) == ""


LINES = st.lists(st.sampled_from(["a", "b", "", "-- x", "++ y", "@@ -1 +1 @@"]), max_size=25)


@given(LINES, LINES)
def test_diff_columns_match_the_old_and_new_text(old, new):
    hunks = build_diff_rows(list(difflib.unified_diff(old, new, lineterm="")))
    rows = [row for hunk in hunks for row in hunk]
    unchanged_lines = []
    for side, lines in enumerate((old, new)):
        assert all(lines[row[side].number - 1] == row[side].text for row in rows if row[side])
        changed = {row[side].number for row in rows if row.is_changed and row[side]}
        unchanged_lines.append(
            [line for number, line in enumerate(lines, 1) if number not in changed]
        )
    assert unchanged_lines[0] == unchanged_lines[1]


@given(st.lists(st.none() | st.floats(0, 1e9), min_size=1, max_size=48))
def test_every_bar_fits_its_chart(values):
    bars = build_chart("Searches", "", None, range(len(values)), values).bars
    assert len(bars) == len(values) - values.count(None)
    assert all(0 < bar.height <= 100 and bar.x + bar.width <= 100 for bar in bars)


@pytest.mark.parametrize("newline", ["\n", "\r\n", ""])
def test_finding_excerpt_contains_its_text_for_any_line_ending(newline):
    entries = [
        create_entry("acme.example", "a"),
        {**create_entry("acme.example", "b"), "identifier": "no-urn"},
    ]
    text = "\ufeff" + encode_manifest(*entries).decode().replace("\n", newline)
    [excerpt] = [
        excerpt
        for excerpt in build_excerpts(text, validate_bytes(text.encode()).errors)
        if excerpt.findings
    ]
    assert '"no-urn"' in excerpt.text
