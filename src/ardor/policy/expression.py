"""Compilation, input analysis and evaluation of one CEL condition."""

import re
from contextlib import suppress
from functools import cache

from cel_expr_python import cel

from ardor.catalog.serialization import Json
from ardor.errors import InvalidArgument
from ardor.policy.authorization import Caller
from ardor.policy.case_folding import (
    CASEFOLD_FUNCTION,
    STRING_LITERAL,
    casefold_value,
    fold_comparisons,
)
from ardor.policy.facts import ARDOR_DEFAULTS, TOOL_MEMBERS, MemberTree, select_members

_MAX_ERROR_LENGTH = 500
_BOOLEAN_TYPES = (cel.Type.BOOL, cel.Type.DYN)
# The evaluator does not dispatch to a `dyn` overload, so each type needs its own.
_OPERAND_TYPES = (
    *("STRING", "LIST", "MAP", "BOOL", "INT", "UINT"),
    *("DOUBLE", "BYTES", "NULL", "TIMESTAMP", "DURATION", "TYPE"),
)
_FIXED_MEMBERS = {"ardor": tuple(ARDOR_DEFAULTS), "caller": Caller._fields, "tool": TOOL_MEMBERS}

_STRING_OR_COMMENT = re.compile(rf"//[^\n]*|{STRING_LITERAL}", re.DOTALL)
_MEMBER_PATH = re.compile(
    r"(?<![\w\])]\.)\b((?:entry|ardor|tool|caller|now)\b(?:\s*\.\s*\w+)*)(\s*\()?"
)


class CelExpression:
    """A compiled CEL condition."""

    def __init__(self, source: str) -> None:
        """Compile `source`. Raises `InvalidArgument` unless it is a valid boolean expression."""
        self.accessed_members = _find_accessed_members(source)
        if "tool" in self.accessed_members and _compiles_without_tool(source):
            del self.accessed_members["tool"]  # a macro's variable, as in `exists(tool, ...)`
        try:
            self._expression = create_environment().compile(source)
            return_type = self._expression.return_type()
            if return_type in _BOOLEAN_TYPES and (folded := fold_comparisons(source)):
                # The condition as written comes first, to preserve its matches and errors.
                combined_source = f"({source}\n) ? true : ({folded})"
                with suppress(RuntimeError):  # a rule at the parser's depth limit stays valid
                    self._expression = create_environment().compile(combined_source)
        except RuntimeError as error:
            raise InvalidArgument(_clean_error_message(str(error))) from None
        if return_type not in _BOOLEAN_TYPES:
            raise InvalidArgument("the condition must be true or false")
        self._source = source
        for variable, members in _FIXED_MEMBERS.items():
            if unknown_members := sorted(
                set(self.accessed_members.get(variable) or ()) - set(members)
            ):
                valid_members = ", ".join(members)
                raise InvalidArgument(
                    f"`{variable}` has no `{unknown_members[0]}`; it has {valid_members}"
                )

    def has_field_reference(self, name: str) -> bool:
        """Return True if the condition mentions the entry's field `name`."""
        return bool(re.search(rf"\b{name}\b", self._source))

    def select_inputs(self, facts: Json) -> Json:
        """Return the subset of `facts` that the condition accesses."""
        inputs: Json = select_members(facts, self.accessed_members)
        return inputs

    def evaluate_condition(self, inputs: Json) -> bool | str:
        """Return the condition's value for `inputs`, or an error message if evaluation fails."""
        try:
            result = self._expression.eval(data=inputs)
        except RuntimeError as error:  # such as too many iterations
            return _clean_error_message(str(error))
        outcome = result.value()
        if isinstance(outcome, bool):
            return outcome
        return (
            _clean_error_message(outcome)
            if result.type() == cel.Type.ERROR
            else "the condition is not true or false"
        )


@cache
def create_environment(*, has_tool: bool = True) -> cel.Env:
    """Create the CEL environment with the policy variables and the case-folding function."""
    from cel_expr_python.ext.ext_strings import ExtStrings

    map_type = cel.Type.Map(cel.Type.STRING, cel.Type.DYN)
    variables = {
        "entry": map_type,
        "ardor": map_type,
        "caller": map_type,
        "now": cel.Type.TIMESTAMP,
        **({"tool": map_type} if has_tool else {}),
    }
    overloads = [
        cel.Overload(f"{name}{is_member}", cel.Type.DYN, [operand_type], is_member, casefold_value)
        for name, operand_type in vars(cel.Type).items()
        if name in _OPERAND_TYPES
        for is_member in (False, True)
    ]
    casefold = cel.FunctionDecl(CASEFOLD_FUNCTION, overloads)
    return cel.NewEnv(variables=variables, extensions=[ExtStrings()], functions=[casefold])


def _compiles_without_tool(source: str) -> bool:
    try:
        create_environment(has_tool=False).compile(source)
    except RuntimeError:
        return False
    return True


def _find_accessed_members(source: str) -> MemberTree:
    """Return the members that `source` accesses.

    A value that is used in any way other than `value.member` counts as accessed in full.
    """
    paths = []
    for dotted_path, call_parenthesis in _MEMBER_PATH.findall(_STRING_OR_COMMENT.sub(" ", source)):
        segments = re.findall(r"\w+", dotted_path)
        paths.append(segments[:-1] if call_parenthesis and len(segments) > 1 else segments)
    return _build_member_tree(paths)


def _build_member_tree(paths: list[list[str]]) -> MemberTree:
    tails: dict[str, list[list[str]]] = {}
    for head, *tail in paths:
        tails.setdefault(head, []).append(tail)
    return {head: _build_member_tree(rest) if all(rest) else None for head, rest in tails.items()}


def _clean_error_message(message: str) -> str:
    return re.sub(r"^[A-Z_]+: |ERROR: <input>:| \[[A-Z_]+\]$", "", message)[:_MAX_ERROR_LENGTH]
