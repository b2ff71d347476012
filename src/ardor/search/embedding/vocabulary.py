"""The vocabulary of a local model, and similarity between its tokens.

Token-level matching recovers details that a single embedding of a text loses. Unlike keyword
matching, it relates `flight` to `airline`. Token embeddings do not depend on context, so an entry
stores only token ids.
"""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import tokenizers

from ardor.search.arrays import Array, compute_dot_products

TOKEN_EMBEDDING_NORM = 300
"""The length to which each token's int8 embedding is scaled."""

_MAX_PACKED_TOKENS = 384
_MAX_CACHED_WORDS = 4_096
# Real words split into longer tokens than random letters do.
_MIN_CHARACTERS_PER_TOKEN = 2.5
_STRICT_MIN_CHARACTERS_PER_TOKEN = 3


class TokenEmbeddings:
    """A tokenizer with `embeddings`, an int8 matrix that has one row per token id."""

    def __init__(self, tokenizer: tokenizers.CompiledTokenizer, embeddings: Array) -> None:
        self._tokenizer = tokenizer
        self._embeddings = embeddings
        self._id_dtype = np.min_scalar_type(len(embeddings))
        self._unknown_id = tokenizer.token_to_id("[UNK]") or tokenizer.token_to_id("<unk>") or 0
        embeddings[self._unknown_id] = 0
        self._tokenize_word = lru_cache(maxsize=_MAX_CACHED_WORDS)(self._tokenize_text)

    def __len__(self) -> int:
        return len(self._embeddings)

    def count_tokens(self, word: str) -> int:
        return len(self._tokenize_word(word))

    def has_word(self, word: str, *, max_tokens: int = 1) -> bool:
        """Return True if `word` is common enough to need at most `max_tokens` known tokens."""
        ids = self._tokenize_word(word)
        return 0 < len(ids) <= max_tokens and self._unknown_id not in ids

    def can_read(self, word: str, *, strict: bool) -> bool:
        """Return False if `word` resembles random letters or is in an unsupported script."""
        ids = self._tokenize_word(word)
        min_ratio = _STRICT_MIN_CHARACTERS_PER_TOKEN if strict else _MIN_CHARACTERS_PER_TOKEN
        is_noise = word.isascii() and len(ids) * min_ratio > len(word)
        return not is_noise and self._unknown_id not in ids

    def pack_tokens(self, words: Sequence[str]) -> bytes:
        """Return the first distinct token ids of `words` as bytes. There is at least one."""
        ids = [*dict.fromkeys(self._tokenize_text(" ".join(words)))][:_MAX_PACKED_TOKENS]
        return np.array(ids or [self._unknown_id], self._id_dtype).tobytes()

    def unpack_tokens(self, tokens: bytes) -> Array:
        return np.frombuffer(tokens, self._id_dtype)

    def compute_coverage(
        self, query_tokens: bytes, entry_tokens: Sequence[bytes], idf: Array
    ) -> tuple[Array, Array]:
        """Return each entry's coverage of the query, and the query's coverage of each entry.

        Coverage is the mean similarity of each token to its best match, weighted by `idf`.
        """
        query_ids = self.unpack_tokens(query_tokens)
        entry_ids = self.unpack_tokens(b"".join(entry_tokens))
        sizes = np.array([len(tokens) for tokens in entry_tokens]) // entry_ids.itemsize
        starts = sizes.cumsum() - sizes
        products = compute_dot_products(
            self._embeddings.take(query_ids, axis=0), self._embeddings.take(entry_ids, axis=0)
        )
        query_weights, entry_weights = idf.take(query_ids), idf.take(entry_ids)
        best_matches = np.maximum.reduceat(products, starts, axis=1) * query_weights[:, None]
        query_coverage = best_matches.sum(axis=0) / query_weights.sum()
        entry_coverage = np.add.reduceat(products.max(axis=0) * entry_weights, starts)
        entry_coverage /= np.add.reduceat(entry_weights, starts)
        return query_coverage / TOKEN_EMBEDDING_NORM**2, entry_coverage / TOKEN_EMBEDDING_NORM**2

    def _tokenize_text(self, text: str) -> list[int]:
        return self._tokenizer.encode(f" {text.lower()}", add_special_tokens=False).ids
