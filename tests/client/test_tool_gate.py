"""The tool gate against a running registry."""

import asyncio
import hashlib
import itertools
import json
from contextlib import asynccontextmanager, closing

import pytest

from ardor.catalog import media
from ardor.catalog.tools import Tool
from ardor.client import (
    AsyncClient,
    AsyncGate,
    GateRefusal,
    ToolGate,
    open_http,
    open_mcp,
    tool_outcomes,
)
from ardor.client.responses import Result
from ardor.client.tool_gate import MAX_DECISION_AGE_SECONDS, compute_arguments_digest
from ardor.net.settings import FetchSettings
from tests.server.catalogs import KEYWORD_ONLY_CONFIG
from tests.support.api import add_source, issue_token, post_as_admin
from tests.support.commands import ADMIN_TOKEN, run_server
from tests.support.console import ConsoleClient
from tests.support.policies import create_policy, format_policy
from tests.support.registry import write_catalog
from tests.support.scripted_server import ScriptedServer, define_tool
from tests.support.web import create_entry

pytestmark = pytest.mark.anyio

READ = Tool("read_file", annotations={"readOnlyHint": True})
WRITE = Tool("write_file")
SECRET = "correct horse battery staple"
ENTRY_NUMBERS = itertools.count()


class ManualClock:
    now = 0.0

    def __call__(self):
        return self.now


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with run_server(tmp_path_factory.mktemp("tool-gate"), config=KEYWORD_ONLY_CONFIG) as server:
        yield server


@pytest.fixture
def identifier(server, tmp_path):
    """A new file server in a registry without rules."""
    set_policy(server, "rules = []")
    name = f"files{next(ENTRY_NUMBERS)}"
    tools = [{"name": tool.name, "annotations": tool.annotations} for tool in (READ, WRITE)]
    entry = create_entry("acme.example", name, version="1", data={"name": name, "tools": tools})
    add_source(server, write_catalog(tmp_path / "catalog.json", entry))
    return entry["identifier"]


def set_policy(server, text):
    server.admin.put("/admin/policy", json={"policy": text}).raise_for_status()


def revoke_tool(server, identifier, tool, **members):
    body = {"value": identifier, "tool": tool, "reason": "it leaks", **members}
    return post_as_admin(server, "/admin/revocations", **body)


@asynccontextmanager
async def open_tool_gate(server, identifier, max_age_seconds=0, clock=None, token=None, **options):
    """Yield a tool gate, and the resource that a search for `identifier` returned."""
    async with AsyncClient(server.url, token, retries=0) as client:
        gate = AsyncGate(client, **options)
        page = await client.search(identifier.rpartition(":")[2], {"identifier": identifier})
        resource = await gate.check(page.results[0])
        async with ToolGate(gate, max_age_seconds, clock or ManualClock()) as tool_gate:
            yield tool_gate, resource


async def call_tool(tool_gate, resource, tool, arguments=None, **options):
    async with tool_gate.authorize_call(resource, tool, arguments or {}, **options):
        return "called"


async def test_revoked_tool_is_refused_until_undone_and_its_neighbours_are_not(server, identifier):
    async with open_tool_gate(server, identifier) as (tool_gate, resource):
        result = server.run_ardor("revoke", identifier, "--tool", "write_file", "--reason", "leaks")
        assert f"Revoked tool write_file of {identifier}. Entries affected: 1." in result.stdout
        with pytest.raises(GateRefusal, match=r"tool 'write_file' of .* revoked at .*: leaks"):
            await call_tool(tool_gate, resource, WRITE)
        assert await call_tool(tool_gate, resource, READ) == "called"
        assert await tool_gate.filter_permitted(resource, [READ, WRITE]) == [READ]
        assert server.http.get(f"/agents/{identifier}").status_code == 200
        record = server.http.get("/revocations").json()["revocations"][-1]
        assert (record["kind"], record["value"], record["tool"]) == ("tool", identifier, WRITE.name)
        assert "write_file" in server.run_ardor("revocations", "list").stdout
        result = server.run_ardor("revocations", "undo", record["id"])
        assert f"The tool write_file of {identifier} is no longer revoked." in result.stdout
        assert await call_tool(tool_gate, resource, WRITE) == "called"


