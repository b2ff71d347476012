"""Tool records from MCP cards, A2A cards and OpenAPI descriptions."""

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jsonschema import Draft202012Validator

from ardor.catalog import media
from ardor.catalog.artifacts import read_artifact
from ardor.catalog.tools import HttpOperation, HttpParameter, Tool
from tests.support.artifacts import create_json_strategy

OPERATION_MEMBERS = "$ref name in schema content properties items required type oneOf get style"
SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}


def read_api(paths, **members):
    return read_artifact({"openapi": "3.0.3", "info": {}, "paths": paths, **members})


def read_body_schema(schemas):
    content = {"application/json": {"schema": {"$ref": "#/components/schemas/0"}}}
    paths = {"/a": {"post": {"requestBody": {"content": content}}}}
    (tool,) = read_api(paths, components={"schemas": schemas}).tools
    return tool.input_schema["properties"]["body"]


def test_mcp_tool_keeps_its_exact_definition():
    definition = {
        "name": "read_file",
        "description": "Read a file.\n\n  Args: path",
        "inputSchema": SCHEMA,
        "annotations": {"readOnlyHint": True},
    }
    card = read_artifact({"tools": [definition, "ping", {"name": "ping"}, {}]}, media.MCP)
    assert card.tools == (msgspec.convert(definition, Tool), Tool("ping"))


@pytest.mark.parametrize("schema", ["text", ["a"], {"title": "\ud800"}, None])
def test_unusable_input_schema_accepts_any_object(schema):
    card = read_artifact({"tools": [{"name": "a", "inputSchema": schema}]}, media.MCP)
    assert card.tools[0].input_schema == {"type": "object"}


def test_a2a_skill_takes_a_message():
    (tool,) = read_artifact({"skills": [{"id": "book", "examples": ["a train"]}]}, media.A2A).tools
    assert (tool.name, tool.examples) == ("book", ("a train",))
    assert tool.input_schema["required"] == ["message"]


def test_operation_schema_has_parameters_and_body():
    pet = {
        "type": "object",
        "required": ["id", "name"],
        "properties": {
            "id": {"type": "integer", "readOnly": True},
            "name": {"type": "string", "nullable": True},
            "age": {"type": "number", "minimum": 0, "exclusiveMinimum": True},
        },
    }
    content = {"text/xml": {}, "application/json": {"schema": {"$ref": "#/components/schemas/Pet"}}}
    operation = {
        "operationId": "updatePet",
        "parameters": [
            {"name": "id", "in": "query", "description": "A tag.", "schema": {"type": "string"}},
            {"name": "Authorization", "in": "header"},
        ],
        "requestBody": {"required": True, "content": content},
    }
    components = {
        "schemas": {"Pet": pet},
        "parameters": {"Id": {"name": "id", "in": "path", "schema": {"type": "integer"}}},
        "pathItems": {
            "Pet": {"parameters": [{"$ref": "#/components/parameters/Id"}], "put": operation}
        },
    }
    api = read_api({"/pets/{id}": {"$ref": "#/components/pathItems/Pet"}}, components=components)
    (tool,) = api.tools
    assert tool.input_schema == {
        "type": "object",
        "required": ["id", "body"],
        "properties": {
            "id": {"type": "integer"},
            "id_query": {"type": "string", "description": "A tag."},
            "body": {
                "type": "object",
                "required": ["name"],
                "properties": {
                    "name": {"type": ["string", "null"]},
                    "age": {"type": "number", "exclusiveMinimum": 0},
                },
            },
        },
    }
    parameters = (
        HttpParameter("id", "id", "path", "simple", False),
        HttpParameter("id_query", "id", "query", "form", True),
    )
    assert tool.http == HttpOperation("PUT", "/pets/{id}", parameters, "body", "application/json")
    assert tool.annotations["destructiveHint"]
    assert not api.unresolved_references


def test_swagger_form_parameters_become_the_body():
    parameters = [
        {"name": "tags", "in": "query", "type": "array", "collectionFormat": "pipes"},
        {"name": "photo", "in": "formData", "type": "file", "required": True},
    ]
    operation = {"consumes": ["multipart/form-data"], "parameters": parameters}
    api = read_artifact({"swagger": "2.0", "info": {}, "paths": {"/a": {"post": operation}}})
    (tool,) = api.tools
    Draft202012Validator.check_schema(tool.input_schema)
    assert tool.input_schema["properties"]["body"]["required"] == ["photo"]
    assert tool.http.parameters[0].style == "pipeDelimited"
    assert (tool.name, tool.http.content_type) == ("POST /a", "multipart/form-data")


def test_recursive_schema_accepts_nested_values():
    node = {"type": "object", "properties": {"next": {"$ref": "#/components/schemas/0"}}}
    schema = read_body_schema({"0": node})
    assert schema == {"type": "object", "properties": {"next": {"type": "object"}}}


def test_exponential_schema_is_cut_off():
    schemas = {
        str(level): {
            "properties": {name: {"$ref": f"#/components/schemas/{level + 1}"} for name in "abcd"}
        }
        for level in range(40)
    }
    schema = read_body_schema(schemas)
    assert list(schema["properties"]) == list("abcd")
    assert len(msgspec.json.encode(schema)) < 64_000


def test_large_value_shared_by_every_operation_is_not_copied_into_each():
    parameter = {"name": "a", "in": "query", "schema": {"enum": ["x" * 1000] * 1000}}
    paths = {f"/{number}": {"$ref": "#/item"} for number in range(5000)}
    api = read_api(paths, item={"get": {"parameters": [parameter]}})
    assert len(api.tools) == 5000
    assert len(msgspec.json.encode(api.tools)) < 2_000_000


@given(create_json_strategy(OPERATION_MEMBERS.split()), st.sampled_from(["openapi", "swagger"]))
def test_any_operation_gives_a_storable_tool(value, version_member):
    operation = {"parameters": [value, {"name": "a", "in": "query", "schema": value}]}
    paths = {"/a": {"post": operation | {"requestBody": value}}, "/b": value}
    tools = read_artifact({version_member: "3", "paths": paths}, media.OPENAPI).tools
    assert msgspec.json.decode(msgspec.json.encode(tools), type=tuple[Tool, ...]) == tools


def test_references_to_other_files_are_reported():
    paths = {"/a": {"$ref": "paths.yaml#/a"}, "/b": {"$ref": "#/paths/~1b"}, "/c": {"get": {}}}
    api = read_api(paths)
    assert [tool.name for tool in api.tools] == ["GET /c"]
    assert api.unresolved_references == ("paths.yaml#/a",)


def test_operations_with_one_operation_id_get_distinct_names():
    api = read_api({"/a": {"get": {"operationId": "x"}, "post": {"operationId": "x"}}})
    assert [tool.name for tool in api.tools] == ["x", "POST /a"]
