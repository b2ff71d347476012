"""Splitting a query into intents."""

import pytest

from ardor.search.intents import split_intents


def test_list_within_one_task_is_not_split():
    text = "Find quiet family hotels in Lisbon with a pool and parking near the old town"
    assert split_intents(text) == [text]
    assert len(split_intents("Run it. " * 100)) == 6


@pytest.mark.parametrize(
    ("first", "separator", "second"),
    [
        ("weather", " & ", "flights"),
        ("See tomorrow's weather forecast for central Lisbon", " and ", "reserve a cheap flight"),
        ("Check the weather in Rome", ", ", "book a flight there"),
    ],
)
def test_conjunction_separates_intents(first, separator, second):
    assert split_intents(first + separator + second) == [first, second]


def test_condition_stays_in_its_intent():
    text = "If heavy rain falls on Rome, book a taxi"
    assert split_intents(text) == [text]


@pytest.mark.parametrize(
    ("text", "writes_file"),
    [
        ("Summarize the page, saved at ~/notes/page.md", True),
        (r"Draft a report in C:\reports\q3.txt", True),
        ("Make a chart after you read /data/sales.csv", False),
        ("Create a pet with POST /pets", False),
        ("Write to me about https://acme.example/a.html", False),
        ("Save time. What is in ./src?", False),
    ],
)
def test_output_path_adds_an_intent_to_write_a_file(text, writes_file):
    assert ("write file" in split_intents(text)) == writes_file
    assert len(split_intents(f"{text}. " * 20)) <= 6