async def test_tool_revocation_of_another_version_does_not_apply(server, identifier):
    async with open_tool_gate(server, identifier) as (tool_gate, resource):
        revoke_tool(server, identifier, "write_file", version="2")
        revoke_tool(server, identifier.replace("acme", "ACME"), "read_file", version="1")
        assert await tool_gate.filter_permitted(resource, [READ, WRITE]) == [WRITE]


@pytest.mark.parametrize(
    "members", [{"kind": "tool"}, {"tool": " "}, {"kind": "publisher", "tool": "write_file"}]
)
def test_malformed_tool_revocation_is_rejected_and_revokes_nothing(server, identifier, members):
    body = {"value": identifier, "reason": "it leaks", **members}
    assert server.admin.post("/admin/revocations", json=body).status_code == 400
    assert server.http.get(f"/agents/{identifier}").status_code == 200


def test_console_revokes_and_lists_a_tool(server, identifier):
    with closing(ConsoleClient(server, ADMIN_TOKEN)) as console:
        path = f"/console/revocations?value={identifier}&tool=<b>write"
        assert "This will revoke one tool of 1 entry" in console.get(path).text
        assert console.submit_form(path, reason="it leaks").status_code == 303
        assert '<b class="mono">&lt;b&gt;write</b>' in console.get("/console/revocations").text
    assert server.http.get(f"/agents/{identifier}").status_code == 200


async def test_cached_decision_expires_within_one_second(server, identifier):
    clock = ManualClock()
    async with open_tool_gate(server, identifier, MAX_DECISION_AGE_SECONDS, clock) as opened:
        tool_gate, resource = opened
        await call_tool(tool_gate, resource, WRITE)
        revoke_tool(server, identifier, "write_file")
        clock.now = 0.9
        with pytest.raises(GateRefusal, match="it leaks"):
            await call_tool(tool_gate, resource, WRITE)


async def test_concurrent_calls_share_one_request_and_a_refresh_renews_it(
    server, identifier, monkeypatch
):
    clock, paths = ManualClock(), []
    async with open_tool_gate(server, identifier, 100, clock) as (tool_gate, resource):
        request = AsyncClient.request

        def record_request(client, method, path, **options):
            paths.append(path)
            return request(client, method, path, **options)

        monkeypatch.setattr(AsyncClient, "request", record_request)
        await asyncio.gather(*(call_tool(tool_gate, resource, WRITE) for _ in range(100)))
        assert paths.count("/tools/check") == 1
        revoke_tool(server, identifier, "write_file")
        clock.now = 99
        assert await tool_gate._caches[server.url].refresh_decisions()
        clock.now = 101
        with pytest.raises(GateRefusal, match="it leaks"):
            await call_tool(tool_gate, resource, WRITE)
        assert paths.count("/tools/check") == 2


async def test_call_is_refused_when_the_registry_stops_accepting_the_token(server, identifier):
    token = issue_token(server, "agent")
    async with open_tool_gate(server, identifier, token=token["token"]) as (tool_gate, resource):
        await call_tool(tool_gate, resource, READ)
        server.admin.delete(f"/admin/tokens/{token['id']}").raise_for_status()
        with pytest.raises(GateRefusal, match="cannot tell if it is revoked"):
            await call_tool(tool_gate, resource, READ)


async def test_registry_rules_apply_per_tool_and_per_caller(server, identifier):
    set_policy(server, format_policy('!tool.annotations.readOnlyHint && !("ops" in caller.groups)'))
    unlisted = Tool("delete_file")
    for groups, expected in (([], [READ]), (["ops"], [READ, WRITE, unlisted])):
        token = issue_token(server, "agent", groups=groups)["token"]
        async with open_tool_gate(server, identifier, token=token) as (tool_gate, resource):
            tools = [READ, WRITE, unlisted, Tool("bad\nname")]
            assert await tool_gate.filter_permitted(resource, tools) == expected


