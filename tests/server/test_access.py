"""The role that each documented route requires, and how exposure changes the defaults."""

import json
import socket

import pytest
from starlette.testclient import TestClient

from ardor.server.app import create_app
from ardor.server.auth.authenticator import Exposure
from ardor.settings import Settings
from tests.support.api import build_auth_headers, issue_token
from tests.support.commands import ADMIN_TOKEN, run_server
from tests.support.registry import RegistryDriver, write_catalog
from tests.support.web import create_entry, create_manifest

PAGER = "urn:air:acme.example:pager"
ROLES = ("reader", "publisher", "curator", "auditor", "admin")
SEARCH = {"query": {"text": "pager"}}
PUBLIC_URL = "https://ard.corp.example/finder/"

# For each route: the required role, and the arguments of a valid request.
ROUTES = {
    "GET /healthz": (None, {}),
    "GET /readyz": (None, {}),
    "GET /.well-known/ard.json": (None, {}),
    "GET /.well-known/ai-catalog.json": (None, {}),
    "GET /.well-known/agent-card.json": (None, {}),
    "GET /v0.1/servers": (None, {}),
    "GET /v0.1/servers/{name}/versions": (None, {}),
    "GET /v0.1/servers/{name}/versions/{version}": (None, {}),
    "POST /search": ("reader", {"json": SEARCH}),
    "POST /tools/search": ("reader", {"json": SEARCH}),
    "POST /tools/check": ("reader", {"json": {"tools": []}}),
    "POST /tools/outcomes": ("reader", {"json": {"outcomes": []}}),
    "GET /artifacts/{digest}": ("reader", {}),
    "POST /explore": ("reader", {"json": {"resultType": {"facets": []}}}),
    "GET /agents": ("reader", {}),
    "GET /agents/{identifier}": ("reader", {}),
    "POST /searches/{search_id}/outcomes": (
        "reader",
        {"json": {"identifier": PAGER, "outcome": "chosen"}},
    ),
    "GET /revocations": ("reader", {}),
    "GET /revocations/check": ("reader", {"params": {"identifier": PAGER}}),
    "POST /admin/submissions": (
        "publisher",
        {"json": create_manifest(create_entry("acme.example", "new"))},
    ),
    "POST /admin/submissions/preview": (
        "publisher",
        {"json": create_manifest(create_entry("acme.example", "new"))},
    ),
    "DELETE /admin/submissions": ("publisher", {"params": {"identifier": PAGER}}),
    "GET /metrics": ("curator", {}),
    "GET /admin/status": ("curator", {}),
    "GET /admin/sources": ("curator", {}),
    "GET /admin/source": ("curator", {"params": {"location": "acme.example"}}),
    "POST /admin/sources/refresh": ("curator", {"json": {}}),
    "GET /admin/health": ("curator", {}),
    "POST /admin/health/probe": ("curator", {"json": {}}),
    "GET /admin/reviews": ("curator", {}),
    "GET /admin/review": ("curator", {"params": {"identifier": PAGER}}),
    "POST /admin/reviews": (
        "curator",
        {"json": [{"identifier": PAGER, "approve": True, "content": "sha256:0"}]},
    ),
    "GET /admin/revocations": ("curator", {}),
    "GET /admin/revocations/preview": (
        "curator",
        {"params": {"kind": "identifier", "value": PAGER}},
    ),
    "POST /admin/revocations": ("curator", {"json": {"value": f"{PAGER}2", "reason": "test"}}),
    "DELETE /admin/revocations/{id}": ("curator", {}),
    "POST /admin/overrides": ("curator", {"json": {"identifier": PAGER, "lifecycle": "testing"}}),
    "GET /admin/why": ("curator", {"params": {"identifier": PAGER}}),
    "GET /admin/policy": ("curator", {}),
    "POST /admin/policy/preview": ("curator", {"json": {"policy": "rules = []"}}),
    "GET /admin/overview": ("auditor", {}),
    "GET /admin/audit": ("auditor", {}),
    "GET /admin/audit/verify": ("auditor", {}),
    "GET /admin/audit/{id}": ("auditor", {}),
    "POST /admin/sources": ("admin", {"json": {"location": "offline.example"}}),
    "DELETE /admin/source": ("admin", {"params": {"location": "offline.example"}}),
    "PUT /admin/policy": ("admin", {"json": {"policy": "rules = []"}}),
    "POST /admin/learning/reset": ("admin", {"json": {}}),
    "GET /admin/tokens": ("admin", {}),
    "POST /admin/tokens": ("admin", {"json": {"name": "another"}}),
    "DELETE /admin/tokens/{id}": ("admin", {}),
    "POST /admin/tokens/{id}/confirm": ("admin", {}),
}


