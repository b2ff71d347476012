"""The index answers a path key exactly as a JSONPath library evaluates it."""

from collections import Counter

import jsonpath
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ardor.catalog.filters import (
    extract_field_values,
    format_scalar,
    is_filter_match,
    parse_conditions,
    parse_field,
)
from ardor.search.backends import create_backend
from ardor.settings import SearchSettings
from tests.support.indexes import create_index_document, create_tool_entry

NAMES = ["a", "b", "a.b", "*", "", "0"]
SCALARS = st.sampled_from(["x", "2", 2, 2.0, 1, True, "true", '"x"', ""])
VALUES = st.recursive(
    SCALARS | st.none(),
    lambda children: (
        st.lists(children, max_size=3) | st.dictionaries(st.sampled_from(NAMES), children)
    ),
    max_leaves=8,
)
SEGMENTS = st.lists(st.sampled_from(["[*]", *(f"['{name}']" for name in NAMES)]), max_size=3)
UPDATES = st.lists(st.dictionaries(st.integers(0, 9), VALUES, max_size=6), min_size=1, max_size=5)


def find_scalars(key, entry):
    """Return the scalar nodes that the library selects."""
    nodes = jsonpath.findall(key, entry, strict=True)
    return [node for node in nodes if isinstance(node, str | int | float)]


def is_json_equal(left, right):
    return left == right and isinstance(left, bool) == isinstance(right, bool)


@given(UPDATES, SEGMENTS, st.lists(SCALARS, max_size=4))
def test_filters_and_facets_agree_with_jsonpath(keyword_model, updates, segments, values):
    index, entries = create_backend(keyword_model, SearchSettings()), {}
    for update in updates:
        added = {
            key: create_tool_entry("Tool", slug=f"t{key}", custom=value)
            for key, value in update.items()
        }
        index.update_entries(create_index_document(keyword_model, *pair) for pair in added.items())
        entries |= added
    for depth in range(len(segments) + 1):
        path_key = "$.custom" + "".join(segments[:depth])
        nodes = {key: find_scalars(path_key, entry) for key, entry in entries.items()}
        expected = {
            key
            for key in entries
            if any(is_json_equal(node, value) for node in nodes[key] for value in values)
        }
        conditions = parse_conditions({path_key: values})
        assert set(index.select_keys(conditions, index.keys)) == expected
        assert expected == {
            key
            for key, entry in entries.items()
            if is_filter_match(extract_field_values(entry), conditions)
        }
        assert index.count_facet(parse_field(path_key, {}), index.keys) == Counter(
            text for key in entries for text in set(map(format_scalar, nodes[key]))
        )


@pytest.mark.parametrize("value_count", [1, 500])
def test_wildcard_over_many_members_finds_only_the_matching_entry(keyword_model, value_count):
    index = create_backend(keyword_model, SearchSettings())
    entries = [
        create_tool_entry("Tool", slug="a", custom={f"k{n}": f"v{n}" for n in range(300)}),
        create_tool_entry("Tool", slug="b", custom={"k0": "other"}, elsewhere={"k0": "v0"}),
    ]
    index.update_entries(create_index_document(keyword_model, *pair) for pair in enumerate(entries))
    conditions = parse_conditions({"$.custom.*": [f"v{n}" for n in range(value_count)]})
    assert set(index.select_keys(conditions, index.keys)) == {0}
