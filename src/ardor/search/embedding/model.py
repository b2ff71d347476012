"""The embedding model used by the registry and the index, and its calibration.

Calibration maps every model's cosines to one similarity scale, so that the same ranking parameters
and cutoff apply to all models.
"""

import os
import threading
from bisect import bisect_left
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate, batched
from pathlib import Path
from typing import NamedTuple, override

import numpy as np

from ardor.catalog.entry import ArtifactPart
from ardor.catalog.serialization import Json
from ardor.net.settings import FetchSettings
from ardor.search.arrays import Array, compute_norms, normalize_vectors, quantize_to_int8
from ardor.search.embedding import multilingual
from ardor.search.embedding.encoders import (
    BACKGROUND_NICENESS,
    Encoder,
    OnnxEncoder,
    lower_thread_priority,
)
from ardor.search.language import LanguageDetector
from ardor.search.parameters import RANKING
from ardor.search.passages import build_passages
from ardor.search.text import get_content_words
from ardor.settings import SearchSettings

_BATCH_TEXTS = 64
_MAX_CACHED_EMBEDDINGS = 4_096
_MAX_DEFAULT_THREADS = 4
_ENCODING_THREAD_NICENESS = 5

_MAX_INTENT_WORDS = 256
_MIN_INTENT_TOKENS = 6
_SHORT_QUERY_WORDS = 3
_SHORT_QUERY_CHARACTERS = 60
"""In a query this short, stop words carry meaning, as in "who does she report to"."""

_MIN_CALIBRATION_MARGIN = 0.02
_MAX_CALIBRATION_FLOOR = 0.99
_CALIBRATION_PAIRS = (
    ("will rain fall Lisbon tomorrow", "Weather. Forecasts and current conditions for any city"),
    ("list slow queries orders table", "SQL console. Run statements and inspect database schemas"),
    ("cheap flight Tokyo March", "Fare finder. Search and book airline tickets"),
    ("translate contract German", "Linguist. Translation of documents between languages"),
    ("open pull request fix", "Code host. Manage repositories, branches and reviews"),
    ("dinner ideas chicken rice", "Cookbook. Recipes by ingredient and diet"),
    ("Apple shares trading today", "Market data. Stock quotes and company financials"),
    ("schedule meeting Friday team", "Calendar. Create events and find free time"),
    ("draw logo bakery", "Illustrator. Generate images from a text prompt"),
    ("recent papers protein folding", "Scholar. Search academic articles and citations"),
    ("pods keep restarting production", "Cluster operator. Inspect Kubernetes workloads and logs"),
    ("refund customer last invoice", "Payments. Charges, subscriptions and billing"),
    ("play relaxing jazz", "Jukebox. Stream music and build playlists"),
    ("side effects ibuprofen", "Drug reference. Medication labels and interactions"),
    ("two bedroom flat rent", "Home search. Real estate listings and prices"),
    ("driving directions airport", "Maps. Routes, travel times and geocoding"),
)
_TRANSLATED_CALIBRATION_QUERIES = (
    "明天里斯本会下雨吗？",
    "Muestra las consultas lentas de la tabla de pedidos",
    "Ich suche einen günstigen Flug nach Tokio im März",
    "Traduis ce contrat en allemand",
    "この修正のプルリクエストを作成して",
    "Что приготовить на ужин из курицы и риса?",
    "오늘 애플 주가가 어때?",
    "Marque uma reunião com a equipe na sexta-feira",
    "帮我给面包店画一个标志",
    "Trova articoli recenti sul ripiegamento delle proteine",
    "Warum starten die Pods in der Produktion ständig neu?",
    "Reembolsa al cliente la última factura",
    "リラックスできるジャズをかけて",
    "Quels sont les effets secondaires de l'ibuprofène ?",
    "أريد استئجار شقة بغرفتي نوم",
    "Как доехать до аэропорта на машине?",
)
"""The queries of `_CALIBRATION_PAIRS`. Cosines are lower across languages than within one."""


