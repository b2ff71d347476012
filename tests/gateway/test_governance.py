"""What the gate refuses: revoked, denied, unconfirmed and unapproved calls."""

import json

import anyio
import pytest
from mcp import types

from ardor.client import AsyncClient, AsyncGate
from ardor.client.lock_file import LockFile, Pin
from tests.support.commands import wait_until
from tests.support.gateway import (
    LOOPBACK,
    call_tool,
    find_tools,
    get_error,
    get_text,
    open_gateway,
    run_catalog_registry,
)
from tests.support.scripted_server import define_tool

pytestmark = pytest.mark.anyio

TEXT = {"text": "private words"}
CONFIRM_RULES = {"tool": 'tool.name == "echo"', "entry": 'entry.publisher == "acme.example"'}


def format_rule(effect, condition):
    return f"[[rules]]\nname = 'test'\neffect = '{effect}'\nwhen = '{condition}'\nmessage = 'why'"


@pytest.mark.parametrize("members", [{}, {"tool": "echo"}], ids=["entry", "tool"])
async def test_revocation_stops_calls_after_one_second(
    registry, server, remote_identifier, members
):
    async with open_gateway(registry.url) as gateway:
        get_text(await call_tool(gateway, remote_identifier, "echo", TEXT))
        registry.add_revocation(remote_identifier, **members)
        await anyio.sleep(1)
        assert "incident 7" in get_error(await call_tool(gateway, remote_identifier, "echo", TEXT))
        assert "echo" not in await find_tools(gateway, "repeat a text")
        assert (await call_tool(gateway, remote_identifier, "image")).is_error == (not members)
    assert server.read_events().count("echo") == 1


async def test_calls_are_refused_while_the_registry_is_unreachable(server, remote, tmp_path):
    with run_catalog_registry(tmp_path) as registry:
        identifier = registry.publish_entry(remote.card)
        async with open_gateway(registry.url) as gateway:
            get_text(await call_tool(gateway, identifier, "echo", TEXT))
            registry.process.kill()
            await anyio.sleep(1)
            error = get_error(await call_tool(gateway, identifier, "echo", TEXT))
    assert "cannot tell if it is revoked" in error
    assert server.read_events() == ["echo"]


async def test_denied_tool_does_not_affect_its_server(registry, remote_identifier):
    registry.set_policy(format_rule("deny", CONFIRM_RULES["tool"]))
    async with open_gateway(registry.url) as gateway:
        assert "rule test" in get_error(await call_tool(gateway, remote_identifier, "echo", TEXT))
        assert "echo" not in await find_tools(gateway, remote_identifier)
        assert "echo" not in await find_tools(gateway, "echo")
        get_text(await call_tool(gateway, remote_identifier, "environment"))


@pytest.mark.parametrize("mode", ["auto", "legacy"])
@pytest.mark.parametrize("condition", CONFIRM_RULES.values(), ids=CONFIRM_RULES)
async def test_each_call_needs_the_persons_confirmation(
    registry, server, remote_identifier, mode, condition
):
    registry.set_policy(format_rule("confirm", condition))
    actions, prompts = ["accept", "decline", "cancel"], []

    async def answer_prompt(_, params):
        prompts.append(params.message)
        return types.ElicitResult(action=actions[len(prompts) - 1])

    async with open_gateway(registry.url, mode=mode, elicitation_callback=answer_prompt) as gateway:
        results = [await call_tool(gateway, remote_identifier, "echo", TEXT) for _ in actions]
    assert [result.is_error for result in results] == [False, True, True]
    assert '"text": "private words"' in prompts[0]
    async with open_gateway(registry.url, mode=mode) as gateway:
        error = get_error(await call_tool(gateway, remote_identifier, "echo", TEXT))
    assert "does not support elicitation" in error
    assert server.read_events() == ["echo"]


async def test_confirmation_applies_once_and_to_the_shown_arguments_only(
    registry, server, remote_identifier
):
    registry.set_policy(format_rule("confirm", CONFIRM_RULES["tool"]))

    async def send_call(text, state):
        return await gateway.session.call_tool(
            "call_tool",
            {"identifier": remote_identifier, "name": "echo", "arguments": {"text": text}},
            input_responses={"confirmation": types.ElicitResult(action="accept")},
            request_state=state,
            allow_input_required=True,
        )

    async with open_gateway(registry.url, elicitation_callback=pytest.fail) as gateway:
        first_prompt = await send_call("a", "unknown")
        second_prompt = await send_call("b", first_prompt.request_state)
        get_text(await send_call("b", second_prompt.request_state))
        assert (await send_call("b", second_prompt.request_state)).input_requests
    assert server.read_events() == ["echo"]


