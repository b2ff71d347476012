"""Encodes in the background the embeddings that indexed entries lack.

An entry is served without them, and is indexed again once they are stored. That is how the
multilingual model arrives, and how a new model or passage format takes effect without an outage.
"""

import logging
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple, cast

from ardor.errors import ArdorError
from ardor.registry.concurrency import PeriodicTask
from ardor.search.embedding.model import EmbeddingModel, MultilingualModel
from ardor.store.embeddings import EmbeddingCache

log = logging.getLogger("ardor")

MAX_INLINE_TEXTS = 1_024
"""Number of texts that one indexing step encodes itself. The rest are left to the backfill."""
_BATCH_KEYS = 512
_POLL_SECONDS = 1
_FETCH_RETRY_SECONDS = 300


class PassageEmbeddings(NamedTuple):
    """The embeddings of one entry's passages, in the form that `IndexDocument` takes."""

    vectors: list[bytes]
    multilingual_vectors: list[bytes]


class EmbeddingBackfill:
    """Gives the indexer the stored embeddings, and tracks the entries that lack some.

    A key is removed from the backlog only when its entry is searchable with all its embeddings.
    """

    def __init__(
        self,
        model: EmbeddingModel,
        cache: EmbeddingCache,
        fallback_directory: Path,
        stopping: threading.Event,
        *,
        fetches_model: bool,
    ) -> None:
        """Only one process of a server `fetches_model`. The others wait for its files."""
        self._model, self._cache, self._stopping = model, cache, stopping
        self._multilingual_cache = cache.with_model(
            MultilingualModel.NAME, self._encode_multilingual
        )
        self._fallback_directory, self._fetches_model = fallback_directory, fetches_model
        self._lock = threading.Lock()
        self._backlogs: dict[EmbeddingCache, dict[str, int]] = {
            cache: {},
            self._multilingual_cache: {},
        }
        """The number of texts without a stored embedding, by model and entry key."""
        self._staged_backlogs: dict[EmbeddingCache, dict[str, int]] = {}
        self._encoded_keys: set[str] = set()
        self._inline_budget = 0
        self._has_indexed = False
        self._encoding_task = PeriodicTask(
            "encoding entries", self._encode_backlog, _POLL_SECONDS, stopping
        )
        self.tasks = [self._encoding_task]
        self.read_texts: Callable[[list[str]], Iterable[str]] = lambda _: ()
        """Returns the passage texts of entry keys. The indexer sets it."""
        # Loading it first lets a restart index every entry once, with both embeddings.
        with suppress(ArdorError):  # the task reports it
            model.load_multilingual(fallback_directory)
        if model.is_multilingual_pending:
            interval = _FETCH_RETRY_SECONDS if fetches_model else _POLL_SECONDS
            self.tasks.append(
                PeriodicTask("loading the multilingual model", self._load_model, interval, stopping)
            )

    def count_pending_texts(self) -> int:
        """Return the number of texts to encode, plus one during startup or without a model."""
        with self._lock:
            count = sum(sum(backlog.values()) for backlog in self._backlogs.values())
        is_starting = bool(self._model.encoder) and not self._has_indexed
        return (
            count + self._cache.pending_count + (is_starting or self._model.is_multilingual_pending)
        )

    def begin_indexing(self) -> set[str]:
        """Start an indexing step, and return the keys whose embeddings have been stored since."""
        self._staged_backlogs = {cache: {} for cache in self._backlogs}
        self._inline_budget = MAX_INLINE_TEXTS
        with self._lock:
            return set(self._encoded_keys)

    def load_embeddings(
        self, texts_by_copy: Sequence[tuple[str, list[str]]]
    ) -> list[PassageEmbeddings]:
        """Return the embeddings for each pair of an entry key and its passage texts."""
        all_texts = {text for _, texts in texts_by_copy for text in texts}
        embeddings = self._cache.get_stored(all_texts)
        if len(missing_texts := all_texts - embeddings.keys()) <= self._inline_budget:
            self._inline_budget -= len(missing_texts)
            embeddings |= self._cache.get_or_encode(missing_texts)
        multilingual = (
            self._multilingual_cache.get_stored(all_texts) if self._model.multilingual else {}
        )
        expects_multilingual = self._model.is_multilingual_pending or self._model.multilingual
        zero_embedding, results = bytes(self._model.dimension_count), []
        for key, texts in texts_by_copy:
            self._stage_missing_texts(self._cache, key, texts, embeddings)
            has_multilingual = expects_multilingual and not self._stage_missing_texts(
                self._multilingual_cache, key, texts, multilingual
            )
            results.append(
                PassageEmbeddings(
                    [embeddings.get(text, zero_embedding) for text in texts],
                    [multilingual[text] for text in texts] if has_multilingual else [],
                )
            )
        return results

    def end_indexing(self, keys: set[str]) -> None:
        """Record that `keys` are searchable with the embeddings loaded since `begin_indexing`."""
        with self._lock:
            self._encoded_keys -= keys
            for cache, backlog in self._backlogs.items():
                for key in keys:
                    backlog.pop(key, None)
                backlog |= self._staged_backlogs[cache]
        self._has_indexed = True
        if any(self._staged_backlogs.values()):
            self._encoding_task.request_run()

    def _stage_missing_texts(
        self, cache: EmbeddingCache, key: str, texts: list[str], embeddings: dict[str, bytes]
    ) -> int:
        if count := sum(text not in embeddings for text in texts):
            backlog = self._staged_backlogs[cache]
            backlog[key] = backlog.get(key, 0) + count
        return count

    def _load_model(self) -> None:
        if not self._model.is_multilingual_pending:
            return
        if self._fetches_model:
            log.info("Preparing the model for languages other than English")
            self._model.fetch_multilingual(self._fallback_directory, self._stopping)
        else:
            self._model.load_multilingual(self._fallback_directory)

    def _encode_backlog(self) -> None:
        while not self._stopping.is_set() and (batch := self._select_batch()):
            cache, keys = batch
            cache.get_or_encode(self.read_texts(keys))
            with self._lock:
                self._encoded_keys.update(keys)

    def _select_batch(self) -> tuple[EmbeddingCache, list[str]] | None:
        """Return a model's cache and the next keys to encode. The first model takes precedence."""
        with self._lock:
            for cache, backlog in self._backlogs.items():
                keys = [
                    *islice((key for key in backlog if key not in self._encoded_keys), _BATCH_KEYS)
                ]
                if keys and (cache is self._cache or self._model.multilingual):
                    return cache, keys
        return None

    def _encode_multilingual(self, texts: Sequence[str]) -> list[bytes]:
        return cast("MultilingualModel", self._model.multilingual).encode_texts(texts)