async def test_entry_that_a_later_rule_hides_is_refused_like_an_unknown_one(server, identifier):
    async with open_tool_gate(server, identifier) as (tool_gate, resource):
        set_policy(server, format_policy(f'entry.identifier == "{identifier}"', 'tool.name != ""'))
        with pytest.raises(GateRefusal, match="no longer serves"):
            await call_tool(tool_gate, resource, READ)
    checks = [
        {"identifier": value, "version": "1", "name": "read_file"}
        for value in (identifier, "urn:air:acme.example:unknown")
    ]
    hidden, unknown = server.http.post("/tools/check", json={"tools": checks}).json()["decisions"]
    assert hidden == unknown


async def test_registry_tool_rules_apply_to_a_large_upstream_entry(server, identifier):
    set_policy(server, format_policy('entry.displayName == "far" && tool.name == "write_file"'))
    tools = [define_tool(f"tool{index}", text="string") for index in range(1000)]
    card = {"name": "example.far/far", "tools": tools}
    entry = create_entry("far.example", "far", data=card, ardor={"authority": "upstream"})
    async with AsyncClient(server.url) as client:
        gate = AsyncGate(client)
        resource = await gate.check(Result(entry, client.url))
        async with ToolGate(gate) as tool_gate:
            assert await tool_gate.filter_permitted(resource, [READ, WRITE]) == [READ]


async def test_local_tool_rule_refuses_only_its_tool(server, identifier):
    policy = create_policy('tool.name == "write_file"')
    async with open_tool_gate(server, identifier, policy=policy) as (tool_gate, resource):
        assert await call_tool(tool_gate, resource, READ) == "called"
        with pytest.raises(GateRefusal, match="rule r0"):
            await call_tool(tool_gate, resource, WRITE)


async def test_confirm_rule_asks_for_each_call_of_its_tool(server, identifier):
    set_policy(server, format_policy("tool.annotations.destructiveHint", effect="confirm"))
    requests = []

    def approve_call(request):
        requests.append((request.tool, request.arguments))
        return True

    def revoke_during_prompt(request):
        return bool(revoke_tool(server, identifier, request.tool))

    async with open_tool_gate(server, identifier) as (tool_gate, resource):
        for tool in (READ, WRITE, WRITE):
            await call_tool(tool_gate, resource, tool, {"path": "a"}, confirm=approve_call)
        assert requests == [("write_file", {"path": "a"})] * 2
        with pytest.raises(GateRefusal, match="not confirmed"):
            await call_tool(tool_gate, resource, WRITE)
        with pytest.raises(GateRefusal, match="it leaks"):
            await call_tool(tool_gate, resource, WRITE, confirm=revoke_during_prompt)


async def test_entry_confirm_rule_added_after_the_check_is_enforced(server, identifier):
    async with open_tool_gate(server, identifier) as (tool_gate, resource):
        set_policy(server, format_policy('entry.version == "1"', effect="confirm"))
        with pytest.raises(GateRefusal, match="not confirmed"):
            await call_tool(tool_gate, resource, READ)
    async with open_tool_gate(server, identifier, confirm=lambda _: True) as (tool_gate, resource):
        assert await call_tool(tool_gate, resource, READ) == "called"


async def test_audit_record_links_query_tool_and_outcome_without_argument_values(
    server, identifier
):
    arguments = {"text": SECRET, "path": "a"}
    async with open_tool_gate(server, identifier) as (tool_gate, resource):
        await call_tool(tool_gate, resource, WRITE, arguments)
        async with tool_gate.authorize_call(resource, READ, arguments) as call:
            call.is_error = True
        with pytest.raises(ValueError, match=SECRET):
            async with tool_gate.authorize_call(resource, READ, arguments):
                raise ValueError(SECRET)
        revoke_tool(server, identifier, "write_file")
        with pytest.raises(GateRefusal):
            await call_tool(tool_gate, resource, WRITE, arguments)
    search_id = resource.result.searches[0].id
    response = server.admin.get(f"/admin/audit/{search_id}")
    _, *outcomes = response.json()["outcomes"]
    assert [(outcome["tool"], outcome["outcome"]) for outcome in outcomes] == [
        ("write_file", "succeeded"),
        ("read_file", "failed"),
        ("read_file", "failed"),
        ("write_file", "refused"),
    ]
    digest = hashlib.sha256(f'{{"path":"a","text":"{SECRET}"}}'.encode()).hexdigest()
    assert {outcome["argumentsDigest"] for outcome in outcomes} == {f"sha256:{digest}"}
    assert SECRET not in response.text
    assert "read_file" in server.run_ardor("audit", "show", search_id).stdout
    with closing(ConsoleClient(server, ADMIN_TOKEN)) as console:
        assert digest in console.get("/console/audit/record", params={"id": search_id}).text


