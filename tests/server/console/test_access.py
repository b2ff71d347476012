"""The role that each route outside the OpenAPI document requires.

The routes are read from the application, so a new one fails here until it has a row.
`tests/server/test_access.py` covers the documented routes.
"""

import pytest
from fastapi.routing import iter_route_contexts
from starlette.testclient import TestClient

from ardor.policy.authorization import ADMIN
from ardor.registry.services.requests import IssueToken
from ardor.server.app import create_app
from ardor.server.console.app import PAGES
from tests.support.console import extract_csrf_token
from tests.support.registry import RegistryDriver
from tests.support.web import create_entry

PAGER, HELD = "urn:air:acme.example:pager", "urn:air:acme.example:held"
ROLES = ("reader", "publisher", "curator", "auditor", "admin")
ANYONE = ()
READER, CURATOR, AUDITOR = ("reader", "curator"), ("curator",), ("auditor",)

DECISION = {"do": "approve", "subject": f"{HELD} stale"}
DECISIONS = [(CURATOR, DECISION), (CURATOR, DECISION | {"do": "reject", "reason": "why"})]
SOURCE_ACTIONS = [
    (CURATOR, {"do": "refresh"}),
    (("admin",), {"do": "add", "location": "offline.example"}),
    (CURATOR, {"undo": "1"}),
    (("admin",), {"do": "edit", "id": "offline.example"}),
    (("admin",), {"do": "remove", "id": "offline.example"}),
]
# The roles, other than `admin`, that may request each URL.
GET_ROLES = {
    "/openapi.json": ANYONE,
    "/docs": ANYONE,
    "/console": ANYONE,
    "/console/": ANYONE,
    "/console/sign-in": ANYONE,
    "/console/sign-out": ANYONE,
    "/console/oidc/start": ANYONE,
    "/console/oidc/callback": ANYONE,
    "/": READER,
    "/?q=pager": READER,
    "/?q=zebra&live=1": READER,
    f"/console/resource?id={PAGER}": READER,
    "/console/check": READER,
    "/console/overview": CURATOR + AUDITOR,
    "/console/review": CURATOR,
    f"/console/review/entry?id={HELD}": CURATOR,
    "/console/sources": CURATOR,
    "/console/source?id=offline.example": CURATOR,
    "/console/import": ("publisher",),
    "/console/revocations": CURATOR,
    f"/console/revocations?value={PAGER}": CURATOR,
    "/console/audit": AUDITOR,
    "/console/audit?verify=1": AUDITOR,
    "/console/audit/record?id=1": AUDITOR,
}
# The same for each action of a form. An empty form renders its page again.
POST_ROLES = {
    "/mcp": [(READER, {})],
    "/a2a": [(READER, {})],
    "/console/check": [(READER, {}), (READER, {"catalog": "{}"})],
    "/console/review": [(CURATOR, {}), *DECISIONS],
    f"/console/review/entry?id={HELD}": [(CURATOR, {}), *DECISIONS],
    "/console/sources": [(CURATOR, {}), *SOURCE_ACTIONS],
    "/console/source?id=offline.example": [(CURATOR, {}), *SOURCE_ACTIONS],
    f"/console/revocations?value={PAGER}2": [
        (CURATOR, {}),
        (CURATOR, {"reason": "why"}),
        (CURATOR, {"undo": "1"}),
    ],
    "/console/import": [
        (("publisher",), {}),
        (("publisher",), {"publisher": "acme.example", "text": "name,description\nsiren,Alerts"}),
    ],
    "/console/sign-in": [(ANYONE, {})],
    "/console/sign-out": [(ANYONE, {})],  # last, because it ends the session
}


@pytest.fixture(scope="module")
def private_registry(tmp_path_factory):
    with RegistryDriver(tmp_path_factory.mktemp("closed"), server={"public": False}) as driver:
        driver.add_catalog_file("served", create_entry("acme.example", "pager"))
        driver.add_catalog_file("held", create_entry("acme.example", "held"), review=True)
        driver.app = create_app(driver.registry)
        yield driver


def test_role_tables_cover_every_undocumented_route(private_registry):
    routes = {
        (method, route.path)
        for route in iter_route_contexts(private_registry.app.routes)
        for method in route.methods or {"ANY"}
        if method not in ("HEAD", "OPTIONS")
    }
    documented_paths = private_registry.app.openapi()["paths"]
    routes = {
        (method, path)
        for method, path in routes
        if method.lower() not in documented_paths.get(path.replace(":path}", "}"), ())
    }
    # One route dispatches every path under /console/ through PAGES.
    routes -= {(method, "/console/{page:path}") for method in ("GET", "POST")}
    routes |= {("GET", path) for path in PAGES}
    routes |= {("POST", path) for path, (_, submit_handler) in PAGES.items() if submit_handler}
    tables = {"GET": GET_ROLES, "POST": POST_ROLES}
    assert routes == {
        (method, url.partition("?")[0]) for method in tables for url in tables[method]
    }


@pytest.mark.parametrize("role", [None, *ROLES])
def test_each_route_requires_its_roles(private_registry, role):
    client, auth_headers = (
        TestClient(private_registry.app, "http://localhost", follow_redirects=False),
        {},
    )

    def build_form(**fields):
        return {"csrf": extract_csrf_token(client.get("/console/sign-in")), **fields}

    if role:
        request = IssueToken(name=role, roles=[role], publishers=["acme.example"])
        token = private_registry.token_service.issue_token(ADMIN, request).token
        client.post("/console/sign-in", data=build_form(token=token))
        auth_headers = {"Authorization": f"Bearer {token}"}
    requests = [("GET", url, roles, None) for url, roles in GET_ROLES.items()]
    requests += [
        ("POST", url, roles, build_form(**form))
        for url in POST_ROLES
        for roles, form in POST_ROLES[url]
    ]
    for method, url, roles, form in requests:
        event_count = private_registry.audit_service.verify_chain(ADMIN).acts
        headers = auth_headers if url in ("/mcp", "/a2a") else {}
        response = client.request(method, url, data=form, headers=headers)
        is_sign_in_redirect = response.headers.get("location", "").startswith("/console/sign-in")
        is_denied = response.status_code in (401, 403) or (
            is_sign_in_redirect and "sign-out" not in url
        )
        assert response.status_code < 500, (method, url, form)
        assert is_denied != (roles is ANYONE or role in (*roles, "admin")), (method, url, form)
        if is_denied:
            assert private_registry.audit_service.verify_chain(ADMIN).acts == event_count, (
                method,
                url,
                form,
            )
