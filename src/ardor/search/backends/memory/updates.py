"""Builds segments from analyzed documents, and the snapshot that follows an update."""

from pyroaring import BitMap

from ardor.catalog.filters import FieldValues
from ardor.search.backends.memory.segments import Segment
from ardor.search.backends.memory.snapshot import (
    IndexSnapshot,
    LiveSegment,
    compact_segments,
    merge_newest_segments,
)
from ardor.search.backends.memory.statistics import count_tokens
from ardor.search.documents import DocumentAnalysis
from ardor.search.embedding.model import EmbeddingModel

_BATCH_DOCUMENTS = 256
"""Number of analyzed documents held as Python objects at one time."""
_NO_FIELDS: FieldValues = {((None, (), True), "")}
"""A field index cannot be empty, so a document without fields has one that nothing selects."""


def create_empty_snapshot(model: EmbeddingModel) -> IndexSnapshot:
    return IndexSnapshot([], BitMap(), count_tokens([], model.token_embeddings))


class SnapshotUpdate:
    """The documents that one update adds. The last document with each key takes precedence."""

    def __init__(self, model: EmbeddingModel) -> None:
        self.keys = BitMap()
        self._model = model
        self._segments: list[LiveSegment] = []
        self._batch: dict[int, tuple[DocumentAnalysis, FieldValues]] = {}

    def add_document(
        self, analysis: DocumentAnalysis, field_values: FieldValues = _NO_FIELDS
    ) -> None:
        self.keys.add(analysis.record.key)
        self._batch[analysis.record.key] = analysis, field_values
        if len(self._batch) == _BATCH_DOCUMENTS:
            self._flush_batch()

    def build_snapshot(self, previous: IndexSnapshot, removals: BitMap) -> IndexSnapshot:
        """Return `previous` without `removals` and with the added documents. Call it only once."""
        self._flush_batch()
        stale_keys = previous.keys & (self.keys | removals)
        if not (self.keys or stale_keys):
            return previous
        segments, token_embeddings = self._segments, self._model.token_embeddings
        stale_records = previous.iter_records(previous.get_row_mask(stale_keys))
        added_records = (live.segment.records[live.row_mask] for live in segments)
        token_counts = previous.token_counts - count_tokens(stale_records, token_embeddings)
        token_counts += count_tokens(added_records, token_embeddings)
        segments += (live.exclude_keys(stale_keys) for live in previous.live_segments)
        segments = compact_segments(segments)
        for live in segments:
            live.segment.build_vector_indexes()
        return IndexSnapshot(segments, (previous.keys - stale_keys) | self.keys, token_counts)

    def discard_documents(self, keys: BitMap) -> None:
        """Take back the documents with `keys` that were added to this update."""
        self._flush_batch()
        self._segments = [live.exclude_keys(keys) for live in self._segments]
        self.keys -= keys

    def _flush_batch(self) -> None:
        if self._batch:
            batch_keys = BitMap(self._batch)
            analyses, field_values = zip(*self._batch.values(), strict=True)
            segment = Segment.from_analyses(analyses, field_values, self._model.dimension_count)
            self._segments = [live.exclude_keys(batch_keys) for live in self._segments]
            self._segments.append(LiveSegment.from_segment(segment))
            merge_newest_segments(self._segments)
            self._batch = {}
