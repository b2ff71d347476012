"""Language detection, and ranking with the real multilingual model."""

import threading
from contextlib import closing

import numpy as np
import pytest
import tokenizers
from hypothesis import example, given
from hypothesis import strategies as st
from pyroaring import BitMap

from ardor.errors import ArdorError
from ardor.search.backends import create_backend
from ardor.search.backends.memory import vectors
from ardor.search.corpus import AnalyzedQuery, ScoredCandidates
from ardor.search.embedding.byte_pairs import BytePairTokenizer, build_token_table
from ardor.search.embedding.download import MULTILINGUAL_MODEL, find_weights, read_model_config
from ardor.search.embedding.model import EmbeddingModel, MultilingualModel, load_model
from ardor.search.embedding.multilingual import create_converted_directory
from ardor.search.scoring import find_strong_matches
from ardor.search.usage import Success, UsageProfiles, UsageReranker, update_profiles
from ardor.settings import SearchSettings
from tests.support.indexes import (
    build_index,
    create_index_document,
    create_server_entry,
    create_tool_entries,
    create_tool_entry,
    search_names,
)

KOREAN_ENTRY = create_tool_entry("Jeongbo", "은행 계좌의 잔액을 조회하고 돈을 이체한다.")
TRANSLATED_QUERIES = {
    "明天上海的天气怎么样？": "Skycast",
    "Quiero comprar un billete de avión a Lima": "Fare Finder",
    "Wettervorhersage": "Skycast",
    "Erstelle eine Rechnung für meinen Kunden": "Ledger",
    "trouve une recette de soupe": "Cookbook",
    "この文書をフランス語に翻訳して": "Linguist",
    "Отправь сообщение в канал": "Slack Messenger",
    "reservar vuelo barato": "Fare Finder",
    "आज मौसम कैसा रहेगा": "Skycast",
}


@pytest.fixture(scope="module")
def multilingual_model(tmp_path_factory):
    with closing(load_model(SearchSettings(multilingual=True))) as model:
        model.fetch_multilingual(tmp_path_factory.mktemp("models"), threading.Event())
        yield model


@pytest.fixture(scope="module")
def index(multilingual_model):
    return build_index(multilingual_model, create_tool_entries())


@pytest.fixture
def multilingual_queries(multilingual_model, monkeypatch):
    """The texts that the multilingual model embeds as queries during the test."""
    encoder, texts = multilingual_model.multilingual.encoder, []
    embed = encoder.embed_queries
    monkeypatch.setattr(encoder, "embed_queries", lambda batch: texts.extend(batch) or embed(batch))
    return texts


@pytest.fixture(scope="module")
def tokenizer_pair(multilingual_model):
    path = find_weights(SearchSettings(model=MULTILINGUAL_MODEL))[0] / "tokenizer.json"
    table = build_token_table(read_model_config(path)["model"]["vocab"])
    return BytePairTokenizer(table), tokenizers.Tokenizer.from_file(path).compile()


def search_hits(index, text, visible=None):
    return index.search_entries(text, visible or index.keys, 0, 10, visible)


@pytest.mark.parametrize(("text", "expected"), TRANSLATED_QUERIES.items())
def test_query_in_another_language_finds_an_english_entry(index, text, expected):
    hits = search_hits(index, text)
    assert index.get_entry(hits[0].key)["displayName"] == expected
    assert index.select_matches(text, index.keys) == BitMap(hit.key for hit in hits)


@pytest.mark.parametrize(
    "text",
    [
        "what is the wether forcast in Zürich",
        "kubernets pods",
        "flights from Los Angeles to Rio de Janeiro",
        "translate '你好' to English",
        "run `SELECT la, de FROM t` on postgres://db.example/de",
        "get_la_de_user_by_id",
        "send José Müller a message",
        "Skycast",
        "qwzxkj vbnmlk",
    ],
)
def test_english_query_does_not_use_the_multilingual_model(index, multilingual_queries, text):
    search_hits(index, text)
    assert multilingual_queries == []


def test_english_scores_do_not_depend_on_the_multilingual_model(index, model):
    english_index = build_index(model, create_tool_entries())
    text = "book a flight and check the weather"
    assert search_hits(index, text) == search_hits(english_index, text)


def test_match_is_strong_only_if_an_entry_serves_the_query(index):
    assert search_hits(index, "明天上海的天气怎么样？")[0].match == "strong"
    assert "strong" not in {hit.match for hit in search_hits(index, "谁赢了昨天的篮球比赛？")}


@pytest.mark.parametrize("text", ["check my bank account balance", "계좌에 돈이 얼마 있어?"])
@pytest.mark.parametrize("max_exhaustive_rows", [vectors.MAX_EXHAUSTIVE_ROWS, 2])
def test_korean_entry_is_found(multilingual_model, monkeypatch, text, max_exhaustive_rows):
    monkeypatch.setattr(vectors, "MAX_EXHAUSTIVE_ROWS", max_exhaustive_rows)
    monkeypatch.setattr(vectors, "_MIN_QUANTIZED_DIMENSIONS", np.inf)
    index = build_index(multilingual_model, [*create_tool_entries(), KOREAN_ENTRY])
    assert search_names(index, text)[0] == "Jeongbo"


