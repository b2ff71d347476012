"""The rule that decides which entries a filtered search ranks."""

from collections.abc import Callable

from pyroaring import BitMap

from ardor.catalog.filters import FilterCondition, has_lifecycle_condition, has_version_condition
from ardor.search.backends import SearchBackend


def select_searchable_keys(
    index: SearchBackend,
    conditions: list[FilterCondition],
    visible: BitMap,
    current: BitMap,
    apply_conditions: Callable[[BitMap], BitMap] | None = None,
) -> BitMap:
    """Return the keys in `visible` that a search with `conditions` ranks.

    Only `current` (not deprecated) keys qualify, unless a condition is on the lifecycle. Of the
    matches, the latest version of each identifier is kept, unless a condition is on the version.
    `apply_conditions` replaces the index's filter, for a caller with fields that are not indexed.
    """
    within = visible if has_lifecycle_condition(conditions) else current
    keys = apply_conditions(within) if apply_conditions else index.select_keys(conditions, within)
    return keys if has_version_condition(conditions) else index.select_latest(keys)
