"""MCP over HTTP and stdio, and A2A, each through its official client against a real server."""

import json
import os
import sys
from contextlib import asynccontextmanager
from types import SimpleNamespace

import httpx2
import mcp
import pytest
from a2a.client import ClientConfig, ClientFactory
from a2a.client.card_resolver import parse_agent_card
from a2a.helpers import get_data_parts, get_text_parts, new_data_message, new_text_message
from a2a.types import Role, SendMessageRequest
from a2a.utils.errors import InvalidParamsError
from mcp.client.streamable_http import streamable_http_client

from ardor.client.model_output import UNTRUSTED_DATA_NOTICE
from ardor.client.tools import MAX_RESULTS
from tests.support.api import build_auth_headers, issue_token, post_as_admin
from tests.support.commands import ADMIN_TOKEN, find_free_port, run_server
from tests.support.mock_registry import MockRegistry
from tests.support.registry import write_catalog
from tests.support.web import create_entry

pytestmark = pytest.mark.anyio

CARD_PATH = "/.well-known/agent-card.json"
PUBLIC_URL = "https://ard.corp.example/finder/"
PAYROLL, BANNED, REVOKED = (
    f"urn:air:acme.example:{suffix}" for suffix in ("payroll", "banned", "revoked")
)
ENTRIES = [
    *(
        create_entry(
            "acme.example",
            f"flights-{suffix}",
            description="Books flights with any airline.",
            seats=10**400,
        )
        for suffix in range(40)
    ),
    *(
        create_entry("acme.example", name, description="Pays wages.")
        for name in ("wages", "payroll", "banned", "revoked")
    ),
]
POLICY = """
[[rules]]
name = "banned"
effect = "deny"
when = "entry.displayName == 'banned'"
"""
MCP_HEADERS = {"Accept": "application/json, text/event-stream"}


class ToolCallError(Exception):
    """An error result from either protocol."""


def get_identifiers(results):
    return [result["identifier"] for result in results]


@pytest.fixture(scope="module")
def private_server(tmp_path_factory):
    """A registry behind a proxy, which therefore needs a token for search."""
    directory = tmp_path_factory.mktemp("closed")
    config = f'[server]\npublic_url = "{PUBLIC_URL}"\nrequests_per_minute = 0'
    with run_server(
        directory,
        write_catalog(directory / "catalog.json", *ENTRIES),
        "--keyword-only",
        config=config,
    ) as server:
        server.admin.put("/admin/policy", json={"policy": POLICY}).raise_for_status()
        post_as_admin(server, "/admin/overrides", identifier=PAYROLL, groups=["hr"])
        post_as_admin(server, "/admin/revocations", value=REVOKED, reason="leaked")
        server.token = issue_token(server, "agent")["token"]
        yield server


@asynccontextmanager
async def connect_mcp(transport, **options):
    async with mcp.Client(transport, **options) as client:

        async def call_tool(name, **arguments):
            result = await client.call_tool(name, arguments)
            if result.is_error:
                raise ToolCallError(result.content[0].text)
            assert json.loads(result.content[0].text) == result.structured_content
            return result.structured_content

        call_tool.client = client
        yield call_tool


@asynccontextmanager
async def connect_http(server, token, **options):
    async with (
        httpx2.AsyncClient(headers=build_auth_headers(token), trust_env=False, timeout=60) as http,
        connect_mcp(
            streamable_http_client(f"{server.url}/mcp", http_client=http), **options
        ) as tool_client,
    ):
        yield tool_client


def connect_stdio(server, token, **env):
    env |= {**os.environ, "ARDOR_REGISTRY": server.url, "ARDOR_TOKEN": token}
    args = ["-m", "ardor", "mcp"]
    return connect_mcp(mcp.StdioServerParameters(command=sys.executable, args=args, env=env))


