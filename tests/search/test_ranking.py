"""Ranking behavior that every search backend must have."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyroaring import BitMap

from tests.support.indexes import (
    TOOLS,
    build_index,
    create_server_entry,
    create_tool_entries,
    create_tool_entry,
    search_names,
)


@pytest.fixture(scope="module")
def index(model):
    return build_index(model, create_tool_entries())


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("do I need an umbrella tomorrow?", "Skycast"),
        ("what shall I make for dinner", "Cookbook"),
        ("get me on a plane to Rome", "Fare Finder"),
    ],
)
def test_semantic_search_needs_no_shared_word(index, keyword_model, text, name):
    assert search_names(index, text)[0] == name
    assert search_names(build_index(keyword_model, create_tool_entries()), text) == []


@pytest.mark.parametrize(
    "text",
    [
        "The One",
        " the one ",
        "the-one",
        "do_it",
        "urn:air:acme.example:x1",
        "urn:ai:ACME.example:x1",
    ],
)
def test_exact_name_identifier_or_capability_ranks_first(any_model, text):
    competitor = create_tool_entry(
        "One Do It", "The one to do it: urn air acme example x1, one, do it."
    )
    index = build_index(
        any_model,
        [competitor, create_tool_entry("The One", "Bakes.", slug="x1", capabilities=["do_it"])],
    )
    assert index.search_entries(text, index.keys, 0, 1)[0][:2] == (1, 100)
    assert 1 not in index.select_matches(text, BitMap([0]))


def test_exact_name_ranks_above_exact_capability(any_model):
    entries = [
        create_tool_entry("Deployer", "Deploy, deploy.", capabilities=["deploy"]),
        create_tool_entry("Deploy", "Ships."),
    ]
    assert search_names(build_index(any_model, entries), "deploy") == ["Deploy", "Deployer"]


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("skycsat", "Skycast"),
        ("PostgresConsle", "PostgresConsole"),
        ("restart kubernets", "Kubernetes Operator"),
    ],
)
def test_typo_in_name_is_corrected(any_model, text, name):
    assert search_names(build_index(any_model, create_tool_entries()), text)[0] == name


def test_short_word_is_corrected_only_if_model_lacks_it(index, keyword_model):
    assert search_names(index, "slak")[0] == "Slack Messenger"
    assert search_names(index, "frae")[0] == "Fare Finder"
    assert search_names(build_index(keyword_model, create_tool_entries()), "lack") == []


@pytest.mark.parametrize(
    ("text", "description"),
    [
        ("天气", "查询全国城市的天气预报"),
        ("翻訳してください", "文書を英語に翻訳します"),
        ("カレンダー", "Keeps a team's diary, or ｶﾚﾝﾀﾞｰ, in order"),
        ("지도", "서울 지도를 보여줍니다"),
        ("creme brulee", "Crème brûlée à la française"),
        ("ZÜRICH", "Trams of Zu\u0308rich"),
        ("IT", "Tickets for the IT desk"),
    ],
)
def test_non_latin_and_accented_text_matches(any_model, text, description):
    others = [
        create_tool_entry("Other", "股票行情和基金净值"),
        create_tool_entry("Another", "音楽を再生します"),
    ]
    assert (
        search_names(
            build_index(
                any_model,
                [*create_tool_entries(), *others, create_tool_entry("It's me", description)],
            ),
            text,
        )[0]
        == "It's me"
    )


@pytest.mark.parametrize(
    "text", ["asdf qwer zxcv", "xqzjk vbnmw", "8f7a6s5d4f3g", "?!", "", "\ud800", "qx" * 60]
)
def test_gibberish_returns_nothing(index, text):
    assert search_names(index, text) == []


@pytest.mark.parametrize("separator", [" and ", ". Then ", ", then ", "; "])
def test_both_intents_rank_in_top_three(model, separator):
    kinds = ["read-only", "admin", "cloud", "analytics", "schema", "backup"]
    competitors = [
        create_tool_entry(
            f"Postgres {kind}", f"Query a Postgres database: {kind}.", f"{kind}.example"
        )
        for kind in kinds
    ]
    names = search_names(
        build_index(model, create_tool_entries() + competitors),
        f"query my postgres database{separator}tell the team on chat",
        3,
    )
    assert "Slack Messenger" in names
    assert any("Postgres" in name for name in names)


def test_representative_queries_help_without_displacing_other_entries(model):
    example_queries = ["which wine goes with this dish", "find a bottle for a dinner party"]
    index = build_index(
        model,
        [
            *create_tool_entries(),
            create_tool_entry("Cellar", "Drinks.", representativeQueries=example_queries),
        ],
    )
    assert search_names(index, "pick a wine for salmon")[0] == "Cellar"
    assert search_names(index, "find a recipe for tonight")[0] == "Cookbook"


def test_representative_queries_match_without_description(model):
    example_queries = ["which wine goes with this dish", "find a bottle for a dinner party"]
    index = build_index(
        model,
        [
            *create_tool_entries(),
            create_tool_entry("Agent 7", "An agent.", representativeQueries=example_queries),
        ],
    )
    assert search_names(index, "pick a wine for salmon")[0] == "Agent 7"


def test_inline_tools_are_searched(any_model):
    card = {"tools": [{"name": "rotate_keys", "description": "Rotate the signing certificates."}]}
    index = build_index(
        any_model,
        [*create_tool_entries(), create_tool_entry("Toolbox", "Odds and ends.", data=card)],
    )
    assert (
        search_names(index, "renew a certificate")[0]
        == search_names(index, "rotate_keys")[0]
        == "Toolbox"
    )


def test_one_tool_among_many_matches_semantically(model):
    verbs = [
        "list",
        "rename",
        "move",
        "copy",
        "delete",
        "archive",
        "share",
        "restore",
        "lock",
        "tag",
    ]
    descriptions = [
        f"{verb} a {noun}" for verb in verbs for noun in ("file", "folder", "note", "page")
    ]
    descriptions.append("Transcribe speech from an audio recording")
    card = {
        "tools": [
            {"name": f"t{number}", "description": text} for number, text in enumerate(descriptions)
        ]
    }
    competitor = create_tool_entry("Jukebox", "Stream music and podcasts.")
    index = build_index(
        model,
        [
            *create_tool_entries(),
            competitor,
            create_tool_entry("Workspace", "Team drive.", data=card),
        ],
    )
    assert search_names(index, "turn this voicemail into text")[0] == "Workspace"


def test_capability_names_match_individually_without_a_description(model):
    names = [f"{verb}_{noun}" for verb in ("list", "move", "copy") for noun in ("file", "page")]
    capabilities = [*names, *(f"rename_sheet_{number}" for number in range(200)), "transcribeAudio"]
    entries = [
        create_tool_entry("Workspace", "", capabilities=capabilities),
        create_tool_entry("Jukebox", "Stream music and podcasts."),
    ]
    index = build_index(model, create_tool_entries() + entries)
    assert search_names(index, "turn this recorded speech into text")[0] == "Workspace"


def test_external_entry_has_a_bounded_number_of_embedded_capabilities(model, index, monkeypatch):
    texts, encode_cached = [], model.encode_cached
    monkeypatch.setattr(
        model, "encode_cached", lambda batch: texts.extend(batch) or encode_cached(batch)
    )
    entry = create_tool_entry("Workspace", "", capabilities=[f"job_{n}" for n in range(200)])
    index.score_external_entries("run a job", [(entry, ())])
    assert len(texts) == 33


def test_second_intent_is_promoted_above_many_matches_of_the_first(model):
    competitors = [
        create_tool_entry(f"Postgres {number}", "Query a Postgres database.", f"p{number}.example")
        for number in range(60)
    ]
    index = build_index(model, create_tool_entries() + competitors)
    text = "query my postgres database and tell the team on chat"
    assert "Slack Messenger" in search_names(index, text, 3)


def get_score_component(model, entry, text, component):
    return build_index(model, [entry, *create_tool_entries()]).explain_score(text, 0)[component]


TRANSCRIBE, VOICEMAIL = "Transcribe speech from an audio recording.", "turn voicemail into text"
FILE_TOOLS = [f"Move file {number} to the folder of a team" for number in range(200)]


@pytest.mark.parametrize(
    "entry",
    [
        create_server_entry(*FILE_TOOLS[:9], f"{TRANSCRIBE} Unsure of the language? Omit it."),
        create_server_entry(*FILE_TOOLS[:9], f"I can {TRANSCRIBE.lower()}"),
        create_server_entry(
            *FILE_TOOLS[:9],
            TRANSCRIBE,
            "Knows these. " + " ".join(f"x{number}" for number in range(200)),
        ),
        create_server_entry(
            *FILE_TOOLS[:9], TRANSCRIBE, representativeQueries=["move a file to the team drive"]
        ),
        create_server_entry(
            *FILE_TOOLS[:9],
            TRANSCRIBE,
            *FILE_TOOLS,
            capabilities=[f"do_job_{number}" for number in range(210)],
        ),
    ],
    ids=["question", "first person", "one list", "representative queries", "capabilities"],
)
def test_legitimate_tool_is_not_discounted(model, entry):
    others = FILE_TOOLS if "capabilities" in entry else []
    baseline = get_score_component(
        model, create_server_entry(*FILE_TOOLS[:9], TRANSCRIBE, *others), VOICEMAIL, "meaning"
    )
    assert get_score_component(model, entry, VOICEMAIL, "meaning") > 0.88 * baseline


def test_tool_terms_are_not_diluted_by_other_tools(any_model):
    long_descriptions = [f"{chore}. " * 9 for chore in FILE_TOOLS]
    score_among_few, score_among_many = (
        get_score_component(
            any_model, create_server_entry(*others, TRANSCRIBE), "transcribe speech", "keywords"
        )
        for others in (FILE_TOOLS[:2], long_descriptions)
    )
    assert score_among_many > score_among_few / 3


def test_higher_cutoff_removes_weak_matches(model, index):
    strict_index = build_index(model, create_tool_entries(), cutoff=60)
    text = "book a flight"
    assert search_names(strict_index, text) == ["Fare Finder"]
    assert len(search_names(index, text)) > 1


def test_external_entries_get_same_scores_as_indexed_entries(any_model):
    index, text = build_index(any_model, create_tool_entries()), "storm warnings near Oslo"
    local_hits = {hit.key: hit for hit in index.search_entries(text, index.keys, 0, 10)}
    external_hits = index.score_external_entries(
        text, [(entry, ()) for entry in create_tool_entries()]
    )
    assert external_hits == [local_hits.get(key) for key in index.keys]
    assert external_hits[0].score > 30
    assert None in external_hits


def test_empty_index_scores_external_entries(any_model):
    empty_index = build_index(any_model, [])
    matching_hit, other_hit = empty_index.score_external_entries(
        "skycast radar", [(entry, ()) for entry in create_tool_entries()[:2]]
    )
    assert matching_hit.score > (other_hit.score if other_hit else 0)
    assert (
        empty_index.score_external_entries("radar", [])
        == empty_index.search_entries("radar", BitMap([1]), 0, 10)
        == []
    )


def test_explanation_has_score_components(index):
    parts = index.explain_score("rain radar", 0)
    assert parts["score"] == index.search_entries("rain radar", index.keys, 0, 1)[0].score
    assert min(parts["meaning"], parts["keywords"], parts["tokens"]) > parts["exact name"] == 0
    assert index.explain_score("rain radar", 3)["score"] < parts["cutoff"]
    assert index.explain_score("rain radar", 99) == {}


def test_keywords_in_middle_of_long_query_match(index):
    padding = "lorem ipsum dolor. " * 800
    assert "Linguist" in search_names(index, f"{padding}Linguist translate. {padding}")


@pytest.mark.parametrize("separator", [". ", " "])
def test_task_at_end_of_long_query_ranks_first(index, separator):
    story = f"our company went through many changes while the board discussed next year{separator}"
    assert search_names(index, story * 300 + "now get me on a plane to Rome")[0] == "Fare Finder"


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("I need help with my laptop", "Helpdesk"),
        ("can I take xanax with zoloft", "Pharmacist"),
        ("I need a gpu", "Compute"),
    ],
)
def test_stop_words_and_rare_words_affect_short_query(model, text, name):
    extra_entries = [
        create_tool_entry("Helpdesk", "Open and track IT support tickets."),
        create_tool_entry("Pharmacist", "Drug interactions and side effects."),
        create_tool_entry("Compute", "Rent virtual machines and graphics cards."),
    ]
    assert search_names(build_index(model, create_tool_entries() + extra_entries), text)[0] == name


def test_weak_match_passes_default_cutoff(model):
    example_queries = ["wake the engineer on duty", "open an incident"]
    description = "Pages whoever is on call, and tracks incidents."
    index = build_index(
        model, [create_tool_entry("pager", description, representativeQueries=example_queries)]
    )
    assert search_names(index, "the database is down, alert someone") == ["pager"]
    assert search_names(index, "a recipe for lemon cake") == []


@pytest.mark.parametrize("language", ["C", "C++", "C#"])
def test_language_name_suffixes_are_significant(any_model, language):
    linters = [
        create_tool_entry(f"{name} Linter", f"Lints {name} code.") for name in ("C#", "C++", "C")
    ]
    assert (
        search_names(build_index(any_model, linters), f"lint my {language.lower()}")[0]
        == f"{language} Linter"
    )


def test_term_in_every_entry_matches_all_entries(any_model):
    index = build_index(
        any_model, [create_tool_entry(name, f"A server. {text}") for name, text in TOOLS.items()]
    )
    assert index.select_matches("server", index.keys) == index.keys


@settings(max_examples=60)
@given(st.text(max_size=40) | st.text("ab ,.&\n天İß\u0301", max_size=20), st.text(max_size=30))
def test_any_text_can_be_indexed_and_searched(model, text, description):
    index = build_index(
        model, [create_tool_entry(f"x{text}", description, slug="x", representativeQueries=[text])]
    )
    assert all(0 <= hit.score <= 100 for hit in index.search_entries(text, index.keys, 0, 5))
    assert index.search_entries(f"x{text}", index.keys, 0, 5)[0][:2] == (0, 100)