@pytest.fixture(scope="module")
def private_server(tmp_path_factory):
    """A registry behind a proxy, which therefore requires a token for search."""
    directory = tmp_path_factory.mktemp("closed")
    catalog = write_catalog(directory / "catalog.json", create_entry("acme.example", "pager"))
    options = ("--keyword-only", "--public-url", PUBLIC_URL)
    with run_server(directory, catalog, *options, config="[health]\nenabled = true\n") as server:
        yield server


def test_route_table_covers_every_documented_route(private_server):
    paths = private_server.http.get("/openapi.json").json()["paths"]
    assert {f"{method.upper()} {path}" for path in paths for method in paths[path]} == ROUTES.keys()


@pytest.mark.parametrize("role", [None, *ROLES])
def test_each_route_requires_its_role(private_server, role):
    token = role and issue_token(private_server, "test", role, publishers=["acme.example"])["token"]
    granted_roles = {None, role, *{"admin": ROLES, "curator": ["reader"]}.get(role, ())}
    for route, (required_role, request) in ROUTES.items():
        method, path = route.format(
            identifier=PAGER, search_id="s0", id=1, name="a%2Fb", version=1, digest="sha256:0"
        ).split()
        event_count = private_server.admin.get("/admin/audit/verify").json()["acts"]
        response = private_server.http.request(
            method, path, headers=build_auth_headers(token), **request
        )
        if required_role in granted_roles or (role, path) == ("auditor", "/metrics"):
            assert response.status_code in (200, 204, 404), (route, response.text)
        else:
            assert response.status_code == (403 if role else 401), route
            assert private_server.admin.get("/admin/audit/verify").json()["acts"] == event_count, (
                route
            )


def test_loopback_server_requires_a_token_for_all_but_reader_routes(example_server):
    for route, (required_role, request) in ROUTES.items():
        method, path = route.format(
            identifier=PAGER, search_id="s0", id=1, name="a%2Fb", version=1, digest="sha256:0"
        ).split()
        status = example_server.http.request(method, path, **request).status_code
        assert (status == 401) == (required_role not in (None, "reader") and path != "/metrics"), (
            route
        )
    assert (
        example_server.http.post(
            "/search", json=SEARCH, headers=build_auth_headers("wrong")
        ).status_code
        == 401
    )


def test_token_is_valid_until_expiry_or_revocation_and_is_not_stored(private_server):
    def get_status(issued):
        return private_server.http.get(
            "/agents", headers=build_auth_headers(issued["token"])
        ).status_code

    valid, expired = (
        issue_token(private_server, "test"),
        issue_token(private_server, "test", days=1e-9),
    )
    assert (get_status(valid), get_status(expired)) == (200, 401)
    private_server.admin.delete(f"/admin/tokens/{valid['id']}")
    assert get_status(valid) == 401
    stored_bytes = b"".join(
        file.read_bytes() for file in private_server.log.parent.rglob("*") if file.is_file()
    )
    assert valid["token"].encode() not in stored_bytes
    assert ADMIN_TOKEN.encode() not in stored_bytes


def test_source_is_the_public_url_and_the_manifest_is_the_same_for_everyone(private_server):
    response = private_server.admin.post(
        "/search", json=SEARCH, headers={"Host": "ard.corp.example"}
    )
    assert response.json()["results"][0]["source"] == PUBLIC_URL
    manifests = [
        client.get("/.well-known/ard.json").text
        for client in (private_server.http, private_server.admin)
    ]
    assert manifests[0] == manifests[1]
    assert [entry["url"] for entry in json.loads(manifests[0])["entries"]] == [PUBLIC_URL]


