"""Calls to OpenAPI operations."""

import json
from urllib.parse import parse_qsl, unquote

import httpx2
import pytest
from hypothesis import given
from hypothesis import strategies as st
from starlette.applications import Starlette
from starlette.responses import JSONResponse, RedirectResponse, Response
from starlette.routing import Route

from ardor.catalog import media
from ardor.catalog.tools import HttpOperation, HttpParameter
from ardor.errors import InvalidArgument
from ardor.gateway.openapi_call import build_request
from tests.support.gateway import call_tool, find_tools, get_error, open_gateway
from tests.support.resources import run_resource

pytestmark = pytest.mark.anyio

CLIENT = httpx2.AsyncClient(transport=httpx2.AsyncBaseTransport())
COLORS, RGB = ["blue", "black"], {"R": 1, "G": 2}
RESPONSES = {
    "image": Response(b"\x89PNG", media_type="image/png"),
    "missing": JSONResponse({"error": "no such pet"}, 404),
    "moved": RedirectResponse("/v1/pets/other"),
    "private": Response(status_code=401),
    "large": Response("x" * 20_000),
}


def build_with_parameter(location, value, style="simple", explode=False, name="color"):
    parameter = HttpParameter("value", name, location, style, explode)
    path = "/pets/{color}" if location == "path" else "/pets"
    operation = HttpOperation("GET", path, (parameter,))
    return build_request(CLIENT, "https://acme.example/v1/", operation, {"value": value})


@pytest.mark.parametrize(
    ("location", "style", "explode", "value", "expected"),
    [
        ("path", "simple", False, COLORS, "/blue,black"),
        ("path", "simple", True, RGB, "/R=1,G=2"),
        ("path", "label", True, COLORS, "/.blue.black"),
        ("path", "matrix", False, RGB, "/;color=R,1,G,2"),
        ("path", "matrix", True, COLORS, "/;color=blue;color=black"),
        ("query", "form", True, COLORS, "?color=blue&color=black"),
        ("query", "form", True, RGB, "?R=1&G=2"),
        ("query", "form", False, [True, 0], "?color=true,0"),
        ("query", "pipeDelimited", False, COLORS, "?color=blue%7Cblack"),
        ("query", "deepObject", True, RGB, "?color%5BR%5D=1&color%5BG%5D=2"),
        ("query", "json", False, [1], "?color=%5B1%5D"),
    ],
)
def test_parameter_styles(location, style, explode, value, expected):
    url = build_with_parameter(location, value, style, explode).url
    assert url == f"https://acme.example/v1/pets{expected}"


@given(st.text(min_size=1).filter(lambda text: text not in (".", "..")))
def test_any_text_stays_one_path_segment_or_query_value(text):
    *parents, segment = build_with_parameter("path", text).url.raw_path.decode().split("/")
    assert (parents, unquote(segment)) == (["", "v1", "pets"], text)
    query = build_with_parameter("query", text, "form", True).url.query.decode()
    assert parse_qsl(query) == [("color", text)]


@pytest.mark.parametrize(
    ("location", "value", "name"),
    [
        ("path", "..", "color"),
        ("path", "", "color"),
        ("header", "a\r\nb: c", "X"),
        ("header", "a", "Host"),
    ],
)
def test_value_that_would_alter_the_request_is_refused(location, value, name):
    with pytest.raises(InvalidArgument):
        build_with_parameter(location, value, name=name)


@pytest.mark.parametrize("path", ["@other.example/a", "//other.example/a", "https://other.example"])
def test_path_cannot_change_the_origin(path):
    request = build_request(CLIENT, "https://acme.example", HttpOperation("GET", path), {})
    assert request.url.host == "acme.example"


@pytest.mark.parametrize(
    ("content_type", "body", "expected"),
    [
        ("application/merge-patch+json", "a", b'"a"'),
        ("application/x-www-form-urlencoded", {"a": ["b c", 1]}, b"a=b+c&a=1"),
        ("multipart/form-data", {"a": "b"}, b'name="a"\r\n\r\nb\r\n'),
        ("text/plain", "é", "é".encode()),
    ],
)
def test_body_is_encoded_as_its_media_type(content_type, body, expected):
    operation = HttpOperation("POST", "/", (), "body", content_type)
    request = build_request(CLIENT, "https://acme.example", operation, {"body": body})
    assert request.headers["content-type"].startswith(content_type)
    assert expected in request.read()


