"""The in-memory backend with many entries: paging, filters, shortlists and concurrent updates."""

import random
import threading

import numpy as np
import pytest
from pyroaring import BitMap

from ardor.search.arrays import normalize_vectors, quantize_to_int8
from ardor.search.backends.memory import vectors
from ardor.search.backends.memory.index import MemoryIndex
from ardor.search.documents import IndexDocument
from ardor.settings import SearchSettings
from tests.support.indexes import (
    TOOLS,
    build_index,
    create_index_document,
    create_tool_entries,
    create_tool_entry,
)

ENTRY_COUNT = 5_000
QUERIES = ["storm warnings", "run SQL and book flights", "refund a payment", "cook dinner"]


@pytest.fixture(scope="module")
def documents(model):
    """Synthetic documents that each combine two tools."""
    rng, noise = random.Random(1), np.random.default_rng(1)
    base_documents = [create_index_document(model, 0, entry) for entry in create_tool_entries()]
    synthetic_documents = []
    for key in range(ENTRY_COUNT):
        parents = rng.sample(base_documents, 2)
        words = [
            word
            for parent in parents
            for word in rng.sample(parent.entry["description"].split(), 3)
        ]
        vector = normalize_vectors(
            np.array([np.frombuffer(parent.vectors[0], np.int8) for parent in parents])
        ).sum(axis=0)
        vector = quantize_to_int8(vector + 0.07 * noise.standard_normal(len(vector))).tobytes()
        entry = create_tool_entry(
            f"T{key}", " ".join(words), f"p{key % 97}.example", metadata={"n": key}
        )
        synthetic_documents.append(IndexDocument(key, entry, None, (), [vector]))
    return synthetic_documents


def build_memory_index(model, documents):
    index = MemoryIndex(model, SearchSettings())
    index.update_entries(iter(documents))
    return index


@pytest.fixture(scope="module")
def exhaustive_index(model, documents):
    return build_memory_index(model, documents)


@pytest.fixture(scope="module")
def shortlist_index(model, documents):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(vectors, "MAX_EXHAUSTIVE_ROWS", 1_000)
        return build_memory_index(model, documents)


@pytest.mark.parametrize("fixture_name", ["exhaustive_index", "shortlist_index"])
def test_pages_are_slices_of_one_order_covering_all_matches(request, fixture_name):
    index, text = request.getfixturevalue(fixture_name), QUERIES[1]
    all_hits = index.search_entries(text, index.keys, 0, ENTRY_COUNT)
    assert 1_000 < len(all_hits) < ENTRY_COUNT
    assert sorted(hit.key for hit in all_hits) == list(index.select_matches(text, index.keys))
    assert [hit.score for hit in all_hits] == sorted((hit.score for hit in all_hits), reverse=True)
    for offset in (0, 10, 25, 990, len(all_hits) - 3):
        assert index.search_entries(text, index.keys, offset, 20) == all_hits[offset : offset + 20]


@pytest.mark.parametrize("step", [1, 2, 40])
def test_shortlist_agrees_with_exhaustive_scoring(exhaustive_index, shortlist_index, step):
    within = BitMap(range(0, ENTRY_COUNT, step))
    pages = [
        [
            set(index.search_entries(text, within, 0, 10))
            for index in (exhaustive_index, shortlist_index)
        ]
        for text in QUERIES
    ]
    assert sum(len(expected & actual) for expected, actual in pages) >= 39


def test_filter_applies_before_shortlist(shortlist_index):
    last_key = shortlist_index.search_entries(QUERIES[0], shortlist_index.keys, 1_000, 1)[0].key
    within = shortlist_index.select_keys(
        [("metadata.n", frozenset({str(last_key)}))], shortlist_index.keys
    )
    assert [hit.key for hit in shortlist_index.search_entries(QUERIES[0], within, 0, 10)] == [
        last_key
    ]


def test_exact_name_is_found_outside_shortlist(shortlist_index):
    assert shortlist_index.search_entries("t4321", shortlist_index.keys, 0, 1) == [
        (4321, 100, "strong", ())
    ]


