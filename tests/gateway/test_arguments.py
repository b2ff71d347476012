"""Checking arguments against an untrusted schema."""

import pytest

from ardor.catalog.tools import Tool
from ardor.errors import InvalidArgument
from ardor.gateway.arguments import validate_arguments
from tests.support.resources import run_expense_server


def validate_value(schema, value, **root_members):
    root = {"properties": {"value": schema}, "required": ["name"], **root_members}
    validate_arguments(Tool("test", input_schema=root), {"name": "a", "value": value})


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        ({"enum": ["a"]}, "a", "b"),
        ({"pattern": r"^\p{L}+$"}, "é", "1"),
        ({"pattern": "b"}, "abc", "a"),
        ({"pattern": "^(a+)+$"}, "aa", "a" * 100 + "!"),
        ({"$ref": "#"}, {"name": "a"}, {}),
    ],
)
def test_violation_names_its_path(schema, valid, invalid):
    validate_value(schema, valid)
    with pytest.raises(InvalidArgument, match=r"\$\.value"):
        validate_value(schema, invalid)


def test_declared_dialect_applies():
    dialect = {"$schema": "http://json-schema.org/draft-07/schema#"}
    with pytest.raises(InvalidArgument, match=r"\$\.value\[0\]"):
        validate_value({"items": [{"type": "string"}]}, [1], **dialect)


@pytest.mark.parametrize("schema", [{"type": "text"}, {"minimum": "1"}, {"pattern": "(?=a"}])
def test_invalid_keyword_is_skipped_but_earlier_violations_are_reported(schema):
    tool = Tool("test", input_schema={"required": ["name"], "properties": {"value": schema}})
    validate_arguments(tool, {"name": "a", "value": 1})
    with pytest.raises(InvalidArgument, match="'name' is a required property"):
        validate_arguments(tool, {"value": 1})


def test_external_reference_is_never_fetched():
    with run_expense_server() as server:
        validate_value({"$ref": f"{server.origin}/schema.json"}, 1)
    assert server.requests == []


BACKTRACKING_PATTERN, UNMATCHED_TEXT = "^(a+)+$", "a" * 100 + "!"


@pytest.mark.parametrize("keyword", ["additionalProperties", "unevaluatedProperties"])
def test_pattern_properties_end_the_check_after_the_other_keywords(keyword):
    schema = {"patternProperties": {BACKTRACKING_PATTERN: {}}, "minProperties": 1, keyword: False}
    validate_value(schema, {UNMATCHED_TEXT: 1})
    with pytest.raises(InvalidArgument, match=r"\$\.value"):
        validate_value(schema, {})


def test_nested_dialect_keeps_the_linear_pattern_engine():
    schema = {"$schema": "http://json-schema.org/draft-07/schema#", "pattern": BACKTRACKING_PATTERN}
    with pytest.raises(InvalidArgument, match="does not match"):
        validate_value(schema, UNMATCHED_TEXT)


def test_exponential_references_end_the_check():
    definitions = {str(n): {"allOf": [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(40)}
    schema = {"type": "string", "$ref": "#/$defs/0"}
    with pytest.raises(InvalidArgument, match="not of type 'string'"):
        validate_value(schema, 1, **{"$defs": definitions | {"40": {}}})
