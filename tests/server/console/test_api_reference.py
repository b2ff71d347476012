"""The examples on the API reference page, copied from Chromium and run in a shell."""

import json
import sqlite3
from contextlib import closing

import pytest
from jsonschema import Draft202012Validator

from ardor.catalog import media
from tests.server.catalogs import KEYWORD_ONLY_CONFIG
from tests.support.api import add_source, issue_token
from tests.support.commands import ADMIN_TOKEN, run_server
from tests.support.console import open_page, run_snippet
from tests.support.registry import write_catalog
from tests.support.web import create_entry

CARD = {
    "name": "example.acme/invoices",
    "version": "1.0.0",
    "description": "Looks up an invoice.",
    "packages": [
        {
            "registryType": "npm",
            "identifier": "invoices",
            "version": "1.0.0",
            "transport": {"type": "stdio"},
        }
    ],
    "tools": [{"name": "look_up_invoice", "description": "Look up an invoice."}],
}


@pytest.fixture(scope="module")
def demo_site(web):
    site = web.add_site("demo.example")
    site.publish_catalog(create_entry("demo.example", "crawled"))
    return site


@pytest.fixture(params=["true", "false"], ids=["public", "private"])
def registry(request, tmp_path, web, demo_site):
    """A registry that meets the precondition of each example."""
    (tmp_path / "card.json").write_text(json.dumps(CARD))
    (tmp_path / "policy.json").write_text(json.dumps({"policy": "rules = []"}))
    entry = create_entry("acme.example", "invoices", url="card.json", description="Invoice lookup.")
    config = f"{KEYWORD_ONLY_CONFIG}{web.toml}[health]\nenabled = true\n"
    config += f"[server]\npublic = {request.param}\nrequests_per_minute = 0\n"
    with run_server(tmp_path, write_catalog(tmp_path / "a.json", entry), config=config) as server:
        held_entries = (create_entry("demo.example", name) for name in ("held", "pending"))
        add_source(server, write_catalog(tmp_path / "held.json", *held_entries), review=True)
        issue_token(server, "restored.demo.example")
        [database_path] = (tmp_path / "data").glob("*.db")
        with closing(sqlite3.connect(database_path, autocommit=True)) as database:
            database.execute("UPDATE tokens SET suspended_at = 1 WHERE name LIKE 'restored%'")
        yield server


def test_every_example_succeeds_and_its_response_matches_the_schema(page, registry, tmp_path):
    document = registry.http.get("/openapi.json").json()
    # This makes curl fail on an error status, and is not part of any example.
    (tmp_path / ".curlrc").write_text('fail-with-body\nnoproxy = "*"\n')
    env = {"ARDOR_TOKEN": ADMIN_TOKEN, "CURL_HOME": str(tmp_path)}
    open_page(page, registry, "/docs")
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            script = page.locator(f"[id='{operation['operationId']}'] pre").text_content()
            assert path.partition("{")[0] in script, f"{method} {path} has no example"
            output = run_snippet(script, tmp_path, env=env)
            content = operation["responses"].get("200", {}).get("content", {})
            if "application/json" in content:
                schema = content["application/json"]["schema"]
                assert "$ref" in str(schema), (method, path)
                validator = Draft202012Validator(schema | {"components": document["components"]})
                validator.validate(body := json.loads(output))
                assert not path.endswith("/search") or body["results"], path
    run_snippet(page.locator("#tokens pre").text_content(), tmp_path, env=env)
    assert "my-agent" in [token["name"] for token in registry.admin.get("/admin/tokens").json()]


def test_listed_short_names_filter_as_their_media_types_do(page, server):
    def list_identifiers(media_type):
        response = server.http.get("/agents", params={"filter": f"type = '{media_type}'"})
        return [entry["identifier"] for entry in response.json()["items"]]

    open_page(page, server, "/docs")
    names, types = (page.locator(f"#media-types {tag}").all_inner_texts() for tag in ("dt", "dd"))
    assert (names[0], types[0]) == ("mcp", media.MCP)
    assert list(map(list_identifiers, names)) == list(map(list_identifiers, types))
    query = {"text": "invoice", "filter": {"type": "mcp"}}
    results = server.http.post("/search", json={"query": query}).json()["results"]
    assert {result["type"] for result in results} == {media.MCP}
