import pytest

from ardor.errors import InvalidArgument
from ardor.policy.authorization import Caller
from ardor.policy.rules import ToolTable, run_cases
from tests.support.policies import NOW, create_policy, create_served_entry, format_policy

ENTRY = create_served_entry(data={"tools": [{"name": "write_file"}]})


def evaluate_tool(policy, name="write_file", **annotations):
    tool = ToolTable(name=name, annotations=annotations)
    return policy.evaluate_tool(ENTRY, tool, Caller(), NOW)


def test_tool_rule_denies_the_tool_and_not_its_entry():
    policy = create_policy('entry.publisher == "acme.example" && tool.name == "write_file"')
    assert evaluate_tool(policy).denied
    assert not evaluate_tool(policy, "read_file").denied
    assert not policy.evaluate_entry(ENTRY, Caller(), NOW).denied


@pytest.mark.parametrize(
    "condition",
    [
        'entry.data.tools.exists(tool, tool.name == "write_file")',
        'entry.data.tools.map(tool, tool.name).exists(n, n == "write_file") || "tool" == ""',
        'entry.data.tools.all(tool, !has(tool.description)) // tool.name == "x"',
    ],
)
def test_macro_variable_named_tool_leaves_a_rule_an_entry_rule(condition):
    policy = create_policy(condition)
    assert policy.tool_rules == ()
    assert [reason.rule for reason in policy.evaluate_entry(ENTRY, Caller(), NOW).denied] == ["r0"]


@pytest.mark.parametrize(
    ("annotations", "is_destructive"),
    [
        ({}, True),
        ({"readOnlyHint": True}, False),
        ({"readOnlyHint": "true"}, True),
        ({"destructiveHint": False}, False),
        ({"destructiveHint": 0}, True),
        ({"readOnlyHint": True, "destructiveHint": True}, True),
    ],
)
def test_absent_or_malformed_hint_has_the_pessimistic_default(annotations, is_destructive):
    policy = create_policy("tool.annotations.destructiveHint", effect="confirm")
    decision = evaluate_tool(policy, **annotations)
    assert (bool(decision.confirm), decision.denied) == (is_destructive, ())


def test_failing_confirm_rule_denies_the_tool():
    policy = create_policy("tool.annotations.tier > 1", effect="confirm")
    assert "the rule failed" in evaluate_tool(policy).denied[0].message
    assert evaluate_tool(policy, tier=1) == ((), ())


def test_unknown_tool_member_is_a_compile_error():
    with pytest.raises(InvalidArgument, match="`tool` has no `nme`; it has name, annotations"):
        create_policy('tool.nme == "x"')


def test_case_with_a_tool_evaluates_entry_rules_and_tool_rules():
    text = format_policy('tool.name == "write_file"', 'entry.region == "us"')
    for members, outcome, rules in (
        ("", "allow", []),
        ('tool.name = "read_file"', "allow", []),
        ('tool.name = "write_file"', "deny", ["r0"]),
        ('tool.name = "read_file"\nentry.metadata.region = "us"', "deny", ["r1"]),
    ):
        text += (
            f'[[cases]]\nname = "case"\nexpect = "{outcome}"\nrules = {rules}\n'
            f'entry.identifier = "urn:air:acme.example:files"\n{members}\n'
        )
    assert [result.passed for result in run_cases(text, NOW)] == [True] * 4