class Calibration(NamedTuple):
    """A model's mapping from cosines to similarities: `(cosine - floor) * gain`."""

    floor: float
    gain: float
    mean_query: Array
    """The normalized mean of query embeddings, times the weight with which it is subtracted."""
    offset: float
    """Subtracted from a scaled dot product with a quantized query, so unrelated pairs score 0."""

    def quantize_queries(self, embeddings: Array) -> tuple[Array, Array]:
        """Return `embeddings` in int8, and the scales that convert dot products to similarities."""
        is_nonzero = np.asarray(embeddings.any(axis=1))
        bias = self.mean_query * is_nonzero[:, None]
        centered = normalize_vectors(embeddings) - bias
        quantized = quantize_to_int8(centered)
        scales = self.gain * compute_norms(centered) / compute_norms(quantized) * is_nonzero
        return quantized, scales


class EmbeddingModel:
    """Embeds entries and queries.

    If `encoder` is None, there are no passages, embeddings have no dimensions, and search uses
    only keywords.
    """

    _niceness = _ENCODING_THREAD_NICENESS
    _calibration_queries: Sequence[str] = tuple(query for query, _ in _CALIBRATION_PAIRS)
    _mean_query_weight = RANKING.mean_query_weight

    def __init__(self, encoder: Encoder | None, settings: SearchSettings) -> None:
        self.encoder = encoder
        self.token_embeddings = encoder.token_embeddings if encoder else None
        self.calibration = _calibrate_encoder(
            encoder, settings, self._calibration_queries, self._mean_query_weight
        )
        self.dimension_count = len(self.calibration.mean_query)
        self.name = f"{encoder.name}:{self.dimension_count}xint8" if encoder else "keywords"
        """The key under which this model's embeddings are stored."""
        self._settings = settings
        # Without stop words, a small model loses little quality and takes half the time.
        self._shortens_queries = bool(encoder and not encoder.is_slow)
        self._cached_embeddings: dict[str, bytes] = {}
        thread_count = settings.threads or min(os.process_cpu_count() or 1, _MAX_DEFAULT_THREADS)
        self._executor = ThreadPoolExecutor(
            thread_count, "encode", lower_thread_priority, (self._niceness,)
        )
        vocabulary = self.token_embeddings if encoder and encoder.is_english_only else None
        self.language_detector = LanguageDetector(vocabulary) if vocabulary else None
        """None if this model embeds every language."""
        self.uses_multilingual = bool(vocabulary and settings.multilingual)
        self.multilingual: MultilingualModel | None = None
        """The model for other languages, once `load_multilingual` has loaded it."""

    def load_multilingual(self, fallback_directory: Path) -> None:
        """Load the multilingual model if it is used, and its converted files exist."""
        if (
            self.uses_multilingual
            and not self.multilingual
            and (directory := multilingual.find_converted_directory(fallback_directory))
        ):
            self.multilingual = MultilingualModel(directory, self._settings.threads)

    def fetch_multilingual(self, fallback_directory: Path, stopping: threading.Event) -> None:
        """Like `load_multilingual`, but first download and convert the model if necessary.

        Raises `ArdorError` if that fails, or if `stopping` is set meanwhile.
        """
        self.load_multilingual(fallback_directory)
        if self.is_multilingual_pending:
            model_directory = self._settings.multilingual_folder
            multilingual.create_converted_directory(model_directory, fallback_directory, stopping)
            self.load_multilingual(fallback_directory)

    @property
    def is_multilingual_pending(self) -> bool:
        """True if the multilingual model is expected, and is not loaded yet."""
        # With `model_folder`, nothing is downloaded.
        has_source = self._settings.multilingual_folder or not self._settings.model_folder
        return bool(self.uses_multilingual and has_source and not self.multilingual)

    def is_english_query(self, text: str, is_indexed_word: Callable[[str], bool]) -> bool:
        """Return False if this model reads only English, and `text` is in another language."""
        if not (self.language_detector and (vocabulary := self.token_embeddings)):
            return True

        def is_foreign_word(word: str) -> bool:
            if is_indexed_word(word):
                return False
            if self.multilingual:
                return self.multilingual.can_read(word)
            return vocabulary.can_read(word, strict=False)

        return self.language_detector.is_english_query(text, is_foreign_word)

    def get_passage_texts(self, entry: Json, parts: Sequence[ArtifactPart]) -> list[str]:
        """Return the texts to embed: the main passage, representative queries, then `parts`."""
        if not self.encoder:
            return []
        passages, passage_prefix = build_passages(entry, parts), self._settings.passage_prefix
        return [
            passage_prefix + passages.main,
            *map(self.format_example, passages.examples),
            *(passage_prefix + part for part in passages.parts),
        ]

    def format_example(self, query: str) -> str:
        """Return the text to embed for a representative query, or for one that succeeded."""
        return self._format_query(query, _get_example_words(query))

    def encode_texts(self, texts: Sequence[str]) -> list[bytes]:
        """Return the int8 embedding of each of `texts`, in the form that is stored."""
        if not (self.encoder and texts):
            return [b""] * len(texts)
        if self.encoder.prefers_batches:
            embeddings = self.encoder.embed_texts(texts)
        else:
            embeddings = np.concatenate([*self._executor.map(self.encoder.embed_texts, zip(texts))])
        return [embedding.tobytes() for embedding in quantize_to_int8(embeddings)]

    def encode_cached(self, texts: Sequence[str]) -> list[bytes]:
        """Call `encode_texts` through a cache, for unstored texts such as upstream results."""
        cache = self._cached_embeddings
        embeddings = {text: cache[text] for text in texts if text in cache}
        missing_texts = [text for text in dict.fromkeys(texts) if text not in embeddings]
        for batch in batched(missing_texts, _BATCH_TEXTS, strict=False):
            embeddings.update(zip(batch, self._encode_for_request(batch), strict=True))
        # The dict is replaced, never mutated, because readers hold no lock.
        retained = cache if len(cache) < _MAX_CACHED_EMBEDDINGS else {}
        self._cached_embeddings = retained | embeddings
        return [embeddings[text] for text in texts]

    def embed_query(self, intents: Sequence[str], intent_words: Sequence[list[str]]) -> Array:
        """Return the embedding of each of `intents`, or zero if its `intent_words` are empty."""
        embeddings = np.zeros((len(intents), self.dimension_count), np.float32)
        indexes = [index for index, words in enumerate(intent_words) if words]
        if not (self.encoder and indexes):
            return embeddings
        has_few_words = sum(map(len, intent_words)) <= _SHORT_QUERY_WORDS
        if has_few_words and sum(map(len, intents)) <= _SHORT_QUERY_CHARACTERS:
            texts = [self._settings.query_prefix + intents[index] for index in indexes]
        else:
            if self._shortens_queries:
                intent_words = self._truncate_to_token_budget(intent_words)
            texts = [self._format_query(intents[index], intent_words[index]) for index in indexes]
        embeddings[indexes] = self.encoder.embed_queries(texts)
        return embeddings

    def close(self) -> None:
        self._executor.shutdown(cancel_futures=True)
        if self.encoder:
            self.encoder.close()
        if self.multilingual:
            self.multilingual.close()

    def _encode_for_request(self, texts: Sequence[str]) -> list[bytes]:
        return self.encode_texts(texts)

    def _truncate_to_token_budget(self, intent_words: Sequence[list[str]]) -> list[list[str]]:
        """Keep each intent's first distinct words, because latency is proportional to tokens."""
        count_tokens = self.token_embeddings.count_tokens if self.token_embeddings else lambda _: 1
        distinct_words = [
            [*{word.lower(): word for word in words[:_MAX_INTENT_WORDS]}.values()]
            for words in intent_words
        ]
        offsets = [[0, *accumulate(map(count_tokens, words))] for words in distinct_words]
        token_counts = [word_offsets[-1] for word_offsets in offsets]
        fair_share = _compute_fair_share(self._settings.query_tokens, token_counts)
        max_tokens = max(fair_share, _MIN_INTENT_TOKENS)
        return [
            words[: bisect_left(word_offsets, max_tokens)]
            for words, word_offsets in zip(distinct_words, offsets, strict=True)
        ]

    def _format_query(self, text: str, content_words: list[str]) -> str:
        if self._shortens_queries and content_words:
            text = " ".join(content_words)
        return self._settings.query_prefix + text


