"""Sessions, CSRF, roles and proxies, over plain HTTP."""

import hashlib
import hmac
import re
import sqlite3
import time
from contextlib import closing
from http.cookies import SimpleCookie

import pytest
from itsdangerous import URLSafeSerializer

from ardor.registry.services.tokens import hash_token
from ardor.server.console.app import PAGES
from tests.server.catalogs import KEYWORD_ONLY_CONFIG, write_markup_catalog
from tests.support.api import issue_token
from tests.support.commands import ADMIN_TOKEN, run_server, wait_until
from tests.support.console import ConsoleClient, extract_csrf_token
from tests.support.identity import parse_query

FORM_PATHS = [path for path, (_, submit_handler) in PAGES.items() if submit_handler]


def get_session_cookie(client):
    return next(cookie for cookie in client.cookies.jar if cookie.name.endswith("session"))


def test_session_cookie_contains_no_token_and_is_ignored_by_the_api(server):
    client = ConsoleClient(server, ADMIN_TOKEN)
    assert client.get("/console/audit").status_code == 200
    assert client.get("/admin/status").status_code == 401
    cookie = get_session_cookie(client).value
    _, (_, session_data) = URLSafeSerializer("").loads_unsafe(cookie)
    assert ADMIN_TOKEN not in str(session_data)
    for credential in (cookie, *session_data.values()):
        headers = {"Authorization": f"Bearer {credential}"}
        assert server.http.get("/admin/status", headers=headers).status_code == 401


def test_modified_cookie_is_rejected(server):
    client = ConsoleClient(server, ADMIN_TOKEN)
    cookie = get_session_cookie(client)
    _, content = URLSafeSerializer("").loads_unsafe(cookie.value)
    for cookie.value in (URLSafeSerializer("another key", "session").dumps(content), "a.b", "."):
        assert not client.is_signed_in()


def test_signing_key_cannot_forge_extend_or_elevate_a_session(server, identity):
    def create_resigned_client(token, **changes):
        client = ConsoleClient(server, token)
        cookie = get_session_cookie(client)
        expires_at, session_data = signer.loads(cookie.value)
        cookie.value = signer.dumps([expires_at, session_data | changes])
        return client

    with closing(sqlite3.connect(server.log.parent / "data" / "ardor.db")) as database:
        [secret] = database.execute("SELECT secret FROM head").fetchone()
    key = hmac.digest(secret.encode(), b"console", "sha256")
    signer = URLSafeSerializer(key, "session", signer_kwargs={"digest_method": hashlib.sha256})
    reader = issue_token(server, "prying", "reader")["token"]
    assert create_resigned_client(reader).is_signed_in()
    for changes in ({"digest": hash_token(ADMIN_TOKEN)}, {"until": 2e10}, {"id": "another"}):
        assert not create_resigned_client(reader, **changes).is_signed_in()
    elevated_caller = {"id": "oidc:u-1", "name": "", "roles": ["admin"]}
    assert not create_resigned_client(
        identity.create_token(), caller=elevated_caller
    ).is_signed_in()

    _, session_data = signer.loads(get_session_cookie(ConsoleClient(server, ADMIN_TOKEN)).value)
    event = server.admin.get(f"/admin/audit/{session_data['act']}").json()
    assert (event["action"], event["caller"]) == ("session.start", "admin")
    assert session_data["id"] not in str(event)


def test_session_keeps_more_groups_than_fit_in_a_cookie(server, identity):
    groups = [hashlib.sha256(bytes([number])).hexdigest()[:36] for number in range(199)]
    client = ConsoleClient(server, identity.create_token(groups=[*groups, "platform"]))
    assert client.get("/console/review").status_code == 200
    assert len(get_session_cookie(client).value) < 1000


def test_sign_in_with_an_invalid_token_is_rejected(server):
    client = ConsoleClient(server)
    for token in ("", "wrong", "a.b.c"):
        assert client.submit_form("/console/sign-in", token=token).status_code == 400
    assert not client.is_signed_in()


def test_session_ends_when_its_token_is_revoked_or_expires(server, identity):
    issued = issue_token(server, "leaver", "curator")
    revoked_client = ConsoleClient(server, issued["token"])
    assert revoked_client.is_signed_in()
    server.admin.delete(f"/admin/tokens/{issued['id']}")
    assert revoked_client.get("/console/review").headers["location"].startswith("/console/sign-in")

    expiring_client = ConsoleClient(
        server, issue_token(server, "brief", "reader", days=4 / 86_400)["token"]
    )
    jwt_client = ConsoleClient(server, identity.create_token(exp=time.time() + 4))
    get_session_cookie(jwt_client).expires = None  # so that the server must enforce the expiry
    valid_client = ConsoleClient(server, identity.create_token())
    wait_until(lambda: not expiring_client.is_signed_in() and not jwt_client.is_signed_in())
    assert valid_client.is_signed_in()


def test_signing_out_ends_every_copy_of_that_session_and_no_other(server, identity):
    for token in (ADMIN_TOKEN, identity.create_token()):
        client, other, copy = (
            ConsoleClient(server, token),
            ConsoleClient(server, token),
            ConsoleClient(server),
        )
        copy.cookies.update(client.cookies)
        assert copy.is_signed_in()
        client.submit_form("/console/sign-out")
        assert [candidate.is_signed_in() for candidate in (client, copy, other)] == [
            False,
            False,
            True,
        ]


