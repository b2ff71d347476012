"""Tool search through a real server: REST, MCP, the client, the CLI and evaluation."""

import json

import mcp
import pytest

from ardor.catalog import media
from ardor.client import Client
from ardor.client.model_output import NO_MATCH_NOTICE
from ardor.errors import InvalidArgument
from tests.support.api import post_as_admin
from tests.support.commands import run_ardor, run_server, wait_until
from tests.support.registry import write_catalog
from tests.support.web import create_entry

DOCUMENTS = "urn:air:acme.example:documents"
MERGE_QUERY = "merge two pdf files"
UNSERVED_QUERY = "how do bees split their work in a hive"
MERGER = {
    "name": "pdf_merger",
    "description": "Merge PDF files\ninto one.",
    "inputSchema": {"type": "object", "properties": {"paths": {"type": "array"}}},
    "annotations": {"readOnlyHint": False},
}
POLICY = """
[[rules]]
name = "banned"
effect = "deny"
when = "entry.displayName == 'banned'"
"""


def create_server(name, *tools, **members):
    return create_entry("acme.example", name, data={"tools": list(tools)}, **members)


ENTRIES = [
    create_server("documents", {"name": "old_pdf_merger"}, version="1.0.0"),
    create_server(
        "documents",
        MERGER,
        {"name": "pdf_splitter", "description": "Split a PDF file into pages."},
        {"name": "resize_image", "description": "Change the size of a picture."},
        version="2.0.0",
    ),
    *(create_server(name, MERGER) for name in ("banned", "revoked", "restricted")),
    create_server("deprecated", MERGER, metadata={"status": "deprecated"}),
    create_entry(
        "acme.example",
        "printing",
        type=media.OPENAPI,
        data={"openapi": "3.1.0", "paths": {"/jobs": {"post": {"summary": "Print a PDF file."}}}},
    ),
    create_entry(
        "acme.example",
        "travel",
        type=media.A2A,
        data={"skills": [{"id": "book_train", "description": "Books train tickets."}]},
    ),
]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    directory = tmp_path_factory.mktemp("tools")
    with run_server(directory, write_catalog(directory / "catalog.json", *ENTRIES)) as server:
        server.admin.put("/admin/policy", json={"policy": POLICY}).raise_for_status()
        restricted, revoked = (f"urn:air:acme.example:{name}" for name in ("restricted", "revoked"))
        post_as_admin(server, "/admin/overrides", identifier=restricted, groups=["hr"])
        post_as_admin(server, "/admin/revocations", value=revoked, reason="leaked")
        yield server


@pytest.fixture
def client(server):
    with Client(server.url) as client:
        yield client


def get_names(page):
    return [tool.name for tool in page.results]


def test_result_has_the_published_definition_and_is_audited(server):
    response = server.http.post("/tools/search", json={"query": {"text": MERGE_QUERY}})
    first = response.json()["results"][0]
    assert first.pop("score") > 50
    assert first == {"identifier": DOCUMENTS, "version": "2.0.0", **MERGER, "match": "strong"}
    search_id = response.headers["Ardor-Search-Id"]
    wait_until(
        lambda: "pdf_merger" in server.run_ardor("audit", "show", search_id, "--json").stdout
    )


def test_hidden_deprecated_and_superseded_entries_contribute_no_tool(client):
    page = client.search_tools(MERGE_QUERY)
    assert [tool.identifier for tool in page.results if "merger" in tool.name] == [DOCUMENTS]


def test_filter_selects_the_entries(client):
    assert get_names(client.search_tools("pdf", {"type": media.OPENAPI})) == ["POST /jobs"]
    assert get_names(client.search_tools("pdf", {"version": "1.0.0"})) == ["old_pdf_merger"]
    assert get_names(client.search_tools("pdf", {"displayName": "banned"})) == []
    assert get_names(client.search_tools("train to Lyon", {"type": media.A2A})) == ["book_train"]


def test_pages_continue_one_order(client):
    first_page = client.search_tools("pdf file", page_size=1)
    second_page = client.search_tools("pdf file", page_token=first_page.page_token)
    assert first_page.results + second_page.results == client.search_tools("pdf file").results
    with pytest.raises(InvalidArgument):
        client.search("pdf file", federation="none", page_token=first_page.page_token)


def test_entry_result_names_its_best_tools(client):
    first = client.search(MERGE_QUERY).results[0]
    assert (first.identifier, first.match, first.tools[0]) == (DOCUMENTS, "strong", "pdf_merger")
    assert "resize_image" not in first.tools


@pytest.mark.anyio
async def test_mcp_returns_tools_or_says_that_nothing_fits(server):
    async with mcp.Client(f"{server.url}/mcp") as client:
        output = (await client.call_tool("search_tools", {"text": MERGE_QUERY})).structured_content
        assert output["results"][0]["inputSchema"] == MERGER["inputSchema"]
        assert "noMatch" not in output
        for name in ("search", "search_tools"):
            output = (await client.call_tool(name, {"text": UNSERVED_QUERY})).structured_content
            assert output["noMatch"] == NO_MATCH_NOTICE


def test_commands_show_tools_and_say_that_nothing_fits(server):
    assert "pdf_merger" in server.run_ardor("search", MERGE_QUERY, "--tools").stdout
    assert "pdf_merger" in server.run_ardor("why", DOCUMENTS, "--query", MERGE_QUERY).stdout
    assert "Nothing fits" in server.run_ardor("search", UNSERVED_QUERY).stdout


def test_evaluation_scores_tools_locally_and_in_a_registry(server, tmp_path):
    tools = [{"identifier": DOCUMENTS, "name": name} for name in ("resize_image", "absent")]
    queries = tmp_path / "queries.jsonl"
    queries.write_text(json.dumps({"text": "resize a picture", "tools": tools}))
    catalog = write_catalog(tmp_path / "catalog.json", *ENTRIES)
    for target in (("--registry", server.url), ("--catalog", catalog)):
        result = run_ardor("eval", queries, *target, "--json", "--min", "tools.recall@5=0.6")
        report = json.loads(result.stdout)
        assert (report["hit@1"], report["tools"]["hit@1"]) == (1, 1)
        assert report["breaches"] == ["tools.recall@5 is 0.5, below 0.6"]
