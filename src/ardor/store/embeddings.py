"""Embeddings, stored by model and by the digest of their text, so that a text is encoded once."""

import hashlib
import logging
import threading
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import batched

from pyroaring import BitMap
from sqlalchemy import Connection, bindparam, delete, select

from ardor.errors import Unavailable
from ardor.store.database import MAX_IN_LIST_SIZE, Database, StoreFailure, build_upsert, upsert_rows
from ardor.store.tables import vectors

log = logging.getLogger("ardor")

_ENCODE_BATCH_SIZE = 64
_READ_BATCH_SIZE = 2000
_CLAIM_POLL_SECONDS = 0.1
_RENEWALS_PER_CLAIM = 4
_DIGEST_PREFIX_BYTES = 4
"""The width of a bitmap element."""

_SELECT_EMBEDDINGS = select(vectors.c.digest, vectors.c.vector, vectors.c.checksum).where(
    vectors.c.vector.is_not(None)
)
_SELECT_BY_DIGEST = _SELECT_EMBEDDINGS.where(
    vectors.c.model == bindparam("model"),
    vectors.c.digest.in_(bindparam("digests", expanding=True)),
)


def hash_text(text: str) -> bytes:
    return hashlib.sha256(text.encode()).digest()


class EmbeddingCache:
    """The stored embeddings of one model. Processes claim a batch of texts before encoding it."""

    def __init__(
        self,
        database: Database,
        model: str,
        encode: Callable[[Sequence[str]], list[bytes]],
        stopping: threading.Event,
        claim_seconds: float = 10,
    ) -> None:
        """`claim_seconds` is how long a claim that is not renewed excludes other processes."""
        self._database, self._model, self._encode = database, model, encode
        self._stopping, self._claim_seconds = stopping, claim_seconds
        self._encode_lock = threading.Lock()  # one batch at a time leaves cores for searches
        self.encoded_count = 0
        """Number of texts that this process has encoded."""
        self.pending_count = 0
        """Number of texts that this process is waiting to encode."""

    def with_model(
        self, model: str, encode: Callable[[Sequence[str]], list[bytes]]
    ) -> EmbeddingCache:
        """Return the cache of another model in the same database."""
        return EmbeddingCache(self._database, model, encode, self._stopping, self._claim_seconds)

    def get_stored(self, texts: Iterable[str]) -> dict[str, bytes]:
        """Return the embedding of each of `texts` that is stored."""
        texts_by_digest = {hash_text(text): text for text in texts}
        embeddings = self._load_embeddings(texts_by_digest)
        return {texts_by_digest[digest]: embedding for digest, embedding in embeddings.items()}

    def get_or_encode(self, texts: Iterable[str]) -> dict[str, bytes]:
        """Return the embedding of each of `texts`, encoding those that are not stored.

        Raises `Unavailable` if the registry shuts down first.
        """
        texts_by_digest = {hash_text(text): text for text in texts}
        embeddings = self._load_embeddings(texts_by_digest)
        while missing := texts_by_digest.keys() - embeddings.keys():
            digests = sorted(missing, key=lambda digest: len(texts_by_digest[digest]))
            self._encode_unclaimed(digests, texts_by_digest)
            embeddings |= self._load_embeddings(digests)
            if len(embeddings) < len(texts_by_digest):
                self._stopping.wait(_CLAIM_POLL_SECONDS)  # another process has claimed the rest
        return {text: embeddings[digest] for digest, text in texts_by_digest.items()}

    def _encode_unclaimed(self, digests: list[bytes], texts: dict[bytes, str]) -> None:
        remaining_count = len(digests)
        self.pending_count += remaining_count
        try:
            for batch in batched(digests, _ENCODE_BATCH_SIZE, strict=False):
                with self._encode_lock:
                    if self._stopping.is_set():
                        raise Unavailable("the registry is shutting down")
                    if claimed := self._claim_texts(batch):
                        with self._keep_claims(claimed):
                            embeddings = self._encode([texts[digest] for digest in claimed])
                            self._save_embeddings(claimed, embeddings)
                self.pending_count -= len(batch)
                remaining_count -= len(batch)
        finally:
            self.pending_count -= remaining_count

    def _claim_texts(self, digests: Sequence[bytes]) -> list[bytes]:
        """Claim and return the `digests` that have neither an embedding nor an unexpired claim."""
        now = time.time()
        rows = [{"model": self._model, "digest": digest, "at": now} for digest in sorted(digests)]
        with self._database.begin_write() as connection:
            claim = build_upsert(connection, vectors).on_conflict_do_update(
                index_elements=vectors.primary_key,
                set_={"at": now},
                where=vectors.c.vector.is_(None) & (vectors.c.at < now - self._claim_seconds),
            )
            return sorted(connection.scalars(claim.returning(vectors.c.digest), rows))

    @contextmanager
    def _keep_claims(self, digests: list[bytes]) -> Iterator[None]:
        """Renew the claims on `digests` until the block exits, however slow the model is."""
        finished = threading.Event()

        def renew_claims() -> None:
            while not finished.wait(self._claim_seconds / _RENEWALS_PER_CLAIM):
                now = time.time()
                rows = [{"model": self._model, "digest": digest, "at": now} for digest in digests]
                with suppress(StoreFailure), self._database.begin_write() as connection:
                    upsert_rows(connection, vectors, rows)

        threading.Thread(target=renew_claims, name="renewing claims", daemon=True).start()
        try:
            yield
        finally:
            finished.set()

    def _save_embeddings(self, digests: list[bytes], embeddings: list[bytes]) -> None:
        common_columns = {"model": self._model, "at": time.time()}
        rows = [
            common_columns
            | {"digest": digest, "vector": data, "checksum": _compute_checksum(digest, data)}
            for digest, data in zip(digests, embeddings, strict=True)
        ]
        with self._database.begin_write() as connection:
            upsert_rows(connection, vectors, rows)
        self.encoded_count += len(rows)

    def _load_embeddings(self, digests: Iterable[bytes]) -> dict[bytes, bytes]:
        """Return the intact embeddings of `digests`. Delete corrupt ones, to be encoded again."""
        embeddings: dict[bytes, bytes] = {}
        for batch in batched(digests, _READ_BATCH_SIZE, strict=False):
            parameters = {"model": self._model, "digests": batch}
            with self._database.begin_read() as connection:
                rows = connection.execute(_SELECT_BY_DIGEST, parameters).all()
            intact = {row[0]: row[1] for row in rows if _is_intact(*row)}
            if corrupt := [row.digest for row in rows if row.digest not in intact]:
                log.warning("%d stored embeddings are corrupt; encoding them again", len(corrupt))
                _delete_embeddings(self._database, self._model, corrupt)
            embeddings |= intact
        return embeddings


