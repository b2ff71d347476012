"""The `match` of a hit: strong if it probably serves the query, and else weak."""

import json

import pytest

from tests.support.indexes import build_index, create_tool_entries


def get_matches(index, text):
    return [hit.match for hit in index.search_entries(text, index.keys, 0, 10)]


@pytest.mark.parametrize("text", ["rain forecast for a city", "book airline tickets", "Ledger"])
def test_only_the_entry_that_serves_the_query_is_strong(any_model, text):
    first, *others = get_matches(build_index(any_model, create_tool_entries()), text)
    assert first == "strong"
    assert "strong" not in others


def test_shared_word_alone_is_a_weak_match(model):
    index = build_index(model, create_tool_entries())
    matches = get_matches(index, "how many people record a solo album before they turn forty")
    assert set(matches) == {"weak"}


@pytest.mark.parametrize("name", ["toole", "toole-rq"])
def test_matches_separate_answerable_queries_from_the_rest(model, shared, name):
    directory = shared / "data/retrieval" / name
    entries = json.loads((directory / "catalog.json").read_bytes())["entries"]
    index, correct, unanswerable = build_index(model, entries), [], []
    for query in map(json.loads, (directory / "queries.jsonl").read_bytes().splitlines()):
        hits = index.search_entries(query["text"], index.keys, 0, 10)
        if not query["relevant"]:
            unanswerable.append(all(hit.match == "weak" for hit in hits))
        elif hits and entries[hits[0].key]["identifier"] in query["relevant"]:
            correct.append(hits[0].match == "strong")
    # The margins allow for the int8 model's rounding, which differs between processors.
    assert sum(correct) / len(correct) > 0.89
    assert sum(unanswerable) / len(unanswerable) > 0.68
