import asyncio
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import AsyncMock

import pytest

from ardor import errors
from ardor.catalog import media
from ardor.client import AsyncClient, Client
from ardor.client.errors import BadReply
from ardor.errors import FetchRefused, HostUnreachable
from tests.client.fake_registry import FakeRegistry
from tests.support.commands import find_free_port
from tests.support.web import SimulatedPage, create_catalog_link, create_entry

PAGER = create_entry("acme.example", "pager")

SEARCH_AND_LIST_MODULES = """
import ssl, sys
ssl.SSLContext.__new__ = None
from ardor.client import Client
with Client(sys.argv[1]) as client:
    print(client.search("page").results[0].identifier, *sys.modules)
"""


@pytest.fixture
def blocking_client(web, home):
    with Client(home.url, "home-token", web.settings) as client:
        yield client


def respond_in_order(*pages):
    remaining = list(pages)
    return lambda _: remaining.pop(0)


def test_search_imports_no_model_server_or_gate_and_creates_no_tls_context(web):
    registry = FakeRegistry(web.add_http_site())
    registry.serve_entry(PAGER)
    command = [sys.executable, "-c", SEARCH_AND_LIST_MODULES, registry.url]
    identifier, *modules = subprocess.check_output(command, text=True).split()
    assert identifier == PAGER["identifier"]
    heavy_modules = (
        "numpy onnxruntime tokenizers faiss tantivy fastapi starlette uvicorn sqlalchemy mcp"
    )
    heavy_modules += (
        " a2a joserfc cel_expr_python dns ardor.trust ardor.policy ardor.crawl ardor.search"
    )
    assert not set(heavy_modules.split()) & set(modules)


def test_search_sends_the_specified_request(blocking_client, home):
    home.serve_entry(PAGER)
    page = blocking_client.search("wake", {"tags": "ops", "type": ("a/b", "c/d")}, page_size=500)
    (request,) = home.site.get_requests()
    assert json.loads(request.body) == {
        "query": {"text": "wake", "filter": {"tags": ["ops"], "type": ["a/b", "c/d"]}},
        "federation": "auto",
        "pageSize": 100,
    }
    assert request.headers["authorization"] == "Bearer home-token"
    assert (page.search_id, page.results[0].score) == ("s1", 90)


def test_blocking_client_works_from_threads_and_running_event_loops(blocking_client, home):
    home.serve_entry(PAGER)

    async def search_inside_event_loop():
        return blocking_client.search("a")

    with ThreadPoolExecutor(4) as pool:
        pages = [
            *pool.map(blocking_client.search, "abcdefgh"),
            asyncio.run(search_inside_event_loop()),
        ]
    assert [len(page.results) for page in pages] == [1] * 9
    blocking_client.close()
    with pytest.raises(RuntimeError, match="closed"):
        blocking_client.search("a")


def test_blocking_client_raises_if_called_from_its_callback(blocking_client, travel):
    with pytest.raises(RuntimeError, match="callbacks"):
        blocking_client.follow("x", consent=lambda _: blocking_client.search("y"))
    assert blocking_client.search("x").results


def test_program_exits_cleanly_without_closing_its_client(web):
    registry = FakeRegistry(web.add_http_site())
    program = f"from ardor.client import Client; c = Client({registry.url!r}); c.search('x')"
    process = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=60)
    assert (process.returncode, process.stderr) == (0, b"")


def test_search_all_fetches_pages_on_demand(blocking_client, home):
    first = {"results": [{"identifier": "a"}], "pageToken": "2"}
    home.site.put_page("/search", respond_in_order(first, {"results": [{"identifier": "b"}]}))
    results = blocking_client.search_all("x")
    assert (next(results).identifier, len(home.site.get_requests())) == ("a", 1)
    assert [result.identifier for result in results] == ["b"]
    assert json.loads(home.site.get_requests()[1].body)["pageToken"] == "2"


def test_repeated_page_token_raises_bad_reply(blocking_client, home):
    home.site.put_page("/agents", {"items": [PAGER], "pageToken": "again"})
    with pytest.raises(BadReply, match="pageToken"):
        list(blocking_client.list_all())


def test_retry_waits_for_retry_after(blocking_client, home, monkeypatch):
    sleep = AsyncMock()
    monkeypatch.setattr("ardor.client.connection.sleep", sleep)
    rate_limited = SimulatedPage(status=429, headers={"Retry-After": "1"})
    home.site.put_page(
        "/search",
        respond_in_order(rate_limited, SimulatedPage(truncate_at=1, body="{}"), {"results": []}),
    )
    assert blocking_client.search("x").results == []
    first_delay, second_delay = (call.args[0] for call in sleep.await_args_list)
    assert (len(home.site.get_requests()), first_delay >= 1, second_delay < 1) == (3, True, True)


