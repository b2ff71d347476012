"""Sign-in with a provider that has a UserInfo endpoint."""

import pytest

from tests.support.console import ConsoleClient
from tests.support.identity import parse_query
from tests.support.web import SimulatedPage

USER_INFO = {"sub": "u-1", "name": "Carla", "groups": ["platform"]}


@pytest.mark.parametrize(
    ("id_token_claims", "user_info", "review_status"),
    [
        ({}, USER_INFO, 200),
        ({}, USER_INFO | {"sub": "u-2"}, 403),
        ({"groups": ["support"]}, USER_INFO, 403),
        ({"groups": ["platform"]}, SimulatedPage(status=500), 200),
    ],
    ids=["adds-groups", "other-subject", "id-token-takes-precedence", "outage"],
)
def test_user_info_only_completes_the_id_token_of_its_subject(
    server, identity, monkeypatch, id_token_claims, user_info, review_status
):
    endpoint = identity.site.put_page("/userinfo", lambda _: user_info)
    monkeypatch.setitem(identity.configuration, "userinfo_endpoint", endpoint)
    monkeypatch.setattr(identity, "id_token_claims", id_token_claims)
    client = ConsoleClient(server)
    authorization_query = parse_query(client.get("/console/oidc/start").headers["location"])
    assert client.get(identity.approve_request(authorization_query)).status_code == 303
    assert client.get("/console/review").status_code == review_status
