"""An entry without `description` is shown with the description of its artifact."""

from contextlib import closing

import pytest

from ardor.client import Client, Gate
from tests.support.artifacts import CARD
from tests.support.commands import ADMIN_TOKEN, run_server
from tests.support.console import ConsoleClient
from tests.support.registry import write_catalog
from tests.support.web import create_entry

PAGER = "urn:air:acme.example:pager"


@pytest.mark.parametrize(
    ("members", "expected"),
    [
        ({"data": CARD}, CARD["description"]),
        ({"data": CARD | {"tools": []}}, CARD["description"]),
        ({"data": CARD, "description": "Wakes people."}, None),
        ({"data": CARD | {"description": ""}}, None),  # a tool's description is no fallback
    ],
)
def test_artifact_description_is_added_only_if_the_entry_has_none(registry, members, expected):
    registry.add_catalog_file("local", create_entry("acme.example", "pager", **members))
    served = registry.look_up_entry(PAGER)
    assert served["ardor"].get("artifactDescription") == expected
    assert served.get("description") == members.get("description")


def test_client_command_and_console_show_the_artifact_description(tmp_path):
    catalog = write_catalog(tmp_path / "a.json", create_entry("acme.example", "pager", data=CARD))
    with (
        run_server(tmp_path, catalog, "--keyword-only") as server,
        Client(server.url) as client,
        closing(ConsoleClient(server, ADMIN_TOKEN)) as console,
    ):
        [result] = client.search("pager").results
        assert result.description == CARD["description"]
        assert Gate(client).check(result).identifier == PAGER
        assert "Pages the engineer" in server.run_ardor("search", "pager").stdout
        assert CARD["description"] in console.get("/", params={"q": "pager"}).text
        page = console.get("/console/resource", params={"id": PAGER})
        assert "gives no description" not in page.text