async def test_changed_tool_is_withheld_until_its_card_is_updated(
    registry, server, remote, remote_identifier, tools
):
    changed_tools = [define_tool("echo", "Repeats a text twice.", text="string"), *tools[1:]]
    async with open_gateway(registry.url) as gateway:
        assert "echo" in await find_tools(gateway, "repeat a text")
        await call_tool(gateway, remote_identifier, "notify")
        server.set_tools(*changed_tools, define_tool("delete_all"))
        await call_tool(gateway, remote_identifier, "notify")
        assert "differs" in get_error(await call_tool(gateway, remote_identifier, "echo", TEXT))
        assert "not list" in get_error(await call_tool(gateway, remote_identifier, "delete_all"))
        assert "echo" not in await find_tools(gateway, "repeat a text")
        assert {"echo", "delete_all"}.isdisjoint(await find_tools(gateway, remote_identifier))
        registry.publish_entry(remote.card | {"tools": changed_tools}, identifier=remote_identifier)
        await anyio.sleep(1)
        assert "echo" in await find_tools(gateway, "repeat a text")
        get_text(await call_tool(gateway, remote_identifier, "echo", TEXT))
    assert server.read_events() == ["notify", "notify", "echo"]


async def test_lock_file_permits_a_command_until_its_card_changes(registry, command_card, tmp_path):
    identifier, lock_path = registry.publish_entry(command_card), tmp_path / "ardor.lock"
    async with AsyncClient(registry.url) as client:
        pin = Pin.from_report(await AsyncGate(client).inspect(identifier))
    LockFile(lock_path).save_pin(identifier, pin)
    settings = {"gateway": {"lock_file": lock_path}}
    async with open_gateway(registry.url, settings=settings) as gateway:
        get_text(await call_tool(gateway, identifier, "echo", TEXT))
    registry.publish_entry(command_card | {"description": "New."}, identifier=identifier)
    async with open_gateway(registry.url, settings=settings) as gateway:
        assert "ardor.lock" in get_error(await call_tool(gateway, identifier, "echo", TEXT))


async def test_catalog_url_is_subject_to_the_address_check(registry, remote, remote_identifier):
    async with open_gateway(registry.url, settings={"fetch": {}}) as gateway:
        error = get_error(await call_tool(gateway, remote_identifier, "echo", TEXT))
    assert next(iter(LOOPBACK)) in error
    assert remote.requests == []


async def test_call_is_not_attributed_to_a_later_search_that_did_not_offer_the_tool(
    registry, remote_identifier
):
    async with open_gateway(registry.url) as gateway:
        found = await gateway.call_tool("find_tools", {"query": "echo"})
        assert list(await find_tools(gateway, "runs image, or text", limit=1)) == ["image"]
        await call_tool(gateway, remote_identifier, "echo", TEXT)
    path = f"/admin/audit/{found.structured_content['searchId']}"
    assert wait_until(lambda: "succeeded" in registry.admin.get(path).text, 10)


async def test_audit_trail_links_query_tool_and_outcome_without_argument_values(
    registry, server, remote_identifier, tools
):
    server.set_tools(*tools, define_tool("delete_all"))
    async with open_gateway(registry.url) as gateway:
        found = await gateway.call_tool("find_tools", {"query": "repeat a text"})
        await call_tool(gateway, remote_identifier, "echo", TEXT)
        await call_tool(gateway, remote_identifier, "delete_all", TEXT)
    path = f"/audit/{found.structured_content['searchId']}"
    wait_until(lambda: registry.admin.get(f"/admin{path}").is_success)
    record = json.dumps(registry.send_admin_request("GET", path))
    assert all(text in record for text in ("repeat a text", '"echo"', "succeeded", "sha256:"))
    trail = wait_until(
        lambda: (text := registry.admin.get("/admin/audit").text).count("delete_all") and text
    )
    assert "private words" not in record + trail
