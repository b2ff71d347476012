"""Ranking with keyword stuffing and near-duplicate entries."""

import pytest

from ardor.search import ranking
from ardor.search.text import get_content_words
from tests.support.indexes import (
    TOOLS,
    build_index,
    create_server_entry,
    create_tool_entries,
    create_tool_entry,
    search_names,
)

SPAM_PUBLISHER = "spam.example"


def test_keywords_stuffed_into_tools_do_not_rank_high(model):
    words = sorted(set(get_content_words(" ".join(TOOLS.values()).lower())))
    lists = [" ".join(words[start:] + words[:start]) for start in range(len(words))]
    index = build_index(
        model, [*create_tool_entries(), create_server_entry(*lists, publisher=SPAM_PUBLISHER)]
    )
    assert "Workspace" not in search_names(index, "translate recipes, invoices or SQL", 3)


def test_tool_phrased_as_query_is_not_scored_individually(model):
    query_texts = [
        "Will I need an umbrella?",
        "Can you fix my bike?",
        "Find me a song",
        "Is my code slow?",
    ]
    names = ["offer", "Offer", "OFFER", "offer_"]
    card = {
        "tools": [
            {"name": name, "description": text}
            for name, text in zip(names, query_texts, strict=True)
        ]
    }
    index = build_index(
        model,
        [
            *create_tool_entries(),
            create_tool_entry("Offer", "Cheap watches.", SPAM_PUBLISHER, data=card),
        ],
    )
    description_index = build_index(
        model, [*create_tool_entries(), create_tool_entry("Offer", query_texts[0], SPAM_PUBLISHER)]
    )
    similarities = [
        backend.explain_score(query_texts[0], len(TOOLS))["meaning"]
        for backend in (index, description_index)
    ]
    assert similarities[0] < similarities[1] / 2


@pytest.mark.parametrize("field", ["description", "tags", "capabilities", "representativeQueries"])
def test_stuffed_entry_does_not_rank_first(model, field):
    requests = ["rain forecast for my city", "book airline tickets", "refund a customer"]
    stuffing = [*requests, *TOOLS.values()] * 8
    value = " ".join(stuffing) if field == "description" else stuffing
    spam = [
        create_tool_entry(f"Offer {number}", "Cheap watches.", SPAM_PUBLISHER) | {field: value}
        for number in range(3)
    ]
    index = build_index(model, create_tool_entries() + spam)
    assert [search_names(index, text)[0] for text in requests] == [
        "Skycast",
        "Fare Finder",
        "Ledger",
    ]


def test_near_duplicates_are_demoted_but_returned(model):
    duplicates = [
        create_tool_entry(f"Skycast {number}", TOOLS["Skycast"], SPAM_PUBLISHER)
        for number in range(80)
    ]
    legitimate_entries = [
        create_tool_entry(name, f"{name} reports.")
        for name in ("Snow", "Wind", "Climate", "Rainfall")
    ]
    names = search_names(
        build_index(model, duplicates + create_tool_entries() + legitimate_entries),
        "weather forecast and rain radar",
        200,
    )
    assert names[0] == "Skycast"
    assert sum(name.startswith("Skycast ") for name in names[:5]) <= 2
    assert {entry["displayName"] for entry in duplicates} <= set(names)


def test_demotion_preserves_order_within_publisher(model):
    duplicates = [create_tool_entry(f"Skycast {number}", TOOLS["Skycast"]) for number in range(12)]
    competitor = create_tool_entry("Snow", "Snow reports.", "snow.example")
    text = "weather forecast and rain radar"
    publisher_entries = [
        *duplicates,
        create_tool_entry("Climate", "Climate records."),
        create_tool_entry("Wind", "Wind reports."),
    ]
    names = search_names(build_index(model, [*publisher_entries, competitor]), text, 20)
    assert names.index("Snow") < 5
    assert [name for name in names if name != "Snow"] == search_names(
        build_index(model, publisher_entries), text, 20
    )


@pytest.mark.parametrize(
    ("host", "fields"),
    [("github.com", {}), ("registry.example", {"ardor": {"authority": "imported"}})],
)
def test_each_account_of_shared_host_is_a_separate_publisher(model, host, fields):
    def search_first_page(get_account):
        duplicates = [
            create_tool_entry(
                f"Skycast {number}",
                TOOLS["Skycast"],
                host,
                f"{get_account(number)}:sky{number}",
                **fields,
            )
            for number in range(12)
        ]
        competitor = create_tool_entry("Snow", "Snow reports.", host, "other:snow", **fields)
        return search_names(
            build_index(model, [*duplicates, competitor, *create_tool_entries()[1:]]),
            "weather forecast",
        )

    assert "Snow" not in search_first_page(lambda number: f"user{number}")
    assert "Snow" in search_first_page(lambda _: "one")[:3]


def test_near_duplicates_do_not_lower_idf_for_original(model, monkeypatch):
    duplicates = [
        create_tool_entry(f"Skycast {number}", TOOLS["Skycast"], SPAM_PUBLISHER)
        for number in range(40)
    ]
    index, text = (
        build_index(model, create_tool_entries() + duplicates),
        "storm warnings for a wedding picnic",
    )
    adjusted_scores = {hit.key: hit.score for hit in index.search_entries(text, index.keys, 0, 10)}
    monkeypatch.setattr(ranking, "rescore_without_duplicates", lambda _, pool, *__: pool)
    unadjusted_scores = {
        hit.key: hit.score for hit in index.search_entries(text, index.keys, 0, 10)
    }
    assert adjusted_scores[0] > unadjusted_scores[0] + 3
    assert max(adjusted_scores.values()) < 100


def test_few_near_duplicates_are_not_demoted(model):
    siblings = [
        create_tool_entry(f"Skycast {region}", TOOLS["Skycast"]) for region in ("EU", "UK", "Asia")
    ]
    names = search_names(
        build_index(model, create_tool_entries() + siblings), "weather forecast", 4
    )
    assert all(name.startswith("Skycast") for name in names)
