"""Tool rules and tool revocations hide single tools from every read, and never their entry."""

import asyncio
import random

import pytest

from ardor.catalog import wire
from ardor.catalog.tool_calls import ToolCheckRequest
from ardor.policy.authorization import ADMIN
from ardor.policy.expression import CelExpression
from ardor.registry.replica import slots
from ardor.registry.services.requests import Revoke
from ardor.store.audit.queries import TrailQuery
from tests.support.policies import format_policy
from tests.support.registry import READER, URL, RegistryDriver, create_reader
from tests.support.web import create_entry

IDENTIFIER = "urn:air:acme.example:files"
NAMES = ("read_file", "write_file", "delete_file")
WRITE_RULE = 'tool.name == "write_file"'


@pytest.fixture
def registry(tmp_path):
    with RegistryDriver(tmp_path) as driver:
        publish_tools(driver, NAMES)
        yield driver


def publish_tools(registry, names, **card_members):
    tools = [
        {
            "name": name,
            "description": "Works on a file.",
            "annotations": {"readOnlyHint": name == "read_file"},
        }
        for name in names
    ]
    card = {"name": "example.acme/files", "tools": tools, **card_members}
    registry.add_catalog_file("catalog", create_entry("acme.example", "files", data=card))


def set_rules(registry, *conditions, **options):
    text = format_policy(*conditions, **options) or "rules = []"
    registry.policy_service.replace_policy(ADMIN, text)


def search_tools(registry, caller=READER, filter=None):
    request = wire.SearchRequest(query={"text": "file", "filter": filter})
    output = asyncio.run(registry.search_service.search_tools(caller, request, URL))
    return {result["name"]: result for result in output.body["results"]}


def check_tool(registry, name, caller=READER, **members):
    request = ToolCheckRequest(tools=[{"identifier": IDENTIFIER, "name": name, **members}])
    return registry.tool_check_service.check_tools(caller, request).decisions[0]


def assert_permitted_tools(registry, expected, caller=READER, listed=NAMES):
    """Assert that tool search, `ardor.tools` and the check agree, and the entry is served."""
    assert search_tools(registry, caller).keys() == expected
    assert search_tools(registry, caller, {"identifier": IDENTIFIER}).keys() == expected
    [result] = registry.run_search("file", caller=caller).body["results"]
    assert set(result["ardor"].get("tools", ())) == expected
    decisions = {name: check_tool(registry, name, caller) for name in listed}
    assert {
        name for name, item in decisions.items() if not (item.denied or item.revoked)
    } == expected


def test_denied_tool_is_hidden_from_its_callers_only_and_after_a_restart(registry):
    set_rules(registry, f'{WRITE_RULE} && !("ops" in caller.groups)')
    for _ in range(2):
        assert_permitted_tools(registry, {"read_file", "delete_file"})
        assert_permitted_tools(registry, set(NAMES), create_reader("ops"))
        registry.start()


def test_failing_tool_rule_hides_every_tool_and_not_the_entry(registry):
    set_rules(registry, "tool.annotations.tier > 1", effect="confirm")
    assert_permitted_tools(registry, set())
    record = registry.audit_service.list_records(ADMIN, TrailQuery())[0]
    assert record.removed == {"tools": {"count": 3}}


def test_confirm_rule_marks_only_its_tools(registry):
    set_rules(registry, WRITE_RULE, effect="confirm")
    confirmations = {name: item.get("confirm") for name, item in search_tools(registry).items()}
    assert confirmations == {"read_file": None, "write_file": ["r0"], "delete_file": None}
    assert "confirm" not in registry.look_up_entry(IDENTIFIER)["ardor"]


def test_callers_annotations_cannot_lift_a_rule(registry):
    set_rules(registry, "!tool.annotations.readOnlyHint")
    assert check_tool(registry, "write_file", annotations={"readOnlyHint": True}).denied
    assert not check_tool(registry, "read_file", annotations={"readOnlyHint": True}).denied


def test_revocation_of_an_artifacts_version_covers_the_entry_without_one(registry):
    publish_tools(registry, NAMES, version="1.0.0")
    registry.add_revocation(IDENTIFIER, tool="write_file", version="1.0.0")
    assert_permitted_tools(registry, {"read_file", "delete_file"})
    publish_tools(registry, NAMES, version="1.0.1")
    assert_permitted_tools(registry, set(NAMES))


def test_tool_revocation_of_a_hidden_entry_is_not_in_the_feed(registry):
    registry.set_override(IDENTIFIER, groups=["ops"])
    registry.add_revocation(IDENTIFIER, tool="write_file")
    feeds = map(registry.revocation_service.get_feed, (READER, create_reader("ops")))
    assert [len(feed.revocations) for feed in feeds] == [0, 1]


def test_misspelled_tool_revocation_suggests_the_name(registry):
    request = Revoke(value=IDENTIFIER, tool="wirte_file", reason="it leaks")
    assert registry.revocation_service.add_revocation(ADMIN, request).suggestions[0] == "write_file"


def test_preview_and_explanation_name_the_hidden_tools(registry):
    preview = registry.policy_service.preview_policy(ADMIN, format_policy(WRITE_RULE))
    assert (preview.hidden_count, [item.tool for item in preview.hidden_tools]) == (
        0,
        ["write_file"],
    )
    set_rules(registry, WRITE_RULE)
    revocation_id = registry.add_revocation(IDENTIFIER, tool="delete_file")
    [copy] = registry.curation_service.explain_entry(ADMIN, IDENTIFIER).copies
    assert (copy.state, *copy.reasons) == (
        "served",
        f"revocation {revocation_id} of its tool 'delete_file': leaked key",
        f"the rule 'r0' denies its tool 'write_file': {WRITE_RULE}",
    )


def test_search_evaluates_no_rule_for_each_tool(registry, monkeypatch):
    def count_evaluation(*arguments):
        evaluations.append(arguments)
        return evaluate_condition(*arguments)

    publish_tools(registry, [*NAMES, *(f"tool_{index}" for index in range(300))])
    set_rules(registry, f'{WRITE_RULE} && !("ops" in caller.groups)')
    evaluations, evaluate_condition = [], CelExpression.evaluate_condition
    monkeypatch.setattr(CelExpression, "evaluate_condition", count_evaluation)
    for _ in range(3):
        search_tools(registry, create_reader("sales"))
    assert len(evaluations) == 1


def test_random_changes_keep_all_reads_in_agreement(registry, monkeypatch):
    monkeypatch.setattr(slots, "_REUSE_DELAY_SECONDS", 0)
    generator, listed, denied, revocations = random.Random(18), NAMES, set(), {}
    for _ in range(40):
        name = generator.choice(NAMES)
        match generator.randrange(3):
            case 0:
                listed = generator.sample(NAMES, generator.randint(1, 3))
                publish_tools(registry, listed)
            case 1:
                denied ^= {name}
                set_rules(registry, *(f'tool.name == "{item}"' for item in sorted(denied)))
            case _ if name in revocations:
                registry.undo_revocation(revocations.pop(name))
            case _:
                revocations[name] = registry.add_revocation(IDENTIFIER, tool=name)
        assert_permitted_tools(registry, set(listed) - denied - revocations.keys(), listed=listed)