def test_shortlist_finds_entry_by_one_tool(model, documents, monkeypatch):
    descriptions = [*TOOLS.values(), "Transcribe speech from an audio recording"]
    card = {
        "tools": [
            {"name": f"t{number}", "description": text} for number, text in enumerate(descriptions)
        ]
    }
    bundle = create_index_document(
        model, ENTRY_COUNT, create_tool_entry("Bundle", "Odds and ends.", data=card)
    )
    embeddings = [document.vectors[0] for document in documents]
    bundles = [
        document._replace(parts=bundle.parts[:3], vectors=embeddings[position : position + 4])
        for position, document in enumerate(documents[:600])
    ]
    monkeypatch.setattr(vectors, "MAX_EXHAUSTIVE_ROWS", 1_000)
    for others in (bundles, documents):  # many parts, then many entries
        index = build_memory_index(model, [*others, bundle])
        assert (
            index.search_entries("turn this voicemail into text", index.keys, 0, 1)[0].key
            == ENTRY_COUNT
        )
        other_keys = index.keys - BitMap([ENTRY_COUNT])
        hits = index.search_entries("turn this voicemail into text", other_keys, 0, 10)
        assert ENTRY_COUNT not in [hit.key for hit in hits]


@pytest.mark.parametrize("dimension_count", [1, 3, 130])
def test_shortlist_supports_any_dimension_count(dimension_count, monkeypatch):
    monkeypatch.setattr(vectors, "MAX_EXHAUSTIVE_ROWS", 1_000)
    matrix = quantize_to_int8(np.random.default_rng(0).standard_normal((2_000, dimension_count)))
    vector_index, row_mask = vectors.VectorIndex(matrix), np.arange(len(matrix)) % 2 == 0
    vector_index.build_search_structures()
    rows = vector_index.find_nearest(matrix[:1], row_mask, 20)
    products = vector_index.compute_dot_products(matrix[:1])[0]
    assert row_mask[rows].all()
    assert products[rows].max() == products.max()


def test_cached_field_bitmap_reflects_updates(keyword_model):
    def create_tagged_documents(keys, tag):
        return (
            create_index_document(keyword_model, key, create_tool_entry(f"T{key}", tags=[tag]))
            for key in keys
        )

    def select_by_tag(tag):
        return index.select_keys([("tags", frozenset({tag}))], index.keys)

    index = build_memory_index(keyword_model, create_tagged_documents(range(9_000), "old"))
    assert select_by_tag("old") == BitMap(range(9_000))
    index.update_entries(create_tagged_documents(range(300), "new"), [300])
    assert (select_by_tag("new"), select_by_tag("old")) == (
        BitMap(range(300)),
        BitMap(range(301, 9_000)),
    )


def test_failed_update_leaves_index_unchanged(keyword_model):
    index = build_index(keyword_model, create_tool_entries())

    def yield_then_fail():
        yield from (
            create_index_document(keyword_model, key, create_tool_entry(f"T{key}"))
            for key in range(600)
        )
        raise OSError

    with pytest.raises(OSError):
        index.update_entries(yield_then_fail(), [0])
    assert [index.get_entry(key) for key in index.keys] == create_tool_entries()


def test_concurrent_readers_see_atomic_updates(keyword_model):
    index, all_keys = build_index(keyword_model, []), BitMap(range(10_000))

    def replace_all_entries(number):
        keys = range(number * 20, number * 20 + 20)
        documents = (
            create_index_document(
                keyword_model, key, create_tool_entry(f"T{key}", TOOLS["Skycast"], tags=[number])
            )
            for key in keys
        )
        index.update_entries(documents, index.keys)

    replace_all_entries(0)
    writer = threading.Thread(
        target=lambda: [replace_all_entries(number) for number in range(1, 150)]
    )
    writer.start()
    while writer.is_alive():
        hits = index.search_entries("rain radar", all_keys, 0, 100)
        assert len(hits) == 20
        assert len({hit.key // 20 for hit in hits}) == 1
        assert list(index.count_facet("tags", all_keys).values()) == [20]
    assert index.count_facet("tags", all_keys) == {"149": 20}
