"""Immutable, columnar blocks of entries."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain
from operator import attrgetter
from typing import Self

import numpy as np

from ardor.catalog.filters import FieldValues
from ardor.catalog.serialization import parse_time
from ardor.search.arrays import (
    Array,
)
from ardor.search.backends import SortField
from ardor.search.backends.memory.fields import FieldIndex
from ardor.search.backends.memory.postings import Postings, hash_values, repeat_rows
from ardor.search.backends.memory.vectors import PartVectorIndex, VectorIndex
from ardor.search.corpus import AnalyzedQuery
from ardor.search.documents import DocumentAnalysis


@dataclass(frozen=True, eq=False)
class Segment:
    """An immutable block of entries, with one row per entry."""

    records: Array
    """An array of `IndexRecord`, because the garbage collector would traverse a list."""
    keys: Array
    identifiers: Array
    """The code of each identifier."""
    publishers: Array
    """The code of each publisher."""
    timestamps: Array
    """`updatedAt` in seconds since the epoch, or negative infinity if it is absent."""
    discounts: Array
    """The `similarity_discount` of each entry."""
    vectors: VectorIndex
    parts: PartVectorIndex
    multilingual_vectors: VectorIndex
    multilingual_parts: PartVectorIndex
    """Like `vectors` and `parts`, with no dimensions if there is no second model."""
    is_english: Array
    terms: Postings
    """Keyed by term. The posting column has the values of `DocumentAnalysis.term_weights`."""
    fields: FieldIndex
    _sorted_rows: dict[tuple[SortField, bool], Array] = field(default_factory=dict)

    @classmethod
    def from_analyses(
        cls,
        analyses: Sequence[DocumentAnalysis],
        field_values: Sequence[FieldValues],
        dimension_count: int,
    ) -> Self:
        records = np.fromiter((analysis.record for analysis in analyses), object)
        embeddings = [analysis.embedding for analysis in analyses]
        part_embeddings = [part for analysis in analyses for part in analysis.part_embeddings]
        part_counts = np.array([len(analysis.part_embeddings) for analysis in analyses], np.int32)
        stuffing_discounts = np.array(
            [analysis.stuffing_discount for analysis in analyses], np.float32
        )
        multilingual_embeddings = [analysis.multilingual_embedding for analysis in analyses]
        multilingual_parts = [
            part for analysis in analyses for part in analysis.multilingual_part_embeddings
        ]
        multilingual_dimension_count = len(multilingual_embeddings[0])
        return cls(
            records,
            np.array([record.key for record in records], np.uint32),
            hash_values(record.identifier for record in records),
            hash_values(analysis.publisher for analysis in analyses),
            np.array([_parse_timestamp(record.updated_at) for record in records]),
            np.array([analysis.similarity_discount for analysis in analyses], np.float32),
            VectorIndex(_stack_embeddings(embeddings, dimension_count)),
            PartVectorIndex(
                _stack_embeddings(part_embeddings, dimension_count), part_counts, stuffing_discounts
            ),
            VectorIndex(_stack_embeddings(multilingual_embeddings, multilingual_dimension_count)),
            PartVectorIndex(
                _stack_embeddings(
                    multilingual_parts or [b""] * len(part_embeddings), multilingual_dimension_count
                ),
                part_counts,
                stuffing_discounts,
            ),
            np.array([record.is_english for record in records]),
            _build_term_postings([analysis.term_weights for analysis in analyses]),
            FieldIndex.from_values(field_values),
        )

    @classmethod
    def from_segments(cls, segments: Sequence[Self], row_masks: Sequence[Array]) -> Self:
        """Merge the rows of `segments` that `row_masks` select."""
        merged_mask = np.concatenate(row_masks)
        new_rows = np.where(merged_mask, merged_mask.cumsum(dtype=np.int32) - 1, -1)
        row_maps = np.split(new_rows, np.cumsum([len(mask) for mask in row_masks])[:-1])
        part_masks = [
            mask.repeat(segment.parts.part_counts)
            for segment, mask in zip(segments, row_masks, strict=True)
        ]

        def merge_column(name: str, masks: Sequence[Array] = row_masks) -> Array:
            pairs = zip(map(attrgetter(name), segments), masks, strict=True)
            return np.concatenate([array if mask.all() else array[mask] for array, mask in pairs])

        def merge_parts(name: str) -> PartVectorIndex:
            return PartVectorIndex(
                merge_column(f"{name}.vectors.matrix", part_masks),
                merge_column(f"{name}.part_counts"),
                merge_column(f"{name}.stuffing_discounts"),
            )

        return cls(
            merge_column("records"),
            merge_column("keys"),
            merge_column("identifiers"),
            merge_column("publishers"),
            merge_column("timestamps"),
            merge_column("discounts"),
            VectorIndex(merge_column("vectors.matrix")),
            merge_parts("parts"),
            VectorIndex(merge_column("multilingual_vectors.matrix")),
            merge_parts("multilingual_parts"),
            merge_column("is_english"),
            Postings.from_indexes([segment.terms for segment in segments], row_maps),
            FieldIndex.from_indexes([segment.fields for segment in segments], row_maps),
        )

    def __len__(self) -> int:
        return len(self.records)

    @property
    def is_large(self) -> bool:
        """True if a search scores a shortlist of the rows instead of all of them."""
        return self.vectors.is_large or self.parts.vectors.is_large

    def build_vector_indexes(self) -> None:
        """Build the lazy structures now, so that the first query does not wait for them."""
        self.vectors.build_search_structures()
        self.parts.vectors.build_search_structures()
        for index in (self.multilingual_vectors, self.multilingual_parts.vectors):
            if index.is_large and index.matrix.any():  # a small one is packed in milliseconds
                index.build_search_structures()

    def get_vector_indexes(self, query: AnalyzedQuery) -> tuple[VectorIndex, PartVectorIndex]:
        """Return the embeddings of the entries and their parts by the model of `query`."""
        if query.is_multilingual:
            return self.multilingual_vectors, self.multilingual_parts
        return self.vectors, self.parts

    def get_sorted_rows(self, order: SortField, descending: bool) -> Array:
        """Return all rows in the given order, which is computed on first use."""
        if (order, descending) not in self._sorted_rows:
            rows = sort_positions(self.records, self.timestamps, order, descending)
            self._sorted_rows[order, descending] = np.array(rows, np.int32)
        return self._sorted_rows[order, descending]


def sort_positions(
    records: Array, timestamps: Array, order: SortField, descending: bool
) -> list[int]:
    """Return the positions of `records` in `order`, with ties by ascending identity."""
    positions = list(range(len(records)))
    attributes = ["version", "identifier", *(["name"] if order == "displayName" else [])]
    columns = [list(map(attrgetter(attribute), records)) for attribute in attributes]
    if order == "updatedAt":
        columns.append(timestamps.tolist())
    for column in columns:
        positions.sort(key=column.__getitem__, reverse=descending and column is columns[-1])
    return positions


def _parse_timestamp(updated_at: str | None) -> float:
    instant = parse_time(updated_at) if updated_at else None
    return instant.timestamp() if instant else -np.inf


def _stack_embeddings(embeddings: list[bytes], dimension_count: int) -> Array:
    return np.frombuffer(b"".join(embeddings), np.int8).reshape(len(embeddings), dimension_count)


def _build_term_postings(term_weights: list[dict[str, float]]) -> Postings:
    codes = hash_values(chain.from_iterable(term_weights))
    weights = np.fromiter(chain.from_iterable(map(dict.values, term_weights)), np.float32)
    return Postings.from_unsorted(codes, repeat_rows([*map(len, term_weights)]), [weights])
