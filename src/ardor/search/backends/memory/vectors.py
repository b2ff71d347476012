"""Exact and approximate similarity search over the embeddings of one segment."""

from functools import cached_property

import numpy as np

from ardor.search.arrays import (
    Array,
    PackedMatrix,
    compute_dot_products,
    compute_norms,
    expand_ranges,
    normalize_vectors,
)
from ardor.search.corpus import AnalyzedQuery
from ardor.search.scoring import compute_best_part_gains

MAX_EXHAUSTIVE_ROWS = 20_000
"""Up to this many rows, scoring all of them costs about as much as selecting a shortlist."""

_MIN_QUANTIZED_DIMENSIONS = 128
"""A shorter vector loses too much in product quantization, and is fast to scan without it."""
_MAX_SUBQUANTIZERS = 256
"""faiss accumulates one byte per subquantizer in 16 bits."""
_SUBQUANTIZER_BITS = 4
_TRAINING_ROWS = 4_096
_TRAINING_ITERATIONS = 8
_QUANTIZATION_BATCH_ROWS = 8_192


class VectorIndex:
    """An index over `matrix`, which has one int8 embedding per row."""

    def __init__(self, matrix: Array) -> None:
        self.matrix = matrix
        self.is_large = len(matrix) > MAX_EXHAUSTIVE_ROWS
        self._inverse_norms: Array = 1 / compute_norms(matrix)
        is_missing = self._inverse_norms > 1  # no other int8 vector has a norm below 1
        self.missing_mask = is_missing if matrix.size and is_missing.any() else None
        """The rows whose embedding is zero because it is not encoded yet, if there are any."""
        self._is_quantized = self.is_large and matrix.shape[1] >= _MIN_QUANTIZED_DIMENSIONS

    def build_search_structures(self) -> None:
        """Build the lazy structures now, so that the first query does not wait for them."""
        if self._is_quantized:
            _ = self._quantized_index
        elif not self.is_large:
            _ = self._packed_matrix

    def compute_dot_products(self, queries: Array, rows: Array | None = None) -> Array:
        """Return the dot products of int8 `queries` with the unit vectors of `rows`, or of all."""
        if rows is not None:
            products = compute_dot_products(self.matrix.take(rows, axis=0), queries).T
        elif self.is_large:  # a packed copy would double the memory
            products = compute_dot_products(self.matrix, queries).T
        else:
            products = self._packed_matrix.compute_dot_products(queries)
        inverse_norms = self._inverse_norms if rows is None else self._inverse_norms.take(rows)
        normalized: Array = np.multiply(products, inverse_norms, order="C")
        return normalized

    def find_nearest(self, queries: Array, row_mask: Array, count: int) -> Array:
        """Return approximately the `count` rows in `row_mask` nearest to each of `queries`."""
        if self.missing_mask is not None and not (row_mask := row_mask & ~self.missing_mask).any():
            return np.zeros(0, np.int64)
        if self._is_quantized:
            return self._quantized_index.find_nearest(queries, row_mask, count)
        rows = row_mask.nonzero()[0]
        if len(rows) > count:
            products = self.compute_dot_products(queries)[:, rows]
            rows = rows[products.argpartition(-count)[:, -count:].ravel()]
        return rows

    @cached_property
    def _quantized_index(self) -> _ProductQuantizedIndex:
        return _ProductQuantizedIndex(self.matrix)

    @cached_property
    def _packed_matrix(self) -> PackedMatrix:
        return PackedMatrix(self.matrix)


class PartVectorIndex:
    """The embeddings of the entries' parts: their tools, skills and operations.

    `matrix` has each entry's parts in turn. The other arrays have one element per entry.
    """

    def __init__(self, matrix: Array, part_counts: Array, stuffing_discounts: Array) -> None:
        self.vectors = VectorIndex(matrix)
        self.part_counts = part_counts
        self.stuffing_discounts = stuffing_discounts

    def add_best_part_gains(
        self, query: AnalyzedQuery, similarities: Array, rows: Array | None
    ) -> None:
        """Increase the `similarities` of `rows`, or of all rows, toward their best parts'."""
        if not len(self.vectors.matrix):
            return
        part_counts = self.part_counts if rows is None else self.part_counts[rows]
        positions = part_counts.nonzero()[0]
        if not len(positions):
            return
        part_counts = part_counts[positions]
        entry_rows = positions if rows is None else rows[positions]
        part_rows = None if rows is None else expand_ranges(self._starts[entry_rows], part_counts)
        similarities[:, positions] += compute_best_part_gains(
            query,
            similarities[:, positions],
            self.vectors.compute_dot_products(query.embeddings, part_rows),
            part_counts,
            self.stuffing_discounts[entry_rows],
        )

    def find_nearest(self, queries: Array, row_mask: Array, count: int) -> Array:
        """Return the rows in `row_mask` that have the `count` parts nearest to each query."""
        if not len(self.vectors.matrix):
            return np.zeros(0, np.int64)
        part_rows = self.vectors.find_nearest(queries, row_mask.repeat(self.part_counts), count)
        return self._starts.searchsorted(part_rows, "right") - 1

    @cached_property
    def _starts(self) -> Array:
        starts: Array = self.part_counts.cumsum() - self.part_counts
        return starts


class _ProductQuantizedIndex:
    """Embeddings compressed to at most an eighth of their size and laid out for a SIMD scan.

    It keeps half of the principal components at two bits each, after a random rotation that
    equalizes their variance.
    """

    def __init__(self, matrix: Array) -> None:
        import faiss  # takes 40 MB, which a small registry never needs

        faiss.omp_set_num_threads(1)  # applies only to the calling thread
        sample = normalize_vectors(matrix[:: max(len(matrix) // _TRAINING_ROWS, 1)])
        subquantizer_count = min(matrix.shape[1] // 4, _MAX_SUBQUANTIZERS)
        dimension_count = 2 * subquantizer_count
        components = np.linalg.eigh(np.cov(sample.T)).eigenvectors[:, -dimension_count:]
        noise = np.random.default_rng(0).standard_normal((dimension_count, dimension_count))
        self._projection = (components @ np.linalg.qr(noise).Q).astype(np.float32)
        self._index = faiss.IndexPQFastScan(
            dimension_count, subquantizer_count, _SUBQUANTIZER_BITS, faiss.METRIC_INNER_PRODUCT
        )
        self._index.pq.cp.niter = _TRAINING_ITERATIONS
        self._index.train(sample @ self._projection)
        for start in range(0, len(matrix), _QUANTIZATION_BATCH_ROWS):
            batch = matrix[start : start + _QUANTIZATION_BATCH_ROWS]
            self._index.add(normalize_vectors(batch) @ self._projection)

    def find_nearest(self, queries: Array, row_mask: Array, count: int) -> Array:
        import faiss

        faiss.omp_set_num_threads(1)
        parameters = None
        if not row_mask.all():
            bits = np.packbits(row_mask, bitorder="little")
            parameters = faiss.SearchParameters(sel=faiss.IDSelectorBitmap(bits))  # type: ignore[call-arg, arg-type]
        rows: Array = self._index.search(queries @ self._projection, count, params=parameters)[1]
        return rows[rows >= 0]
