from itertools import combinations, permutations

import pytest

from ardor.catalog.versions import is_prerelease, order_versions, select_latest_entry

ASCENDING_VERSIONS = [
    "0.9.0",
    "0.11.0a2",
    "0.11.0-beta.1",
    "0.11.0rc2",
    "0.11.0rc10",
    "0.11.0",
    "0.11.0.post1",
    "0.11.0.1",
    "v1",
    "1" * 5000,
]


def get_latest_version(pairs):
    [version] = {order[order_versions(order)[-1]][0] for order in permutations(pairs)}
    return version


def test_undated_versions_are_ordered_by_release_number():
    for versions in combinations(ASCENDING_VERSIONS, 3):
        assert get_latest_version([(version, None) for version in versions]) == versions[-1]


@pytest.mark.parametrize(
    ("times", "expected"),
    [
        (("2026-03-01T00:00:00Z", "2026-02-01T00:00:00Z", "2026-01-01T00:00:00Z"), "0.9.0"),
        (("2026-03-01T00:00:00Z",) * 3, "0.11.0"),
        (("2026-03-01T00:00:00Z", None, None), "0.11.0"),
    ],
)
def test_updated_at_decides_only_if_every_version_has_it(times, expected):
    pairs = list(zip(("0.9.0", "0.11.0rc1", "0.11.0"), times, strict=True))
    assert get_latest_version(pairs) == expected


def test_only_prerelease_labels_count_as_prereleases():
    prereleases = ["2.0.0-beta.1", "1.0.0-0", "0.11.0rc1", "1.0b2", "2.dev3", "2026-01-15-preview"]
    releases = ["1.4.0", "1.0.0+build-5", "1.0.post1", "2026-01-15", "2026-01", "spring", ""]
    assert list(filter(is_prerelease, prereleases + releases)) == prereleases


@pytest.mark.parametrize(
    "deprecation", [{"metadata": {"deprecated": True}}, {"ardor": {"lifecycle": "deprecated"}}]
)
def test_latest_entry_is_deprecated_only_if_all_are(deprecation):
    older, newer = {"version": "1.0.0"}, {"version": "2.0.0", **deprecation}
    assert select_latest_entry([older, newer]) == older
    assert select_latest_entry([older | deprecation, newer]) == newer


@pytest.mark.parametrize(
    ("older", "latest"),
    [
        (("1.9.0", "2026-06-01"), ("1.10.0", "2026-01-01")),
        (("2.0.0-rc.1", None), ("2.0.0", None)),
        (("v1", None), ("1.1", None)),
        (("1.10", "2026-01-01T00:00:00Z"), ("1.9", "2026-04-01T00:00:00Z")),
        (("v2.0.0", "2026-01-01T00:00:00Z"), ("1.0.0", "2026-04-01T00:00:00Z")),
        (("1.0.0+a", None), ("1.0.0+b", None)),
        (("winter", "2026-01-01T00:00:00Z"), ("spring", "2026-04-01T00:00:00Z")),
        (("undated", None), ("dated", "2020-01-01")),
    ],
)
def test_latest_version_is_independent_of_order(older, latest):
    assert order_versions([older, latest]) == [0, 1]
    assert order_versions([latest, older]) == [1, 0]
