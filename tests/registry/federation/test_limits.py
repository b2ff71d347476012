"""Limits on a federated search: scoring time, in-flight requests and unnecessary forwarding."""

import asyncio
import json
import threading

import pytest

from ardor.catalog import wire
from ardor.registry.federation.upstream import ForwardingContext
from tests.support.registry import READER, URL
from tests.support.upstreams import MockUpstream, create_flight_entry, open_forwarding_registry

pytestmark = pytest.mark.anyio

MAX_IN_FLIGHT_REQUESTS = 128
PRIORITY_RESULT_COUNT = 10
ENTRIES = [create_flight_entry("far.example", f"flights-{index}") for index in range(50)]


@pytest.fixture
def upstream(web):
    return MockUpstream(web.add_http_site())


async def send_search(registry, text="flights", filter=None, forwarding=None):
    request = wire.SearchRequest(query={"text": text, "filter": filter}, page_size=100)
    return await registry.search_service.search_entries(READER, request, URL, forwarding)


def add_scoring_hook(registry, hook):
    """Call `hook` whenever more than `PRIORITY_RESULT_COUNT` results are scored."""
    index = registry.view.index
    score_entries = index.score_external_entries

    def score_with_hook(text, entries, visible):
        if len(entries) > PRIORITY_RESULT_COUNT:
            hook()
        return score_entries(text, entries, visible)

    index.score_external_entries = score_with_hook


async def test_scoring_time_does_not_count_against_the_response_deadline(
    tmp_path, upstream, monkeypatch
):
    upstream.set_results(*ENTRIES)
    loop = asyncio.get_running_loop()
    get_real_time = loop.time
    async with open_forwarding_registry(tmp_path, upstream.url) as registry:
        deadline_seconds = registry.settings.federation.deadline_seconds

        def advance_clock():
            monkeypatch.setattr(loop, "time", lambda: get_real_time() + deadline_seconds)

        add_scoring_hook(registry, advance_clock)
        output = await send_search(registry)
    assert (len(output.body["results"]), output.partial) == (len(ENTRIES), ())


@pytest.mark.parametrize(
    ("scoring_seconds", "forwarding"),
    [(0.1, None), (600, ForwardingContext(timeout_seconds=2))],
    ids=["scoring_seconds", "caller's deadline"],
)
async def test_scoring_timeout_returns_the_top_results(
    tmp_path, upstream, scoring_seconds, forwarding
):
    upstream.set_results(*ENTRIES)
    gate = threading.Event()
    async with open_forwarding_registry(
        tmp_path, upstream.url, scoring_seconds=scoring_seconds
    ) as registry:
        add_scoring_hook(registry, lambda: gate.wait(30))
        output = await send_search(registry, forwarding=forwarding)
        gate.set()
        assert registry.federation.upstreams[0].failure_count == 0
    assert (len(output.body["results"]), output.partial) == (PRIORITY_RESULT_COUNT, (upstream.url,))


async def test_search_is_not_forwarded_if_no_upstream_result_can_match_the_filter(
    tmp_path, upstream
):
    upstream.set_results(ENTRIES[0])
    local_values = {
        "ardor.authority": "origin",
        "ardor.signature": "valid",
        "ardor.digest": "matches",
        "ardor.attestations": "X",
    }
    upstream_values = {
        "ardor.authority": "upstream",
        "ardor.signature": "absent",
        "ardor.digest": "absent",
    }
    async with open_forwarding_registry(tmp_path, upstream.url, deadline_seconds=60) as registry:
        for path, value in local_values.items():
            await send_search(registry, filter={path: value})
        assert not upstream.requests
        filter = {path: [value, local_values[path]] for path, value in upstream_values.items()}
        assert (await send_search(registry, filter=filter)).body["results"]


async def test_short_type_name_is_forwarded_as_a_media_type(tmp_path, upstream):
    upstream.set_results(ENTRIES[0])
    async with open_forwarding_registry(tmp_path, upstream.url, deadline_seconds=60) as registry:
        assert (await send_search(registry, filter={"type": "MCP server"})).body["results"]
    [request] = upstream.requests
    assert json.loads(request.body)["query"]["filter"] == {"type": [ENTRIES[0]["type"]]}


@pytest.mark.parametrize("branching_factor", [1, 2, 3])
async def test_loop_that_rewrites_its_query_ends_at_the_in_flight_limit(tmp_path, branching_factor):
    """The upstream drops Ardor's headers and `federation`, and never repeats a query."""
    received_queries, partial_urls = [], []

    async def forward_query(reader, writer):
        headers = (await reader.readuntil(b"\r\n\r\n")).lower()
        content_length = int(headers.partition(b"content-length:")[2].split()[0])
        body = json.loads(await reader.readexactly(content_length))
        received_queries.append(body["query"]["text"])
        text = f"flights {len(received_queries)}"
        for branch in range(branching_factor):
            if len(received_queries) < 3 * MAX_IN_FLIGHT_REQUESTS:  # ends a failing test too
                partial_urls.append((await send_search(registry, f"{text} {branch}")).partial)
        writer.write(b'HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n{"results": []}')
        writer.close()

    async with await asyncio.start_server(forward_query, "127.0.0.1") as server:
        url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        async with open_forwarding_registry(tmp_path, url, deadline_seconds=120) as registry:
            assert not (await send_search(registry)).partial
            assert len(set(received_queries)) == len(received_queries) == MAX_IN_FLIGHT_REQUESTS
            branching_factor = 0
            assert not (await send_search(registry, "and afterwards")).partial
    assert partial_urls[0] == (url,)
