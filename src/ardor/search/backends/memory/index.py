"""The in-memory implementation of `SearchBackend`.

An update builds a new immutable snapshot and then replaces the reference to the old one, so
readers need no lock.
"""

from collections.abc import Iterable, Sequence
from datetime import datetime
from itertools import chain, islice

import msgspec
from pyroaring import BitMap

from ardor.catalog.entry import ArtifactPart
from ardor.catalog.filters import Field, FilterCondition, extract_field_values
from ardor.catalog.serialization import Json
from ardor.search.backends import SortField
from ardor.search.backends.memory import browse
from ardor.search.backends.memory.browse import VersionIndex
from ardor.search.backends.memory.candidates import MemoryCandidateSource
from ardor.search.backends.memory.snapshot import IndexSnapshot
from ardor.search.backends.memory.statistics import SnapshotStatistics, StatisticsCache
from ardor.search.backends.memory.tools import ToolOwnership, add_best_tools
from ardor.search.backends.memory.updates import SnapshotUpdate, create_empty_snapshot
from ardor.search.corpus import AnalyzedQuery
from ardor.search.documents import IndexDocument, analyze_document
from ardor.search.embedding.model import EmbeddingModel
from ardor.search.passages import get_embedded_parts
from ardor.search.query import analyze_query
from ardor.search.ranking import Ranking, SearchHit
from ardor.search.tool_documents import IndexedTool, analyze_tools, decode_indexed_tool
from ardor.search.usage import UsageReranker
from ardor.settings import SearchSettings

_MAX_EXTERNAL_ENTRY_PARTS = 32
"""An external entry is embedded while a caller waits, so only this many parts are read."""
_EXPLANATION_DECIMALS = 3


