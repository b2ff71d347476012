"""Ranking single tools, the best tools of an entry, and queries that list exact names."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyroaring import BitMap

from tests.support.indexes import (
    build_index,
    create_index_document,
    create_tool_entries,
    create_tool_entry,
    search_names,
)


def create_server(name, tools, publisher="acme.example"):
    card = {"tools": [{"name": tool, "description": text} for tool, text in tools.items()]}
    return create_tool_entry(name, "", publisher, data=card)


DOCUMENTS = create_server(
    "Documents",
    {
        "pdf_merger": "Combine several PDF files into one.",
        "count_words": "Count the words in a text.",
        "resize_image": "Change the width and height of a picture.",
    },
)


def search_tool_names(index, text, limit=10):
    hits = index.search_tools(text, index.select_tool_keys(index.keys), 0, limit)
    return [index.get_tool(hit.key).tool.name for hit in hits]


def test_tool_is_found_by_its_description(any_model):
    index = build_index(any_model, [*create_tool_entries(), DOCUMENTS])
    assert search_tool_names(index, "merge two pdf files")[0] == "pdf_merger"


def test_entry_name_selects_among_equal_tools(any_model):
    tools = {"create_issue": "Create an issue."}
    names = ["GitHub", "Jira", "Linear"]
    index = build_index(any_model, [create_server(name, tools) for name in names])
    for key, name in enumerate(names):
        hits = index.search_tools(f"file a {name} issue", index.select_tool_keys(index.keys), 0, 1)
        assert index.get_tool(hits[0].key).entry_key == key


def test_tool_is_found_by_an_argument(keyword_model):
    schema = {"properties": {"isbn": {"description": "The book's number."}}}
    card = {"tools": [{"name": "find", "inputSchema": schema}, {"name": "renew"}]}
    index = build_index(keyword_model, [create_tool_entry("Library", data=card)])
    assert search_tool_names(index, "by isbn") == ["find"]


def test_tool_after_the_256th_is_found(keyword_model):
    tools = {f"task_{number}": "Runs." for number in range(299)} | {"defrost_freezer": "Melts ice."}
    index = build_index(keyword_model, [create_server("Plant", tools)])
    for text in ("defrost_freezer", "melt the ice"):
        assert search_names(index, text) == ["Plant"]
        assert search_tool_names(index, text) == ["defrost_freezer"]


def test_entry_hit_names_only_its_visible_tools(any_model):
    index = build_index(any_model, [*create_tool_entries(), DOCUMENTS])
    all_tools = index.select_tool_keys(index.keys)

    def get_best_tools(visible_tools):
        text = "combine pdf files"
        return index.search_entries(text, index.keys, 0, 1, visible_tools=visible_tools)[0].tools

    assert get_best_tools(all_tools) == ("pdf_merger",)
    assert "pdf_merger" not in get_best_tools(all_tools[1:])


def test_similar_tools_of_one_entry_are_not_demoted_as_duplicates(model):
    tools = {f"get_invoice_{name}": f"Get the {name} of an invoice." for name in "abcdefghijkl"}
    other = create_server("Notes", {"add_note": "Attach a note to a bill."}, "other.example")
    index = build_index(model, [create_server("Billing", tools), other])
    assert set(search_tool_names(index, "get an invoice", 12)) == set(tools)


@pytest.mark.parametrize(
    "template", ["{} {} {}", "{}, {} and {}", "First call `{}`, then {}, and finish with {}."]
)
def test_every_listed_name_is_found(any_model, template):
    names = ["create_ticket", "listOrders", "get-contact"]
    owners = [create_server(f"Owner {name}", {name: "Does it."}) for name in names]
    copies = [create_server(f"Copy {number}", {names[0]: "A ticket."}) for number in range(40)]
    decoy_tools = {"run": "Create a ticket, list orders and get a contact."}
    decoys = [create_server(f"Decoy {number}", decoy_tools) for number in range(40)]
    index, text = build_index(any_model, owners + copies + decoys), template.format(*names)
    assert search_tool_names(index, text, 3) == names
    assert search_names(index, text, 3)[1:] == ["Owner listOrders", "Owner get-contact"]
    pages = [index.search_entries(text, index.keys, offset, 2) for offset in range(0, 50, 2)]
    assert [hit for page in pages for hit in page] == index.search_entries(text, index.keys, 0, 50)


def test_plain_word_is_a_name_only_in_a_list_of_names(keyword_model):
    index = build_index(keyword_model, [create_server("Web", {"fetch": "", "save_page": ""})])
    tool_keys = index.select_tool_keys(index.keys)
    assert [hit.score for hit in index.search_tools("fetch save_page", tool_keys, 0, 2)] == [
        100
    ] * 2
    assert index.search_tools("fetch news for save_page", tool_keys, 0, 1)[0].score < 100


TOOL_SETS = st.sets(st.sampled_from(["read_file", "write_file", "send_mail"]))
UPDATES = st.tuples(st.lists(st.tuples(st.integers(0, 3), TOOL_SETS)), st.sets(st.integers(0, 3)))


@given(st.lists(UPDATES, max_size=4))
def test_tools_follow_their_entries_through_updates(keyword_model, history):
    index, expected = build_index(keyword_model, []), {}
    for upserts, removals in history:
        documents = [
            create_index_document(keyword_model, key, create_server("S", dict.fromkeys(names, "")))
            for key, names in upserts
        ]
        index.update_entries(documents, removals)
        expected = {key: expected[key] for key in expected.keys() - removals} | dict(upserts)
    hits = index.search_tools("file mail", BitMap(range(100_000)), 0, 100)
    assert BitMap(hit.key for hit in hits) == index.select_tool_keys(BitMap(range(4)))
    indexed = [index.get_tool(hit.key) for hit in hits]
    assert sorted((key, tool.name) for key, tool in indexed) == sorted(
        (key, name) for key, names in expected.items() for name in names
    )
