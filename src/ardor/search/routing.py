"""Selects the models that embed a query, by its language and the languages of the entries."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from ardor.catalog.entry import ArtifactPart
from ardor.catalog.serialization import Json
from ardor.search.documents import (
    NO_MULTILINGUAL_EMBEDDING_TERM,
    NON_ENGLISH_TERM,
    is_english_entry,
)
from ardor.search.embedding.model import EmbeddingModel, MultilingualModel
from ardor.search.parameters import RANKING
from ardor.search.text import get_content_words, get_terms, get_word_terms

ROUTING_TERMS = (NON_ENGLISH_TERM, NO_MULTILINGUAL_EMBEDDING_TERM)


class QueryRoute(NamedTuple):
    is_english: bool = True
    multilingual_model: MultilingualModel | None = None
    """It replaces the first model or, for an English query, also scores non-English entries."""
    is_unreliable: bool = False
    """True if the query needs multilingual embeddings that the index does not have yet."""


class LanguageCounts(NamedTuple):
    """Counts of the entries that a query is scored against."""

    total: int
    non_english: int
    without_multilingual_embedding: int


def count_languages(
    external_entries: Sequence[tuple[Json, Sequence[ArtifactPart]]],
    frequencies: Mapping[str, int],
    entry_count: int,
    model: EmbeddingModel,
) -> LanguageCounts:
    """Count `external_entries` or else the corpus, whose `frequencies` include `ROUTING_TERMS`."""
    if not external_entries:
        return LanguageCounts(entry_count, *map(frequencies.__getitem__, ROUTING_TERMS))
    non_english_count = sum(not is_english_entry(*pair, model) for pair in external_entries)
    return LanguageCounts(len(external_entries), non_english_count, 0)


def select_route(
    text: str,
    model: EmbeddingModel,
    counts: LanguageCounts,
    is_indexed_word: Callable[[str], bool],
) -> QueryRoute:
    """Return the route of `text`. `is_indexed_word` tells a product name from a foreign word."""
    if not model.language_detector:
        return QueryRoute()
    missing_fraction = counts.without_multilingual_embedding / max(counts.total, 1)
    is_usable = missing_fraction <= RANKING.max_usable_missing_fraction
    multilingual_model = model.multilingual if is_usable else None
    if model.is_english_query(text, is_indexed_word):
        is_mixed = _is_mixed_corpus(counts.non_english, counts.total)
        return QueryRoute(multilingual_model=multilingual_model if is_mixed else None)
    is_reliable = multilingual_model and missing_fraction <= RANKING.max_reliable_missing_fraction
    return QueryRoute(False, multilingual_model, is_unreliable=not is_reliable)


def needs_multilingual_model(
    model: EmbeddingModel,
    entries: Sequence[tuple[Json, Sequence[ArtifactPart]]],
    query_texts: Iterable[str],
) -> bool:
    """Return True if an index of `entries` would use the second model for one of `query_texts`."""
    if not model.uses_multilingual:
        return False
    if _is_mixed_corpus(sum(not is_english_entry(*pair, model) for pair in entries), len(entries)):
        return True
    texts = (text for pair in entries for text in model.get_passage_texts(*pair))
    terms = set(get_terms(set(get_content_words(" ".join(texts)))))
    return not all(
        model.is_english_query(text, lambda word: not terms.isdisjoint(get_word_terms(word)))
        for text in query_texts
    )


def _is_mixed_corpus(non_english_count: int, entry_count: int) -> bool:
    """Return True if English queries are embedded with both models."""
    return non_english_count > RANKING.min_non_english_fraction * entry_count