def test_hidden_korean_entry_does_not_affect_english_queries(
    multilingual_model, multilingual_queries
):
    index = build_index(multilingual_model, [KOREAN_ENTRY, *create_tool_entries()])
    assert search_hits(index, "book a flight", index.keys - BitMap([0]))
    assert multilingual_queries == []


def test_tools_are_found_in_another_language(multilingual_model):
    entry = create_server_entry("Deletes a file.", "Sends an email.", "Creates a calendar event.")
    index, text = build_index(multilingual_model, [entry]), "给老板发一封电子邮件"
    tool_keys = index.select_tool_keys(index.keys)
    assert index.get_tool(index.search_tools(text, tool_keys, 0, 1)[0].key).tool.name == "do_job_1"
    (hit,) = index.search_entries(text, index.keys, 0, 1, visible_tools=tool_keys)
    assert hit.tools[0] == "do_job_1"


@pytest.mark.parametrize("text", ["明天上海的天气怎么样？", "check my bank account balance"])
def test_upstream_entries_are_scored_across_languages(index, text):
    entries = [*create_tool_entries(), KOREAN_ENTRY]
    hits = index.score_external_entries(text, [(entry, ()) for entry in entries])
    best = max(filter(None, hits), key=lambda hit: hit.score)
    assert entries[best.key]["displayName"] == TRANSLATED_QUERIES.get(text, "Jeongbo")


def test_results_are_weak_without_multilingual_embeddings(multilingual_model, model):
    entries = [*create_tool_entries(), create_tool_entry("天气预报", "查询天气。")]
    incomplete_index = create_backend(multilingual_model, SearchSettings())
    incomplete_index.update_entries(
        create_index_document(model, key, entry) for key, entry in enumerate(entries)
    )
    for index in (incomplete_index, build_index(model, entries)):
        hits = search_hits(index, "Necesito el weather forecast para mi ciudad")
        assert {hit.match for hit in hits} == {"weak"}
        assert search_hits(index, "weather forecast for my city")[0].match == "strong"
        assert search_hits(index, "天气预报")[0].match == "strong"  # an exact name


@given(st.text(max_size=60) | st.text("aA'sT 1\n/é中किя。", max_size=40))
@example(" ".join(TRANSLATED_QUERIES))
def test_tokenizer_equals_the_reference(tokenizer_pair, text):
    tokenizer, reference = tokenizer_pair
    expected = reference.encode(text, add_special_tokens=False).ids
    assert list(tokenizer.iter_token_ids(text)) == expected


def test_stored_model_name_is_known_before_loading(multilingual_model):
    assert multilingual_model.multilingual.name == MultilingualModel.NAME


def test_directory_with_another_model_is_rejected(tmp_path):
    directory, _ = find_weights(SearchSettings())
    with pytest.raises(ArdorError, match="is not revision d0638e6c"):
        create_converted_directory(directory, tmp_path, threading.Event())


@pytest.mark.parametrize("settings", [{"keyword_only": True}, {"model_folder": True}])
def test_multilingual_model_is_not_downloaded_for_offline_settings(settings):
    if "model_folder" in settings:
        settings = {"model_folder": find_weights(SearchSettings())[0]}
    with closing(load_model(SearchSettings(multilingual=True, **settings))) as model:
        assert not model.is_multilingual_pending


def test_success_in_another_language_applies_only_to_multilingual_queries(
    index, multilingual_model
):
    successes = {index.get_entry(0)["identifier"]: [Success(0, "s1", "ann", "明天出门需要带伞吗")]}
    profiles = UsageProfiles({}, {})
    update_profiles(profiles, successes, multilingual_model, EmbeddingModel.encode_cached, 0)
    usage = UsageReranker(profiles, "ann")
    assert index.explain_score("今天出门要不要带雨伞", 0, usage=usage)["usage"] > 0
    assert "usage" not in index.explain_score("do I need an umbrella today", 0, usage=usage)


def test_success_applies_to_a_query_of_unknown_foreign_words(index, multilingual_model):
    text = "Wettervorhersage abrufen"
    profiles = UsageProfiles({}, {})
    successes = {index.get_entry(0)["identifier"]: [Success(0, "s1", "ann", text)]}
    update_profiles(profiles, successes, multilingual_model, EmbeddingModel.encode_cached, 0)
    assert index.explain_score(text, 0, usage=UsageReranker(profiles, "ann"))["usage"] > 0
    assert profiles.count_successes(*successes) == (1, 1)


def test_keywords_are_full_evidence_only_for_a_multilingual_query():
    empty, keyword_score = np.zeros(1), np.array([0.3])
    candidates = ScoredCandidates(empty, keyword_score[None], empty, keyword_score, empty)
    query = AnalyzedQuery(np.ones((1, 1)), empty, 0, [], empty, [], b"", empty, [], 0.25)
    assert not find_strong_matches(query, candidates, empty, np.ones(1)).any()
    query = query._replace(is_multilingual=True)
    assert find_strong_matches(query, candidates, empty, np.ones(1)).all()