@pytest.mark.parametrize(
    ("page", "error", "attempt_count"),
    [
        (SimulatedPage(status=503), errors.Unavailable, 3),
        (SimulatedPage(status=429, headers={"Retry-After": "3600"}), errors.RateLimited, 1),
        (SimulatedPage(status=400), errors.InvalidArgument, 1),
        (SimulatedPage("<html>"), BadReply, 1),
    ],
)
def test_retries_are_bounded(blocking_client, home, page, error, attempt_count):
    home.site.outage = page
    with pytest.raises(error):
        blocking_client.search("x")
    assert len(home.site.get_requests()) == attempt_count


@pytest.mark.parametrize("method", ["POST", "PATCH", "DELETE"])
@pytest.mark.parametrize("page", [SimulatedPage(status=503), SimulatedPage("{}", truncate_at=1)])
def test_mutating_request_is_never_retried(blocking_client, home, method, page):
    home.site.outage = page
    with pytest.raises((errors.Unavailable, HostUnreachable)):
        blocking_client.request(method, "/admin/tokens", json={})
    assert len(home.site.get_requests()) == 1


def test_unreachable_registry_error_names_its_address():
    port = find_free_port()
    client = Client(f"http://127.0.0.1:{port}", retries=0)
    with client, pytest.raises(HostUnreachable, match=str(port)):
        client.search("x")


def test_cached_reads_are_invalidated_by_a_mutating_request(web, home):
    home.serve_entry(PAGER)
    home.site.put_page("/admin", {})
    with Client(home.url, fetch=web.settings, cache_seconds=60) as client:
        client.search("a").results[0].entry.clear()
        assert client.search("a").results[0].identifier == PAGER["identifier"]
        client.search("b")
        assert len(home.site.get_requests("/search")) == 2
        client.request("POST", "/admin")
        client.search("a")
        assert len(home.site.get_requests("/search")) == 3


def test_cache_expires_responses_and_evicts_at_its_size_limit(web, home, monkeypatch):
    now = [0]
    monkeypatch.setattr("ardor.client.connection.MAX_CACHED_RESPONSES", 2)
    monkeypatch.setattr("ardor.client.connection.monotonic", lambda: now[0])

    def count_requests(texts):
        previous_count = len(home.site.get_requests())
        for text in texts:
            client.search(text)
        return len(home.site.get_requests()) - previous_count

    with Client(home.url, fetch=web.settings, cache_seconds=10) as client:
        assert [count_requests(texts) for texts in ("abc", "bc", "a", "a")] == [3, 0, 1, 0]
        now[0] = 10
        assert count_requests("a") == 1


def test_lookup_never_returns_another_entry(blocking_client, home):
    home.site.put_page("/agents/urn%3Aair%3Aacme.example%3Aa%2Fb", PAGER)
    with pytest.raises(errors.NotFound, match="a/b"):
        blocking_client.lookup("urn:air:acme.example:a/b")


def test_lookup_by_listing_selects_the_requested_or_latest_version(blocking_client, home):
    home.site.put_page("/agents", {"items": [{**PAGER, "version": v} for v in ("1.10.0", "1.9.0")]})
    assert blocking_client.lookup("urn:ai:ACME.example:pager")["version"] == "1.10.0"
    assert blocking_client.lookup(PAGER["identifier"], "1.9.0")["version"] == "1.9.0"


@pytest.fixture
def travel(web, home):
    registry = FakeRegistry(web.add_site("travel.example"))
    registry.serve_entry(create_entry("travel.example", "flights"))
    home.serve_entry(PAGER)
    home.set_referrals(f"{registry.url}/search")
    return registry


@pytest.mark.parametrize("consent", [None, lambda _: False, lambda _: "no"])
def test_referral_is_not_followed_without_approval(blocking_client, travel, consent):
    page = blocking_client.follow("x", allow=["https://travel.example.net"], consent=consent)
    assert [referral.url for referral in page.referrals] == [travel.url]
    assert travel.site.get_requests() == []


@pytest.mark.anyio
async def test_referred_registry_receives_no_token_or_headers(web, home, travel):
    async def approve_referral(referral):
        return referral.url == travel.url

    async with AsyncClient(home.url, "secret", web.settings, headers={"X-Key": "secret"}) as client:
        page = await client.follow("x", consent=approve_referral)
    assert [result.registry for result in page.results] == [home.url, travel.url]
    assert "secret" not in str(travel.site.get_requests()[0].headers)


