"""The interface between a search backend and the rest of Ardor.

A backend identifies each entry by an integer key that its caller assigns, and exchanges sets of
keys as bitmaps. It knows nothing about policy: the caller passes `within`, the keys that a result
may have. Ranking methods also take `visible`, the superset of `within` that the user may see, and
compute corpus statistics over it alone. If `visible` is None, every entry is visible.
Tools have keys of their own, which the tool methods take and return in the same way.
"""

from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import Literal, Protocol

from pyroaring import BitMap

from ardor.catalog.entry import ArtifactPart
from ardor.catalog.filters import Field, FilterCondition
from ardor.catalog.serialization import Json
from ardor.search.documents import IndexDocument
from ardor.search.embedding.model import EmbeddingModel
from ardor.search.ranking import SearchHit
from ardor.search.tool_documents import IndexedTool
from ardor.search.usage import UsageReranker
from ardor.settings import SearchSettings

__all__ = [
    "IndexDocument",
    "IndexedTool",
    "SearchBackend",
    "SearchHit",
    "SortField",
    "create_backend",
]

type SortField = Literal["identifier", "displayName", "updatedAt"]


class SearchBackend(Protocol):
    """An index of entries that supports filters, facets, listing and ranked search.

    One thread calls `update_entries`. Other threads read concurrently, and each call sees an
    update either completely or not at all. Results depend only on the current entries, not on
    the order of the updates that produced them.
    """

    @property
    def keys(self) -> BitMap:
        """The keys of all indexed entries. The caller must not mutate the bitmap."""

    @property
    def is_slow(self) -> bool:
        """True if a query waits for the network or a slow model, and so needs a worker thread."""

    def update_entries(
        self, upserts: Iterable[IndexDocument], removals: Iterable[int] = ()
    ) -> None:
        """Atomically delete the keys in `removals`, then add or replace `upserts`.

        The last document with each key takes precedence. If this raises, the index is unchanged.
        """

    def close(self) -> None:
        """Release the index's resources. The embedding model stays open."""

    def get_entry(self, key: int) -> Json | None:
        """Return a new copy of the entry with `key`, or None if it is not indexed."""

    def select_keys(self, conditions: Sequence[FilterCondition], within: BitMap) -> BitMap:
        """Return the keys in `within` whose entries satisfy all `conditions`."""

    def select_latest(self, keys: BitMap) -> BitMap:
        """Return the key of the latest version of each identifier among `keys`.

        An identifier's order is decided over all its indexed versions, as ARD section 4.6 requires.
        """

    def select_keys_by_name(self, fragment: str, within: BitMap) -> BitMap:
        """Return the keys in `within` whose display name contains `fragment`, ignoring case."""

    def select_updated_after(self, instant: datetime, within: BitMap) -> BitMap:
        """Return the keys in `within` whose `updatedAt` is later than `instant`."""

    def count_facet(self, field: Field, keys: BitMap) -> dict[str, int]:
        """Return the number of entries among `keys` that have each value of `field`."""

    def list_page(
        self, keys: BitMap, order: SortField, descending: bool, offset: int, limit: int
    ) -> list[int]:
        """Return one page of `keys`, sorted by `order`.

        Ties are sorted by ascending identifier and version, even if `descending` is True.
        """

    def search_entries(
        self,
        text: str,
        within: BitMap,
        offset: int,
        limit: int,
        visible: BitMap | None = None,
        *,
        visible_tools: BitMap | None = None,
        usage: UsageReranker | None = None,
    ) -> list[SearchHit]:
        """Return one page of the entries in `within` that reach the cutoff for `text`.

        Every page is a slice of the same total order, along which scores never increase. Each hit
        names its best tools among the tool keys `visible_tools`, if those are given. A backend
        passes `usage` to `Ranking`.
        """

    def search_tools(
        self,
        text: str,
        within: BitMap,
        offset: int,
        limit: int,
        visible: BitMap | None = None,
        *,
        usage: UsageReranker | None = None,
    ) -> list[SearchHit]:
        """Like `search_entries`, for tools. All keys are tool keys."""

    def select_tool_keys(self, entry_keys: BitMap) -> BitMap:
        """Return the keys of all tools of the entries in `entry_keys`."""

    def get_tool(self, key: int) -> IndexedTool | None:
        """Return a new copy of the tool with the tool key `key`, or None if it is not indexed."""

    def select_matches(self, text: str, within: BitMap, visible: BitMap | None = None) -> BitMap:
        """Return the keys of all hits that paging through `search_entries` would return."""

    def score_external_entries(
        self,
        text: str,
        entries: Sequence[tuple[Json, Sequence[ArtifactPart]]],
        visible: BitMap | None = None,
    ) -> list[SearchHit | None]:
        """Return the hit that each of `entries` would be here, or None below the cutoff."""

    def explain_score(
        self,
        text: str,
        key: int,
        visible: BitMap | None = None,
        *,
        usage: UsageReranker | None = None,
    ) -> dict[str, float]:
        """Return the components of one entry's relevance, and its score as the only candidate."""


def create_backend(model: EmbeddingModel, settings: SearchSettings) -> SearchBackend:
    """Create an empty search backend that embeds queries with `model`."""
    # Implementations import this module, and only the selected one should be loaded.
    from ardor.search.backends.memory.index import MemoryIndex

    return MemoryIndex(model, settings)