async def test_call_without_a_search_of_its_caller_gets_its_own_record(server, identifier):
    token = issue_token(server, "direct-caller")["token"]
    async with open_tool_gate(server, identifier) as (_, searched):
        other_searches = searched.result.searches
    async with AsyncClient(server.url, token) as client:
        gate = AsyncGate(client)
        async with ToolGate(gate) as tool_gate:
            resource = await gate.check(identifier)
            await call_tool(tool_gate, resource, READ)
            await call_tool(tool_gate, resource, WRITE, searches=other_searches)
    records = server.admin.get("/admin/audit", params={"limit": 2}).json()
    assert [(record["direct"], record["outcomes"][0]["tool"]) for record in records] == [
        (True, "write_file"),
        (True, "read_file"),
    ]
    assert not server.admin.get("/admin/audit", params={"empty": True}).json()
    with closing(ConsoleClient(server, ADMIN_TOKEN)) as console:
        assert "a tool call without a search" in console.get("/console/audit").text


async def test_outcomes_survive_an_outage_and_a_full_queue_refuses_calls(client, home, monkeypatch):
    monkeypatch.setattr(tool_outcomes, "MAX_QUEUED_OUTCOMES", 2)
    gate = AsyncGate(client)
    resource = await gate.check(Result(create_entry("acme.example", "files"), client.url))
    home.site.put_page("/tools/outcomes", status=503)
    async with ToolGate(gate, 0) as tool_gate:
        for _ in range(2):
            await call_tool(tool_gate, resource, READ)
        assert not await tool_gate.outcomes.flush_outcomes()
        with pytest.raises(GateRefusal, match="outcomes cannot be sent"):
            await call_tool(tool_gate, resource, READ)
        home.site.put_page("/tools/outcomes", status=204)
    assert len(json.loads(home.site.get_requests("/tools/outcomes")[-1].body)["outcomes"]) == 2


@pytest.mark.parametrize(
    "page", [{"status": 503}, {"body": {"decisions": []}}, {"body": {"decisions": [{}]}}]
)
async def test_call_is_refused_without_a_valid_decision(client, home, page):
    gate = AsyncGate(client)
    resource = await gate.check(Result(create_entry("acme.example", "files"), client.url))
    home.site.put_page("/tools/check", **page)
    async with ToolGate(gate) as tool_gate:
        with pytest.raises(GateRefusal, match="cannot tell"):
            await call_tool(tool_gate, resource, READ)


async def test_registry_without_tool_checks_still_revokes_whole_entries(client, home):
    gate = AsyncGate(client)
    resource = await gate.check(Result(create_entry("acme.example", "files"), client.url))
    async with ToolGate(gate, 0) as tool_gate:
        assert await call_tool(tool_gate, resource, READ) == "called"
        home.site.put_page("/revocations/check", {"revoked": True, "reason": "it leaks"})
        with pytest.raises(GateRefusal, match="it leaks"):
            await call_tool(tool_gate, resource, READ)


async def test_call_is_refused_if_the_tool_check_route_disappears(client, home):
    gate = AsyncGate(client)
    resource = await gate.check(Result(create_entry("acme.example", "files"), client.url))
    decision = {"served": True, "revoked": None, "denied": {}, "confirm": {}, "entryConfirm": []}
    home.site.put_page("/tools/check", {"decisions": [decision]})
    async with ToolGate(gate, 0) as tool_gate:
        assert await call_tool(tool_gate, resource, READ) == "called"
        home.site.remove_page("/tools/check")
        with pytest.raises(GateRefusal, match="cannot tell"):
            await call_tool(tool_gate, resource, READ)


def test_arguments_without_a_canonical_form_have_distinct_digests():
    values = (2**80, 2**80 + 1, "\ud800", float("nan"))
    assert len({compute_arguments_digest({"value": value}) for value in values}) == len(values)