def count_corrupt_embeddings(connection: Connection) -> int:
    """Return the number of stored embeddings that fail their checksum."""
    rows = connection.execute(_SELECT_EMBEDDINGS.execution_options(yield_per=_READ_BATCH_SIZE))
    return sum(not _is_intact(*row) for row in rows)


def delete_unused(
    database: Database,
    model: str,
    in_use: Iterable[str],
    before: float,
    second_model: str | None = None,
) -> int:
    """Delete the embeddings older than `before`, except those of `model` for the texts `in_use`.

    Those of `second_model` are kept likewise. Nothing is deleted until `model` has been in use
    since `before`, so that a change of model can be undone. Returns the number of deleted rows.
    """
    # A prefix collision only keeps a row that could have been deleted.
    used_prefixes = BitMap(_get_digest_prefix(hash_text(text)) for text in in_use)
    expired = select(vectors.c.model, vectors.c.digest).where(vectors.c.at < before)
    unused: dict[str, list[bytes]] = {}
    with database.begin_read() as connection:
        if connection.execute(expired.where(vectors.c.model == model).limit(1)).first() is None:
            return 0
        for row_model, digest in connection.execute(
            expired.execution_options(yield_per=_READ_BATCH_SIZE)
        ):
            if (
                row_model not in (model, second_model)
                or _get_digest_prefix(digest) not in used_prefixes
            ):
                unused.setdefault(row_model, []).append(digest)
    for row_model, digests in unused.items():
        _delete_embeddings(database, row_model, digests)
    return sum(map(len, unused.values()))


def _delete_embeddings(database: Database, model: str, digests: list[bytes]) -> None:
    for batch in batched(sorted(digests), MAX_IN_LIST_SIZE, strict=False):
        with database.begin_write() as connection:
            connection.execute(
                delete(vectors).where(vectors.c.model == model, vectors.c.digest.in_(batch))
            )


def _compute_checksum(digest: bytes, embedding: bytes) -> int:
    return zlib.crc32(digest + embedding)


def _is_intact(digest: bytes, embedding: object, checksum: int | None) -> bool:
    return isinstance(embedding, bytes) and checksum == _compute_checksum(digest, embedding)


def _get_digest_prefix(digest: bytes) -> int:
    return int.from_bytes(digest[:_DIGEST_PREFIX_BYTES])