class MultilingualModel(EmbeddingModel):
    """The second model. It embeds the passage texts of the first, with a lower priority."""

    NAME = f"{multilingual.ENCODER_NAME}:{multilingual.DIMENSION_COUNT}xint8"
    """Equal to `name`, which is needed before the model is loaded."""
    encoder: multilingual.MultilingualEncoder
    _niceness = BACKGROUND_NICENESS
    _calibration_queries = _TRANSLATED_CALIBRATION_QUERIES
    _mean_query_weight = RANKING.multilingual_mean_query_weight

    def __init__(self, directory: Path, thread_count: int | None) -> None:
        encoder = multilingual.MultilingualEncoder(directory)
        super().__init__(encoder, SearchSettings(threads=thread_count))
        offset = self.calibration.offset + RANKING.multilingual_offset
        self.calibration = self.calibration._replace(offset=offset)
        self.can_read = encoder.can_read

    @override
    def _encode_for_request(self, texts: Sequence[str]) -> list[bytes]:
        """Use the calling thread, because the executor may be busy with a backlog."""
        return [vector.tobytes() for vector in quantize_to_int8(self.encoder.embed_texts(texts))]


def load_model(settings: SearchSettings, fetch: FetchSettings | None = None) -> EmbeddingModel:
    """Load the model that `settings` names, downloading it on first use.

    `fetch` applies to requests to `settings.endpoint`. Raises `ArdorError` if loading fails.
    """
    encoder = _create_encoder(settings, fetch)
    try:
        return EmbeddingModel(encoder, settings)
    except BaseException:
        if encoder:
            encoder.close()
        raise


