"""Encoders that use an OpenAI-compatible API or the `sentence-transformers` extra."""

import asyncio
import logging
import os
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from functools import partial
from importlib import import_module
from operator import attrgetter
from typing import override
from urllib.parse import urlsplit

import msgspec
import numpy as np

from ardor.config import MIB
from ardor.errors import ArdorError, FetchError, InvalidArgument, Unavailable, format_truncated
from ardor.extras import require_extra
from ardor.net.addresses import get_origin
from ardor.net.fetcher import Credential, Fetcher, HttpResponse
from ardor.net.settings import FetchSettings
from ardor.search.arrays import Array, normalize_vectors
from ardor.search.embedding.download import PINNED_REVISIONS, configure_hub_client, format_cause
from ardor.search.embedding.encoders import Encoder
from ardor.settings import SearchSettings

log = logging.getLogger("ardor")

QUERY_TIMEOUT_SECONDS = 5
"""Keeps searches from queuing behind a stalled endpoint. Entries use the normal fetch timeout."""
MAX_RETRY_AFTER_SECONDS = 600

_BATCH_REJECTION_STATUSES = (400, 413, 422)
_MAX_ERROR_BODY_LENGTH = 500


class _EndpointStatusError(Unavailable):
    """The endpoint returned `http_status`. The message quotes the response body."""

    def __init__(self, http_status: int, body: str, retry_after: float) -> None:
        super().__init__(
            f"search.endpoint returned HTTP {http_status} with "
            f"{format_truncated(body, _MAX_ERROR_BODY_LENGTH)}; "
            "check search.endpoint, search.model and the API key",
            retry_after,
        )
        self.http_status = http_status


class _EmbeddingItem(msgspec.Struct):
    embedding: list[float]
    index: int = 0  # Gemini omits a zero


class _EmbeddingResponse(msgspec.Struct):
    data: list[_EmbeddingItem]


