"""Inventories as spreadsheets save them."""

import pytest

from ardor.catalog import media
from ardor.config import DEFAULT_LIMITS
from ardor.errors import InvalidArgument
from ardor.publish.importers.csv_inventory import parse_inventory
from ardor.publish.submission import create_submission

INVENTORY = (
    "name,description,url,type,owner,region\n"
    'Café Orders,"Takes orders\nfor ""lunch""",https://cafe.acme.example/mcp,,kitchen,eu\n'
    "Flights,Books flights,https://fly.acme.example/a2a,A2A,travel,us\n"
)


def read_entries(text, encoding="utf-8"):
    candidates, _ = parse_inventory(text.encode(encoding), "tools.csv", "acme.example")
    return [
        create_submission(candidate.item, "acme.example", DEFAULT_LIMITS).entry
        for candidate in candidates
    ]


def test_rows_become_entries_and_mcp_is_the_default_type():
    orders, flights = read_entries(INVENTORY)
    assert orders["identifier"] == "urn:air:acme.example:cafe-orders:mcp"
    assert orders["description"] == 'Takes orders\nfor "lunch"'
    assert orders["metadata"] == {"owner": "kitchen", "region": "eu"}
    assert orders["data"]["remotes"] == [
        {"type": "streamable-http", "url": "https://cafe.acme.example/mcp"}
    ]
    assert (flights["identifier"], flights["type"]) == (
        "urn:air:acme.example:flights:agent",
        media.A2A,
    )


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (INVENTORY.replace("\n", "\r\n"), "utf-8-sig"),
        (INVENTORY.replace("\n", "\r"), "utf-8"),
        (INVENTORY.replace(",", ";"), "cp1252"),
        (INVENTORY.replace(",", "\t"), "utf-16"),
        (INVENTORY.replace("é ", "e\u0301\xa0"), "utf-8"),
        ("sep=;\n" + INVENTORY.replace(",", ";"), "utf-8"),
        ("Our tools,,,,,\n,,,,,\n" + INVENTORY + ",,,,,\n\n", "utf-8"),
        (
            INVENTORY.replace("name,description,url", "Server Name ,Description,URL (https)"),
            "utf-8",
        ),
        (INVENTORY.replace(",", ", ").rstrip(), "utf-8"),
    ],
)
def test_spreadsheet_dialects_give_the_same_entries(text, encoding):
    assert read_entries(text, encoding) == read_entries(INVENTORY)


def test_optional_columns_and_linked_artifacts():
    [entry] = read_entries(
        "Name,URL,Type,Tags,Status,Cost,Data classification,Version\n"
        'Notes,https://acme.example/notes.zip,Skill,"a, b",Pilot,0.5,internal,1.10\n'
    )
    assert entry == {
        "identifier": "urn:air:acme.example:notes:skill",
        "displayName": "Notes",
        "type": "application/agent-skills+zip",
        "url": "https://acme.example/notes.zip",
        "version": "1.10",
        "tags": ["a", "b"],
        "metadata": {"cost": 0.5, "dataClassification": "internal", "status": "testing"},
    }


@pytest.mark.parametrize(
    ("cell", "cost"),
    [("0,5", 0.5), ("5E-03", 0.005), ("$0.50", 0.5), ("2 €", 2), ("\uff12", 2), ("free", "free")],
)
def test_cost_is_a_number_or_text(cell, cost):
    assert read_entries(f"name;description;cost\nA;B;{cell}")[0]["metadata"] == {"cost": cost}


def test_unknown_column_is_reported_and_not_sent():
    content = b"name,url,API key\nPager,https://a.example/mcp?key=hunter-two,hunter-two\n"
    [candidate], notes = parse_inventory(content, "tools.csv", "acme.example")
    assert notes == ["tools.csv: these columns are ignored: 'API key'"]
    assert "hunter-two" not in repr(candidate.item)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "tools.csv has no header row"),
        ("name;description;cost\nA;B;1,200\n", "line 2: the cost '1,200' is ambiguous"),
        ("name,url\n", "tools.csv has no rows"),
        (INVENTORY + ",Nameless,,,,\n", "tools.csv, line 5: the name is empty"),
        (INVENTORY + "A,B,htps://a.example,,,\n", "tools.csv, line 5: the URL is malformed"),
        (INVENTORY + "A,B,,grpc,,\n", "tools.csv, line 5: the type 'grpc'"),
        (INVENTORY + "Total,,,,,\n", "line 5: 'Total' has neither a URL nor a description"),
        (INVENTORY + "A,B, C,,,eu,x\n", "tools.csv: line 5 has more cells than the header"),
        (INVENTORY + 'A,"B\nC,D\n', "tools.csv: line 5 opens a quote that is never closed"),
    ],
)
def test_invalid_inventory_names_the_line_and_the_cause(text, message):
    with pytest.raises(InvalidArgument, match=message):
        read_entries(text)