@asynccontextmanager
async def connect_a2a(server, token, version="1.0"):
    card = parse_agent_card(server.http.get(CARD_PATH).json())
    [interface] = [item for item in card.supported_interfaces if item.protocol_version == version]
    interface.url = f"{server.url}/a2a"  # in place of the proxy's public URL
    del card.supported_interfaces[:]
    card.supported_interfaces.append(interface)
    async with httpx2.AsyncClient(
        headers=build_auth_headers(token), trust_env=False, timeout=60
    ) as http:
        client = ClientFactory(ClientConfig(httpx_client=http)).create(card)

        async def send_message(message):
            try:
                [event] = [
                    event
                    async for event in client.send_message(SendMessageRequest(message=message))
                ]
            except InvalidParamsError as error:
                raise ToolCallError(error.message) from None
            [text], [data] = (
                get_parts(event.message.parts) for get_parts in (get_text_parts, get_data_parts)
            )
            assert json.loads(text) == data
            return data

        async def call_tool(name, **arguments):
            return await send_message(
                new_data_message({"skill": name, **arguments}, role=Role.ROLE_USER)
            )

        call_tool.send = send_message
        yield call_tool


TRANSPORTS = {
    "mcp": connect_http,
    "legacy mcp": lambda server, token: connect_http(server, token, mode="legacy"),
    "stdio": connect_stdio,
    "a2a": connect_a2a,
    "a2a 0.3": lambda server, token: connect_a2a(server, token, "0.3"),
}


@pytest.fixture(scope="module", params=TRANSPORTS)
async def tool_client(request, private_server):
    async with TRANSPORTS[request.param](private_server, private_server.token) as client:
        yield client


async def test_search_matches_rest_and_is_audited_as_the_caller(tool_client, private_server):
    output = await tool_client("search", text="book a flight", pageSize=3)
    body = {"query": {"text": "book a flight"}, "pageSize": 3}
    rest_results = private_server.http.post(
        "/search", json=body, headers=build_auth_headers(private_server.token)
    ).json()["results"]
    common_fields = ("identifier", "displayName", "type", "description", "score", "source")
    assert len(rest_results) == 3
    for tool_result, rest_result in zip(output["results"], rest_results, strict=True):
        assert [tool_result[name] for name in common_fields] == [
            rest_result[name] for name in common_fields
        ]
        assert (tool_result["source"], tool_result["ardor"]["authority"]) == (
            PUBLIC_URL,
            "operator",
        )
    assert output["notice"] == UNTRUSTED_DATA_NOTICE
    record = private_server.admin.get(f"/admin/audit/{output['searchId']}").json()
    assert "agent" in record["caller"]
    assert get_identifiers(record["results"]) == get_identifiers(rest_results)
    outcome = {"identifier": rest_results[0]["identifier"], "outcome": "chosen"}
    path = f"/searches/{output['searchId']}/outcomes"
    assert (
        private_server.http.post(
            path, json=outcome, headers=build_auth_headers(private_server.token)
        ).status_code
        == 204
    )


async def test_page_size_is_capped_and_the_token_returns_the_next_page(tool_client):
    first = await tool_client("search", text="flights", pageSize=1000)
    second = await tool_client(
        "search", text="flights", pageSize=1000, pageToken=first["pageToken"]
    )
    assert len(first["results"]) == MAX_RESULTS
    assert len(set(get_identifiers(first["results"] + second["results"]))) == 40
    assert "pageToken" not in second


async def test_groups_policy_and_revocations_apply_to_every_tool(tool_client):
    output = await tool_client("search", text="pays wages")
    assert get_identifiers(output["results"]) == ["urn:air:acme.example:wages"]
    facet_output = await tool_client("explore", text="pays wages", fields=["displayName"])
    assert facet_output["facets"]["displayName"]["buckets"] == [{"value": "wages", "count": 1}]
    for identifier in (PAYROLL, BANNED, REVOKED):
        with pytest.raises(ToolCallError, match="NOT_FOUND"):
            await tool_client("lookup", identifier=identifier)