@pytest.fixture(scope="module")
def api():
    async def update_pet(request):
        name = request.path_params["name"]
        echo = {"name": name, "query": request.url.query, "body": json.loads(await request.body())}
        return RESPONSES.get(name) or JSONResponse(echo)

    def build_app(resource):
        operation = {
            "operationId": "updatePet",
            "summary": "Update a pet.",
            "parameters": [{"name": "name", "in": "path", "schema": {"type": "string"}}],
            "requestBody": {"content": {"application/json": {"schema": {"type": "object"}}}},
        }
        resource.card = {
            "openapi": "3.1.0",
            "info": {"title": "Pets", "version": "1.0.0"},
            "servers": [{"url": f"{resource.origin}/v1"}],
            "paths": {"/pets/{name}": {"put": operation}},
        }
        return Starlette(routes=[Route("/v1/pets/{name}", update_pet, methods=["PUT"])])

    with run_resource(build_app) as resource:
        yield resource


async def test_responses_become_results(registry, api):
    identifier = registry.publish_entry(api.card, media.OPENAPI)
    settings = {"limits": {"artifact_bytes": 10_000}}
    async with open_gateway(registry.url, settings=settings) as gateway:
        assert (await find_tools(gateway, "update a pet"))["updatePet"]["identifier"] == identifier
        results = {
            name: await call_tool(
                gateway, identifier, "updatePet", {"name": name, "body": {"age": 3}}
            )
            for name in ("rex", *RESPONSES)
        }
    assert results["rex"].structured_content == {"name": "rex", "query": "", "body": {"age": 3}}
    assert results["image"].content[0].data == "iVBORw=="
    assert get_error(results["missing"]) == 'HTTP 404 {"error":"no such pet"}'
    assert get_error(results["moved"]) == "HTTP 307"
    assert "credential_env in [[gateway.resources]]" in get_error(results["private"])
    assert "limits.artifact_bytes" in get_error(results["large"])


@pytest.mark.parametrize(
    ("path", "name"),
    [
        ("/pets/all", "all"),
        ("/pets/{name}.purge", "rex.purge"),
        ("/pets/{name}/owner", "rex/owner"),
        ("/owners", "../owners"),
    ],
)
async def test_path_argument_does_not_reach_a_revoked_operation(registry, api, path, name):
    paths = api.card["paths"] | {path: {"put": {"operationId": "other"}}}
    identifier = registry.publish_entry(api.card | {"paths": paths}, media.OPENAPI)
    registry.add_revocation(identifier, tool="other")
    request_count = len(api.requests)
    async with open_gateway(registry.url) as gateway:
        refused = await call_tool(gateway, identifier, "updatePet", {"name": name, "body": {}})
        assert "revoked" in get_error(refused)
        assert len(api.requests) == request_count
        result = await call_tool(gateway, identifier, "updatePet", {"name": "rex", "body": {}})
    assert result.structured_content["name"] == "rex"


@pytest.mark.parametrize(
    ("scheme", "headers", "query"),
    [
        ({"type": "http", "scheme": "bearer"}, {"authorization": "Bearer s3cr3t"}, ""),
        ({"type": "apiKey", "in": "header", "name": "X-Key"}, {"x-key": "s3cr3t"}, ""),
        ({"type": "apiKey", "in": "query", "name": "key"}, {}, "key=s3cr3t"),
    ],
)
async def test_credential_follows_the_security_scheme(
    registry, api, monkeypatch, scheme, headers, query
):
    monkeypatch.setenv("PETS_KEY", "s3cr3t")
    document = api.card | {"components": {"securitySchemes": {"default": scheme}}}
    identifier = registry.publish_entry(document, media.OPENAPI)
    table = {"identifier": identifier, "origin": api.origin, "credential_env": "PETS_KEY"}
    async with open_gateway(registry.url, settings={"gateway": {"resources": [table]}}) as gateway:
        result = await call_tool(gateway, identifier, "updatePet", {"name": "rex", "body": {}})
    assert result.structured_content["query"] == query
    assert {key: text for key, text in api.requests[-1].items() if "s3cr3t" in text} == headers
