"""Embeddings that are encoded while the registry serves."""

import json
import threading
import time

import pytest

from ardor.registry.app import Registry
from ardor.registry.replica import backfill
from ardor.search.embedding import model as model_module
from ardor.search.embedding.model import EmbeddingModel, MultilingualModel
from ardor.settings import Settings
from tests.support.commands import run_ardor, run_server, wait_until
from tests.support.indexes import TOOLS, create_tool_entry
from tests.support.registry import RegistryDriver, write_catalog

ENTRIES = [create_tool_entry(name, text, slug=name.split()[0]) for name, text in TOOLS.items()]
CHINESE_QUERY = "明天上海的天气怎么样？"
MULTILINGUAL_ENVIRONMENT = {"ARDOR_SEARCH__MULTILINGUAL": ""}  # restores the default


@pytest.fixture
def pause_encoding(monkeypatch):
    """Blocks `encode_texts` of a model class until the returned event is set."""
    resumed = threading.Event()

    def pause(model_class):
        encode = EmbeddingModel.encode_texts
        monkeypatch.setattr(
            model_class, "encode_texts", lambda *args: resumed.wait(120) and encode(*args)
        )
        return resumed

    yield pause
    resumed.set()


def search_matches(registry, text):
    results = registry.run_search(text).body["results"]
    return [(result["displayName"], result["ardor"]["match"]) for result in results]


def wait_for_backlog(registry):
    wait_until(lambda: b"\nardor_encoding_backlog 0.0" in registry.metrics.render_text(), 280)


def test_multilingual_embeddings_follow_readiness_and_are_stored(
    tmp_path, new_database, pause_encoding, monkeypatch
):
    resumed = pause_encoding(MultilingualModel)
    with RegistryDriver(tmp_path, new_database(), search={"multilingual": True}) as registry:
        registry.add_catalog_file("tools", *ENTRIES)
        assert search_matches(registry, "weather forecast for my city")[0] == ("Skycast", "strong")
        assert (
            "strong"
            not in dict(search_matches(registry, "el weather forecast de la ciudad")).values()
        )
        assert registry.backfill.count_pending_texts() >= len(ENTRIES)
        resumed.set()
        wait_for_backlog(registry)
        assert search_matches(registry, CHINESE_QUERY)[0] == ("Skycast", "strong")

        registry.cleaner.delete_unused_embeddings(time.time() + 1)
        monkeypatch.setattr(MultilingualModel, "encode_texts", None)
        registry.start()
        assert registry.backfill.count_pending_texts() == 0
        assert search_matches(registry, CHINESE_QUERY)[0] == ("Skycast", "strong")


@pytest.mark.parametrize("change", ["model", "passage format"])
def test_changed_embeddings_are_encoded_without_an_outage(
    tmp_path, pause_encoding, monkeypatch, change
):
    text = "will it be sunny tomorrow"
    with RegistryDriver(tmp_path, search={}) as registry:
        registry.add_catalog_file("tools", *ENTRIES)
        monkeypatch.setattr(backfill, "MAX_INLINE_TEXTS", 0)
        resumed = pause_encoding(EmbeddingModel)
        if change == "model":
            registry.start(search={"pooling": "cls"})
        else:
            build = model_module.build_passages
            monkeypatch.setattr(
                model_module,
                "build_passages",
                lambda *args: build(*args)._replace(main=f"Tool: {build(*args).main}"),
            )
            registry.start()
        assert registry.backfill.count_pending_texts() >= len(ENTRIES)
        assert registry.search_names("I want to translate two documents") == ["Linguist"]
        assert registry.search_names(text) == []
        resumed.set()
        wait_for_backlog(registry)
        assert registry.search_names(text)[0] == "Skycast"


def test_backlog_is_positive_before_a_source_is_crawled(tmp_path):
    catalog = write_catalog(tmp_path / "catalog.json", *ENTRIES)
    settings = Settings(data=tmp_path / "data", server={"crawl": False})
    with Registry(settings, [str(catalog)]) as registry:
        wait_until(lambda: registry.backfill.count_pending_texts() == 0, 120)
        assert not registry.is_ready()
        assert b"\nardor_encoding_backlog 1.0" in registry.metrics.render_text()


def test_server_is_ready_and_reports_a_backlog_if_the_model_is_unavailable(tmp_path):
    catalog = write_catalog(tmp_path / "catalog.json", *ENTRIES)
    env = MULTILINGUAL_ENVIRONMENT | {"HF_ASSETS_CACHE": str(tmp_path / "assets")}
    with run_server(
        tmp_path, catalog, config='[search]\nmultilingual_folder = "absent"', env=env
    ) as server:
        wait_until(lambda: "set search.multilingual_folder" in server.log.read_text(), 120)
        results = server.search_entries("el weather forecast de la ciudad")
        assert {result["ardor"]["match"] for result in results} == {"weak"}
        assert f"ardor_encoding_backlog {len(ENTRIES) + 1}.0" in server.admin.get("/metrics").text


def test_eval_ranks_other_languages_by_default(tmp_path):
    catalog = write_catalog(tmp_path / "catalog.json", *ENTRIES)
    queries = tmp_path / "queries.jsonl"
    queries.write_text(
        json.dumps({"text": "给我一个晚饭的菜谱", "relevant": [ENTRIES[5]["identifier"]]})
    )
    result = run_ardor(
        "eval", queries, "--catalog", catalog, "--json", env=MULTILINGUAL_ENVIRONMENT
    )
    assert json.loads(result.stdout)["hit@1"] == 1, result.stderr