async def test_filtered_search_explore_and_lookup_return_matching_entries(tool_client):
    output = await tool_client("search", text="flights", filter={"displayName": "flights-7"})
    [identifier] = get_identifiers(output["results"])
    lookup_output = await tool_client("lookup", identifier=identifier)
    assert lookup_output["entry"]["data"] == {"name": "acme.example/flights-7"}
    facet_output = await tool_client("explore")
    assert facet_output["facets"]["publisher"]["buckets"] == [
        {"value": "acme.example", "count": 41}
    ]
    assert (await tool_client("search", text="zebra"))["results"] == []


@pytest.mark.parametrize(
    ("name", "arguments", "expected_text"),
    [
        ("search", {}, "text: Field required"),
        ("search", {"text": " "}, "is empty"),
        ("search", {"text": "a" * 40_000}, "limits.query_characters"),
        ("search", {"text": "a", "type": "x"}, "type: unknown key"),
        ("search", {"text": "a", "pageSize": 0}, "pageSize"),
        ("search", {"text": "a", "pageToken": "x"}, "page token"),
        ("explore", {"fields": [""]}, "cannot be empty"),
        ("lookup", {"identifier": "pager"}, "urn:air:"),
    ],
)
async def test_invalid_call_returns_an_error_that_names_the_cause(
    tool_client, name, arguments, expected_text
):
    with pytest.raises(ToolCallError, match=f"INVALID_ARGUMENT.*{expected_text}"):
        await tool_client(name, **arguments)


async def test_error_for_an_unknown_tool_names_the_known_ones(tool_client):
    with pytest.raises((ToolCallError, mcp.MCPError), match="use one of search, explore, lookup"):
        await tool_client("revoke")


async def test_concurrent_callers_see_only_their_groups_entries(private_server):
    hr_token = issue_token(private_server, "hr", groups=["hr"])["token"]
    async with (
        connect_http(private_server, hr_token) as member,
        connect_http(private_server, private_server.token) as non_member,
    ):
        assert PAYROLL in get_identifiers((await member("search", text="wages"))["results"])
        assert PAYROLL not in get_identifiers((await non_member("search", text="wages"))["results"])
        tools = (await member.client.list_tools()).tools
    assert [tool.name for tool in tools] == ["search", "explore", "lookup", "search_tools"]
    assert all(tool.annotations.read_only_hint and tool.description for tool in tools)


async def test_plain_text_is_a_search_over_a2a(private_server):
    async with connect_a2a(private_server, private_server.token) as tool_client:
        output = await tool_client.send(new_text_message("who pays wages", role=Role.ROLE_USER))
        with pytest.raises(ToolCallError, match="is an object"):
            await tool_client.send(new_data_message([1], role=Role.ROLE_USER))
    assert get_identifiers(output["results"]) == ["urn:air:acme.example:wages"]


@pytest.mark.parametrize(
    ("method", "params", "code"),
    [
        ("GetTask", {"id": "t"}, -32001),
        ("SubscribeToTask", {"id": "t"}, -32004),
        ("CreateTaskPushNotificationConfig", {"taskId": "t", "url": "https://x.example"}, -32003),
        ("SendMessage", {}, -32602),
    ],
)
async def test_a2a_keeps_no_tasks(private_server, method, params, code):
    body = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
    response = private_server.admin.post("/a2a", json=body, headers={"A2A-Version": "1.0"})
    assert response.json()["error"]["code"] == code
    assert "Traceback" not in private_server.log.read_text()


@pytest.mark.parametrize("path", ["/mcp", "/a2a"])
async def test_private_registry_requires_a_reader_token(private_server, path):
    for headers in ({}, build_auth_headers("wrong")):
        response = private_server.http.post(path, json={}, headers=headers)
        assert (response.status_code, response.headers["WWW-Authenticate"]) == (401, "Bearer")
    auditor = issue_token(private_server, f"a{path[1:]}", "auditor")["token"]
    assert (
        private_server.http.post(path, json={}, headers=build_auth_headers(auditor)).status_code
        == 403
    )
    assert private_server.admin.get(path).status_code == 405


@pytest.mark.parametrize("path", ["/mcp", "/a2a"])
async def test_body_with_too_many_values_is_rejected(private_server, path):
    response = private_server.admin.post(path, json={"params": [None] * 2000})
    assert (response.status_code, "over 2,000 values" in response.json()["message"]) == (400, True)