class EndpointEncoder(Encoder):
    """Requests embeddings from the API at `base_url`. Failures raise `Unavailable`."""

    def __init__(
        self,
        base_url: str,
        settings: SearchSettings,
        fetch: FetchSettings | None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.name = f"endpoint:{settings.model}"
        self._model = settings.model
        self._batch_size, self._clock = settings.batch_size, clock
        self._retry_at = 0.0
        """No request is sent before this time on `clock`, which `Retry-After` sets."""
        url = urlsplit(base_url)
        path = url.path.rstrip("/").removesuffix("/embeddings") + "/embeddings"
        self._url = url._replace(path=path).geturl()
        self._credential, self._api_key = None, ""
        if variable := settings.api_key_env:
            if not (key := os.environ.get(variable, "").strip()):
                raise InvalidArgument(
                    "the environment variable named by search.api_key_env is not set; "
                    "set it to the API key"
                )
            self._credential, self._api_key = Credential(get_origin(self._url), key), key
        self._dimension_count = 0
        self._close_lock = threading.Lock()
        self._fetcher = Fetcher(fetch)
        # Callers are threads without an event loop, and the fetcher's connections need one.
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    @override
    def embed_queries(self, texts: Sequence[str]) -> Array:
        try:
            return self.embed_texts(texts, QUERY_TIMEOUT_SECONDS)
        except _EndpointStatusError as error:  # the body may describe the operator's account
            log.warning("%s", error)
            raise Unavailable(
                f"search.endpoint returned HTTP {error.http_status}; the log has the response",
                error.retry_after,
            ) from None

    @override
    def embed_texts(self, texts: Sequence[str], timeout: float | None = None) -> Array:
        """Request `texts` in batches, and halve the batch size while the endpoint rejects one.

        A smaller size is kept only if every batch succeeds, because one text may be the cause.
        """
        batch_size = initial_size = self._batch_size
        embeddings, offset = [], 0
        while batch := texts[offset : offset + batch_size]:
            try:
                embeddings.append(self._request_embeddings(batch, timeout))
                offset += len(batch)
            except _EndpointStatusError as error:
                if len(batch) == 1 or error.http_status not in _BATCH_REJECTION_STATUSES:
                    raise
                batch_size = len(batch) // 2
        if batch_size < initial_size:
            self._batch_size = batch_size
        return np.concatenate(embeddings)

    def _request_embeddings(self, texts: Sequence[str], timeout: float | None) -> Array:
        if (delay := self._retry_at - self._clock()) > 0:
            raise Unavailable(
                f"search.endpoint sent Retry-After; requests resume in {delay:.0f} s", delay
            )
        try:
            with self._close_lock:
                if self._loop.is_closed():
                    raise CancelledError
                future = asyncio.run_coroutine_threadsafe(
                    self._post_texts(texts, timeout), self._loop
                )
            response = future.result()
        except CancelledError:
            raise Unavailable("the connection to search.endpoint is closed") from None
        except FetchError as error:
            raise Unavailable(f"search.endpoint could not be reached: {error}") from None
        if response.status != 200:
            delay = min(response.retry_after or 0, MAX_RETRY_AFTER_SECONDS)
            self._retry_at = max(self._retry_at, self._clock() + delay)
            body = " ".join(response.content.decode(errors="replace").split())
            redacted_body = body.replace(self._api_key, "***") if self._api_key else body
            raise _EndpointStatusError(response.status, redacted_body, delay or 1)
        try:
            return self._parse_embeddings(response.content, len(texts))
        except (msgspec.DecodeError, ValueError) as error:
            raise Unavailable(f"search.endpoint returned an invalid response: {error}") from None

    @override
    def close(self) -> None:
        with self._close_lock:
            if not self._loop.is_closed():
                asyncio.run_coroutine_threadsafe(self._close_connections(), self._loop).result()
                self._loop.call_soon_threadsafe(self._loop.stop)
                self._thread.join()
                self._loop.close()

    async def _close_connections(self) -> None:
        """Cancel pending requests, whose threads would block forever after the loop stops."""
        pending_tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in pending_tasks:
            task.cancel()
        await asyncio.gather(*pending_tasks, return_exceptions=True)
        await self._fetcher.aclose()

    async def _post_texts(self, texts: Sequence[str], timeout: float | None) -> HttpResponse:
        return await self._fetcher.fetch_url(
            self._url,
            method="POST",
            headers={"Content-Type": "application/json"},
            content=msgspec.json.encode({"model": self._model, "input": list(texts)}),
            credential=self._credential,
            user_supplied_url=self._url,
            max_bytes=len(texts) * MIB,
            timeout=timeout,
        )

    def _parse_embeddings(self, content: bytes, text_count: int) -> Array:
        items = msgspec.json.decode(content, type=_EmbeddingResponse).data
        items.sort(key=attrgetter("index"))
        vectors = np.array([item.embedding for item in items], np.float32)
        if [item.index for item in items] != list(range(text_count)) or not vectors.size:
            raise ValueError(f"expected one vector for each of {text_count} texts")
        self._dimension_count = self._dimension_count or vectors.shape[1]
        if vectors.shape[1] != self._dimension_count:
            raise ValueError(f"expected {self._dimension_count} dimensions, got {vectors.shape[1]}")
        return normalize_vectors(vectors)


class TransformerEncoder(Encoder):
    """Runs any sentence-transformers model in this process."""

    def __init__(self, settings: SearchSettings) -> None:
        require_extra("sentence-transformers", 'search.runtime = "sentence-transformers"')
        configure_hub_client()
        source = str(settings.model_folder or settings.model)
        load_transformer = partial(
            import_module("sentence_transformers").SentenceTransformer,
            source,
            revision=PINNED_REVISIONS.get(source),
        )
        try:
            try:
                self._model = load_transformer(local_files_only=True)
            except Exception:  # not cached yet
                self._model = load_transformer()
        except Exception as error:
            raise ArdorError(
                f"the model {source} could not be loaded ({format_cause(error)}). Check its name, "
                "and connect once so that it can be downloaded or set search.model_folder"
            ) from error
        self.name = f"sentence-transformers:{source}"
        self._model.float()  # half precision is slow on most processors
        self._lock = threading.Lock()  # its tokenizer keeps state between calls

    @override
    def embed_texts(self, texts: Sequence[str]) -> Array:
        with self._lock:
            vectors = self._model.encode(list(texts), show_progress_bar=False)
        return normalize_vectors(np.asarray(vectors, np.float32))
