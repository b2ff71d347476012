"""The policy file: parsing it, evaluating its `[[rules]]` and running its `[[cases]]`.

A rule denies or requires confirmation. It applies to single tools if it reads the variable `tool`,
and to whole entries otherwise. A rule whose evaluation fails denies.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self

from pydantic import Field, ValidationError

from ardor.catalog.serialization import Json
from ardor.config import Section, format_validation_error, parse_toml
from ardor.errors import InvalidArgument
from ardor.extras import require_extra
from ardor.policy.authorization import Caller
from ardor.policy.facts import (
    AnnotatedTool,
    build_context_facts,
    build_entry_facts,
    build_tool_facts,
    omit_empty_inventory,
)

if TYPE_CHECKING:
    from ardor.policy.expression import CelExpression

Effect = Literal["deny", "confirm"]


class RuleTable(Section):
    """One `[[rules]]` table."""

    name: str = Field(min_length=1, max_length=200)
    effect: Effect
    when: str
    message: str = ""


class CallerTable(Section):
    """The `caller` of a test case."""

    id: str = "anonymous"
    roles: frozenset[str] = frozenset()
    groups: frozenset[str] = frozenset()
    publishers: frozenset[str] = frozenset()


class ToolTable(Section):
    """The `tool` of a test case."""

    name: str
    annotations: Json = Field(default_factory=dict)


class CaseTable(Section):
    """One `[[cases]]` table: an input and the decision expected for it."""

    name: str
    entry: Json
    ardor: Json = Field(default_factory=dict)
    tool: ToolTable | None = None
    caller: CallerTable = Field(default_factory=CallerTable)
    now: datetime | None = None
    expect: Literal["allow", "confirm", "deny"]
    rules: frozenset[str] | None = None
    """If given, the exact set of rules that must cause the expected decision."""


class PolicyFile(Section):
    rules: tuple[RuleTable, ...]
    cases: tuple[CaseTable, ...] = ()


def parse_policy_file(text: str) -> PolicyFile:
    """Parse the TOML `text` without compiling its rules. Raises `InvalidArgument` if invalid."""
    tables = parse_toml(text, "the policy")
    if not tables:  # an editor truncates a file while saving; that must not remove every rule
        raise InvalidArgument("the policy is empty; for one without rules, write `rules = []`")
    try:
        return PolicyFile.model_validate(tables)
    except ValidationError as error:
        location = _describe_location(tables, error.errors()[0]["loc"])
        raise InvalidArgument(f"{location}: {format_validation_error(error)}") from None


def _describe_location(tables: Json, location: tuple[Any, ...]) -> str:
    try:
        return f"{location[0].removesuffix('s')} {tables[location[0]][location[1]]['name']!r}"
    except LookupError, TypeError:
        return "the policy"


class PolicyReason(NamedTuple):
    """The name and message of a rule that applies."""

    rule: str
    message: str


class PolicyDecision(NamedTuple):
    """The rules that deny an entry or a tool, and those that require confirmation."""

    denied: tuple[PolicyReason, ...] = ()
    confirm: tuple[PolicyReason, ...] = ()

    def merge_decision(self, other: PolicyDecision) -> PolicyDecision:
        """Return a decision with the distinct reasons of both `self` and `other`."""
        return PolicyDecision(
            tuple(dict.fromkeys(self.denied + other.denied)),
            tuple(dict.fromkeys(self.confirm + other.confirm)),
        )


@dataclass(frozen=True, slots=True)
class PolicyRule:
    name: str
    effect: Effect
    condition: CelExpression
    message: str

    @property
    def is_tool_rule(self) -> bool:
        return "tool" in self.condition.accessed_members

    def get_effect(self, outcome: bool | str) -> Effect | None:
        """Return the effect of `outcome`, a result of `evaluate_condition`. An error denies."""
        if isinstance(outcome, str):
            return "deny"
        return self.effect if outcome else None


class Policy:
    """A set of compiled rules. An empty policy allows everything."""

    def __init__(self, rules: Iterable[PolicyRule] = ()) -> None:
        self.rules = tuple(rules)
        self.entry_rules = tuple(rule for rule in self.rules if not rule.is_tool_rule)
        self.tool_rules = tuple(rule for rule in self.rules if rule.is_tool_rule)

    @classmethod
    def parse(cls, text: str) -> Self:
        """Compile the policy file `text`.

        Raises:
            InvalidArgument: The file or a rule, which the message names, is invalid.
            MissingExtra: The CEL evaluator is not installed.
        """
        require_extra("server", "a policy")
        from ardor.policy.expression import CelExpression

        rules: dict[str, PolicyRule] = {}
        for table in parse_policy_file(text).rules:
            if table.name in rules:
                raise InvalidArgument(f"rule {table.name!r}: two rules have this name")
            try:
                condition = CelExpression(table.when)
            except InvalidArgument as error:
                raise InvalidArgument(f"rule {table.name!r}: {error}") from None
            message = table.message or " ".join(table.when.split())
            rules[table.name] = PolicyRule(table.name, table.effect, condition, message)
        return cls(rules.values())

    def evaluate_entry(self, entry: Json, caller: Caller, now: datetime) -> PolicyDecision:
        """Return the rules that apply to `entry`, in its served form, for `caller` at `now`."""
        if not self.entry_rules:
            return PolicyDecision()
        facts = build_entry_facts(entry) | build_context_facts(caller, now)
        return _evaluate_rules(self.entry_rules, facts)

    def evaluate_tool(
        self, entry: Json, tool: AnnotatedTool, caller: Caller, now: datetime
    ) -> PolicyDecision:
        """Return the tool rules that apply to `tool` of `entry`. Entry rules are not evaluated."""
        if not self.tool_rules:
            return PolicyDecision()
        facts = build_entry_facts(entry) | build_tool_facts(tool) | build_context_facts(caller, now)
        return _evaluate_rules(self.tool_rules, facts)

    def find_empty_field_passes(self, entry: Json, caller: Caller, now: datetime) -> list[Json]:
        """Return the `rule` and `fields` of each rule that `entry` passes only on empty fields.

        `entry` is one that no rule denies. Reading an omitted field is an error, which CEL
        discards only where the rest of the condition decides the outcome.
        """
        facts, empty_fields = omit_empty_inventory(entry)
        facts |= build_context_facts(caller, now)
        matched = {reason.rule for reason in self.evaluate_entry(entry, caller, now).confirm}
        return [
            {"rule": rule.name, "fields": fields}
            for rule in self.entry_rules
            if rule.name not in matched
            and (
                fields := [
                    name for name in empty_fields if rule.condition.has_field_reference(name)
                ]
            )
            and rule.condition.evaluate_condition(rule.condition.select_inputs(facts)) is not False
        ]


def _evaluate_rules(rules: Iterable[PolicyRule], facts: Json) -> PolicyDecision:
    reasons: dict[Effect, list[PolicyReason]] = {"deny": [], "confirm": []}
    for rule in rules:
        outcome = rule.condition.evaluate_condition(rule.condition.select_inputs(facts))
        if effect := rule.get_effect(outcome):
            message = rule.message if outcome is True else f"the rule failed: {outcome}"
            reasons[effect].append(PolicyReason(rule.name, message))
    return PolicyDecision(tuple(reasons["deny"]), tuple(reasons["confirm"]))


class CaseResult(NamedTuple):
    """The decision for one test case."""

    case: CaseTable
    outcome: str
    reasons: tuple[PolicyReason, ...]
    empty_field_passes: list[Json]

    @property
    def passed(self) -> bool:
        rules = {reason.rule for reason in self.reasons}
        return self.outcome == self.case.expect and self.case.rules in (None, rules)

    def to_json(self) -> Json:
        return {
            "name": self.case.name,
            "passed": self.passed,
            "expected": self.case.expect,
            "expectedRules": sorted(self.case.rules or ()),
            "outcome": self.outcome,
            "reasons": [reason._asdict() for reason in self.reasons],
            "passesOnEmptyFields": self.empty_field_passes,
        }


def run_cases(text: str, now: datetime) -> list[CaseResult]:
    """Run the cases of the policy file `text`. `now` is the time for a case that sets none.

    Raises `InvalidArgument` if the file or a case is invalid.
    """
    policy = Policy.parse(text)
    return [_run_case(policy, case, now) for case in parse_policy_file(text).cases]


def _run_case(policy: Policy, case: CaseTable, now: datetime) -> CaseResult:
    entry = {**case.entry, "identifier": str(case.entry.get("identifier", "")), "ardor": case.ardor}
    instant = case.now or now
    instant = instant if instant.tzinfo else instant.replace(tzinfo=UTC)
    caller = Caller(**dict(case.caller))
    try:
        decision = policy.evaluate_entry(entry, caller, instant)
        if case.tool:
            tool_decision = policy.evaluate_tool(entry, case.tool, caller, instant)
            decision = decision.merge_decision(tool_decision)
    except InvalidArgument as error:
        raise InvalidArgument(f"case {case.name!r}: entry.identifier: {error}") from None
    outcome = "deny" if decision.denied else "confirm" if decision.confirm else "allow"
    passes = [] if decision.denied else policy.find_empty_field_passes(entry, caller, instant)
    return CaseResult(case, outcome, decision.denied or decision.confirm, passes)