def test_catalog_check_needs_no_csrf_token_but_refuses_another_origin(server):
    client, form = ConsoleClient(server, ADMIN_TOKEN), {"catalog": "{}"}
    for fetch_site, status in (("same-origin", 200), ("same-site", 403), ("cross-site", 403)):
        response = client.post("/console/check", data=form, headers={"Sec-Fetch-Site": fetch_site})
        assert response.status_code == status


@pytest.mark.parametrize("path", [path for path in FORM_PATHS if path != "/console/check"])
def test_every_state_changing_form_requires_the_csrf_token_of_its_session(server, path):
    client = ConsoleClient(server, ADMIN_TOKEN)
    for token in ("", "é", ConsoleClient(server).fetch_csrf_token()):
        assert client.post(path, data={"csrf": token, "token": ADMIN_TOKEN}).status_code == 403
    assert client.submit_form(path, {"Sec-Fetch-Site": "same-site"}).status_code == 403
    assert client.submit_form(path).status_code in (303, 400, 404)


def test_sign_in_requires_the_csrf_token_of_its_browser(server):
    client, fields = (
        ConsoleClient(server),
        {"csrf": ConsoleClient(server).fetch_csrf_token(), "token": ADMIN_TOKEN},
    )
    assert client.post("/console/sign-in", data=fields).status_code == 403
    assert not client.is_signed_in()


@pytest.mark.parametrize(
    ("role", "allowed_pages"),
    [
        ("reader", set()),
        ("auditor", {"overview", "audit"}),
        ("curator", {"overview", "review", "sources", "revocations"}),
    ],
)
def test_navigation_lists_the_pages_that_a_role_may_open(server, role, allowed_pages):
    client = ConsoleClient(server, issue_token(server, role, role)["token"])
    home_page = client.get("/").text
    for name in ("overview", "review", "sources", "revocations", "audit"):
        assert client.get(f"/console/{name}").status_code == (200 if name in allowed_pages else 403)
        assert (f'href="/console/{name}"' in home_page) == (name in allowed_pages)


@pytest.mark.parametrize(
    "target", ["//other.example", "/other.example", "https://other.example", "\\other.example"]
)
def test_sign_in_redirects_only_to_console_pages(server, target):
    response = ConsoleClient(server).submit_form(
        f"/console/sign-in?next={target}", token=ADMIN_TOKEN
    )
    assert response.headers["location"] == "/"


def test_oidc_callback_is_valid_once_in_the_initiating_browser(server, identity):
    def start_sign_in(client):
        return identity.approve_request(
            parse_query(client.get("/console/oidc/start").headers["location"])
        )

    identity.id_token_claims, initiator, other = {}, ConsoleClient(server), ConsoleClient(server)
    callback_url = start_sign_in(initiator)
    assert other.get(callback_url).status_code == 400
    start_sign_in(other)
    assert other.get(callback_url).status_code == 400
    assert not other.is_signed_in()
    assert initiator.get(callback_url).status_code == 303
    assert initiator.is_signed_in()
    assert initiator.get(callback_url).status_code == 400

    state = parse_query(start_sign_in(other))["state"]
    denied = other.get("/console/oidc/callback", params={"state": state, "error": "access_denied"})
    assert "access_denied" in denied.text


def test_proxied_replica_prefixes_links_and_sets_secure_cookies(server, tmp_path):
    """The replica shares the database, so it also accepts the first server's sessions."""
    database = f"sqlite:///{server.log.parent}/data/ardor.db"
    config = (
        '[server]\ncrawl = false\npublic_url = "https://corp.example/ard/"\n' + KEYWORD_ONLY_CONFIG
    )
    with run_server(tmp_path, "--database", database, config=config) as replica:
        get = replica.http.get
        assert get("/?q=x").headers["location"] == "/ard/console/sign-in?next=%3Fq%3Dx"
        form = get("/console/sign-in")
        [browser] = SimpleCookie(form.headers["set-cookie"]).values()
        response = replica.http.post(
            "/console/sign-in?next=%3Fq%3Dx",
            data={"csrf": extract_csrf_token(form), "token": ADMIN_TOKEN},
            headers={"Cookie": f"{browser.key}={browser.value}"},
        )
        assert response.headers["location"] == "/ard/?q=x"
        [session] = SimpleCookie(response.headers["set-cookie"]).values()
        flags = [session[name] for name in ("secure", "httponly", "samesite", "path", "max-age")]
        assert flags == [True, True, "lax", "/ard/", "28800"]

        cookie = get_session_cookie(ConsoleClient(server, ADMIN_TOKEN))
        headers = {"Cookie": f"{session.key}={cookie.value}"}
        pages = ["/", "/docs", "/console/resource?id=urn:air:acme.example:mcp:wiki"]
        pages += [f"/console/{name}" for name in ("overview", "sources", "audit", "revocations")]
        for path in pages:
            page = get(path, headers=headers)
            assert page.status_code == 200
            links = re.findall(r'(?:href|src|action)="([^"#]+)', page.text)
            assert all(link.startswith(("/ard/", "https://")) for link in links)


def test_adding_a_source_again_keeps_its_restrictions(server, tmp_path):
    options = {
        "location": str(write_markup_catalog(tmp_path / "kept.json")),
        "allow_hosts": ["a.example"],
    }
    options |= {"review": True, "groups": ["hr"]}
    server.admin.post("/admin/sources", json=options).raise_for_status()
    form = {"do": "add", "location": options["location"], "vouch": "on"}
    assert (
        ConsoleClient(server, ADMIN_TOKEN).submit_form("/console/sources", **form).status_code
        == 303
    )
    params = {"location": options["location"]}
    assert server.admin.get("/admin/source", params=params).json()["options"] == options | {
        "vouch": True
    }
    server.admin.delete("/admin/source", params=params)
