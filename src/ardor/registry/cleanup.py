"""Deletes expired data: old change log records, old search records and unused embeddings."""

import logging
import threading
import time
from collections.abc import Iterator

from ardor.errors import Unavailable
from ardor.registry.concurrency import PeriodicTask
from ardor.registry.copy_admission import decode_crawled_entry
from ardor.registry.monitoring.webhooks import delete_expired_messages
from ardor.search.embedding.model import EmbeddingModel, MultilingualModel
from ardor.settings import AuditSettings
from ardor.store import changelog, embeddings, entries, usage
from ardor.store.audit import searches
from ardor.store.database import Database

log = logging.getLogger("ardor")

_HOUR_SECONDS, _DAY_SECONDS = 3600, 86_400
_CLEANUP_INTERVAL_SECONDS = 300
_CHANGE_LOG_RETENTION_SECONDS = _HOUR_SECONDS
_UNUSED_EMBEDDING_RETENTION_SECONDS = 7 * _DAY_SECONDS


class StoreCleaner:
    def __init__(
        self,
        database: Database,
        settings: AuditSettings,
        model: EmbeddingModel,
        stopping: threading.Event,
    ) -> None:
        self._database, self._settings = database, settings
        self._model, self._stopping = model, stopping
        # The embedding scan reads every entry, so it does not run during startup.
        self._next_scan_at = time.time() + _HOUR_SECONDS
        self.task = PeriodicTask(
            "deleting expired data", self._delete_expired_data, _CLEANUP_INTERVAL_SECONDS, stopping
        )

    def delete_unused_embeddings(self, before: float) -> None:
        """Delete the embeddings older than `before` that no stored entry uses.

        In keyword-only mode none are deleted, because only a model knows which are in use.
        """
        if self._model.encoder:
            deleted_count = embeddings.delete_unused(
                self._database,
                self._model.name,
                self.iter_referenced_texts(),
                before,
                MultilingualModel.NAME if self._model.uses_multilingual else None,
            )
            if deleted_count:
                log.info("Deleted %s unused embeddings", f"{deleted_count:,}")

    def iter_referenced_texts(self) -> Iterator[str]:
        """Yield the texts of all servable copies and successes. Raise `Unavailable` at shutdown."""
        for entry in map(decode_crawled_entry, entries.iter_servable_records(self._database)):
            if self._stopping.is_set():
                raise Unavailable("the registry is shutting down")
            yield from self._model.get_passage_texts(entry.document, entry.parts)
        yield from map(self._model.format_example, usage.iter_query_texts(self._database))

    def _delete_expired_data(self) -> None:
        now = time.time()
        changelog.compact_log(self._database, now - _CHANGE_LOG_RETENTION_SECONDS)
        searches.delete_expired_searches(
            self._database, now - self._settings.retention_days * _DAY_SECONDS
        )
        delete_expired_messages(self._database, now)
        if now >= self._next_scan_at:
            self._next_scan_at = now + _DAY_SECONDS
            self.delete_unused_embeddings(now - _UNUSED_EMBEDDING_RETENTION_SECONDS)