class MemoryIndex:
    """A `SearchBackend` that holds every entry in this process. The protocol documents it."""

    _statistics_cache: StatisticsCache
    _versions: VersionIndex
    _tools: tuple[StatisticsCache, ToolOwnership]

    def __init__(self, model: EmbeddingModel, settings: SearchSettings) -> None:
        self._model = model
        self._cutoff = settings.cutoff
        self.is_slow = bool(model.encoder and model.encoder.is_slow)
        self._clear_entries()

    @property
    def _snapshot(self) -> IndexSnapshot:
        return self._statistics_cache.snapshot

    @property
    def keys(self) -> BitMap:
        return self._snapshot.keys

    def update_entries(
        self, upserts: Iterable[IndexDocument], removals: Iterable[int] = ()
    ) -> None:
        model, entry_update = self._model, SnapshotUpdate(self._model)
        tool_update = SnapshotUpdate(model)
        tool_keys: dict[int, list[int]] = {}
        for document in upserts:
            field_values = extract_field_values(document.entry, document.host)
            entry_update.add_document(analyze_document(document, model), field_values)
            if superseded_keys := tool_keys.pop(document.key, None):
                tool_update.discard_documents(BitMap(superseded_keys))
            if document.tools:
                tool_keys[document.key] = list(document.tools)
                for analysis in analyze_tools(document, model):
                    tool_update.add_document(analysis)
        changed_keys = entry_update.keys | BitMap(removals)
        snapshot = entry_update.build_snapshot(self._snapshot, changed_keys)
        if snapshot is self._snapshot:
            return
        versions = self._versions.apply_changes(snapshot, changed_keys)
        tool_cache, ownership = self._tools
        stale_tool_keys = ownership.select_tool_keys(changed_keys)
        if tool_keys or stale_tool_keys:
            tool_snapshot = tool_update.build_snapshot(tool_cache.snapshot, stale_tool_keys)
            self._tools = (
                StatisticsCache(tool_snapshot, model.token_embeddings),
                ownership.apply_changes(changed_keys, tool_keys),
            )
        self._statistics_cache = StatisticsCache(snapshot, model.token_embeddings)
        self._versions = versions

    def close(self) -> None:
        self._clear_entries()

    def get_entry(self, key: int) -> Json | None:
        snapshot = self._snapshot
        if key not in snapshot.keys:
            return None
        entry: Json = msgspec.json.decode(snapshot.get_record(snapshot.get_row(key)).entry_json)
        return entry

    def select_keys(self, conditions: Sequence[FilterCondition], within: BitMap) -> BitMap:
        return browse.select_keys(self._snapshot, conditions, within)

    def select_latest(self, keys: BitMap) -> BitMap:
        return self._versions.select_latest(keys)

    def select_keys_by_name(self, fragment: str, within: BitMap) -> BitMap:
        return browse.select_keys_by_name(self._snapshot, fragment, within)

    def select_updated_after(self, instant: datetime, within: BitMap) -> BitMap:
        return browse.select_updated_after(self._snapshot, instant.timestamp(), within)

    def count_facet(self, field: Field, keys: BitMap) -> dict[str, int]:
        return browse.count_facet(self._snapshot, field, keys)

    def list_page(
        self, keys: BitMap, order: SortField, descending: bool, offset: int, limit: int
    ) -> list[int]:
        return browse.list_page(self._snapshot, keys, order, descending, offset, limit)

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
        ranking = self._rank_text(
            text, within, self._statistics_cache.get_statistics(visible), usage
        )
        hits = ranking.find_hits(offset + limit)[offset:] if ranking else []
        if not (ranking and hits and visible_tools):
            return hits
        tool_cache, ownership = self._tools
        return add_best_tools(hits, ranking.query, tool_cache.snapshot, ownership, visible_tools)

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
        ranking = self._rank_text(text, within, self._tools[0].get_statistics(visible), usage)
        return ranking.find_hits(offset + limit)[offset:] if ranking else []

    def select_tool_keys(self, entry_keys: BitMap) -> BitMap:
        return self._tools[1].select_tool_keys(entry_keys)

    def get_tool(self, key: int) -> IndexedTool | None:
        snapshot = self._tools[0].snapshot
        if key not in snapshot.keys:
            return None
        return decode_indexed_tool(snapshot.get_record(snapshot.get_row(key)).entry_json)

    def select_matches(self, text: str, within: BitMap, visible: BitMap | None = None) -> BitMap:
        statistics = self._statistics_cache.get_statistics(visible)
        ranking = self._rank_text(text, within, statistics)
        return statistics.snapshot.get_keys([ranking.find_matching_rows()]) if ranking else BitMap()

    def score_external_entries(
        self,
        text: str,
        entries: Sequence[tuple[Json, Sequence[ArtifactPart]]],
        visible: BitMap | None = None,
    ) -> list[SearchHit | None]:
        if not entries:
            return []
        model, statistics = self._model, self._statistics_cache.get_statistics(visible)
        entries = [
            (entry, get_embedded_parts(entry, parts)[:_MAX_EXTERNAL_ENTRY_PARTS])
            for entry, parts in entries
        ]
        query = analyze_query(text, model, statistics, external_entries=entries)
        passages = [model.get_passage_texts(entry, parts) for entry, parts in entries]
        texts = [*chain.from_iterable(passages)]
        embeddings = iter(model.encode_cached(texts))
        multilingual = model.multilingual if query.is_multilingual or query.cross_language else None
        multilingual_embeddings = iter(multilingual.encode_cached(texts) if multilingual else ())
        update = SnapshotUpdate(model)
        for key, (entry, parts) in enumerate(entries):
            vectors = list(islice(embeddings, len(passages[key])))
            multilingual_vectors = list(islice(multilingual_embeddings, len(passages[key])))
            document = IndexDocument(
                key, entry, None, parts, vectors, multilingual_vectors=multilingual_vectors
            )
            update.add_document(analyze_document(document, model))
        snapshot = update.build_snapshot(create_empty_snapshot(model), BitMap())
        ranking = self._create_ranking(query, snapshot.keys, SnapshotStatistics(snapshot))
        hits = {hit.key: hit for hit in ranking.find_hits(len(entries))}
        return [hits.get(key) for key in range(len(entries))]

    def explain_score(
        self,
        text: str,
        key: int,
        visible: BitMap | None = None,
        *,
        usage: UsageReranker | None = None,
    ) -> dict[str, float]:
        within = BitMap([key])
        visible = None if visible is None else visible | within
        statistics = self._statistics_cache.get_statistics(visible)
        ranking = self._rank_text(text, within, statistics, usage)
        components = ranking.explain_score(statistics.snapshot.get_row(key)) if ranking else {}
        return {name: round(value, _EXPLANATION_DECIMALS) for name, value in components.items()}

    def _clear_entries(self) -> None:
        snapshot, token_embeddings = (
            create_empty_snapshot(self._model),
            self._model.token_embeddings,
        )
        self._statistics_cache = StatisticsCache(snapshot, token_embeddings)
        self._tools = StatisticsCache(snapshot, token_embeddings), ToolOwnership()
        self._versions = VersionIndex({}, BitMap(), BitMap())

    def _rank_text(
        self,
        text: str,
        within: BitMap,
        statistics: SnapshotStatistics,
        usage: UsageReranker | None = None,
    ) -> Ranking | None:
        """Return the ranking for `text`, or None if no key in `within` is indexed."""
        if not statistics.snapshot.keys.intersect(within):
            return None
        return self._create_ranking(
            analyze_query(text, self._model, statistics), within, statistics, usage
        )

    def _create_ranking(
        self,
        query: AnalyzedQuery,
        within: BitMap,
        statistics: SnapshotStatistics,
        usage: UsageReranker | None = None,
    ) -> Ranking:
        snapshot = statistics.snapshot
        source = MemoryCandidateSource(snapshot, snapshot.get_row_mask(within))
        return Ranking(query, source, statistics, self._model, self._cutoff, usage)
