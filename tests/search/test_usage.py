"""How successful calls change the ranking."""

import random

import pytest

from ardor.search.embedding.model import EmbeddingModel
from ardor.search.parameters import USAGE
from ardor.search.usage import (
    Success,
    UsageProfiles,
    UsageReranker,
    format_usage_target,
    select_counted_successes,
    update_profiles,
)
from tests.support.indexes import TOOLS, build_index, create_tool_entries, create_tool_entry

QUERY = "send the invoice to a customer in French"
DAY_SECONDS = 86_400


@pytest.fixture(scope="module")
def index(model):
    entries = [
        *create_tool_entries(),
        create_tool_entry("Mailer", "Send email messages and attachments to customers."),
    ]
    return build_index(model, entries, cutoff=0)


@pytest.fixture
def learn_successes(model, index):
    def learn_successes(*reports, caller="reader", now=0):
        """Each report has an entry's key, a caller and a query."""
        successes = {}
        for number, (key, reporter, text) in enumerate(reports):
            target = format_usage_target(index.get_entry(key)["identifier"])
            successes.setdefault(target, []).append(Success(0, f"{number:04}", reporter, text))
        counted = {target: select_counted_successes(items) for target, items in successes.items()}
        profiles = UsageProfiles({}, {})
        update_profiles(profiles, counted, model, EmbeddingModel.encode_cached, now)
        return UsageReranker(profiles, caller)

    return learn_successes


def search_hits(index, usage=None, text=QUERY, offset=0, limit=20):
    return index.search_entries(text, index.keys, offset, limit, usage=usage)


def search_keys(index, usage=None, text=QUERY):
    return [hit.key for hit in search_hits(index, usage, text)]


def get_change(index, key, usage):
    return index.explain_score(QUERY, key, usage=usage)["usage"]


def test_successes_of_two_callers_make_a_result_first_for_a_paraphrase(index, learn_successes):
    key = search_keys(index)[1]
    usage = learn_successes(
        (key, "ann", "send a French invoice to the customer"),
        (key, "bob", "send our customer the invoice, in French"),
    )
    assert search_keys(index, usage)[0] == key


def test_one_caller_changes_the_first_result_only_for_itself(index, learn_successes):
    first, second, *_ = search_keys(index)
    reports = [(second, "ann", QUERY + "!" * number) for number in range(1000)]
    assert search_keys(index, learn_successes(*reports))[:2] == [first, second]
    assert search_keys(index, learn_successes(*reports, caller="ann"))[0] == second


def test_no_reports_of_one_caller_change_the_first_result_or_the_matches(index, learn_successes):
    rng, texts = random.Random(1), [QUERY, "book a flight", "Ledger", *TOOLS.values()]
    for _ in range(30):
        reports = [(rng.choice(list(index.keys)), "ann", rng.choice(texts)) for _ in range(12)]
        usage, text = learn_successes(*reports), rng.choice(texts)
        expected, hits = search_hits(index, None, text), search_hits(index, usage, text)
        assert (hits[0].key, hits[0].match) == (expected[0].key, expected[0].match)
        assert {hit.key for hit in hits} == {hit.key for hit in expected}
        assert [hit.score for hit in hits] == sorted((hit.score for hit in hits), reverse=True)
        assert search_hits(index, usage, text, 1, 2) == hits[1:3]


def test_unrelated_successes_of_another_caller_do_not_corroborate(index, learn_successes):
    first, second, *_ = search_keys(index)
    usage = learn_successes((second, "ann", QUERY), (second, "bob", "list my overdue payments"))
    assert search_keys(index, usage)[0] == first


def test_exact_match_stays_first(index, learn_successes):
    first, second, *_ = search_keys(index, text="Slack Messenger")
    reports = [(second, caller, "Slack Messenger") for caller in "abcdef"]
    hit = search_hits(index, learn_successes(*reports), "Slack Messenger")[0]
    assert (hit.key, hit.score) == (first, 100)


def test_weights_of_one_caller_and_of_all_are_capped(index, learn_successes):
    def compute_change(caller_count, query_count):
        reports = [
            (0, str(caller), QUERY + "!" * number)
            for caller in range(caller_count)
            for number in range(query_count)
        ]
        return get_change(index, 0, learn_successes(*reports))

    assert compute_change(1, 1) < compute_change(1, 4) == compute_change(1, 100)
    assert compute_change(1, 100) < compute_change(16, 4) == compute_change(40, 10)
    assert compute_change(40, 10) < USAGE.max_weight * USAGE.max_evidence


def test_success_loses_half_its_weight_in_each_half_life(index, learn_successes):
    changes = [
        get_change(index, 0, learn_successes((0, "ann", QUERY), now=days * DAY_SECONDS))
        for days in (0, 30, 60)
    ]
    assert changes == pytest.approx([0.6 / 2, 0.6 / 3, 0.6 / 5], abs=1e-3)


def test_queries_in_another_language_do_not_enter_the_english_profile(index, learn_successes):
    assert not learn_successes((0, "ann", "把发票发给客户")).profiles.primary