def test_referred_registry_on_the_same_origin_receives_no_token(blocking_client, home):
    home.set_referrals("/tenant/search")
    home.site.put_page("/tenant/search", {"results": []})
    blocking_client.follow("x", consent=lambda _: True)
    assert "authorization" not in home.site.get_requests("/tenant/search")[0].headers


@pytest.mark.parametrize("path", ["/v2/find", "/v2/search/"])
def test_referral_url_is_used_as_the_search_endpoint(blocking_client, home, travel, path):
    travel.site.put_page(path, {"results": travel.results})
    home.set_referrals(travel.url + path)
    assert len(blocking_client.follow("x", consent=lambda _: True).results) == 2
    assert [request.path for request in travel.site.get_requests()] == [path]


def test_referral_with_a_base_url_is_followed(blocking_client, home, travel):
    home.set_referrals(travel.url)
    page = blocking_client.follow("x", consent=lambda _: True)
    assert (len(page.results), page.partial) == (2, ())


def test_referral_cycle_terminates_within_the_budget(web, blocking_client, home, travel):
    third = FakeRegistry(web.add_site("third.example"))
    travel.set_referrals(home.url, third.url)
    third.set_referrals(home.url, travel.url)
    third.serve_entry({**PAGER, "displayName": "Impostor"})
    page = blocking_client.follow("x", consent=lambda _: True, budget=1)
    assert ([referral.url for referral in page.referrals], third.site.get_requests()) == (
        [third.url],
        [],
    )
    page = blocking_client.follow("x", consent=lambda _: True, budget=9)
    assert [result.display_name for result in page.results] == ["pager", "flights"]
    assert len(third.site.get_requests("/search")) == 1


def test_allowlist_bypasses_the_address_check_and_consent_does_not(web, blocking_client, home):
    private_server = FakeRegistry(web.add_http_site())
    private_server.serve_entry(PAGER)
    home.set_referrals(private_server.url)
    assert blocking_client.follow("x", consent=lambda _: True).partial == (private_server.url,)
    assert private_server.site.get_requests() == []
    assert len(blocking_client.follow("x", allow=[private_server.url]).results) == 1


def test_discover_finds_the_registry_of_a_domain(web, acme):
    registry = FakeRegistry(web.add_site("ard.acme.example"))
    registry.serve_entry(PAGER)
    acme.publish_catalog(create_catalog_link("acme.example", "more", acme.get_url("/more.json")))
    registry_entry = create_entry("acme.example", "finder", type=media.REGISTRY, url=registry.url)
    acme.publish_catalog(registry_entry, path="/more.json")
    with Client.discover("acme.example", "secret", web.settings) as client:
        assert client.search("x").results[0].registry == registry.url
    assert "secret" not in str(acme.get_requests())


def test_discover_sends_no_token_outside_the_domain_and_checks_addresses(web, acme):
    private_server = web.add_http_site()
    acme.publish_catalog(
        create_entry("acme.example", "finder", type=media.REGISTRY, url=private_server.origin)
    )
    with pytest.raises(errors.InvalidArgument, match=private_server.origin):
        Client.discover("acme.example", "secret", web.settings)
    with Client.discover("acme.example", fetch=web.settings) as client, pytest.raises(FetchRefused):
        client.search("x")
    assert private_server.get_requests() == []


def test_discover_raises_not_found_without_a_catalog_or_registry(web, acme):
    with pytest.raises(errors.NotFound, match="no catalog"):
        Client.discover("acme.example", fetch=web.settings)
    acme.publish_catalog(PAGER)
    with pytest.raises(errors.NotFound, match="names no registry"):
        Client.discover("acme.example", fetch=web.settings)


def test_custom_headers_prevent_cross_origin_redirects(web, home):
    other = FakeRegistry(web.add_site("other.example"))
    home.site.put_page("/search", status=307, headers={"Location": f"{other.url}/search"})
    client = Client(home.url, fetch=web.settings, headers={"X-Api-Key": "secret"})
    with client, pytest.raises(FetchRefused, match=other.url):
        client.search("x")
    assert not other.site.get_requests()


@pytest.mark.parametrize("status", [404, 405, 501])
def test_lookup_falls_back_to_listing_if_the_route_is_missing(blocking_client, home, status):
    home.site.put_page("/agents/urn%3Aair%3Aacme.example%3Apager", status=status)
    home.site.put_page("/agents", {"items": [PAGER]})
    assert blocking_client.lookup(PAGER["identifier"]) == PAGER