@pytest.mark.parametrize("header", ["Forwarded", "X-Forwarded-For", "X-Real-IP", "Via"])
def test_proxied_request_to_loopback_requires_a_token(example_server, header):
    proxy_headers = {header: "192.0.2.1"}
    for route, (required_role, request) in ROUTES.items():
        method, path = route.format(
            identifier=PAGER, search_id="s0", id=1, name="a%2Fb", version=1, digest="sha256:0"
        ).split()
        status = example_server.http.request(
            method, path, headers=proxy_headers, **request
        ).status_code
        assert (status == 401) == bool(required_role), route
    for path in ("/search", "/mcp", "/a2a"):
        assert (
            "server.public"
            in example_server.http.post(path, json=SEARCH, headers=proxy_headers).text
        )
    assert "sign-in" in example_server.http.get("/", headers=proxy_headers).headers["location"]
    assert (
        "securitySchemes"
        in example_server.http.get("/.well-known/agent-card.json", headers=proxy_headers).text
    )
    assert example_server.admin.get("/agents", headers=proxy_headers).status_code == 200
    auditor = build_auth_headers(issue_token(example_server, "test", "auditor")["token"])
    assert example_server.http.get("/agents", headers=proxy_headers | auditor).status_code == 403


@pytest.mark.parametrize(
    ("path", "status"), [("/agents", 401), ("/metrics", 401), ("/readyz", 200)]
)
def test_http_1_0_request_is_treated_as_proxied(example_server, path, status):
    url = example_server.http.base_url
    with socket.create_connection((url.host, url.port)) as connection:
        connection.sendall(f"GET {path} HTTP/1.0\r\nHost: {url.host}:{url.port}\r\n\r\n".encode())
        assert int(connection.recv(1024).split()[1]) == status


def test_public_registry_rate_limits_only_proxied_requests(tmp_path, monkeypatch):
    monkeypatch.setenv("ARDOR_ADMIN_TOKEN", "short")
    monkeypatch.setattr("ardor.server.auth.authenticator.EXPOSED_REQUESTS_PER_MINUTE", 3)
    with (
        RegistryDriver(tmp_path, server={"public": True}) as driver,
        TestClient(create_app(driver.registry), "http://localhost") as client,
    ):

        def get_statuses(headers):
            requests = [
                ("/agents", {}),
                ("/metrics", {}),
                ("/admin/status", build_auth_headers("short")),
            ]
            return [
                client.get(path, headers=headers | extra_headers).status_code
                for path, extra_headers in requests * 2
            ]

        assert get_statuses({"X-Forwarded-For": "192.0.2.1"}) == [200, 401, 401, 429, 429, 429]
        assert get_statuses({}) == [200] * 6


def test_unknown_host_header_is_rejected(example_server):
    assert example_server.http.get("/agents", headers={"Host": "evil.example"}).status_code == 400
    assert example_server.http.get("/agents", headers={"Host": "localhost:1"}).status_code == 200


@pytest.mark.parametrize(
    ("settings", "is_search_open", "is_rate_limited"),
    [
        ({}, True, False),
        ({"host": "::1"}, True, False),
        ({"public": False}, False, False),
        ({"host": "0.0.0.0"}, False, True),
        ({"allowed_hosts": ["ard.example"]}, False, True),
        ({"trusted_proxies": ["127.0.0.1", "::1"]}, False, True),
        ({"trusted_proxies": []}, True, False),
        ({"host": "0.0.0.0", "public": True}, True, True),
    ],
)
def test_exposed_server_requires_a_token_and_enables_rate_limits(
    settings, is_search_open, is_rate_limited
):
    exposure = Exposure(Settings(server=settings))
    assert (exposure.is_search_open, bool(exposure.requests_per_minute)) == (
        is_search_open,
        is_rate_limited,
    )


def test_rate_limit_applies_per_caller(tmp_path):
    with run_server(
        tmp_path, "--keyword-only", config="[server]\nrequests_per_minute = 3"
    ) as server:
        responses = [server.http.get("/agents") for _ in range(4)]
        assert [response.status_code for response in responses] == [200, 200, 200, 429]
        assert responses[-1].json()["errorCode"] == "RATE_LIMIT_EXCEEDED"
        assert 1 <= int(responses[-1].headers["Retry-After"]) <= 20
        assert server.admin.get("/agents").status_code == 200