async def test_open_mcp_lists_and_calls_only_permitted_tools(server, tmp_path):
    def record_confirmation(report):
        confirmations.extend(report.confirmations)
        return True

    rules = format_policy('tool.name == "write"') + format_policy(
        'tool.name == "send"', effect="confirm"
    ).replace("r0", "r1")
    set_policy(server, rules)
    scripted, confirmations = ScriptedServer(tmp_path / "scripted"), []
    scripted.set_tools(*map(define_tool, ("read", "send", "write")))
    fetch = FetchSettings(offline=True, allow_networks=["127.0.0.1/32"])
    with scripted.serve_http() as running:
        entry = create_entry("acme.example", "scripted", data=running.card)
        add_source(server, write_catalog(tmp_path / "catalog.json", entry))
        async with AsyncClient(server.url, fetch=fetch) as client:
            gate = AsyncGate(client, confirm=record_confirmation)
            async with open_mcp(gate, await gate.check(entry["identifier"])) as session:
                assert [tool.name for tool in (await session.list_tools()).tools] == [
                    "read",
                    "send",
                ]
                await session.call_tool("read", {})
                await session.call_tool("send", {})
                revoke_tool(server, entry["identifier"], "read")
                for name, reason in (("read", "it leaks"), ("write", "rule r0")):
                    with pytest.raises(GateRefusal, match=reason):
                        await session.call_tool(name, {})
                set_policy(server, "rules = []")
                await session.call_tool("write", {})
    assert scripted.read_events() == ["read", "send", "write"]
    assert confirmations == ['tool send, rule r1: tool.name == "send"']


async def test_open_http_checks_each_request_as_its_operation(server, tmp_path, web, acme):
    paths = {
        "/pets/{id}": {"get": {"operationId": "getPet"}, "delete": {"operationId": "deletePet"}},
        "/pets/mine": {"get": {"operationId": "listMyPets"}},
    }
    api = {"openapi": "3.1.0", "info": {"title": "Pets"}, "paths": paths}
    api["servers"] = [{"url": acme.get_url("/v1/")}]
    entry = create_entry("acme.example", "pets", type=media.OPENAPI, data=api)
    add_source(server, write_catalog(tmp_path / "catalog.json", entry))
    set_policy(server, format_policy("!tool.annotations.readOnlyHint"))
    revoke_tool(server, entry["identifier"], "getPet")
    refused_requests = (
        ("GET", "/pets/7", "'getPet'.*it leaks"),
        ("GET", "/pets/a%2Fb/", "'getPet'.*it leaks"),
        ("DELETE", "/pets/7", "'deletePet'.*rule r0"),
        ("POST", "/undocumented", "'POST'.*rule r0"),
    )
    async with AsyncClient(server.url, fetch=web.settings) as client:
        gate = AsyncGate(client)
        async with open_http(gate, await gate.check(entry["identifier"])) as http:
            await http.get("/pets/mine")
            for method, path, reason in refused_requests:
                with pytest.raises(GateRefusal, match=reason):
                    await http.request(method, path)
    assert [request.path for request in acme.get_requests()] == ["/v1/pets/mine"]


@pytest.mark.parametrize(
    ("members", "expected_status"),
    [
        ({"identifier": "no identifier"}, 400),
        ({"name": ""}, 400),
        ({"entry": "{"}, 400),
        ({"entry": "[]"}, 400),
        ({"entry": '{"data":' * 3000 + "1" + "}" * 3000}, 400),
        ({"entry": '{"type": 1, "metadata": [], "ardor": {"inventory": 1}}'}, 200),
        ({"entry": '{"a": 1}', "annotations": {"a": "\ud800", "b": 2**80}}, 200),
        ({"entry": '{"a": 1}', "annotations": json.loads('{"a":' * 400 + "1" + "}" * 400)}, 200),
    ],
    ids=lambda value: str(value)[:40],
)
def test_malformed_check_is_never_a_server_error(server, members, expected_status):
    set_policy(server, format_policy("size(tool.annotations) + size(entry) == 0"))
    check = {"identifier": "urn:air:far.example:far", "name": "read_file", **members}
    body, headers = json.dumps({"tools": [check]}), {"Content-Type": "application/json"}
    response = server.http.post("/tools/check", content=body, headers=headers)
    assert response.status_code == expected_status, response.text