async def test_agent_card_is_public_and_lists_the_public_url_and_bearer_scheme(private_server):
    card = parse_agent_card(private_server.http.get(CARD_PATH).json())
    assert {interface.url for interface in card.supported_interfaces} == {f"{PUBLIC_URL}a2a"}
    assert card.security_schemes["token"].http_auth_security_scheme.scheme == "bearer"
    assert [skill.id for skill in card.skills] == ["search", "explore", "lookup", "search_tools"]


def post_mcp_search(http, headers=None, **arguments):
    """Call the search tool without a handshake, as happens behind a load balancer."""
    params = {"name": "search", "arguments": {"text": "flights", **arguments}}
    body = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}
    return http.post("/mcp", json=body, headers=MCP_HEADERS | (headers or {}))


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "ard.corp.example"}, 200),
        ({"Host": "ard.corp.example", "Origin": "https://ard.corp.example"}, 200),
        ({"Host": "other.example"}, 400),
        ({"Origin": "https://ard.corp.example.net"}, 403),
        ({"Origin": "null"}, 403),
    ],
)
async def test_only_the_public_host_and_origin_are_accepted(private_server, headers, status):
    assert post_mcp_search(private_server.admin, headers).status_code == status


async def test_second_replica_accepts_a_page_token_and_loads_sdks_lazily(private_server):
    directory = private_server.log.parent
    with run_server(directory, "--keyword-only", env={"PYTHONPROFILEIMPORTTIME": "1"}) as replica:

        def get_loaded_sdks():
            names = {line.split("|")[-1].strip() for line in replica.log.read_text().splitlines()}
            return names & {"mcp", "a2a"}

        assert "security" not in replica.http.get(CARD_PATH).json()
        assert get_loaded_sdks() == set()
        first = post_mcp_search(private_server.admin)
        assert "mcp-session-id" not in first.headers
        page = first.json()["result"]["structuredContent"]
        next_page = post_mcp_search(replica.admin, pageToken=page["pageToken"]).json()["result"]
        assert get_loaded_sdks() == {"mcp"}
    assert (
        len(set(get_identifiers(page["results"] + next_page["structuredContent"]["results"]))) == 20
    )


async def test_stdio_serves_a_registry_that_is_not_ardor(web):
    async with connect_stdio(MockRegistry(web, "only identifiers"), "token") as tool_client:
        output = await tool_client("search", text="anything", federation="none", pageSize=2)
        assert get_identifiers(output["results"]) == [
            f"urn:air:acme.example:t{suffix}" for suffix in (0, 1)
        ]
        lookup_output = await tool_client("lookup", identifier="urn:air:acme.example:t1")
        assert lookup_output["entry"]["tags"] == ["a", "t1"]


async def test_stdio_does_not_use_the_local_admin_token(private_server):
    local_env = {
        "ARDOR_DATA": str(private_server.log.parent / "data"),
        "ARDOR_ADMIN_TOKEN": ADMIN_TOKEN,
    }
    async with connect_stdio(private_server, "", **local_env) as tool_client:
        with pytest.raises(ToolCallError, match="set ARDOR_TOKEN"):
            await tool_client("lookup", identifier=PAYROLL)


async def test_stdio_reports_an_unreachable_registry_and_keeps_running():
    unreachable_server = SimpleNamespace(url=f"http://127.0.0.1:{find_free_port()}")
    async with connect_stdio(unreachable_server, "token") as tool_client:
        with pytest.raises(ToolCallError, match=r"127\.0\.0\.1"):
            await tool_client("search", text="flights")
        assert len((await tool_client.client.list_tools()).tools) == 4


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_unknown_tool_is_a_protocol_error(example_server, mode):
    async with connect_http(example_server, ADMIN_TOKEN, mode=mode) as call_tool:
        with pytest.raises(mcp.MCPError, match="use one of search") as error_info:
            await call_tool("delete")
        assert error_info.value.code == mcp.types.INVALID_PARAMS
        assert await call_tool("explore", fields=["type"])
