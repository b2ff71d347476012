"""After any sequence of updates, a backend returns the same results as a scan of its entries."""

from collections import Counter, defaultdict
from datetime import UTC, datetime

from hypothesis import given, settings
from hypothesis import strategies as st
from pyroaring import BitMap

from ardor.catalog.filters import extract_field_values, is_filter_match, parse_conditions
from ardor.catalog.serialization import parse_time
from ardor.catalog.versions import order_versions
from ardor.search.backends import create_backend
from ardor.settings import SearchSettings
from tests.support.indexes import TOOLS, build_index, create_index_document, create_tool_entry

VERSIONS = ["", "1.0.0", "1.10.0", "1.9.0", "beta"]
KEYS = st.integers(0, 24)
TAGS = st.sampled_from(["a", "b", "é", "long " * 60])
PARTS = st.sampled_from([{"name": name, "description": text} for name, text in TOOLS.items()])
FIELDS = st.fixed_dictionaries(
    {"name": st.sampled_from(["Alpha", "alpha", "Straße", "Zed"])},
    optional={
        "description": st.sampled_from(list(TOOLS.values())[:4]),
        "tags": st.lists(TAGS, max_size=3),
        "data": st.fixed_dictionaries({"tools": st.lists(PARTS, max_size=3)}),
        "metadata": st.fixed_dictionaries({"tier": st.sampled_from([1, 2.0, "2", True])}),
        "updatedAt": st.sampled_from(["2026-01-01T00:00:00Z", "2026-06-01T00:00:00+02:00"]),
    },
)
UPDATES = st.tuples(st.lists(st.tuples(KEYS, FIELDS), max_size=20), st.lists(KEYS, max_size=6))
HISTORIES = st.lists(UPDATES, min_size=1, max_size=6)
HIDDEN = st.sets(KEYS, max_size=20)
FILTERS = st.fixed_dictionaries(
    {},
    optional={
        "tags": st.lists(TAGS, max_size=2),
        "metadata.tier": st.sampled_from([2, "1", True]),
        "publisher": st.sampled_from(["P0.example", "p1.example"]),
        "no.such.path": st.just("x"),
    },
)


def create_versioned_entry(key, fields):
    group, version = divmod(key, len(VERSIONS))
    version_field = {"version": VERSIONS[version]} if version else {}
    return create_tool_entry(
        publisher=f"p{group % 2}.example", slug=f"t{-group}", **version_field, **fields
    )


def apply_history(model, history, hidden):
    index, entries = create_backend(model, SearchSettings()), {}
    for upserts, removals in history:
        added = [(key, create_versioned_entry(key, fields)) for key, fields in upserts]
        index.update_entries((create_index_document(model, *pair) for pair in added), removals)
        entries = {key: entry for key, entry in entries.items() if key not in removals}
        entries.update(added)
    assert {key: index.get_entry(key) for key in index.keys} == entries
    visible = {key: entry for key, entry in entries.items() if key not in hidden}
    return index, entries, visible


def get_identity(entry):
    return entry["identifier"], entry.get("version", "")


def get_updated_at(entry):
    return parse_time(entry.get("updatedAt")) or datetime.min.replace(tzinfo=UTC)


@given(HISTORIES, HIDDEN, FILTERS)
def test_filters_and_facets_agree_with_scan(keyword_model, history, hidden, filter):
    index, _, visible = apply_history(keyword_model, history, hidden)
    within, conditions = BitMap(range(30)) - BitMap(hidden), parse_conditions(filter)
    values = {key: extract_field_values(entry) for key, entry in visible.items()}
    assert set(index.select_keys(conditions, within)) == {
        key for key in visible if is_filter_match(values[key], conditions)
    }
    for path in ("tags", "metadata.tier", "publisher", "description", "absent"):
        counts = Counter(
            text
            for pairs in values.values()
            for text in {text for (name, *_), text in pairs if name == path}
        )
        assert index.count_facet(path, within) == counts
    assert set(index.select_keys_by_name("STRASS", within)) == {
        key for key, entry in visible.items() if entry["displayName"] == "Straße"
    }
    instant = datetime(2026, 1, 1, tzinfo=UTC)
    assert set(index.select_updated_after(instant, within)) == {
        key for key, entry in visible.items() if get_updated_at(entry) > instant
    }


@given(HISTORIES, HIDDEN)
def test_latest_versions_agree_with_scan(keyword_model, history, hidden):
    index, entries, visible = apply_history(keyword_model, history, hidden)
    keys_by_identifier = defaultdict(list)
    for key, entry in entries.items():
        keys_by_identifier[entry["identifier"]].append(key)
    latest_keys = {}
    for identifier, keys in keys_by_identifier.items():
        versions = [(get_identity(entries[key])[1], entries[key].get("updatedAt")) for key in keys]
        for position in order_versions(versions):
            if keys[position] in visible:
                latest_keys[identifier] = keys[position]
    assert set(index.select_latest(BitMap(visible))) == set(latest_keys.values())


@given(HISTORIES, HIDDEN, st.booleans(), st.integers(1, 7))
def test_listing_agrees_with_sort(keyword_model, history, hidden, descending, size):
    index, _, visible = apply_history(keyword_model, history, hidden)
    sort_keys = {
        "identifier": lambda key: visible[key]["identifier"],
        "displayName": lambda key: visible[key]["displayName"].casefold(),
        "updatedAt": lambda key: get_updated_at(visible[key]),
    }
    identity_order = sorted(visible, key=lambda key: get_identity(visible[key]))
    for order, value in sort_keys.items():
        pages = (
            index.list_page(BitMap(visible), order, descending, offset, size)
            for offset in range(0, 30, size)
        )
        assert [key for page in pages for key in page] == sorted(
            identity_order, key=value, reverse=descending
        )


@settings(max_examples=40)
@given(HISTORIES, HIDDEN, st.sampled_from(["rain forecast", "alpha", "book flights and run SQL"]))
def test_ranking_is_independent_of_update_history(model, history, hidden, text):
    index, entries, visible = apply_history(model, history, hidden)
    old_keys = sorted(entries, reverse=True)
    rebuilt_index = build_index(model, [entries[key] for key in old_keys])
    within = BitMap(new_key for new_key, key in enumerate(old_keys) if key in visible)
    expected = [
        hit._replace(key=old_keys[hit.key])
        for hit in rebuilt_index.search_entries(text, within, 0, 100)
    ]
    pages = (index.search_entries(text, BitMap(visible), offset, 9) for offset in range(0, 27, 9))
    assert [hit for page in pages for hit in page] == expected
    assert set(index.select_matches(text, BitMap(visible))) == {hit.key for hit in expected}
