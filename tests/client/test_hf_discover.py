"""The official client, hf-discover, against Ardor. Its default registry is remote."""

import json
import subprocess

import pytest

from ardor.catalog import media
from tests.support.commands import run_server
from tests.support.peers import get_peer_command, get_peer_environment
from tests.support.web import AI_CATALOG, create_entry, create_manifest

ENTRIES = [
    create_entry("acme.example", "pager", description="Wakes the engineer on call.", tags=None),
    create_entry("acme.example", "oncall:mcp", description="Shows who is on call."),
    {
        "identifier": "urn:ai:acme.example:forms",
        "mediaType": media.SKILL,
        "url": "https://acme.example/SKILL.md",
        "description": "Fills in PDF forms.",
    },
]
UNPARSABLE_ENTRIES = [
    create_entry("acme.example", "ops/rota", description="Wakes the engineer on call."),
    create_entry("acme.example", "notes", data="text", description="Wakes the engineer on call."),
    create_entry("acme.example", "siren", description="Wakes the engineer on call.")
    | {"identifier": "https://acme.example/siren"},
    create_entry("peer.example", "registry/ops", type=media.REGISTRY, url="http://127.0.0.1:9/"),
]
"""Valid in ARD v1.0. hf-discover rejects any response that has one of them."""


@pytest.fixture(scope="module")
def command():
    return get_peer_command("hf-discover", "hf-discover")


@pytest.fixture(scope="module")
def server(command, tmp_path_factory):
    directory = tmp_path_factory.mktemp("registry")
    manifest = create_manifest(*ENTRIES, *UNPARSABLE_ENTRIES)
    (directory / "catalog.json").write_text(json.dumps(manifest))
    with run_server(directory, directory / "catalog.json") as running:
        yield running


@pytest.fixture
def discover(command, tmp_path):
    def run_command(*args):
        env = get_peer_environment(tmp_path)
        result = subprocess.run([*command, *args], env=env, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    return run_command


def test_search_finds_an_entry(discover, server):
    table = discover("search", "wake the engineer on call", "--registry-url", server.url)
    assert "pager" in table


def test_kind_filter_finds_a_normalized_entry(discover, server):
    options = ["--registry-url", server.url, "--kind", "skill", "--json"]
    (result,) = json.loads(discover("search", "fill in a PDF form", *options))["results"]
    assert result["identifier"] == "urn:air:acme.example:forms"


def test_navigate_reaches_the_registry_from_its_catalog(discover, server):
    entries = server.http.get(AI_CATALOG).json()["entries"]
    assert all(
        item["url"].startswith(server.url) for item in entries
    )  # hf-discover follows each of them.
    report = json.loads(discover("navigate", server.url, "wake the engineer on call", "--json"))
    visited = [(item["kind"], item["status"]) for item in report["discovered"]]
    assert visited == [("catalog", "ok"), ("registry", "ok")]
    assert report["results"][0]["identifier"] == "urn:air:acme.example:pager"


def test_only_hf_discover_gets_a_response_without_unparsable_entries(discover, server):
    text = "wake the engineer on call"
    body = {"query": {"text": text}, "federation": "referrals"}
    complete = server.http.post("/search", json=body).json()
    identifiers = {item["identifier"] for item in complete["results"] + complete["referrals"]}
    assert identifiers > {entry["identifier"] for entry in UNPARSABLE_ENTRIES}
    options = ["--registry-url", server.url, "--federation", "referrals", "--json"]
    results = json.loads(discover("search", text, *options))["results"]
    assert "urn:air:acme.example:pager" in {result["identifier"] for result in results}