def _create_encoder(settings: SearchSettings, fetch: FetchSettings | None) -> Encoder | None:
    if settings.keyword_only:
        return None
    if settings.endpoint:
        from ardor.search.embedding.external import EndpointEncoder

        return EndpointEncoder(settings.endpoint, settings, fetch)
    if settings.runtime == "sentence-transformers":
        from ardor.search.embedding.external import TransformerEncoder

        return TransformerEncoder(settings)
    return OnnxEncoder(settings)


def _calibrate_encoder(
    encoder: Encoder | None,
    settings: SearchSettings,
    query_texts: Sequence[str],
    mean_query_weight: float,
) -> Calibration:
    """Measure the cosines of related and unrelated pairs of a query and a passage."""
    if not encoder:
        return Calibration(0, 0, np.zeros(0, np.float32), 0)
    passage_texts = [passage for _, passage in _CALIBRATION_PAIRS]
    queries = encoder.embed_texts([settings.query_prefix + text for text in query_texts])
    passages = encoder.embed_texts([settings.passage_prefix + text for text in passage_texts])
    cosines = queries @ passages.T
    is_related = np.eye(len(_CALIBRATION_PAIRS), dtype=bool)
    floor = float(cosines[~is_related].mean())
    margin = max(float(cosines[is_related].mean()) - floor, _MIN_CALIBRATION_MARGIN)
    gain = RANKING.related_similarity / margin
    mean_query = mean_query_weight * normalize_vectors(queries.mean(axis=0))
    offset = (floor - float((passages @ mean_query).mean())) * gain
    return Calibration(min(floor, _MAX_CALIBRATION_FLOOR), gain, mean_query, offset)


def _get_example_words(text: str) -> list[str]:
    """Return the content words of a representative query as stored embeddings have them.

    Those were computed without the suffixes of `C++` and `C#`.
    """
    return [word.rstrip("+#") for word in get_content_words(text)]


def _compute_fair_share(budget: int, sizes: list[int]) -> int:
    """Return the highest limit on each of `sizes` that keeps their sum within `budget`."""
    remaining_count = len(sizes)
    for size in sorted(sizes):
        if size * remaining_count > budget:
            return max(budget // remaining_count, 1)
        budget, remaining_count = budget - size, remaining_count - 1
    return max(sizes)
